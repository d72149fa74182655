"""Paddle's losses over a class axis, most of which share its floored softmax."""

import math
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import Cast, FromLogits, logits_or_probabilities
from lossd.frameworks.arithmetic import cast, one_hot, straight_through
from lossd.frameworks.declaration import ArgumentMapping, Arguments, Derived, Fixed, Quirk
from lossd.frameworks.mappings import class_target, classes_last, is_dense, softmax, softmax_axis
from lossd.frameworks.paddle import NO_LABEL_GRADIENT, paddle
from lossd.frameworks.shapes import ROWS_ARE_COMPARED, check_has_classes, check_not_empty, softmax_signature
from lossd.spec import (
    Axis,
    ClassIds,
    ClassTarget,
    ClassWeight,
    Embeddings,
    Groups,
    IgnoreIndex,
    Logits,
    LogProbabilities,
    Params,
    Reduction,
    Smoothing,
    Terms,
    pairwise_cost,
)
from lossd.spec.shapes import Shape, check_axis
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

_ClassScores = Annotated[Tensor, logits_or_probabilities("use_softmax", default=True)]

_FLOOR = 64
_LOG_OF_ZERO = -1e20
_FLOOR_TEXT = f"Logits are floored at {_FLOOR} below the largest in their row; the gradient ignores the floor."


def _floored_log_softmax(logits: Tensor, axis: int) -> Tensor:
    shifted = _shifted(logits, axis)
    return straight_through(shifted.clamp_min(-_FLOOR), surrogate=shifted).log_softmax(axis)


def _shifted(logits: Tensor, axis: int) -> Tensor:
    return logits - logits.detach().amax(axis, keepdim=True) if logits.numel() else logits


def _is_floored(logits: Tensor, axis: int) -> bool:
    return bool((_shifted(logits, axis) < -_FLOOR).any())


def _cross_entropy(scores: Tensor, label: Tensor, axis: int, *, use_softmax: bool = True) -> Tensor:
    """Paddle's kernel. `label` holds probabilities, or valid ids on a class axis of size 1, which the result keeps."""
    soft = label.is_floating_point()
    if use_softmax:
        logs = _floored_log_softmax(scores, axis)
    else:
        scores = scores if soft else scores.gather(axis, label)
        logs = straight_through(
            scores.log().masked_fill(scores == 0, scores.new_tensor(_LOG_OF_ZERO)), surrogate=scores.log()
        )
    if not soft:
        return -(logs.gather(axis, label) if use_softmax else logs)
    values = -(label * logs).sum(axis, keepdim=True)
    if not use_softmax:
        return values
    # The kernel's gradient is softmax - label, which assumes that the labels sum to 1.
    surrogate = scores * (logs.exp() - label).detach() - label * logs.detach()
    return straight_through(values, surrogate=surrogate.sum(axis, keepdim=True))


def _empty_mean(values: Tensor) -> float:
    """Paddle's mean where the weights sum to 0."""
    return float(values.detach().sum())


def _cross_entropy_shapes(params: Params, shapes: Mapping[str, Shape]) -> list[str]:
    ids, column, dense = (f"input: *A C *B, label: {label}, weight: C" for label in ("*A *B", "*A 1 *B", "*A C *B"))
    return [dense, ids] if params["label_smoothing"] else [dense] if params["soft_label"] else [ids, column]


def _check_cross_entropy(inputs: Mapping[str, Array], params: Params) -> None:
    scores, label, smoothed = inputs["input"], inputs["label"], params["label_smoothing"] > 0
    check_has_classes("input", scores.shape[params["axis"]])
    if params["soft_label"] and params["ignore_index"] > 0:
        raise InvalidError("Paddle cannot ignore a class of soft labels", "params.ignore_index", "param")
    smoothed_ids = smoothed and label.ndim < scores.ndim
    if smoothed_ids and ((label < 0) | (label >= scores.shape[params["axis"]])).any():
        raise InvalidError("Paddle cannot ignore labels when it smooths them", "inputs.label", "out_of_range")
    needs_last = smoothed_ids or ("weight" in inputs and (smoothed or params["soft_label"]))
    if needs_last and check_axis("axis", params["axis"], scores.ndim) != scores.ndim - 1:
        message = "Paddle smooths class ids, and weighs soft labels, along the last axis only; move the classes there"
        raise InvalidError(message, "params.axis", "param")


def _is_soft(call: Arguments) -> bool:
    return bool(call.soft_label or call.label_smoothing)


_SOFT = Derived("target", "", is_dense)


@paddle.loss(
    r"-w \sum_c y_c \log \operatorname{softmax}(\max(x, \max_k x_k - 64))_c",
    _cross_entropy_shapes,
    (examples.LOGITS, examples.CLASS_IDS),
    ArgumentMapping(
        "cross_entropy",
        input=classes_last("input", "input"),
        label=class_target("label", "input"),
        soft_label=_SOFT,
        use_softmax=Fixed(True),
        accounts_for=["axis", "soft_label"],
    ),
    ArgumentMapping(
        "cross_entropy",
        input=classes_last("input", "input", softmax, "as probabilities, "),
        label=class_target("label", "input"),
        soft_label=_SOFT,
        use_softmax=Fixed(False),
        accounts_for=["axis", "soft_label"],
    ),
    Quirk(_FLOOR_TEXT, lambda call: call.use_softmax and _is_floored(call.input, call.axis)),
    Quirk(
        "With a negative ignore_index, as the default is, and no weight, the mean counts the ignored rows too.",
        lambda call: call.ignore_index < 0 and call.weight is None and (call.label == call.ignore_index).any(),
    ),
    Quirk(
        "With soft or smoothed labels, each row is scaled by label . weight, and the mean divides by those factors.",
        lambda call: _is_soft(call) and call.weight is not None,
    ),
    Quirk(
        "Soft or smoothed labels are never ignored, and with ignore_index >= 0 their mean divides by the elements.",
        lambda call: _is_soft(call) and call.ignore_index >= 0,
    ),
    Quirk(
        "A mean over only ignored rows, or zero weights, is 0.",
        lambda call: (call.label == call.ignore_index).all() or (call.weight is not None and not call.weight.all()),
    ),
    Quirk(
        "The gradient is softmax - label even for soft labels that do not sum to 1.",
        lambda call: _is_soft(call) and call.soft_label and ((call.label.sum(call.axis) - 1).abs() > 1e-6).any(),
        gradient_only=True,
    ),
    "The class axis is the last. Unreduced, it stays with size 1 for soft, smoothed or column labels.",
    Quirk(
        "With use_softmax=false probabilities are not rescaled, and a true class of probability 0 costs 1e20.",
        lambda call: not call.use_softmax,
    ),
    NO_LABEL_GRADIENT,
    axis="axis",
    check=_check_cross_entropy,
)
def cross_entropy(
    input: _ClassScores,
    label: ClassTarget,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    reduction: Reduction = "mean",
    soft_label: Annotated[bool, Field(description="Whether label holds probabilities.")] = False,
    axis: Axis = -1,
    use_softmax: FromLogits = True,
    label_smoothing: Smoothing = 0.0,
) -> Terms:
    """Cross-entropy of logits or probabilities against class ids or soft labels."""
    if label_smoothing:
        label = label if label.is_floating_point() else one_hot(label, input.shape[-1], input)
        label = label * (1 - label_smoothing) + label_smoothing / max(label.shape[-1], 1)
    squeeze = label.ndim < input.ndim
    label = label.unsqueeze(axis) if squeeze else label
    kept = label != ignore_index
    if label.is_floating_point():
        values = _cross_entropy(input, label, axis, use_softmax=use_softmax)
        factors = None if weight is None else (label * weight).sum(-1, keepdim=True)
    else:
        values = _cross_entropy(input.where(kept, 1), label * kept, axis, use_softmax=use_softmax).where(kept, 0)
        factors = None if weight is None else weight[label * kept] * kept
    counts = kept.sum(axis, keepdim=True) if ignore_index >= 0 else None
    if factors is not None:
        values, counts = values * factors, factors if counts is None else counts * factors
    return Terms(
        values.squeeze(axis) if squeeze else values,
        reduction,
        counts,
        empty_mean=_empty_mean(values) if input.numel() else math.nan,
    )


def _check_nll(inputs: Mapping[str, Array], params: Params) -> None:
    check_has_classes("input", inputs["input"].shape[1])
    if params["reduction"] != "none" and (inputs["label"] == params["ignore_index"]).any():
        message = 'reducing over ignored labels corrupts memory in Paddle; use reduction "none", or the plain nll_loss'
        raise InvalidError(message, "params.reduction", "param")


@paddle.loss(
    "-w_y x_y",
    ["input: N C *D, label: N *D, weight: C", "input: N C, label: N 1, weight: C"],
    (examples.LOG_PROBABILITIES, examples.CLASS_IDS),
    ArgumentMapping("nll_loss", label="target"),
    "A mean or sum with an ignored label corrupts Paddle's memory, so it is refused.",
    Quirk("A mean over zero weights is 0.", lambda call: call.weight is not None and not call.weight[call.label].any()),
    check=_check_nll,
)
def nll_loss(
    input: LogProbabilities,
    label: ClassIds,
    weight: ClassWeight | None = None,
    *,
    ignore_index: IgnoreIndex = -100,
    reduction: Reduction = "mean",
) -> Terms:
    """Negative log-likelihood of class ids under log-probabilities."""
    label = label if label.ndim == input.ndim else label.unsqueeze(1)
    kept = label != ignore_index
    weights = kept if weight is None else weight[label * kept] * kept
    values = (-input.gather(1, label * kept) * weights).where(kept, 0).squeeze(1)
    return Terms(values, reduction, weights.squeeze(1), empty_mean=_empty_mean(values))


@paddle.loss(
    r"\operatorname{CE}(A P^\top, Y) + \frac{\lambda}{4} (\operatorname{mean} \|a\|^2 + \operatorname{mean} \|p\|^2)",
    ["anchor: N D, positive: N D, labels: N", "anchor: N D, positive: N D, labels: N 1"],
    (examples.PREDICTIONS, examples.TARGETS, [0.0, 1.0]),
    ArgumentMapping("npair_loss"),
    Quirk(_FLOOR_TEXT, lambda call: _is_floored(call.anchor @ call.positive.T, 1)),
    has_float64=False,
    check=check_not_empty,
    cost=lambda layout: pairwise_cost(layout["N"], layout["N"], layout["D"]),
    coupled=ROWS_ARE_COMPARED,
    symbols={"A, a": "anchor", "P, p": "positive", "Y": "which rows have equal `labels`", r"\lambda": "l2_reg"},
)
def npair_loss(
    anchor: Embeddings,
    positive: Embeddings,
    labels: Groups,
    *,
    l2_reg: Annotated[float, Field(description="The weight of the penalty on the embeddings' norms.")] = 0.002,
) -> Tensor:
    """Cross-entropy of each anchor's dot products with the positives, spread over equal labels."""
    same = (labels.reshape(-1, 1) == labels.reshape(1, -1)).to(anchor.dtype)
    shares = same / same.sum(1, keepdim=True)
    penalty = (anchor.square().sum(1).mean() + positive.square().sum(1).mean()) * 0.25 * l2_reg
    return penalty + (shares * _cross_entropy(anchor @ positive.T, shares, 1)).sum(0).mean()


@paddle.loss(
    r"\log \operatorname{softmax}(\max(x, \max_k x_k - 64))",
    softmax_signature("x", "axis"),
    (examples.LOGITS,),
    ArgumentMapping("log_softmax", x="input", axis=softmax_axis("axis")),
    Quirk(_FLOOR_TEXT, lambda call: _is_floored(call.x, -1 if call.axis is None else call.axis)),
    "A null axis means the last, as it did in Paddle 1.8.5.",
    outputs=("output",),
)
def log_softmax(
    x: Logits,
    *,
    axis: Annotated[Axis | None, Field(description="The class axis; null is the last.")] = -1,
    dtype: Cast = None,
) -> Tensor:
    """The logarithm of a softmax."""
    return _floored_log_softmax(cast(x, dtype), -1 if axis is None else axis)
