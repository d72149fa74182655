"""Keras's losses against a distribution over the classes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from lossd.frameworks.arguments import Distribution, FromLogits, TargetDistribution
from lossd.frameworks.declaration import Fixed, Quirk
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import (
    DEFAULT_REDUCTION,
    WEIGHTED_MEAN,
    ClassScores,
    Reduction,
    aligned,
    clipped,
    mapping,
    reduce,
)
from lossd.frameworks.keras.probabilities import (
    ARGUMENT_ORDER,
    CLIPPED,
    DENSE_EXAMPLE,
    INFINITE_LOGIT,
    RESCALED,
    RESCALED_GRADIENT,
    SATURATES,
    Alpha,
    check_alpha,
    class_log_probabilities,
    class_probabilities,
    is_extreme,
    smoothed,
)
from lossd.frameworks.keras.shapes import signature
from lossd.frameworks.mappings import DENSE, classes_last, exponentiated, kl_target, softmax
from lossd.spec import Axis, Gamma, Params, SampleWeight, Smoothing, Terms
from lossd.spec.shapes import check_axis
from lossd_client.wire.dtypes import Array


def _check_alpha(inputs: Mapping[str, Array], params: Params) -> None:
    """Keras broadcasts alpha, so it runs along the last axis whatever `axis` is."""
    alpha, shape = params["alpha"], inputs["y_pred"].shape
    if not isinstance(alpha, list) or len(alpha) != 1:
        check_alpha(alpha, shape[-1] if shape else 1)


@keras.loss(
    r"-\sum_c y_c \log p_c",
    signature(broadcasts=False, averages=False),
    DENSE_EXAMPLE,
    mapping(
        "cross_entropy",
        precondition=DENSE,
        y_true=classes_last("target", "y_true"),
        y_pred=classes_last("input", "y_pred"),
        from_logits=Fixed(True),
        accounts_for=["axis"],
    ),
    mapping(
        "cross_entropy",
        y_true=classes_last("target", "y_true"),
        y_pred=classes_last("input", "y_pred", softmax, "as probabilities, "),
        from_logits=Fixed(False),
        accounts_for=["axis"],
    ),
    ARGUMENT_ORDER,
    RESCALED,
    RESCALED_GRADIENT,
    CLIPPED,
    INFINITE_LOGIT,
    WEIGHTED_MEAN,
)
def categorical_crossentropy(
    y_true: TargetDistribution,
    y_pred: ClassScores,
    sample_weight: SampleWeight | None = None,
    *,
    from_logits: FromLogits = False,
    label_smoothing: Smoothing = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Cross-entropy against one-hot or soft labels."""
    y_true, y_pred = aligned(y_true, y_pred)
    y_true = smoothed(y_true, label_smoothing, y_pred.shape[axis])
    return reduce(-(y_true * class_log_probabilities(y_pred, from_logits, axis)).sum(axis), sample_weight, reduction)


@keras.loss(
    r"-\sum_c \alpha_c (1 - p_c)^\gamma y_c \log p_c",
    signature(averages=False),
    DENSE_EXAMPLE,
    ARGUMENT_ORDER,
    SATURATES,
    WEIGHTED_MEAN,
    check=_check_alpha,
)
def categorical_focal_crossentropy(
    y_true: TargetDistribution,
    y_pred: ClassScores,
    sample_weight: SampleWeight | None = None,
    *,
    alpha: Alpha = 0.25,
    gamma: Gamma = 2.0,
    from_logits: FromLogits = False,
    label_smoothing: Annotated[
        float, Field(description="The share of the target spread evenly over the classes.")
    ] = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Cross-entropy against one-hot or soft labels, scaled down where the prediction is already good."""
    y_true, y_pred = aligned(y_true, y_pred)
    axis = check_axis("axis", axis, y_pred.ndim)
    probabilities = class_probabilities(y_pred, from_logits, axis)
    focus = (1 - probabilities) ** gamma * y_pred.new_tensor(alpha)
    values = -(focus * smoothed(y_true, label_smoothing, y_pred.shape[axis]) * probabilities.log()).sum(axis)
    return reduce(values, sample_weight, reduction)


@keras.loss(
    r"\sum_c y_c \log (y_c / p_c)",
    signature(averages=False),
    DENSE_EXAMPLE,
    mapping(
        "kl_div",
        y_pred=exponentiated("input", "y_pred"),
        y_true=kl_target("y_true"),
        accounts_for=["log_target"],
    ),
    Quirk(
        "Both inputs are probabilities, clipped to [1e-7, 1].",
        lambda call: is_extreme(call.y_true) or is_extreme(call.y_pred),
    ),
    Quirk(
        "The last axis is summed first, so the mean is over samples, not elements.",
        lambda call: call.reduction != "sum",
    ),
    name="KLDivergence",
)
def kl_divergence(
    y_true: TargetDistribution,
    y_pred: Distribution,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Kullback-Leibler divergence between two sets of probabilities."""
    y_true, y_pred = (clipped(values, 1) for values in aligned(y_true, y_pred))
    return reduce((y_true * (y_true / y_pred).log()).sum(-1), sample_weight, reduction)
