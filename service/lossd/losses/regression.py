"""Losses on the difference between a prediction and its target."""

from typing import Annotated

import torch
from pydantic import Field

from lossd.losses.registry import loss
from lossd.losses.roles import Prediction, Target, Weight
from lossd.losses.terms import Reduction, Terms


@loss(
    formula=r"\begin{cases} \tfrac12 d^2 & |d| \le \delta \\ \delta (|d| - \tfrac12 \delta) & \text{otherwise} \end{cases}, \quad d = x - y",
    shapes="input: *S, target: *S, weight: ~*S",
    example={"input": [0.5, 3.0, -1.0], "target": [0.0, 0.0, 1.5], "delta": 2.0},
    source="torch.nn.functional",
)
def huber_loss(
    input: Prediction,
    target: Target,
    weight: Weight | None = None,
    *,
    delta: Annotated[float, Field(gt=0, description="Where the square gives way to a line.")] = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Squared error near the target, absolute error beyond `delta`."""
    values = torch.nn.functional.huber_loss(input, target, reduction="none", delta=delta)
    return Terms(values if weight is None else values * weight, reduction)
