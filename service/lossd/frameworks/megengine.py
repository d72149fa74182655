"""`megengine.functional.nn`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import FromLogits, SignTargets, logits_or_probabilities
from lossd.frameworks.arithmetic import abs_with_unit_slope, sigmoid_cross_entropy
from lossd.frameworks.declaration import ArgumentMapping, Derived, Fixed, Framework, Quirk
from lossd.frameworks.mappings import SPARSE, exponentiated, hinge_mapping, softmax_axis
from lossd.frameworks.quirks import zero_times_infinity
from lossd.frameworks.shapes import check_has_classes, exact_signature, reduced_axes
from lossd.numerics.indexing import pick
from lossd.spec import (
    Axis,
    ClassIds,
    Logits,
    Option,
    Params,
    Prediction,
    Reduction,
    Scores,
    Target,
    TargetProbabilities,
    Terms,
)
from lossd.spec.shapes import Shape
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

megengine = Framework("megengine", "MegEngine", "MegEngine 1.13.0", has_float64=False)

_BROADCAST = "pred: & *S, label: & *S"
_ClassScores = Annotated[Tensor, logits_or_probabilities("with_logits", default=True)]
_BinaryScores = Annotated[Tensor, logits_or_probabilities("with_logits", default=True, binary=True)]
_Norm = Annotated[
    Literal["L1", "L2"],
    BeforeValidator(lambda norm: norm.upper() if isinstance(norm, str) else norm),
    Field(description="Sum the violations, or their squares. Lower case is taken too."),
]


def _check_cross_entropy(inputs: Mapping[str, Array], params: Params) -> None:
    check_has_classes("pred", inputs["pred"].shape[params["axis"]])
    shape = inputs["label"].shape
    misaligned = any(left > 1 and right == 1 for left, right in pairwise(shape))
    if misaligned and params["with_logits"] and params["reduction"] != "mean":
        message = f"MegEngine repeats the losses of labels of shape {list(shape)}; drop the axes of size 1"
        raise InvalidError(message, "inputs.label", "shape")


@megengine.loss(
    r"\log \sum_c e^{x_c} - (1 - \epsilon) x_y - \epsilon \operatorname{mean}_c x_c",
    "pred: *A C *B, label: *A *B",
    (examples.LOGITS, examples.CLASS_IDS),
    ArgumentMapping(
        "cross_entropy",
        precondition=SPARSE,
        pred=Derived(
            "input", "", lambda call: call.input, lambda call: call.pred.movedim(call.axis, min(call.label.ndim, 1))
        ),
        label="target",
        label_smooth="label_smoothing",
        with_logits=Fixed(True),
        accounts_for=["axis"],
    ),
    ArgumentMapping("nll_loss", pred=exponentiated("input", "pred"), label="target", with_logits=Fixed(False)),
    "Smoothing is named label_smooth, and no label is ignored.",
    "With with_logits=false, probabilities are used as they are: neither rescaled nor clipped.",
    "Where label has an axis of size 1 after a longer one, MegEngine repeats its losses, so only the mean is taken.",
    axis="axis",
    check=_check_cross_entropy,
    symbols={r"\epsilon": "label_smooth"},
)
def cross_entropy(
    pred: _ClassScores,
    label: ClassIds,
    *,
    axis: Axis = 1,
    with_logits: FromLogits = True,
    label_smooth: Annotated[
        float | None,
        Option.LABEL_SMOOTHING,
        Field(description="The share of the target spread evenly over the classes."),
    ] = 0.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy of logits or probabilities against class ids."""
    picked = pick(pred, label, axis)
    normaliser, picked = (pred.logsumexp(axis), picked) if with_logits else (0, picked.log())
    if not label_smooth:
        return Terms(normaliser - picked, reduction)
    spread = (pred if with_logits else pred.log()).mean(axis)
    return Terms(normaliser - label_smooth * spread - (1 - label_smooth) * picked, reduction)


@megengine.loss(
    r"-y \log \sigma(x) - (1 - y) \log \sigma(-x)",
    _BROADCAST,
    (examples.LOGITS, examples.SOFT_TARGETS),
    ArgumentMapping("binary_cross_entropy_with_logits", pred="input", label="target", with_logits=Fixed(True)),
    ArgumentMapping("binary_cross_entropy", pred="input", label="target", with_logits=Fixed(False)),
    "It takes logits unless with_logits=false.",
    zero_times_infinity("pred"),
    Quirk(
        "A probability of exactly 0 or 1 gives infinity when wrong, and NaN when right.",
        lambda call: not call.with_logits and ((call.pred == 0) | (call.pred == 1)).any(),
    ),
)
def binary_cross_entropy(
    pred: _BinaryScores, label: TargetProbabilities, *, with_logits: FromLogits = True, reduction: Reduction = "mean"
) -> Terms:
    """Binary cross-entropy of logits or probabilities."""
    if with_logits:
        return Terms(sigmoid_cross_entropy(pred, label), reduction)
    return Terms(-(label * pred.log() + (1 - label) * (1 - pred).log()), reduction)


@megengine.loss(
    "|x - y|",
    _BROADCAST,
    (examples.PREDICTIONS, examples.TARGETS),
    ArgumentMapping("l1_loss", pred="input", label="target"),
    Quirk("The slope at zero error is -1.", lambda call: (call.pred == call.label).any(), gradient_only=True),
)
def l1_loss(pred: Prediction, label: Target, *, reduction: Reduction = "mean") -> Terms:
    """Absolute error."""
    return Terms(abs_with_unit_slope(label - pred), reduction)


@megengine.loss(
    "(x - y)^2",
    _BROADCAST,
    (examples.PREDICTIONS, examples.TARGETS),
    ArgumentMapping("mse_loss", pred="input", label="target"),
)
def square_loss(pred: Prediction, label: Target, *, reduction: Reduction = "mean") -> Terms:
    """Squared error."""
    return Terms((pred - label).square(), reduction)


@megengine.loss(
    r"\sum_c \max(0, 1 - x_c y_c)^p",
    "pred: & N C *D, label: & N C *D",
    (examples.PREDICTIONS, examples.SIGNS),
    hinge_mapping("pred", "label", norm=Fixed("L1")),
    Quirk("Axis 1 is summed, not averaged.", lambda call: call.reduction != "sum"),
    Quirk(
        "The slope exactly at the margin is 0.", lambda call: (call.pred * call.label == 1).any(), gradient_only=True
    ),
    symbols={"p": "1 or 2, by `norm`"},
)
def hinge_loss(pred: Scores, label: SignTargets, *, norm: _Norm = "L1", reduction: Reduction = "mean") -> Terms:
    """Hinge loss, or its square, against labels of 1 and -1."""
    violations = (1 - pred * label).relu()
    return Terms((violations if norm == "L1" else violations.square()).sum(1), reduction)


def _logsoftmax_shapes(params: Params, shapes: Mapping[str, Shape]) -> str:
    return f"inp: {exact_signature(shapes['inp'], reduced_axes(params['axis'], len(shapes['inp'])))}"


@megengine.loss(
    r"x_c - \log \sum_k e^{x_k}",
    _logsoftmax_shapes,
    (examples.LOGITS, 1),
    ArgumentMapping(
        "log_softmax",
        inp="input",
        axis=softmax_axis("axis"),
    ),
    "axis has no default, and may list several axes, which are normalised together.",
    outputs=("output",),
)
def logsoftmax(
    inp: Logits, *, axis: Annotated[int | list[int], Field(description="The class axis or axes.")]
) -> Tensor:
    """The logarithm of a softmax."""
    return inp - inp.logsumexp(axis, keepdim=True)
