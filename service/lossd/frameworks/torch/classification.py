"""torch's losses over a class axis."""

from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from lossd.frameworks.arguments import Cast
from lossd.frameworks.arithmetic import cast, in_float32_or_wider
from lossd.frameworks.declaration import Quirk
from lossd.frameworks.mappings import softmax_axis
from lossd.frameworks.shapes import check_has_classes, softmax_signature
from lossd.frameworks.torch import torch_loss
from lossd.limits import Cost
from lossd.losses import classification, linear_head, margins
from lossd.losses import softmax as plain_softmax
from lossd.numerics.indexing import label_weights
from lossd.spec import (
    ClassIds,
    ClassTarget,
    ClassWeight,
    Embeddings,
    IgnoreIndex,
    Logits,
    LogProbabilities,
    Margin,
    Params,
    Reduction,
    Scores,
    Smoothing,
    Terms,
    elementwise_cost,
    pairwise_cost,
    refuse_where,
)
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_MULTI_MARGIN_SHAPES = [
    "input: N C, target: N, weight: C",
    "input: C, target: , weight: C",
    "input: C, target: 1, weight: C",
    "input: 1 C, target: , weight: C",
    "input: , target: , weight: ~1",
    "input: , target: 1, weight: ~1",
]
_MULTILABEL_MARGIN_SHAPES = [
    "input: N C, target: N C",
    "input: C, target: C",
    "input: 1, target: ",
    "input: , target: ~1",
]
_PAIR_WORK = 100  # one pair of classes in multilabel_margin_loss, forward and backward

_MASKED = Quirk(
    "A logit of -Infinity gives NaN where its target probability or class weight is 0.",
    lambda call: call.input.isinf().any(),
)
_IMPLICIT_DIM = "With no dim it takes axis 0 of a tensor with 1 or 3 axes, and axis 1 of any other."


def _check_ignored(inputs: Mapping[str, Array], params: Params) -> None:
    if inputs["target"].dtype.kind != "i" and params["ignore_index"] >= 0:
        raise InvalidError("torch ignores no class of a target of probabilities", "params.ignore_index", "param")


def _check_scores(inputs: Mapping[str, Array], params: Params) -> None:
    scores = inputs["input"]
    check_has_classes("input", scores.shape[min(scores.ndim - 1, 1)])
    _check_ignored(inputs, params)


def _by_class(values: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: Reduction) -> Terms:
    if target.is_floating_point():
        return Terms(values, reduction)
    return Terms(values, reduction, label_weights(target.reshape(values.shape), weight, ignored)[1])


@torch_loss(classification.cross_entropy, _MASKED, check=_check_scores)
def cross_entropy(
    input: Logits,
    target: ClassTarget,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    reduction: Reduction = "mean",
    label_smoothing: Smoothing = 0.0,
) -> Terms:
    """Softmax cross-entropy of logits against class ids or probabilities."""
    target = target.reshape(()) if input.ndim == 1 and not target.is_floating_point() else target
    values = functional.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    return _by_class(values, target, weight, ignore_index, reduction)


def _check_linear(inputs: Mapping[str, Array], params: Params) -> None:
    check_has_classes("linear_weight", len(inputs["linear_weight"]))
    _check_ignored(inputs, params)


@torch_loss(
    linear_head.linear_cross_entropy,
    "All the logits are held at once.",
    check=_check_linear,
    cost=lambda layout: (
        pairwise_cost(layout["N"], layout["C"] * layout["D"], layout["F"])
        + elementwise_cost(0, unreduced=layout["N"] * layout["D"])
    ),
)
def linear_cross_entropy(
    input: Embeddings,
    linear_weight: linear_head.LinearWeight,
    target: ClassTarget,
    linear_bias: linear_head.LinearBias | None = None,
    weight: ClassWeight | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: IgnoreIndex = -100,
    label_smoothing: Smoothing = 0.0,
) -> Terms:
    """Cross-entropy of a linear layer's output."""
    logits = functional.linear(
        input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten()
    )
    return cross_entropy(
        logits.reshape(input.shape[:-1] + linear_weight.shape[:-1]),
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


@torch_loss(
    classification.nll_loss,
    Quirk(
        "A log-probability of -Infinity gives NaN where its class weight is 0.",
        lambda call: call.weight is not None and call.input.isinf().any(),
    ),
    check=_check_scores,
)
def nll_loss(
    input: LogProbabilities,
    target: ClassIds,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of class ids under log-probabilities."""
    target = target.reshape(()) if input.ndim == 1 else target  # torch's backward pass fails on shape [1]
    values = functional.nll_loss(input, target, weight, ignore_index=ignore_index, reduction="none")
    return _by_class(values, target, weight, ignore_index, reduction)


@torch_loss(
    margins.multi_margin_loss,
    shapes=_MULTI_MARGIN_SHAPES,
    check=lambda inputs, _: check_has_classes("input", np.atleast_1d(inputs["input"]).shape[-1]),
)
def multi_margin_loss(
    input: Scores,
    target: ClassIds,
    weight: ClassWeight | None = None,
    *,
    p: Annotated[Literal[1, 2], Field(description="The power of each hinge.")] = 1,
    margin: Margin = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Multiclass hinge loss: the true class should lead every other by the margin."""
    weight = None if weight is None else weight.reshape(-1)
    return Terms(
        in_float32_or_wider(functional.multi_margin_loss, input, target, p, margin, weight, reduction="none"), reduction
    )


def _check_label_lists(inputs: Mapping[str, Array], params: Params) -> None:
    ids, classes = inputs["target"], np.atleast_1d(inputs["target"]).shape[-1]
    check_has_classes("input", classes)
    refuse_where((ids < -1) | (ids >= classes), ids, "target", f"a class id below {classes}, or -1 to end the row")


@torch_loss(
    margins.multilabel_margin_loss,
    shapes=_MULTILABEL_MARGIN_SHAPES,
    check=_check_label_lists,
    cost=lambda layout: elementwise_cost(layout.elements) + Cost(work=_PAIR_WORK * layout.elements * layout["C"]),
)
def multilabel_margin_loss(input: Scores, target: margins.LabelLists, *, reduction: Reduction = "mean") -> Terms:
    """Multilabel hinge loss: every true class should lead every false one by 1."""
    return Terms(in_float32_or_wider(functional.multilabel_margin_loss, input, target, reduction="none"), reduction)


def _dim(dim: int | None, rank: int) -> int:
    return int(rank not in (0, 1, 3)) if dim is None else dim


_SOFTMAX_SHAPES = softmax_signature("input", "dim", lambda rank: _dim(None, rank))
_DIM = softmax_axis("dim", lambda call: _dim(None, call.input.ndim))
_Dim = Annotated[int | None, Field(description="The class axis; null leaves the choice to torch.")]


@torch_loss(plain_softmax.log_softmax, _IMPLICIT_DIM, shapes=_SOFTMAX_SHAPES, sources={"dim": _DIM})
def log_softmax(input: Logits, *, dim: _Dim = None, dtype: Cast = None) -> Tensor:
    """The logarithm of a softmax."""
    return cast(input, dtype).log_softmax(_dim(dim, input.ndim))


@torch_loss(plain_softmax.softmax, _IMPLICIT_DIM, shapes=_SOFTMAX_SHAPES, sources={"dim": _DIM})
def softmax(input: Logits, *, dim: _Dim = None, dtype: Cast = None) -> Tensor:
    """Logits as probabilities."""
    return cast(input, dtype).softmax(_dim(dim, input.ndim))
