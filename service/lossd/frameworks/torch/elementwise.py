"""torch's losses that treat each element on its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor, broadcast_tensors
from torch.nn import functional

from lossd.frameworks.arguments import CheckedProbabilities, LogTarget, SignTargets
from lossd.frameworks.arithmetic import kl_terms
from lossd.frameworks.declaration import Quirk
from lossd.frameworks.quirks import BROADCASTS, capped_bce_quirks, zero_times_infinity
from lossd.frameworks.shapes import check_equal_ranks
from lossd.frameworks.torch import torch_loss
from lossd.losses import binary, divergences, likelihoods, margins, regression
from lossd.losses.divergences import KlReduction
from lossd.spec import (
    NON_NEGATIVE,
    BinaryLogits,
    Content,
    Delta,
    Epsilon,
    Kind,
    LogProbabilities,
    Margin,
    Params,
    Prediction,
    Reduction,
    Role,
    Scores,
    Signs,
    Target,
    TargetProbabilities,
    Terms,
    Weight,
    refuse_where,
)
from lossd.spec.roles import TARGET_PROBABILITIES
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_BROADCAST = "input: & *S, target: & *S"
_WEIGHTED = f"{_BROADCAST}, weight: ~*S"
_ZERO_WEIGHT = Quirk(
    "A weight of 0 does not hide a loss that is infinite or NaN.",
    lambda call: call.weight is not None and not call.weight.all() and not (call.input - call.target).isfinite().all(),
)

_CheckedTargets = Annotated[Tensor, replace(TARGET_PROBABILITIES, enforced=True)]
_Variances = Annotated[
    Tensor, Role(Kind.PREDICTION, "Predicted variances.", NON_NEGATIVE, enforced=True, content=Content.POSITIVE)
]


def _check_weight(inputs: Mapping[str, Array], params: Params) -> None:
    if "weight" in inputs and (given := inputs["weight"].shape) != (wanted := inputs["input"].shape):
        message = f"weight has shape {list(given)}, but torch wants that of input, {list(wanted)}"
        raise InvalidError(message, "inputs.weight", "shape")


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


@torch_loss(regression.mse_loss, BROADCASTS, _ZERO_WEIGHT, shapes=_WEIGHTED, check=_check_weight)
def mse_loss(
    input: Prediction, target: Target, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Squared error.

    The mean divides by the sum of the weights.
    """
    return Terms(_weighted((input - target).square(), weight), reduction, weight)


@torch_loss(regression.l1_loss, BROADCASTS, _ZERO_WEIGHT, shapes=_WEIGHTED, check=_check_weight)
def l1_loss(input: Prediction, target: Target, weight: Weight | None = None, *, reduction: Reduction = "mean") -> Terms:
    """Absolute error.

    The mean divides by the sum of the weights.
    """
    return Terms(_weighted((input - target).abs(), weight), reduction, weight)


@torch_loss(regression.huber_loss, BROADCASTS, _ZERO_WEIGHT, shapes=_WEIGHTED, check=_check_weight)
def huber_loss(
    input: Prediction,
    target: Target,
    weight: Weight | None = None,
    *,
    reduction: Reduction = "mean",
    delta: Annotated[Delta, Field(gt=0)] = 1.0,
) -> Terms:
    """Squared error near the target, absolute error beyond `delta`.

    The mean divides by the number of elements, whatever their weights.
    """
    prediction, truth = broadcast_tensors(input, target)
    values = functional.huber_loss(prediction, truth, reduction="none", delta=delta)
    return Terms(_weighted(values, weight), reduction)


@torch_loss(regression.smooth_l1_loss, BROADCASTS, shapes=_BROADCAST)
def smooth_l1_loss(input: Prediction, target: Target, *, reduction: Reduction = "mean", beta: Delta = 1.0) -> Terms:
    """The Huber loss over `beta`."""
    prediction, truth = broadcast_tensors(input, target)
    return Terms(functional.smooth_l1_loss(prediction, truth, reduction="none", beta=beta), reduction)


def _check_not_nan(inputs: Mapping[str, Array], params: Params) -> None:
    for name in ("input", "target"):
        refuse_where(np.isnan(inputs[name]), inputs[name], name, "between 0 and 1")


@torch_loss(binary.binary_cross_entropy, *capped_bce_quirks("input"), check=_check_not_nan)
def binary_cross_entropy(
    input: CheckedProbabilities, target: _CheckedTargets, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Cross-entropy of predicted probabilities."""
    return Terms(_weighted(functional.binary_cross_entropy(input, target, reduction="none"), weight), reduction)


@torch_loss(binary.binary_cross_entropy_with_logits, zero_times_infinity("input"))
def binary_cross_entropy_with_logits(
    input: BinaryLogits,
    target: TargetProbabilities,
    weight: Weight | None = None,
    pos_weight: binary.PositiveWeight | None = None,
    *,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy of the sigmoid of logits."""
    values = functional.binary_cross_entropy_with_logits(input, target, weight, reduction="none", pos_weight=pos_weight)
    return Terms(values, reduction)


@torch_loss(
    binary.multilabel_soft_margin_loss,
    BROADCASTS,
    zero_times_infinity("input"),
    shapes="input: *S C, target: ~*S C, weight: ~*S C",
)
def multilabel_soft_margin_loss(
    input: BinaryLogits, target: TargetProbabilities, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Binary cross-entropy of logits, averaged over the labels of each row."""
    return Terms(functional.multilabel_soft_margin_loss(input, target, weight, reduction="none"), reduction)


@torch_loss(
    binary.soft_margin_loss,
    Quirk(
        "The exponential overflows, so a very wrong score costs infinity.",
        lambda call: (-call.input * call.target).exp().isinf().any(),
    ),
    shapes="input: *S, target: ~*S",
)
def soft_margin_loss(input: Scores, target: Signs, *, reduction: Reduction = "mean") -> Terms:
    """Logistic loss of scores against labels of 1 and -1."""
    return Terms(functional.soft_margin_loss(input, target, reduction="none"), reduction)


@torch_loss(
    divergences.kl_div,
    BROADCASTS,
    zero_times_infinity("input"),
    Quirk(
        "A target of 0 gets a gradient of NaN, and with log_target one of -Infinity makes the loss NaN.",
        lambda call: (call.target.isinf() if call.log_target else call.target == 0).any(),
    ),
    shapes=_BROADCAST,
)
def kl_div(
    input: LogProbabilities,
    target: divergences.KlTarget,
    *,
    reduction: KlReduction = "mean",
    log_target: LogTarget = False,
) -> Terms:
    """Kullback-Leibler divergence of log-probabilities from a target distribution."""
    values = functional.kl_div(input, target, reduction="none", log_target=log_target)
    return kl_terms(values, reduction, input.shape[:1])


@torch_loss(likelihoods.poisson_nll_loss, BROADCASTS, zero_times_infinity("input"), shapes=_BROADCAST)
def poisson_nll_loss(
    input: likelihoods.Rates,
    target: likelihoods.Counts,
    *,
    log_input: Annotated[bool, Field(description="Whether input holds the logarithms of the rates.")] = True,
    full: likelihoods.Full = False,
    eps: Epsilon = 1e-8,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of counts under a Poisson distribution."""
    return Terms(functional.poisson_nll_loss(input, target, log_input, full, eps=eps, reduction="none"), reduction)


def _check_variance(inputs: Mapping[str, Array], params: Params) -> None:
    shape, given = inputs["input"].shape, inputs["var"].shape
    alike = len(given) == len(shape) and [own for own, size in zip(given, shape, strict=True) if own != size] in (
        [],
        [1],
    )
    if given and given != shape[:-1] and not alike:
        wanted = f"a number, {list(shape[:-1])}, or {list(shape)} with at most one size made 1"
        raise InvalidError(f"var has shape {list(given)}, but must be {wanted}", "inputs.var", "shape")


@torch_loss(
    likelihoods.gaussian_nll_loss,
    BROADCASTS,
    Quirk(
        "Where var is below eps, its gradient passes through the clamp.",
        lambda call: (call.var < call.eps).any(),
        gradient_only=True,
    ),
    shapes=[
        "input: *S D, target: ~*S D, var: *S",
        "input: & *S, target: & *S, var: ~*S",
        "input: & *S D, target: & *S D, var: ~*S",
    ],
    check=_check_variance,
)
def gaussian_nll_loss(
    input: Prediction,
    target: Target,
    var: _Variances,
    *,
    full: likelihoods.Full = False,
    eps: Epsilon = 1e-6,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of targets under Gaussians with predicted means and variances."""
    var = var if var.ndim else var.expand(input.shape)
    return Terms(functional.gaussian_nll_loss(input, target, var, full, eps, reduction="none"), reduction)


@torch_loss(
    margins.margin_ranking_loss,
    BROADCASTS,
    shapes="input1: & *S, input2: & *S, target: & *S",
    check=check_equal_ranks,
)
def margin_ranking_loss(
    input1: Scores, input2: Scores, target: SignTargets, *, margin: Margin = 0.0, reduction: Reduction = "mean"
) -> Terms:
    """A hinge on which of two scores should be the higher."""
    return Terms(functional.margin_ranking_loss(input1, input2, target, margin, reduction="none"), reduction)


@torch_loss(
    margins.hinge_embedding_loss,
    BROADCASTS,
    "A target other than 1 and -1 is charged for both cases.",
    shapes=_BROADCAST,
)
def hinge_embedding_loss(
    input: Prediction, target: Signs, *, margin: Margin = 1.0, reduction: Reduction = "mean"
) -> Terms:
    """Distances should be small where the target is 1, and beyond the margin where it is -1."""
    return Terms(functional.hinge_embedding_loss(input, target, margin, reduction="none"), reduction)
