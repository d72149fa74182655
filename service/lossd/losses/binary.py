"""Losses on yes-or-no predictions, each element by itself."""

from typing import Annotated

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, times, weigh
from lossd.numerics.elementary import softplus
from lossd.spec import (
    BinaryLogits,
    Content,
    Kind,
    Probabilities,
    Reduction,
    Role,
    Scores,
    Signs,
    TargetProbabilities,
    Terms,
    Weight,
    loss,
)

PositiveWeight = Annotated[
    Tensor, Role(Kind.CONSTANT, "A weight for the positive term, usually one for each class.", content=Content.WEIGHTS)
]


@loss(
    formula=r"-w \left( y \log x + (1 - y) \log (1 - x) \right)",
    shapes="input: *S, target: *S, weight: ~*S",
    example={"input": [0.9, 0.2, 0.6], "target": [1.0, 0.0, 0.25]},
    source="torch.nn.functional.binary_cross_entropy",
)
def binary_cross_entropy(
    input: Probabilities, target: TargetProbabilities, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Cross-entropy of predicted probabilities.

    Nothing is clamped: a certain and wrong prediction has an infinite loss.
    """
    return Terms(weigh(_log_loss(input, target), weight), reduction)


@loss(
    formula=r"-w \left( p \, y \log \sigma(x) + (1 - y) \log \sigma(-x) \right)",
    shapes="input: *S, target: *S, weight: ~*S, pos_weight: ~*S",
    example={"input": [2.0, -1.5, 0.3], "target": [1.0, 0.0, 0.25]},
    source="torch.nn.functional.binary_cross_entropy_with_logits",
)
def binary_cross_entropy_with_logits(
    input: BinaryLogits,
    target: TargetProbabilities,
    weight: Weight | None = None,
    pos_weight: PositiveWeight | None = None,
    *,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy of the sigmoid of logits."""
    return Terms(weigh(logistic_loss(input, target, pos_weight), weight), reduction)


@loss(
    formula=r"-\frac1C \sum_c w_c \left( y_c \log \sigma(x_c) + (1 - y_c) \log \sigma(-x_c) \right)",
    shapes="input: *S C, target: *S C, weight: ~*S C",
    example={"input": [[2.0, -1.5, 0.3], [0.4, 1.0, -2.0]], "target": [[1, 0, 1], [0, 1, 0]]},
    source="torch.nn.functional.multilabel_soft_margin_loss",
)
def multilabel_soft_margin_loss(
    input: BinaryLogits, target: TargetProbabilities, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Binary cross-entropy of logits, averaged over the labels of each row."""
    return Terms(weigh(logistic_loss(input, target), weight).mean(-1), reduction)


@loss(
    formula=r"\log (1 + e^{-y x})",
    shapes="input: *S, target: *S",
    example={"input": [2.0, -1.5, 0.3], "target": [1, -1, -1]},
    source="torch.nn.functional.soft_margin_loss",
)
def soft_margin_loss(input: Scores, target: Signs, *, reduction: Reduction = "mean") -> Terms:
    """Logistic loss of scores against labels of 1 and -1."""
    return Terms(softplus(-target * input), reduction)


@closed_form
def logistic_loss(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> ClosedForm:
    """Binary cross-entropy of logits, element by element."""
    yes, no = target if pos_weight is None else target * pos_weight, 1 - target
    if_yes, if_no = softplus(-logits), softplus(logits.detach())

    def by_target() -> Tensor:
        if pos_weight is None:
            return -logits
        return torch.where(logits.abs() < 1, (pos_weight - 1) * if_yes - logits, times(pos_weight, if_yes) - if_no)

    return times(yes, if_yes) + times(no, if_no), lambda: logistic_slope(logits, yes, no), by_target


def logistic_slope(logits: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """The sigmoid rounds to 1/2 near 0, where tanh does not; in the tails it is the other way round."""
    central = ((no - yes) + (no + yes) * (logits / 2).tanh()) / 2
    return torch.where(logits.abs() < 1, central, no * logits.sigmoid() - yes * (-logits).sigmoid())


@closed_form
def _log_loss(p: Tensor, y: Tensor) -> ClosedForm:
    log_yes, log_no = p.log(), (-p).log1p()
    return (
        0 - times(y, log_yes) - times(1 - y, log_no),
        lambda: torch.where((y == 0) | (y == 1), 1 / ((1 - y) - p), (p - y) / (p * (1 - p))),
        lambda: torch.where(p < 0.25, log_no - log_yes, 2 * (1 - 2 * p).atanh()),
    )
