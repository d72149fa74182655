"""Inputs that are legal, but usually a mistake. Each check reads a bounded sample, so it costs the same at any size."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from lossd_client.wire.dtypes import Array

_SAMPLE_ROWS = 4
_LONG_ROW, _LONGEST_ROW = 4096, 1 << 18  # from the first on one row is read, and past the second none
_SAMPLE_ELEMENTS = 16
_TOLERANCE = 0.02  # loose enough for bfloat16, and for probabilities printed to two places


class InputWarning(NamedTuple):
    """One entry of a reply's `warnings`."""

    code: str
    message: str


# Takes an input's name, its values and the index of its class axis, if it has one.
WarningCheck: TypeAlias = Callable[[str, Array, int | None], InputWarning | None]


def probabilities_as_logits(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    if class_axis is None or not values.size or min(values.flat[:8].tolist()) < 0 or values.shape[class_axis] < 2:
        return None
    rows = _sample(values, class_axis)
    if (rows >= 0).all() and _sum_to_one(rows).all():
        return InputWarning(
            "logits_sum_to_one", f"{name} sums to 1 over the classes, like probabilities, but logits are due"
        )
    return None


def probabilities_as_binary_logits(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    if values.size < _SAMPLE_ELEMENTS or not 0 <= float(values.flat[0]) <= 1:
        return None
    sample = values.flat[:: values.size // _SAMPLE_ELEMENTS].astype(np.float64)
    if 0 <= sample.min() < sample.max() <= 1:
        return InputWarning(
            "logits_in_unit_interval", f"{name} lies between 0 and 1, like probabilities, but logits are due"
        )
    return None


def unnormalised_log_probabilities(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    with np.errstate(all="ignore"):
        if _normalised(values, class_axis, np.exp):
            return None
    message = f"exp({name}) does not sum to 1 over the classes, but log-probabilities are due; apply log_softmax"
    return InputWarning("not_normalised", message)


def positive_log_probabilities(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    if (values.flat[:_SAMPLE_ELEMENTS].astype(np.float64) > _TOLERANCE).any():
        return InputWarning("positive_log_probability", f"{name} has values above 0, but log-probabilities are due")
    return None


def unnormalised_probabilities(name: str, values: Array, class_axis: int | None) -> InputWarning | None:
    if _normalised(values, class_axis, np.positive):
        return None
    return InputWarning("not_normalised", f"{name} does not sum to 1 over the classes")


def labels_from_one(name: str, count: int, lowest: int, classes: int) -> InputWarning | None:
    """Speaks when `count` evenly drawn labels would miss class 0 less than once in a hundred times."""
    if lowest == 1 and classes > 2 and (1 - 1 / classes) ** count < 0.01:
        return InputWarning(
            "labels_start_at_one", f"{name} has no 0 among {count} labels; class ids start at 0, not at 1"
        )
    return None


def _normalised(values: Array, class_axis: int | None, to_probabilities: np.ufunc) -> bool:
    """With no class axis declared, any axis may be the one."""
    if not values.size or not values.ndim:
        return True
    axes = sorted(range(values.ndim), key=values.shape.__getitem__) if class_axis is None else [class_axis]
    return any(
        values.shape[axis] > _LONGEST_ROW or _sum_to_one(to_probabilities(_sample(values, axis))).all() for axis in axes
    )


def _sample(values: Array, class_axis: int) -> Array:
    rows = np.moveaxis(values, class_axis, -1)
    while rows.ndim > 2:
        rows = rows[0]
    with np.errstate(over="ignore"):
        return np.atleast_2d(rows)[: _SAMPLE_ROWS if rows.shape[-1] < _LONG_ROW else 1].astype(np.float32)


def _sum_to_one(rows: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(rows.sum(-1) - 1) <= _TOLERANCE)
