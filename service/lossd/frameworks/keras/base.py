"""What Keras does around every loss: it aligns ranks, reduces an axis, weighs the samples and reduces those."""

from typing import Annotated, Any, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks.arguments import logits_or_probabilities
from lossd.frameworks.arithmetic import at_least, at_most
from lossd.frameworks.declaration import ArgumentMapping, Derived, Quirk
from lossd.frameworks.keras.shapes import aligned_shapes
from lossd.spec import Terms

EPSILON = 1e-7
DEFAULT_REDUCTION: Literal["sum_over_batch_size"] = "sum_over_batch_size"

Reduction: TypeAlias = Annotated[
    Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"] | None,
    Field(description="How the samples' losses are combined. mean is sum_over_batch_size, and null is none."),
]
ClassScores = Annotated[Tensor, logits_or_probabilities("from_logits", default=False)]
BinaryScores = Annotated[Tensor, logits_or_probabilities("from_logits", default=False, binary=True)]

_PLAIN_REDUCTIONS = {None: "none", "none": "none", "sum": "sum"}

MEAN_FIRST = Quirk(
    "The last axis is averaged first: none drops it, sum adds those averages, and sample_weight is per sample.",
    lambda call: call.reduction in _PLAIN_REDUCTIONS and call.y_pred.shape[-1:] != (1,),
)
WEIGHTED_MEAN = Quirk(
    "A weighted mean divides by the number of samples kept; only mean_with_sample_weight divides by the weights.",
    lambda call: call.sample_weight is not None and call.reduction in (DEFAULT_REDUCTION, "mean"),
)


REDUCTION = Derived(
    "reduction",
    "",
    lambda call: _PLAIN_REDUCTIONS.get(call.reduction, DEFAULT_REDUCTION),
    lambda call: _PLAIN_REDUCTIONS.get(call.reduction, "mean"),
)


def mapping(plain: str, **options: Any) -> ArgumentMapping:
    """An `ArgumentMapping` that already covers y_true, y_pred and reduction."""
    renamed: dict[str, Any] = {"y_true": "target", "y_pred": "input", "reduction": REDUCTION}
    return ArgumentMapping(plain, **renamed | options)


def clipped(probabilities: Tensor, highest: float = 1 - EPSILON) -> Tensor:
    return at_most(at_least(probabilities, EPSILON), highest)


def aligned(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    left_shape, right_shape = aligned_shapes(tuple(left.shape), tuple(right.shape))
    return left.reshape(left_shape), right.reshape(right_shape)


def reduce(values: Tensor, sample_weight: Tensor | None, reduction: Reduction, kept: Tensor | None = None) -> Terms:
    """Weigh and combine one loss a sample. Only the samples that are `kept` count."""
    weights = kept
    if sample_weight is not None:
        values, sample_weight = aligned(values, sample_weight)
        kept = None if kept is None else kept.reshape(values.shape)
        values = values * sample_weight
        weights = None if kept is None else kept.expand(values.shape)
        if reduction == "mean_with_sample_weight":
            weights = sample_weight if kept is None else sample_weight * kept
    # Keras returns a scalar or an empty vector unreduced.
    if reduction is None or reduction == "none" or values.shape in ((), (0,)):
        return Terms(values, "none", weights if values.ndim else None)
    return Terms(values, "sum" if reduction == "sum" else "mean", weights, empty_mean=0)


def average(elements: Tensor, sample_weight: Tensor | None, reduction: Reduction, axis: int = -1) -> Terms:
    """Each sample's loss is the mean of its elements."""
    if elements.ndim == 1 and sample_weight is None:
        # Keras sees one sample, but the totals have to add up over its elements.
        return Terms(elements.mean(), "none", torch.ones_like(elements), summands=elements)
    return reduce(elements.mean(axis), sample_weight, reduction)
