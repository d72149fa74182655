"""Keras's losses on the overlap of regions."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import Axes
from lossd.frameworks.declaration import ArgumentMapping, Arguments, Derived, Precondition, Quirk
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import DEFAULT_REDUCTION, EPSILON, Reduction, aligned, mapping, reduce
from lossd.frameworks.keras.shapes import check_reducible_axis, signature
from lossd.frameworks.shapes import couples_rows, reduced_axes
from lossd.spec import Probabilities, SampleWeight, TargetProbabilities, Terms

_QUIRKS = (
    Quirk("1e-7 is added to the denominator, and nothing to the numerator."),
    "With no axis there is one score for the whole batch.",
)


def _reduce(values: Tensor, rank: int, axis: Axes, sample_weight: Tensor | None, reduction: Reduction) -> Terms:
    terms = reduce(values, sample_weight, reduction)
    terms.coupled = 0 in reduced_axes(axis, rank)  # also where the first axis was counted from the end
    return terms


def _mapping(plain: str) -> ArgumentMapping:
    def regions(source: str, name: str) -> Derived:
        def to_plain(call: Arguments) -> Tensor:
            """One row of one channel for each score."""
            values: Tensor = vars(call)[name]
            axes = reduced_axes(call.axis, values.ndim)
            return values.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))[None].flatten(0, -2)[:, None]

        return Derived(source, "", lambda call: vars(call)[source], to_plain)

    return mapping(
        plain,
        precondition=Precondition("an axis after the classes", lambda call: call.input.ndim > 2),
        y_true=regions("target", "y_true"),
        y_pred=regions("input", "y_pred"),
        axis=Derived("batch", "", lambda call: [0] * call.batch + list(range(2, call.input.ndim))),
        accounts_for=["axis", "smooth_nr", "smooth_dr"],
    )


@keras.loss(
    r"1 - \frac{2 \sum x y}{\sum x + \sum y + 10^{-7}}",
    signature(averages=False),
    (examples.SOFT_TARGETS, examples.PROBABILITIES),
    _mapping("dice_loss"),
    *_QUIRKS,
    check=check_reducible_axis,
    coupled=couples_rows,
)
def dice(
    y_true: TargetProbabilities,
    y_pred: Probabilities,
    sample_weight: SampleWeight | None = None,
    *,
    axis: Axes = None,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """One minus the Dice overlap."""
    y_true, y_pred = aligned(y_true, y_pred)
    overlap = 2 * (y_true * y_pred).sum(axis) / (y_true.sum(axis) + y_pred.sum(axis) + EPSILON)
    return _reduce(1 - overlap, max(y_true.ndim, y_pred.ndim), axis, sample_weight, reduction)


@keras.loss(
    r"1 - \frac{TP}{TP + \alpha FP + \beta FN + 10^{-7}}",
    signature(averages=False),
    (examples.SOFT_TARGETS, examples.PROBABILITIES),
    _mapping("tversky_loss"),
    *_QUIRKS,
    coupled=couples_rows,
    symbols={"TP": "the true positives", "FP": "the false positives", "FN": "the false negatives"},
)
def tversky(
    y_true: TargetProbabilities,
    y_pred: Probabilities,
    sample_weight: SampleWeight | None = None,
    *,
    alpha: Annotated[float, Field(description="The weight of false positives.")] = 0.5,
    beta: Annotated[float, Field(description="The weight of false negatives.")] = 0.5,
    axis: Axes = None,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """One minus the Tversky index: Dice with its own weight on false positives and on false negatives."""
    y_true, y_pred = aligned(y_true, y_pred)
    hits = (y_true * y_pred).sum(axis)
    mistakes = ((1 - y_true) * y_pred).sum(axis) * alpha + (y_true * (1 - y_pred)).sum(axis) * beta
    return _reduce(
        1 - hits / (hits + mistakes + EPSILON), max(y_true.ndim, y_pred.ndim), axis, sample_weight, reduction
    )
