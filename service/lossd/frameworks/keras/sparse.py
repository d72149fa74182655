"""Keras's cross-entropies against class ids."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import FromLogits, UncheckedClassIds
from lossd.frameworks.arithmetic import one_hot
from lossd.frameworks.declaration import ArgumentMapping, Arguments, Derived, Fixed, Quirk
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import DEFAULT_REDUCTION, WEIGHTED_MEAN, ClassScores, Reduction, mapping, reduce
from lossd.frameworks.keras.probabilities import (
    ARGUMENT_ORDER,
    CLIPPED,
    INFINITE_LOGIT,
    RESCALED,
    RESCALED_GRADIENT,
    SATURATES,
    Alpha,
    check_alpha,
    class_log_probabilities,
    class_probabilities,
)
from lossd.frameworks.keras.shapes import weight_signature
from lossd.frameworks.mappings import SPARSE, class_target, classes_last, softmax
from lossd.frameworks.shapes import check_has_classes, exact_signature
from lossd.numerics.indexing import pick
from lossd.spec import Axis, Gamma, Option, Params, SampleWeight, Smoothing, Terms
from lossd.spec.shapes import Shape, check_axis
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_IgnoreClass = Annotated[int | None, Field(description="The label of samples that do not count."), Option.IGNORE_INDEX]
_SPARSE = (examples.CLASS_IDS, examples.PROBABILITIES)
_IDS = class_target("y_true", "y_pred")
_CLASS_WEIGHT = Derived(
    "weight",
    "picked by target",
    lambda call: None if call.weight is None else call.weight[call.target * (call.target != call.ignore_index)],
)


def _class_alphas(call: Arguments) -> object:
    """The plain focal loss weighs class 0 by 1 - alpha, and the others by alpha."""
    weights = call.pred.new_ones(call.pred.shape[1]) if call.weight is None else call.weight
    if call.alpha is not None:
        weights = torch.cat([weights[:1] * (1 - call.alpha), weights[1:] * call.alpha])
    return weights.tolist()


def _sparse_focal_mapping(y_pred: Derived, from_logits: bool) -> ArgumentMapping:
    return mapping(
        "focal_loss",
        y_true=_IDS,
        y_pred=y_pred,
        from_logits=Fixed(from_logits),
        alpha=Derived(
            "weight",
            "",
            _class_alphas,
            lambda call: call.y_pred.new_tensor(call.alpha).expand(call.y_pred.shape[call.axis]),
        ),
        ignore_class="ignore_index",
        accounts_for=["axis", "alpha"],
    )


def _sparse_shapes(params: Params, given: Mapping[str, Shape]) -> list[str]:
    prediction = given["y_pred"]
    axis = check_axis("axis", params["axis"], len(prediction))
    samples = prediction[:axis] + prediction[axis + 1 :]
    weight, rows = weight_signature(samples, axis != 0, params, given)
    scores = exact_signature(prediction, [axis], rows=rows)
    return [f"y_pred: {scores}, y_true: {scores.replace('C', size)}, {weight}" for size in ("", "1")]


def _sparse_labels(y_true: Tensor, y_pred: Tensor, axis: int, ignored: int | None) -> tuple[Tensor, Tensor | None]:
    ids = y_true.squeeze(axis) if y_true.ndim == y_pred.ndim else y_true
    return ids, None if ignored is None else ids != ignored


def _check_alpha(inputs: Mapping[str, Array], params: Params) -> None:
    classes = inputs["y_pred"].shape[params["axis"]]
    check_alpha(params["alpha"], classes)
    check_has_classes("y_pred", classes)


def _check_last_axis(inputs: Mapping[str, Array], params: Params) -> None:
    if params["axis"] not in (-1, inputs["y_pred"].ndim - 1):
        raise InvalidError("Keras on jax takes sparse labels only with the classes last", "params.axis", "param")


@keras.loss(
    r"-\log p_y",
    _sparse_shapes,
    _SPARSE,
    mapping(
        "cross_entropy",
        precondition=SPARSE,
        y_true=_IDS,
        y_pred=classes_last("input", "y_pred"),
        sample_weight=_CLASS_WEIGHT,
        ignore_class="ignore_index",
        from_logits=Fixed(True),
        accounts_for=["axis"],
    ),
    mapping(
        "cross_entropy",
        y_true=_IDS,
        y_pred=classes_last("input", "y_pred", softmax, "as probabilities, "),
        ignore_class="ignore_index",
        from_logits=Fixed(False),
        accounts_for=["axis"],
    ),
    mapping(
        "nll_loss",
        y_pred=classes_last("input", "y_pred", torch.exp, "exponentiated, "),
        sample_weight=_CLASS_WEIGHT,
        ignore_class="ignore_index",
        from_logits=Fixed(False),
        accounts_for=["axis"],
    ),
    ARGUMENT_ORDER,
    RESCALED,
    RESCALED_GRADIENT,
    CLIPPED,
    INFINITE_LOGIT,
    WEIGHTED_MEAN,
    Quirk(
        "There are no class weights: a sample's weight also scales its smoothing term.",
        lambda call: call.sample_weight is not None and call.label_smoothing,
    ),
    Quirk(
        "A mean over only ignored samples is 0.",
        lambda call: call.ignore_class is not None and (call.y_true == call.ignore_class).all(),
    ),
    "A label that is out of range costs 0.",
    check=_check_last_axis,
)
def sparse_categorical_crossentropy(
    y_true: UncheckedClassIds,
    y_pred: ClassScores,
    sample_weight: SampleWeight | None = None,
    *,
    from_logits: FromLogits = False,
    ignore_class: _IgnoreClass = None,
    label_smoothing: Smoothing = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Cross-entropy against class ids."""
    ids, kept = _sparse_labels(y_true, y_pred, axis, ignore_class)
    logs = class_log_probabilities(y_pred if kept is None else y_pred.where(kept[..., None], 1), from_logits, -1)
    values = -(one_hot(ids, logs.shape[-1], logs) * logs).sum(-1)
    if label_smoothing:
        values = (1 - label_smoothing) * values - label_smoothing * logs.mean(-1)
    return reduce(values if kept is None else values.where(kept, 0), sample_weight, reduction, kept)


@keras.loss(
    r"-\alpha_y (1 - p_y)^\gamma \log p_y",
    _sparse_shapes,
    _SPARSE,
    _sparse_focal_mapping(classes_last("pred", "y_pred"), True),
    _sparse_focal_mapping(classes_last("pred", "y_pred", softmax, "as probabilities, "), False),
    Quirk(
        "There is one loss a sample, and the mean is over those, not over every class of every sample.",
        lambda call: call.reduction != "sum",
    ),
    ARGUMENT_ORDER,
    SATURATES,
    WEIGHTED_MEAN,
    "A label that is out of range gives NaN.",
    check=_check_alpha,
)
def sparse_categorical_focal_crossentropy(
    y_true: UncheckedClassIds,
    y_pred: ClassScores,
    sample_weight: SampleWeight | None = None,
    *,
    alpha: Alpha = 0.25,
    gamma: Gamma = 2.0,
    from_logits: FromLogits = False,
    ignore_class: _IgnoreClass = None,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Cross-entropy against class ids, scaled down where the prediction is already good."""
    ids, kept = _sparse_labels(y_true, y_pred, axis, ignore_class)
    known = (ids >= 0) & (ids < y_pred.shape[axis])
    true_class = pick(class_probabilities(y_pred, from_logits, axis), ids * known, axis)
    weight = y_pred.new_tensor(alpha)[ids * known] if isinstance(alpha, list) else alpha
    values = (-weight * (1 - true_class) ** gamma * true_class.log()).where(known, torch.nan)
    return reduce(values if kept is None else values.where(kept, 0), sample_weight, reduction, kept)
