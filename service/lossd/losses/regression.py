"""Losses on the difference between a prediction and its target."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import absolute, huber, log_cosh, pinball, smooth_l1, square
from lossd.numerics.indexing import along
from lossd.spec import Delta, Prediction, Reduction, SampleWeight, Target, Terms, Weight, loss

_WEIGHTED = "input: *S, target: *S, weight: ~*S"
_EXAMPLE = {"input": [0.5, 3.0, -1.0], "target": [0.0, 0.0, 1.5]}


@loss(
    formula=r"w \, (x - y)^2",
    shapes=_WEIGHTED,
    example=_EXAMPLE,
    source="torch.nn.functional.mse_loss",
    aliases=["mean squared error", "L2", "reg:squarederror"],
)
def mse_loss(
    input: Prediction, target: Target, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Squared error.

    The mean divides by the sum of the weights.
    """
    return _weighted_mean(square(input - target), weight, reduction)


@loss(
    formula=r"w \, |x - y|",
    shapes=_WEIGHTED,
    example=_EXAMPLE,
    source="torch.nn.functional.l1_loss",
    aliases=["MAE", "mean absolute error", "reg:absoluteerror"],
)
def l1_loss(input: Prediction, target: Target, weight: Weight | None = None, *, reduction: Reduction = "mean") -> Terms:
    """Absolute error.

    The mean divides by the sum of the weights.
    """
    return _weighted_mean(absolute(input - target), weight, reduction)


@loss(
    formula=r"w \begin{cases} \tfrac12 d^2 & |d| \le \delta \\ \delta (|d| - \tfrac12 \delta) & \text{otherwise}"
    r" \end{cases}, \quad d = x - y",
    shapes=_WEIGHTED,
    example=_EXAMPLE | {"delta": 2.0},
    source="torch.nn.functional.huber_loss",
)
def huber_loss(
    input: Prediction,
    target: Target,
    weight: Weight | None = None,
    *,
    delta: Delta = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Squared error near the target, absolute error beyond `delta`.

    The mean divides by the number of elements, whatever their weights.
    """
    return Terms(weigh(huber(input - target, delta), weight), reduction)


@loss(
    formula=r"\begin{cases} \frac{d^2}{2 \beta} & |d| < \beta \\ |d| - \tfrac12 \beta & \text{otherwise} \end{cases},"
    r" \quad d = x - y",
    shapes="input: *S, target: *S",
    example=_EXAMPLE | {"beta": 2.0},
    source="torch.nn.functional.smooth_l1_loss",
)
def smooth_l1_loss(input: Prediction, target: Target, *, beta: Delta = 1.0, reduction: Reduction = "mean") -> Terms:
    """Absolute error with its corner rounded off: the Huber loss over `beta`."""
    error = input - target
    return Terms(smooth_l1(error, beta) if beta else absolute(error), reduction)


@loss(
    formula=r"\begin{cases} |d| & |d| \le \delta \\ \frac{d^2 + \delta^2}{2 \delta} & \text{otherwise} \end{cases},"
    r" \quad d = x - y",
    shapes="input: *S, target: *S",
    example=_EXAMPLE | {"delta": 2.0},
    aliases=["berHu"],
    source="Zwald and Lambert-Lacroix (2012), with the arguments of torch.nn.functional.huber_loss",
)
def reverse_huber_loss(
    input: Prediction,
    target: Target,
    *,
    delta: Annotated[float, Field(gt=0, description="The error at which the line gives way to a square.")] = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Absolute error near the target, squared error beyond `delta`."""
    error = input - target
    size = absolute(error)
    return Terms(torch.where(size <= delta, size, (square(error) + delta * delta) / (2 * delta)), reduction)


@loss(
    formula=r"\log \cosh (x - y)",
    shapes="input: *S, target: *S",
    example=_EXAMPLE,
    source="optax.losses.log_cosh, with the argument names and reduction of torch.nn.functional.mse_loss",
)
def log_cosh_loss(input: Prediction, target: Target, *, reduction: Reduction = "mean") -> Terms:
    """Half the squared error near the target and absolute error far from it, smooth throughout."""
    return Terms(log_cosh(input - target), reduction)


@loss(
    formula=r"w \left( \alpha \max(y - \hat y, 0) + (1 - \alpha) \max(\hat y - y, 0) \right)",
    shapes=["y_pred: N *D, y_true: N *D, sample_weight: N", "y_pred: , y_true: "],
    example={"y_true": [1.0, 2.0, 3.0], "y_pred": [0.5, 2.5, 2.0], "alpha": 0.9},
    source="sklearn.metrics.mean_pinball_loss",
    symbols={"y": "y_true", r"\hat y": "y_pred"},
    aliases=["pinball", "mean_pinball_loss", "reg:quantileerror"],
)
def quantile_loss(
    y_true: Target,
    y_pred: Prediction,
    sample_weight: SampleWeight | None = None,
    *,
    alpha: Annotated[float, Field(ge=0, le=1, description="The quantile that is predicted.")] = 0.5,
    reduction: Reduction = "mean",
) -> Terms:
    """Pinball loss, which is least at the `alpha` quantile of the targets.

    The mean divides by the sum of the weights.
    """
    weight = None if sample_weight is None else along(sample_weight, 0, y_pred.ndim)
    return _weighted_mean(pinball(y_pred - y_true, alpha), weight, reduction)


def _weighted_mean(values: Tensor, weight: Tensor | None, reduction: Reduction) -> Terms:
    return Terms(weigh(values, weight), reduction, None if weight is None else weight.expand_as(values))
