"""Keras's cross-entropies and its KL divergence."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.blocks import (
    LogitsOrProbabilities,
    UncheckedClassIds,
    by_label,
    has_classes,
    one_hot,
    pattern,
    pick,
    sigmoid_cross_entropy,
    zero_times_infinity,
)
from lossd.frameworks.conversions import (
    DENSE,
    SPARSE,
    class_target,
    classes_last,
    exponentiated,
    kl_target,
    softmax,
)
from lossd.frameworks.declaration import Arguments, Fixed, Like, Made, Quirk
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import (
    DEFAULT,
    EPSILON,
    MEAN_FIRST,
    WEIGHTED_MEAN,
    Reduction,
    SampleWeight,
    aligned,
    average,
    clipped,
    like,
    reduce,
    signature,
    weight_signature,
)
from lossd.spec import Axis, Option, Params, Probabilities, Smoothing, TargetProbabilities, Terms
from lossd.spec.shapes import Shape, check_axis
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_Alpha = Annotated[float | list[float], Field(description="One weight, or one for each class.")]
_IgnoreClass = Annotated[int | None, Field(description="The label of samples that do not count."), Option.IGNORE_INDEX]

_DENSE = (examples.SOFT_TARGETS, examples.PROBABILITIES)
_SPARSE = (examples.CLASS_IDS, examples.PROBABILITIES)
_IDS = class_target("y_true", "y_pred")
_CLASS_WEIGHT = Made(
    "weight",
    "picked by target",
    lambda call: None if call.weight is None else call.weight[call.target * (call.target != call.ignore_index)],
)


def _is_extreme(probabilities: Tensor) -> bool:
    return bool(((probabilities <= EPSILON) | (probabilities >= 1 - EPSILON)).any())


def _takes_probabilities(call: Arguments) -> bool:
    return not call.from_logits


_ARGUMENTS = "The truth comes first, and y_pred holds probabilities unless from_logits=true."
_CLIPPED = Quirk(
    "Probabilities are clipped to [1e-7, 1 - 1e-7], so a loss is at most 16.118 and has no gradient there.",
    lambda call: _takes_probabilities(call) and _is_extreme(call.y_pred),
)
_RESCALED = Quirk(
    "Probabilities are first rescaled to sum to 1.",
    lambda call: _takes_probabilities(call) and ((call.y_pred.sum(call.axis) - 1).abs() > 1e-6).any(),
)
_RESCALED_GRADIENT = Quirk(
    "The gradient by probabilities passes through their rescaling.", _takes_probabilities, gradient_only=True
)
_MASKED = Quirk(
    "A logit of -Infinity gives NaN, also where its class is not the true one.", lambda call: call.y_pred.isinf().any()
)
_SATURATES = Quirk(
    "Logits too are turned into probabilities and clipped to [1e-7, 1 - 1e-7], so the loss saturates.",
    lambda call: (call.y_pred.abs() > 8).any() if call.from_logits else _is_extreme(call.y_pred),
)


def _like_binary_focal(y_pred: str | Made, from_logits: bool) -> Like:
    return like(
        "sigmoid_focal_loss",
        y_true="targets",
        y_pred=y_pred,
        from_logits=Fixed(from_logits),
        apply_class_balancing=Made("alpha", "", lambda call: call.alpha >= 0),
        alpha=Made(
            "alpha",
            "",
            lambda call: 0.25 if call.alpha < 0 else call.alpha,
            lambda call: call.alpha if call.apply_class_balancing else -1.0,
        ),
        absorbs=["apply_class_balancing"],
    )


def _class_alphas(call: Arguments) -> object:
    """kornia gives class 0 the complement of alpha."""
    weights = call.pred.new_ones(call.pred.shape[1]) if call.weight is None else call.weight
    if call.alpha is not None:
        weights = torch.cat([weights[:1] * (1 - call.alpha), weights[1:] * call.alpha])
    return weights.tolist()


def _like_sparse_focal(y_pred: Made, from_logits: bool) -> Like:
    return like(
        "focal_loss",
        y_true=_IDS,
        y_pred=y_pred,
        from_logits=Fixed(from_logits),
        alpha=Made(
            "weight",
            "",
            _class_alphas,
            lambda call: call.y_pred.new_tensor(call.alpha).expand(call.y_pred.shape[call.axis]),
        ),
        ignore_class="ignore_index",
        absorbs=["axis", "alpha"],
    )


def _probabilities(y_pred: Tensor, from_logits: bool, axis: int) -> Tensor:
    y_pred = y_pred.softmax(axis) if from_logits else y_pred
    return clipped(y_pred / y_pred.sum(axis, keepdim=True))


def _log_probabilities(y_pred: Tensor, from_logits: bool, axis: int) -> Tensor:
    return y_pred.log_softmax(axis) if from_logits else _probabilities(y_pred, False, axis).log()


def _smoothed(y_true: Tensor, smoothing: float, classes: int) -> Tensor:
    return y_true * (1 - smoothing) + smoothing / max(classes, 1) if smoothing else y_true


def _binary_cross_entropy(y_true: Tensor, probabilities: Tensor) -> Tensor:
    probabilities = clipped(probabilities)
    return -(y_true * probabilities.log() + (1 - y_true) * (1 - probabilities).log())


def _sparse_shapes(params: Params, given: Mapping[str, Shape]) -> list[str]:
    prediction = given["y_pred"]
    axis = check_axis("axis", params["axis"], len(prediction))
    samples = prediction[:axis] + prediction[axis + 1 :]
    weight, rows = weight_signature(samples, axis != 0, params, given)
    scores = pattern(prediction, [axis], rows=rows)
    return [f"y_pred: {scores}, y_true: {scores.replace('C', size)}, {weight}" for size in ("", "1")]


def _sparse_labels(y_true: Tensor, y_pred: Tensor, axis: int, ignored: int | None) -> tuple[Tensor, Tensor | None]:
    ids = y_true.squeeze(axis) if y_true.ndim == y_pred.ndim else y_true
    return ids, None if ignored is None else ids != ignored


def _check_alpha(inputs: Mapping[str, Array], params: Params) -> None:
    alpha, shape = params["alpha"], inputs["y_pred"].shape
    sparse = "ignore_class" in params
    # The dense loss broadcasts alpha, so there it runs along the last axis whatever `axis` is.
    classes = shape[params["axis"] if sparse else -1] if shape else 1
    if isinstance(alpha, list) and len(alpha) != classes and (sparse or len(alpha) != 1):
        raise InvalidError(f"alpha has {len(alpha)} weights, but there are {classes} classes", "params.alpha", "param")
    if sparse:
        has_classes("y_pred", classes)


@keras.loss(
    r"-\sum_c y_c \log p_c",
    signature(broadcasts=False, averages=False),
    _DENSE,
    like(
        "cross_entropy",
        needs=DENSE,
        y_true=classes_last("target", "y_true"),
        y_pred=classes_last("input", "y_pred"),
        from_logits=Fixed(True),
        absorbs=["axis"],
    ),
    like(
        "cross_entropy",
        y_true=classes_last("target", "y_true"),
        y_pred=classes_last("input", "y_pred", softmax, "as probabilities, "),
        from_logits=Fixed(False),
        absorbs=["axis"],
    ),
    _ARGUMENTS,
    _RESCALED,
    _RESCALED_GRADIENT,
    _CLIPPED,
    _MASKED,
    WEIGHTED_MEAN,
)
def categorical_crossentropy(
    y_true: TargetProbabilities,
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    from_logits: bool = False,
    label_smoothing: Smoothing = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Cross-entropy against one-hot or soft labels."""
    y_true, y_pred = aligned(y_true, y_pred)
    y_true = _smoothed(y_true, label_smoothing, y_pred.shape[axis])
    return reduce(-(y_true * _log_probabilities(y_pred, from_logits, axis)).sum(axis), sample_weight, reduction)


def _check_last_axis(inputs: Mapping[str, Array], params: Params) -> None:
    if params["axis"] not in (-1, inputs["y_pred"].ndim - 1):
        raise InvalidError("Keras on jax takes sparse labels only with the classes last", "params.axis", "param")


@keras.loss(
    r"-\log p_y",
    _sparse_shapes,
    _SPARSE,
    like(
        "cross_entropy",
        needs=SPARSE,
        y_true=_IDS,
        y_pred=classes_last("input", "y_pred"),
        sample_weight=_CLASS_WEIGHT,
        ignore_class="ignore_index",
        from_logits=Fixed(True),
        absorbs=["axis"],
    ),
    like(
        "cross_entropy",
        y_true=_IDS,
        y_pred=classes_last("input", "y_pred", softmax, "as probabilities, "),
        ignore_class="ignore_index",
        from_logits=Fixed(False),
        absorbs=["axis"],
    ),
    like(
        "nll_loss",
        y_pred=classes_last("input", "y_pred", torch.exp, "exponentiated, "),
        sample_weight=_CLASS_WEIGHT,
        ignore_class="ignore_index",
        from_logits=Fixed(False),
        absorbs=["axis"],
    ),
    _ARGUMENTS,
    _RESCALED,
    _RESCALED_GRADIENT,
    _CLIPPED,
    _MASKED,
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
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    from_logits: bool = False,
    ignore_class: _IgnoreClass = None,
    label_smoothing: Smoothing = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Cross-entropy against class ids."""
    ids, kept = _sparse_labels(y_true, y_pred, axis, ignore_class)
    logs = _log_probabilities(y_pred if kept is None else y_pred.where(kept[..., None], 1), from_logits, -1)
    values = -(one_hot(ids, logs.shape[-1], logs) * logs).sum(-1)
    if label_smoothing:
        values = (1 - label_smoothing) * values - label_smoothing * logs.mean(-1)
    return reduce(values if kept is None else values.where(kept, 0), sample_weight, reduction, kept)


@keras.loss(
    r"-\sum_c \alpha_c (1 - p_c)^\gamma y_c \log p_c",
    signature(averages=False),
    _DENSE,
    _ARGUMENTS,
    _SATURATES,
    WEIGHTED_MEAN,
    check=_check_alpha,
)
def categorical_focal_crossentropy(
    y_true: TargetProbabilities,
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    alpha: _Alpha = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Cross-entropy against one-hot or soft labels, scaled down where the prediction is already good."""
    y_true, y_pred = aligned(y_true, y_pred)
    axis = check_axis("axis", axis, y_pred.ndim)
    probabilities = _probabilities(y_pred, from_logits, axis)
    focus = (1 - probabilities) ** gamma * y_pred.new_tensor(alpha)
    values = -(focus * _smoothed(y_true, label_smoothing, y_pred.shape[axis]) * probabilities.log()).sum(axis)
    return reduce(values, sample_weight, reduction)


@keras.loss(
    r"-\alpha_y (1 - p_y)^\gamma \log p_y",
    _sparse_shapes,
    _SPARSE,
    _like_sparse_focal(classes_last("pred", "y_pred"), True),
    _like_sparse_focal(classes_last("pred", "y_pred", softmax, "as probabilities, "), False),
    Quirk(
        "There is one loss a sample, and the mean is over those, not over every class of every sample.",
        lambda call: call.reduction != "sum",
    ),
    _ARGUMENTS,
    _SATURATES,
    WEIGHTED_MEAN,
    "A label that is out of range gives NaN.",
    check=_check_alpha,
)
def sparse_categorical_focal_crossentropy(
    y_true: UncheckedClassIds,
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    alpha: _Alpha = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    ignore_class: _IgnoreClass = None,
    axis: Axis = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Cross-entropy against class ids, scaled down where the prediction is already good."""
    ids, kept = _sparse_labels(y_true, y_pred, axis, ignore_class)
    known = (ids >= 0) & (ids < y_pred.shape[axis])
    true_class = pick(_probabilities(y_pred, from_logits, axis), ids * known, axis)
    weight = y_pred.new_tensor(alpha)[ids * known] if isinstance(alpha, list) else alpha
    values = (-weight * (1 - true_class) ** gamma * true_class.log()).where(known, torch.nan)
    return reduce(values if kept is None else values.where(kept, 0), sample_weight, reduction, kept)


@keras.loss(
    r"-\operatorname{mean}_c (y \log p + (1 - y) \log (1 - p))",
    signature(broadcasts=False),
    _DENSE,
    like("binary_cross_entropy", from_logits=Fixed(False)),
    like("binary_cross_entropy_with_logits", from_logits=Fixed(True)),
    _ARGUMENTS,
    _CLIPPED,
    zero_times_infinity("y_pred"),
    MEAN_FIRST,
)
def binary_crossentropy(
    y_true: TargetProbabilities,
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    from_logits: bool = False,
    label_smoothing: Smoothing = 0.0,
    axis: int = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Binary cross-entropy of probabilities or logits."""
    y_true, y_pred = aligned(_smoothed(y_true, label_smoothing, 2), y_pred)
    values = sigmoid_cross_entropy(y_pred, y_true) if from_logits else _binary_cross_entropy(y_true, y_pred)
    return average(values, sample_weight, reduction, axis)


@keras.loss(
    r"-\operatorname{mean}_c \alpha_t (1 - p_t)^\gamma \log p_t",
    signature(broadcasts=False),
    _DENSE,
    _like_binary_focal("inputs", True),
    _like_binary_focal(
        Made("inputs", "as probabilities", lambda call: call.inputs.sigmoid(), lambda call: call.y_pred.logit()), False
    ),
    _ARGUMENTS,
    "alpha is unused unless apply_class_balancing=true.",
    _SATURATES,
    MEAN_FIRST,
)
def binary_focal_crossentropy(
    y_true: TargetProbabilities,
    y_pred: LogitsOrProbabilities,
    sample_weight: SampleWeight = None,
    *,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
    label_smoothing: float = 0.0,
    axis: int = -1,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Binary cross-entropy, scaled down where the prediction is already good."""
    y_true, y_pred = aligned(_smoothed(y_true, label_smoothing, 2), y_pred.sigmoid() if from_logits else y_pred)
    values = (1 - by_label(y_true, y_pred)) ** gamma * _binary_cross_entropy(y_true, y_pred)
    return average(
        by_label(y_true, alpha) * values if apply_class_balancing else values, sample_weight, reduction, axis
    )


@keras.loss(
    r"\sum_c y_c \log (y_c / p_c)",
    signature(averages=False),
    _DENSE,
    like(
        "kl_div",
        y_pred=exponentiated("input", "y_pred"),
        y_true=kl_target("y_true"),
        absorbs=["log_target"],
    ),
    Quirk(
        "Both inputs are probabilities, clipped to [1e-7, 1].",
        lambda call: _is_extreme(call.y_true) or _is_extreme(call.y_pred),
    ),
    Quirk(
        "The last axis is summed first, so the mean is over samples, not elements.",
        lambda call: call.reduction != "sum",
    ),
    name="KLDivergence",
)
def kl_divergence(
    y_true: TargetProbabilities,
    y_pred: Probabilities,
    sample_weight: SampleWeight = None,
    *,
    reduction: Reduction = DEFAULT,
) -> Terms:
    """Kullback-Leibler divergence between two sets of probabilities."""
    y_true, y_pred = (clipped(values, 1) for values in aligned(y_true, y_pred))
    return reduce((y_true * (y_true / y_pred).log()).sum(-1), sample_weight, reduction)
