"""optax's losses on logits and scores."""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from lossd.frameworks import examples
from lossd.frameworks.arguments import FOCAL_SYMBOLS, Axes, SignTargets, TargetDistribution, UncheckedClassIds
from lossd.frameworks.arithmetic import at_least, sigmoid_cross_entropy, softplus, weight_by_label
from lossd.frameworks.declaration import ArgumentMapping, Derived, Quirk
from lossd.frameworks.mappings import DENSE, SPARSE, classes_last, hinge_mapping, kl_target
from lossd.frameworks.optax import optax
from lossd.frameworks.quirks import half_slope_at_margin, zero_times_infinity
from lossd.frameworks.shapes import check_has_classes, couples_rows, exact_signature, reduced_axes, reduction_signature
from lossd.numerics.indexing import pick
from lossd.spec import (
    BinaryLogits,
    Gamma,
    Logits,
    LogProbabilities,
    Mask,
    Params,
    Scores,
    TargetProbabilities,
    elementwise_cost,
)
from lossd.spec.shapes import Shape, broadcast_shape
from lossd_client.errors import InvalidError

_ClassAxes = Annotated[
    int | list[int], Field(description="The class axis, or several axes, which are flattened into one.")
]
_ELEMENTWISE = "logits: & *S, labels: & *S"


def _with_class_axis(where: Shape, rank: int, axis: int | list[int] | None) -> Shape:
    """A mask of another rank than the logits is taken to lack the class axes."""
    if len(where) == rank:
        return where
    missing = [axis] if isinstance(axis, int) else axis or []
    if len(where) + len(missing) > rank or axis is None:
        raise InvalidError(f"where has {len(where)} axes, but logits has {rank}", "inputs.where", "shape")
    shape = list(where)
    for each in sorted(reduced_axes(missing, len(where) + len(missing))):
        shape.insert(each, 1)
    return tuple(shape)


def _where_signature(params: Params, given: Mapping[str, Shape], axes: list[int]) -> str:
    logits, where = given["logits"], given.get("where", given["logits"])
    mask = _with_class_axis(where, len(logits), params["axis"])
    if broadcast_shape({"logits": logits, "where": mask}) != logits:
        message = f"where has shape {list(where)}, which does not broadcast to logits of shape {list(logits)}"
        raise InvalidError(message, "inputs.where", "shape")
    return (
        f"where: {exact_signature(where, rows=0 not in axes and len(mask) == len(logits) and mask[:1] == logits[:1])}"
    )


def _mask(where: Tensor, logits: Tensor, axis: int | list[int] | None) -> Tensor:
    return where.reshape(_with_class_axis(tuple(where.shape), logits.ndim, axis)).expand(logits.shape)


def _dense_shapes(params: Params, given: Mapping[str, Shape]) -> str:
    logits = given["logits"]
    axes = reduced_axes(params["axis"], len(logits))
    scores = exact_signature(logits, axes)
    return f"logits: & {scores}, labels: & {scores}, {_where_signature(params, given, axes)}"


@optax.loss(
    r"-\sum_c y_c \log \operatorname{softmax}(x)_c",
    _dense_shapes,
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping(
        "cross_entropy",
        precondition=DENSE,
        logits=classes_last("input", "logits"),
        labels=classes_last("target", "labels"),
        accounts_for=["axis"],
    ),
    Quirk(
        "A logit of -Infinity with a label of 0 gives NaN; mask it with where.", lambda call: call.logits.isinf().any()
    ),
    coupled=couples_rows,
)
def softmax_cross_entropy(
    logits: Logits, labels: TargetDistribution, where: Mask | None = None, *, axis: Axes = -1
) -> Tensor:
    """Softmax cross-entropy against class probabilities."""
    if where is None:
        return -(labels * _log_softmax(logits, axis)).sum(axis)
    where = _mask(where, logits, axis)
    scores = logits.where(where, -math.inf).where(where.sum(axis, keepdim=True) > 0, 0)
    return -(labels * _log_softmax(scores, axis).where(where, 0)).where(where, 0).sum(axis)


def _log_softmax(logits: Tensor, axis: int | list[int] | None) -> Tensor:
    if isinstance(axis, int):
        return logits.log_softmax(axis)
    return logits - logits.logsumexp(reduced_axes(axis, logits.ndim), keepdim=True)


def _integer_shapes(params: Params, given: Mapping[str, Shape]) -> str:
    logits = given["logits"]
    axes = reduced_axes(params["axis"], len(logits))
    check_has_classes("logits", math.prod(logits[axis] for axis in axes))
    if len(axes) > 1 and "where" in given and _with_class_axis(given["where"], len(logits), axes) != logits:
        raise InvalidError("with several class axes, where must have the shape of logits", "inputs.where", "shape")
    sizes = exact_signature(logits, axes).split()
    samples = " ".join(size for axis, size in enumerate(sizes) if axis not in axes)
    return f"logits: {' '.join(sizes)}, labels: ~{samples}, {_where_signature(params, given, axes)}"


@optax.loss(
    r"\log \sum_c e^{x_c} - x_y",
    _integer_shapes,
    (examples.LOGITS, examples.CLASS_IDS),
    ArgumentMapping(
        "cross_entropy",
        precondition=SPARSE,
        logits=classes_last("input", "logits"),
        labels="target",
        accounts_for=["axis"],
    ),
    Quirk(
        "No label is ignored: a negative one counts from the end, and one that is out of range gives NaN.",
        lambda call: ((call.labels < 0) | (call.labels >= call.logits.shape[call.axis])).any(),
    ),
    "A row that is entirely masked by where costs 0.",
    coupled=couples_rows,
)
def softmax_cross_entropy_with_integer_labels(
    logits: Logits, labels: UncheckedClassIds, where: Mask | None = None, *, axis: _ClassAxes = -1
) -> Tensor:
    """Softmax cross-entropy against class ids."""
    axes = reduced_axes(axis, logits.ndim)

    def joined(values: Tensor) -> Tensor:
        return values.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))

    scores = joined(logits)
    classes, labels = scores.shape[-1], labels.expand(scores.shape[:-1])
    picked = pick(scores, labels % classes, -1).where((labels >= -classes) & (labels < classes), math.nan)
    if where is None:
        return scores.logsumexp(-1) - picked
    where = joined(_mask(where, logits, axis))
    scores = scores.where(where, -math.inf).where(where.any(-1, keepdim=True), 0)
    return (scores.logsumexp(-1) - picked).where(where.any(-1), 0)


@optax.loss(
    r"-y \log \sigma(x) - (1 - y) \log \sigma(-x)",
    _ELEMENTWISE,
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping("binary_cross_entropy_with_logits", logits="input", labels="target"),
    zero_times_infinity("logits"),
)
def sigmoid_binary_cross_entropy(logits: BinaryLogits, labels: TargetProbabilities) -> Tensor:
    """Binary cross-entropy of logits."""
    return sigmoid_cross_entropy(logits, labels)


@optax.loss(
    r"-\alpha_t (1 - p_t)^\gamma \log p_t",
    _ELEMENTWISE,
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping(
        "sigmoid_focal_loss",
        logits="inputs",
        labels="targets",
        alpha=Derived(
            "alpha",
            "",
            lambda call: None if call.alpha < 0 else call.alpha,
            lambda call: -1.0 if call.alpha is None else call.alpha,
        ),
    ),
    "There is no alpha unless one is given.",
    zero_times_infinity("logits"),
    symbols=FOCAL_SYMBOLS,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
)
def sigmoid_focal_loss(
    logits: BinaryLogits,
    labels: TargetProbabilities,
    *,
    alpha: Annotated[float | None, Field(description="The weight of the positive class; null weighs neither.")] = None,
    gamma: Gamma = 2.0,
) -> Tensor:
    """Binary cross-entropy of logits, scaled down where the prediction is already good."""
    # log(1 - p_t), factored around the likelier label so that no logarithm of 0 is added.
    share, against = torch.where(labels >= 0.5, labels, 1 - labels), torch.where(labels >= 0.5, -logits, logits)
    log_miss = logsigmoid(against) + share.log() + softplus((-share).log1p() - share.log() - against)
    values = sigmoid_cross_entropy(logits, labels) * (gamma * log_miss).exp()
    return values if alpha is None else weight_by_label(labels, alpha) * values


@optax.loss(
    r"\max(0, 1 - x y)",
    "predictor_outputs: & *S, targets: & *S",
    (examples.PREDICTIONS, examples.SIGNS),
    hinge_mapping("predictor_outputs", "targets"),
    "Every element is kept, and targets of 0 and 1 are not mapped to signs.",
    half_slope_at_margin("predictor_outputs", "targets"),
)
def hinge_loss(predictor_outputs: Scores, targets: SignTargets) -> Tensor:
    """Hinge loss against labels of 1 and -1."""
    return at_least(1 - predictor_outputs * targets, 0)


@optax.loss(
    r"\sum_c y_c (\log y_c - x_c)",
    reduction_signature("log_predictions", "targets"),
    (examples.LOG_PROBABILITIES, examples.SOFT_TARGETS),
    ArgumentMapping("kl_div", log_predictions="input", targets=kl_target("targets"), accounts_for=["log_target"]),
    Quirk(
        "The class axis is summed, so a mean of the result is over rows, not elements.",
        lambda call: call.reduction != "sum",
    ),
    Quirk(
        "A log-prediction of -Infinity with a target of 0 gives NaN.", lambda call: call.log_predictions.isinf().any()
    ),
    coupled=couples_rows,
)
def kl_divergence(
    log_predictions: LogProbabilities, targets: TargetDistribution, where: Mask | None = None, *, axis: Axes = -1
) -> Tensor:
    """Kullback-Leibler divergence of log-probabilities from a target distribution."""
    values = targets * (targets.log().where(targets != 0, 0) - log_predictions)
    return (values if where is None else values.where(where, 0)).sum(axis)
