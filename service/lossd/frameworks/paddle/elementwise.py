"""Paddle's losses that treat each element on its own."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import FOCAL_SYMBOLS, CheckedProbabilities, LogTarget, SignTargets
from lossd.frameworks.arithmetic import (
    abs_with_unit_slope,
    huber,
    kl_terms,
    softplus,
    straight_through,
    weight_by_label,
)
from lossd.frameworks.declaration import ArgumentMapping, Fixed, Precondition, Quirk
from lossd.frameworks.paddle import NO_LABEL_GRADIENT, paddle
from lossd.frameworks.quirks import capped_bce_quirks, zero_times_infinity
from lossd.losses.binary import PositiveWeight
from lossd.losses.divergences import KlReduction, KlTarget
from lossd.spec import (
    BinaryLogits,
    Content,
    Gamma,
    Kind,
    LogProbabilities,
    Margin,
    Option,
    Prediction,
    Probabilities,
    Reduction,
    Role,
    Scores,
    Target,
    TargetProbabilities,
    Terms,
    Weight,
    elementwise_cost,
)

_EQUAL = "input: *S, label: *S"
_BROADCAST = "input: & *S, label: & *S"
_REGRESSION = (examples.PREDICTIONS, examples.TARGETS)
_HUBER = r"\tfrac12 d^2 \text{ if } |d| \le \delta, \text{ else } \delta (|d| - \tfrac12 \delta), \quad d = y - x"
_IGNORED_LABEL = -100

_FloatTarget = Annotated[Tensor, Role(Kind.PREDICTION, "True values, of a float type.", frozen=True)]
_Normalizer = Annotated[Tensor, Role(Kind.CONSTANT, "What each loss is divided by.", content=Content.POSITIVE)]

_FLOAT32_DELTA = Quirk(
    "delta is rounded to float32.",
    lambda call: call.input.dtype == torch.float64 and _to_float32(call.delta) != call.delta,
)
_SIGMOID_QUIRKS = (
    Quirk(
        "At a logit of exactly 0 the cross-entropy's gradient is 1 too low, unless there is a pos_weight.",
        lambda call: (call.logit == 0).any() and vars(call).get("pos_weight") is None,
        gradient_only=True,
    ),
    f"A label of {_IGNORED_LABEL} costs nothing, but counts in the mean.",
    zero_times_infinity("logit"),
    NO_LABEL_GRADIENT,
)


def _to_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _sigmoid_cross_entropy(logit: Tensor, label: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    if pos_weight is None:
        # The kernel takes the slope of max(x, 0) as 0 at 0, but that of |x| as 1.
        values = logit.relu() - logit * label + (1 + (-abs_with_unit_slope(logit)).exp()).log()
    else:
        values = (1 - label) * logit + (label * (pos_weight - 1) + 1) * softplus(-logit)
    return values.where(label.trunc() != _IGNORED_LABEL, 0)


@paddle.loss(
    _HUBER,
    _EQUAL,
    (*_REGRESSION, 2.0),
    ArgumentMapping("huber_loss", label="target"),
    _FLOAT32_DELTA,
    "This is the operator: it has no reduction and no default delta, and adds the output residual = label - input.",
    outputs=("loss", "residual"),
)
def huber_loss(
    input: Prediction,
    label: _FloatTarget,
    *,
    delta: Annotated[
        float, Option.HUBER_THRESHOLD, Field(description="The error at which the square gives way to a line.")
    ],
) -> Terms:
    """The Huber loss of each element, and its residual."""
    residual = label - input
    return Terms(huber(residual, _to_float32(delta)), extras={"residual": residual})


@paddle.loss(
    _HUBER,
    _EQUAL,
    _REGRESSION,
    ArgumentMapping("smooth_l1_loss", label="target", delta="beta", is_huber=Fixed(False)),
    ArgumentMapping("huber_loss", label="target", is_huber=Fixed(True)),
    "Despite its name it is the Huber loss, delta times torch's smooth L1, unless is_huber=false.",
    _FLOAT32_DELTA,
    Quirk("With is_huber=false a delta of 0 gives NaN.", lambda call: not call.is_huber and not call.delta),
)
def smooth_l1_loss(
    input: Prediction,
    label: Target,
    *,
    reduction: Reduction = "mean",
    delta: Annotated[
        float, Option.HUBER_THRESHOLD, Field(description="The error at which the square gives way to a line.")
    ] = 1.0,
    is_huber: Annotated[bool, Field(description="False divides by delta, which gives smooth L1.")] = True,
) -> Terms:
    """The Huber loss, or smooth L1."""
    values = huber(label - input, _to_float32(delta))
    return Terms(values if is_huber else values / delta, reduction)


@paddle.loss("(x - y)^2", _BROADCAST, _REGRESSION, ArgumentMapping("mse_loss", label="target"))
def mse_loss(input: Prediction, label: Target, *, reduction: Reduction = "mean") -> Terms:
    """Squared error."""
    return Terms((input - label).square(), reduction)


@paddle.loss("|x - y|", _BROADCAST, _REGRESSION, ArgumentMapping("l1_loss", label="target"))
def l1_loss(input: Prediction, label: Target, *, reduction: Reduction = "mean") -> Terms:
    """Absolute error."""
    return Terms((input - label).abs(), reduction)


@paddle.loss(
    r"y (\log y - x)",
    _EQUAL,
    (examples.LOG_PROBABILITIES, examples.SOFT_TARGETS),
    ArgumentMapping("kl_div", label="target"),
    "A label of 0 or less costs nothing.",
    "Paddle takes an unknown reduction for none; here it is refused.",
)
def kl_div(
    input: LogProbabilities, label: KlTarget, *, reduction: KlReduction = "mean", log_target: LogTarget = False
) -> Terms:
    """Kullback-Leibler divergence of log-probabilities from a target distribution."""
    if log_target:
        return kl_terms(label.exp() * (label - input), reduction, input.shape[:1])
    absent = label <= 0
    label = label.masked_fill(absent, 1)
    return kl_terms((label * (label.log() - input)).masked_fill(absent, 0), reduction, input.shape[:1])


@paddle.loss(
    r"-w (y \log p + (1 - y) \log (1 - p))",
    [f"{_EQUAL}, weight: ~*S"],
    (examples.PROBABILITIES, examples.SOFT_TARGETS),
    ArgumentMapping("binary_cross_entropy", label="target"),
    *capped_bce_quirks("input"),
)
def binary_cross_entropy(
    input: CheckedProbabilities,
    label: TargetProbabilities,
    weight: Weight | None = None,
    *,
    reduction: Reduction = "mean",
) -> Terms:
    """Binary cross-entropy of probabilities."""
    held = input.detach()
    values = (label - 1) * (1 - held).log().clamp_min(-100) - label * held.log().clamp_min(-100)
    slope = (held - label.detach()) / ((1 - held) * held).clamp_min(1e-12)
    values = straight_through(values, surrogate=values + input * slope)
    return Terms(values if weight is None else values * weight, reduction)


@paddle.loss(
    r"-w (w_+ y \log \sigma(x) + (1 - y) \log \sigma(-x))",
    "logit: *S, label: *S, weight: ~*S, pos_weight: ~*S",
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping("binary_cross_entropy_with_logits", logit="input", label="target"),
    *_SIGMOID_QUIRKS,
    symbols={"w": "weight", "w_+": "pos_weight"},
)
def binary_cross_entropy_with_logits(
    logit: BinaryLogits,
    label: TargetProbabilities,
    weight: Weight | None = None,
    pos_weight: PositiveWeight | None = None,
    *,
    reduction: Reduction = "mean",
) -> Terms:
    """Binary cross-entropy of logits."""
    values = _sigmoid_cross_entropy(logit, label, pos_weight)
    return Terms(values if weight is None else values * weight, reduction)


@paddle.loss(
    r"-y \log (p + \epsilon) - (1 - y) \log (1 - p + \epsilon)",
    "input: N 1, label: N 1",
    ([[0.8], [0.3]], [[1.0], [0.0]]),
    ArgumentMapping(
        "binary_cross_entropy",
        label="target",
        precondition=Precondition("a single column", lambda call: call.input.shape[1:] == (1,)),
    ),
    Quirk("epsilon is added inside both logarithms, so a confident mistake costs 9.21.", lambda call: call.epsilon),
    has_float64=False,
)
def log_loss(
    input: Probabilities,
    label: TargetProbabilities,
    *,
    epsilon: Annotated[float, Field(description="Added inside each logarithm.")] = 1e-4,
) -> Tensor:
    """Binary cross-entropy of a column of probabilities, unreduced."""
    return -label * (input + epsilon).log() - (1 - label) * (1 - input + epsilon).log()


@paddle.loss(
    r"-\alpha_t (1 - p_t)^\gamma \log p_t \, / \, \text{normalizer}",
    [
        "logit: *S, label: *S, normalizer: ",
        "logit: *S, label: *S, normalizer: 1",
        "logit: *S D, label: *S D, normalizer: D",
    ],
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping(
        "sigmoid_focal_loss",
        precondition=Precondition("an alpha", lambda call: call.alpha >= 0),
        logit="inputs",
        label="targets",
    ),
    "The default reduction is the sum.",
    *_SIGMOID_QUIRKS,
    symbols=FOCAL_SYMBOLS,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
)
def sigmoid_focal_loss(
    logit: BinaryLogits,
    label: TargetProbabilities,
    normalizer: _Normalizer | None = None,
    *,
    alpha: Annotated[float, Field(description="The weight of the positive class.")] = 0.25,
    gamma: Gamma = 2.0,
    reduction: Reduction = "sum",
) -> Terms:
    """Binary cross-entropy of logits, scaled down where the prediction is already good."""
    values = weight_by_label(label, alpha) * _sigmoid_cross_entropy(logit, label)
    values = (1 - weight_by_label(label, logit.sigmoid())) ** gamma * values
    return Terms(values if normalizer is None else values / normalizer, reduction)


@paddle.loss(
    r"\max(0, m - y (x_1 - x_2))",
    "input: & *S, other: & *S, label: & *S",
    (*_REGRESSION, examples.SIGNS),
    ArgumentMapping("margin_ranking_loss", input="input1", other="input2", label="target"),
    Quirk(
        "The slope exactly at the margin is 0.",
        lambda call: ((call.input - call.other) * call.label == call.margin).any(),
        gradient_only=True,
    ),
    symbols={"x_1": "input", "x_2": "other", "y": "label", "m": "margin"},
)
def margin_ranking_loss(
    input: Scores, other: Scores, label: SignTargets, *, margin: Margin = 0.0, reduction: Reduction = "mean"
) -> Terms:
    """A hinge on which of two scores should be the higher."""
    values = (other - input) * label
    return Terms((values + values.new_full((1,), margin) if margin else values).relu(), reduction)
