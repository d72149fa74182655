"""What Keras does around every loss: it aligns ranks, reduces an axis, weighs the samples and reduces those."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks.arguments import logits_or_probabilities
from lossd.frameworks.arithmetic import at_least, at_most
from lossd.frameworks.declaration import ArgumentMapping, Derived, Quirk
from lossd.frameworks.shapes import check_reducible, exact_signature, reduced_axes
from lossd.spec import Params, Terms
from lossd.spec.shapes import Shape, broadcast_shape
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

EPSILON = 1e-7
DEFAULT_REDUCTION: Literal["sum_over_batch_size"] = "sum_over_batch_size"

Reduction: TypeAlias = Annotated[
    Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"] | None,
    Field(description="How the samples' losses are combined. mean is sum_over_batch_size, and null is none."),
]
ClassScores = Annotated[Tensor, logits_or_probabilities("from_logits", default=False)]
BinaryScores = Annotated[Tensor, logits_or_probabilities("from_logits", default=False, binary=True)]
Signature: TypeAlias = Callable[[Params, Mapping[str, Shape]], str]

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
    """`ArgumentMapping`, with what all of Keras's losses rename."""
    renamed: dict[str, Any] = {"y_true": "target", "y_pred": "input", "reduction": REDUCTION}
    return ArgumentMapping(plain, **renamed | options)


def clipped(probabilities: Tensor, highest: float = 1 - EPSILON) -> Tensor:
    return at_most(at_least(probabilities, EPSILON), highest)


def aligned(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    left_shape, right_shape = _aligned_shapes(tuple(left.shape), tuple(right.shape))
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
    # Keras hands back a lone number, or an empty vector, whatever the reduction.
    if reduction is None or reduction == "none" or values.shape in ((), (0,)):
        return Terms(values, "none", weights if values.ndim else None)
    return Terms(values, "sum" if reduction == "sum" else "mean", weights, empty_mean=0)


def average(elements: Tensor, sample_weight: Tensor | None, reduction: Reduction, axis: int = -1) -> Terms:
    """Each sample's loss is the mean of its elements."""
    if elements.ndim == 1 and sample_weight is None:
        # Keras sees one sample, but the totals have to add up over its elements.
        return Terms(elements.mean(), "none", torch.ones_like(elements), summands=elements)
    return reduce(elements.mean(axis), sample_weight, reduction)


def signature(*, broadcasts: bool = True, averages: bool = True) -> Signature:
    """For a loss whose y_true and y_pred are alike, and which reduces `axis`, or else the last."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        truth, prediction = _aligned_shapes(given["y_true"], given["y_pred"])
        as_given = (truth, prediction) == (given["y_true"], given["y_pred"])
        if truth != prediction and not (broadcasts and as_given):
            message = f"y_true has shape {list(given['y_true'])}, but y_pred has shape {list(given['y_pred'])}"
            raise InvalidError(message, "inputs.y_true", "shape")
        common = broadcast_shape({"y_pred": prediction, "y_true": truth})
        if not common:
            raise InvalidError("y_pred is a single number, but needs at least one axis", "inputs.y_pred", "shape")
        axes = reduced_axes(params.get("axis", -1), len(common))
        if averages and len(common) == 1 and "sample_weight" not in given:
            axes = []
        samples = tuple(size for axis, size in enumerate(common) if axis not in axes)
        weight, rows = weight_signature(samples, 0 not in axes, params, given)
        if truth != prediction:
            result = exact_signature(common, axes, rows=rows)
            return f"y_pred: & {result}, y_true: & {result}, {weight}"
        return ", ".join(
            [*(f"{name}: {exact_signature(given[name], axes, rows=rows)}" for name in ("y_pred", "y_true")), weight]
        )

    return shapes


def weight_signature(samples: Shape, rows: bool, params: Params, given: Mapping[str, Shape]) -> tuple[str, bool]:
    """sample_weight's part of a signature, and whether the rows can still be told apart once it is broadcast."""
    if "sample_weight" not in given:
        return "sample_weight: ", rows
    samples, weights = _aligned_shapes(samples, given["sample_weight"])
    weighted = broadcast_shape({"y_pred": samples, "sample_weight": weights})
    if math.prod(weighted) > max(math.prod(samples), math.prod(weights)):
        message = f"sample_weight has shape {list(weights)}, which would pair every weight with every sample"
        raise InvalidError(message, "inputs.sample_weight", "shape")
    rows = rows and 0 < len(weighted) == len(samples) and weighted[0] == samples[0]
    by_row = rows and len(weights) == len(samples) and weights[0] == samples[0]
    separable = by_row or (rows and params["reduction"] != "mean_with_sample_weight")
    return f"sample_weight: {exact_signature(given['sample_weight'], rows=by_row)}", separable


def _aligned_shapes(left: Shape, right: Shape) -> tuple[Shape, Shape]:
    """Where one shape has just a trailing 1 more, a vector gains that axis, and otherwise the longer loses it."""
    if len(left) == len(right) + 1 and left[-1] == 1:
        return (left, (*right, 1)) if len(right) == 1 else (left[:-1], right)
    if len(right) == len(left) + 1 and right[-1] == 1:
        return ((*left, 1), right) if len(left) == 1 else (left, right[:-1])
    return left, right


def check_reducible_axis(inputs: Mapping[str, Array], params: Params) -> None:
    """For losses that reduce each input on its own, where an axis would otherwise mean two things."""
    truth, prediction = _aligned_shapes(inputs["y_true"].shape, inputs["y_pred"].shape)
    check_reducible(params["axis"], len(truth), len(prediction))
