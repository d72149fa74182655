"""The shapes that Keras takes, after it has aligned the ranks of its inputs."""

import math
from collections.abc import Mapping

from lossd.frameworks.shapes import check_reducible, exact_signature, reduced_axes
from lossd.spec import Params
from lossd.spec.declaration import Signatures
from lossd.spec.shapes import Shape, broadcast_shape
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array


def signature(*, broadcasts: bool = True, averages: bool = True) -> Signatures:
    """For a loss whose y_true and y_pred have the same shape, and which reduces `axis`, by default the last."""

    def shapes(params: Params, given: Mapping[str, Shape]) -> str:
        truth, prediction = aligned_shapes(given["y_true"], given["y_pred"])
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
    """sample_weight's part of a signature, and whether the call can still be split by rows with that weight."""
    if "sample_weight" not in given:
        return "sample_weight: ", rows
    samples, weights = aligned_shapes(samples, given["sample_weight"])
    weighted = broadcast_shape({"y_pred": samples, "sample_weight": weights})
    if math.prod(weighted) > max(math.prod(samples), math.prod(weights)):
        message = f"sample_weight has shape {list(weights)}, which would pair every weight with every sample"
        raise InvalidError(message, "inputs.sample_weight", "shape")
    rows = rows and 0 < len(weighted) == len(samples) and weighted[0] == samples[0]
    by_row = rows and len(weights) == len(samples) and weights[0] == samples[0]
    separable = by_row or (rows and params["reduction"] != "mean_with_sample_weight")
    return f"sample_weight: {exact_signature(given['sample_weight'], rows=by_row)}", separable


def aligned_shapes(left: Shape, right: Shape) -> tuple[Shape, Shape]:
    """If the ranks differ by a trailing axis of size 1, Keras adds it to a vector, and otherwise drops it."""
    if len(left) == len(right) + 1 and left[-1] == 1:
        return (left, (*right, 1)) if len(right) == 1 else (left[:-1], right)
    if len(right) == len(left) + 1 and right[-1] == 1:
        return ((*left, 1), right) if len(left) == 1 else (left, right[:-1])
    return left, right


def check_reducible_axis(inputs: Mapping[str, Array], params: Params) -> None:
    """For losses that reduce y_true and y_pred separately: `axis` must be the same axis in both."""
    truth, prediction = aligned_shapes(inputs["y_true"].shape, inputs["y_pred"].shape)
    check_reducible(params["axis"], len(truth), len(prediction))
