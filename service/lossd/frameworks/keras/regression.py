"""Keras's regression and hinge losses."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from lossd.frameworks import examples
from lossd.frameworks.arguments import Axes, TargetDistribution, TargetEmbeddings
from lossd.frameworks.arithmetic import abs_with_unit_slope, at_least, huber
from lossd.frameworks.declaration import Derived, Quirk
from lossd.frameworks.keras import keras
from lossd.frameworks.keras.base import (
    DEFAULT_REDUCTION,
    EPSILON,
    MEAN_FIRST,
    REDUCTION,
    Reduction,
    aligned,
    average,
    mapping,
    reduce,
)
from lossd.frameworks.keras.shapes import check_reducible_axis, signature
from lossd.frameworks.mappings import cosine_mapping, hinge_mapping
from lossd.frameworks.quirks import half_slope_at_margin, normalised_before_broadcast
from lossd.frameworks.shapes import check_not_empty, couples_rows
from lossd.spec import (
    NON_NEGATIVE,
    Content,
    Delta,
    Embeddings,
    Kind,
    Prediction,
    Role,
    SampleWeight,
    Scores,
    Target,
    Terms,
)

_PositivePrediction = Annotated[
    Tensor, Role(Kind.PREDICTION, "Predicted values.", NON_NEGATIVE, content=Content.POSITIVE)
]
_PositiveTarget = Annotated[Tensor, Role(Kind.TARGET, "True values.", NON_NEGATIVE, content=Content.POSITIVE)]
_HingeLabels = Annotated[Tensor, Role(Kind.TARGET, "1 and -1, or 1 and 0.", content=Content.SIGNS)]

_AVERAGED, _SUMMED = signature(), signature(averages=False)
_REGRESSION = (examples.TARGETS, examples.PREDICTIONS)
_POSITIVE = (examples.SOFT_TARGETS, examples.PROBABILITIES)
_HINGE_QUIRKS = (
    "Labels are mapped to -1 and 1 if all of them are 0 or 1.",
    half_slope_at_margin("y_pred", "y_true"),
    MEAN_FIRST,
)


@keras.loss(r"\operatorname{mean}_c (y - x)^2", _AVERAGED, _REGRESSION, mapping("mse_loss"), MEAN_FIRST)
def mean_squared_error(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Squared error."""
    return average(torch.sub(*aligned(y_true, y_pred)).square(), sample_weight, reduction)


@keras.loss(
    r"\operatorname{mean}_c |y - x|",
    _AVERAGED,
    _REGRESSION,
    mapping("l1_loss"),
    MEAN_FIRST,
    Quirk("The slope at zero error is -1.", lambda call: (call.y_true == call.y_pred).any(), gradient_only=True),
)
def mean_absolute_error(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Absolute error."""
    return average(abs_with_unit_slope(torch.sub(*aligned(y_true, y_pred))), sample_weight, reduction)


@keras.loss(
    r"100 \operatorname{mean}_c \frac{|y - x|}{\max(|y|, 10^{-7})}",
    _AVERAGED,
    _REGRESSION,
    MEAN_FIRST,
    aliases=["MAPE"],
)
def mean_absolute_percentage_error(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Absolute error as a percentage of the true value."""
    y_true, y_pred = aligned(y_true, y_pred)
    return average(
        100 * abs_with_unit_slope((y_true - y_pred) / at_least(y_true.abs(), EPSILON)), sample_weight, reduction
    )


@keras.loss(
    r"\operatorname{mean}_c (\log(1 + x) - \log(1 + y))^2",
    _AVERAGED,
    _POSITIVE,
    "Both inputs are floored at 1e-7, so negative values count as 0.",
    MEAN_FIRST,
    aliases=["MSLE", "mean_squared_log_error"],
)
def mean_squared_logarithmic_error(
    y_true: _PositiveTarget,
    y_pred: _PositivePrediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Squared error between the logarithms of one plus each value."""
    truth, prediction = ((at_least(values, EPSILON) + 1).log() for values in aligned(y_true, y_pred))
    return average((prediction - truth).square(), sample_weight, reduction)


@keras.loss(
    r"\operatorname{mean}_c \operatorname{Huber}_\delta(x - y)",
    _AVERAGED,
    _REGRESSION,
    mapping("huber_loss"),
    MEAN_FIRST,
    name="Huber",
)
def huber_loss(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    delta: Annotated[Delta, Field(gt=0)] = 1.0,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Squared error near the target, absolute error beyond `delta`."""
    return average(huber(torch.sub(*aligned(y_pred, y_true)), delta), sample_weight, reduction)


@keras.loss(r"\operatorname{mean}_c \log \cosh(x - y)", _AVERAGED, _REGRESSION, mapping("log_cosh_loss"), MEAN_FIRST)
def log_cosh(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """The logarithm of the hyperbolic cosine of the error."""
    errors = torch.sub(*aligned(y_pred, y_true))
    return average(errors - logsigmoid(2 * errors) - math.log(2), sample_weight, reduction)


@keras.loss(
    r"\operatorname{mean}_c (x - y \log(x + 10^{-7}))",
    _AVERAGED,
    _POSITIVE,
    mapping(
        "poisson_nll_loss",
        y_pred=Derived(
            "input",
            "exponentiated",
            lambda call: call.input.exp() if call.log_input else call.input,
            lambda call: call.y_pred.log(),
        ),
        accounts_for=["log_input", "eps"],
    ),
    Quirk("It takes rates, and adds 1e-7 inside the logarithm.", lambda call: (call.y_pred < 0.1).any()),
    MEAN_FIRST,
)
def poisson(
    y_true: _PositiveTarget,
    y_pred: _PositivePrediction,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Negative log-likelihood of counts under Poisson rates, without the constant."""
    y_true, y_pred = aligned(y_true, y_pred)
    return average(y_pred - y_true * (y_pred + EPSILON).log(), sample_weight, reduction)


@keras.loss(
    r"-\frac{x \cdot y}{\|x\| \|y\|}",
    _SUMMED,
    _REGRESSION,
    cosine_mapping("y_pred", "y_true", reduction=REDUCTION),
    Quirk("It is -cos, not 1 - cos."),
    normalised_before_broadcast("y_pred", "y_true"),
    "Norms are floored at 1e-7, so a zero vector gives 0.",
    check=check_reducible_axis,
    coupled=couples_rows,
)
def cosine_similarity(
    y_true: TargetEmbeddings,
    y_pred: Embeddings,
    sample_weight: SampleWeight | None = None,
    *,
    axis: Axes = -1,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """The negative cosine of the angle between prediction and truth."""
    truth, prediction = (
        vectors * at_least(vectors.square().sum(axis, keepdim=True), EPSILON**2).rsqrt()
        for vectors in aligned(y_true, y_pred)
    )
    return reduce(-(truth * prediction).sum(axis), sample_weight, reduction)


def _signs(y_true: Tensor) -> Tensor:
    return torch.where(((y_true == 0) | (y_true == 1)).all(), 2 * y_true - 1, y_true)


_SIGNS = Derived("target", "", lambda call: call.target, lambda call: _signs(call.y_true))


def _hinge(y_true: Tensor, y_pred: Tensor, power: int, sample_weight: Tensor | None, reduction: Reduction) -> Terms:
    signs, y_pred = aligned(_signs(y_true), y_pred)
    terms = average(at_least(1 - signs * y_pred, 0) ** power, sample_weight, reduction)
    # Whether a label of 0 becomes -1 depends on the other labels in the batch.
    terms.coupled = bool((signs == 0).any())
    return terms


@keras.loss(
    r"\operatorname{mean}_c \max(0, 1 - x y)",
    _AVERAGED,
    (examples.SIGNS, examples.PREDICTIONS),
    hinge_mapping("y_pred", "y_true", y_true=_SIGNS, reduction=REDUCTION),
    *_HINGE_QUIRKS,
)
def hinge(
    y_true: _HingeLabels,
    y_pred: Scores,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """Hinge loss against labels of 1 and -1."""
    return _hinge(y_true, y_pred, 1, sample_weight, reduction)


@keras.loss(
    r"\operatorname{mean}_c \max(0, 1 - x y)^2", _AVERAGED, (examples.SIGNS, examples.PREDICTIONS), *_HINGE_QUIRKS
)
def squared_hinge(
    y_true: _HingeLabels,
    y_pred: Scores,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """The square of the hinge loss."""
    return _hinge(y_true, y_pred, 2, sample_weight, reduction)


@keras.loss(
    r"\max(0, 1 + \max_c (1 - y_c) x_c - \sum_c y_c x_c)",
    _SUMMED,
    ([[0, 1, 0], [0, 0, 1]], examples.PROBABILITIES),
    "The true class enters the maximum as 0, so a wrong class never scores below 0.",
    check=check_not_empty,
)
def categorical_hinge(
    y_true: TargetDistribution,
    y_pred: Scores,
    sample_weight: SampleWeight | None = None,
    *,
    reduction: Reduction = DEFAULT_REDUCTION,
) -> Terms:
    """A hinge between the true class and the best wrong one."""
    y_true, y_pred = aligned(y_true, y_pred)
    lead = (y_true * y_pred).sum(-1) - ((1 - y_true) * y_pred).amax(-1)
    return reduce(at_least(1 - lead, 0), sample_weight, reduction)
