"""Keras's binary cross-entropies."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.frameworks.arguments import FOCAL_SYMBOLS, FromLogits
from lossd.frameworks.arithmetic import sigmoid_cross_entropy, weight_by_label
from lossd.frameworks.declaration import ArgumentMapping, Derived, Fixed
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import (
    DEFAULT_REDUCTION,
    MEAN_FIRST,
    BinaryScores,
    Reduction,
    aligned,
    average,
    clipped,
    mapping,
)
from lossd.frameworks.keras.probabilities import ARGUMENT_ORDER, CLIPPED, DENSE_EXAMPLE, SATURATES, smoothed
from lossd.frameworks.keras.shapes import signature
from lossd.frameworks.quirks import zero_times_infinity
from lossd.spec import Gamma, SampleWeight, Smoothing, TargetProbabilities, Terms, elementwise_cost


def _binary_focal_mapping(y_pred: str | Derived, from_logits: bool) -> ArgumentMapping:
    return mapping(
        "sigmoid_focal_loss",
        y_true="targets",
        y_pred=y_pred,
        from_logits=Fixed(from_logits),
        apply_class_balancing=Derived("alpha", "", lambda call: call.alpha >= 0),
        alpha=Derived(
            "alpha",
            "",
            lambda call: 0.25 if call.alpha < 0 else call.alpha,
            lambda call: call.alpha if call.apply_class_balancing else -1.0,
        ),
        accounts_for=["apply_class_balancing"],
    )


def _binary_cross_entropy(y_true: Tensor, probabilities: Tensor) -> Tensor:
    probabilities = clipped(probabilities)
    return -(y_true * probabilities.log() + (1 - y_true) * (1 - probabilities).log())


@keras.loss(
    r"-\operatorname{mean}_c (y \log p + (1 - y) \log (1 - p))",
    signature(broadcasts=False),
    DENSE_EXAMPLE,
    mapping("binary_cross_entropy", from_logits=Fixed(False)),
    mapping("binary_cross_entropy_with_logits", from_logits=Fixed(True)),
    ARGUMENT_ORDER,
    CLIPPED,
    zero_times_infinity("y_pred"),
    MEAN_FIRST,
)
def binary_crossentropy(
    y_true: TargetProbabilities,
    y_pred: BinaryScores,
    sample_weight: SampleWeight | None = None,
    *,
    from_logits: FromLogits = False,
    label_smoothing: Smoothing = 0.0,
    axis: Annotated[int, Field(description="The axis that is averaged over.")] = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Binary cross-entropy of probabilities or logits."""
    y_true, y_pred = aligned(smoothed(y_true, label_smoothing, 2), y_pred)
    values = sigmoid_cross_entropy(y_pred, y_true) if from_logits else _binary_cross_entropy(y_true, y_pred)
    return average(values, sample_weight, reduction, axis)


@keras.loss(
    r"-\operatorname{mean}_c \alpha_t (1 - p_t)^\gamma \log p_t",
    signature(broadcasts=False),
    DENSE_EXAMPLE,
    _binary_focal_mapping("inputs", True),
    _binary_focal_mapping(
        Derived("inputs", "as probabilities", lambda call: call.inputs.sigmoid(), lambda call: call.y_pred.logit()),
        False,
    ),
    ARGUMENT_ORDER,
    "alpha is unused unless apply_class_balancing=true.",
    SATURATES,
    MEAN_FIRST,
    symbols=FOCAL_SYMBOLS,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
)
def binary_focal_crossentropy(
    y_true: TargetProbabilities,
    y_pred: BinaryScores,
    sample_weight: SampleWeight | None = None,
    *,
    apply_class_balancing: Annotated[bool, Field(description="Weigh the two classes by alpha.")] = False,
    alpha: Annotated[float, Field(description="The weight of the positive class.")] = 0.25,
    gamma: Gamma = 2.0,
    from_logits: FromLogits = False,
    label_smoothing: Annotated[
        float, Field(description="The share of the target spread evenly over the classes.")
    ] = 0.0,
    axis: Annotated[int, Field(description="The axis that is averaged over.")] = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Binary cross-entropy, scaled down where the prediction is already good."""
    y_true, y_pred = aligned(smoothed(y_true, label_smoothing, 2), y_pred.sigmoid() if from_logits else y_pred)
    values = (1 - weight_by_label(y_true, y_pred)) ** gamma * _binary_cross_entropy(y_true, y_pred)
    return average(
        weight_by_label(y_true, alpha) * values if apply_class_balancing else values, sample_weight, reduction, axis
    )
