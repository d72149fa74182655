"""Losses on yes-or-no predictions, each element by itself."""

from typing import Annotated

from torch import Tensor

from lossd.numerics.binary import log_loss, logistic_loss
from lossd.numerics.calculus import weigh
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
    Tensor,
    Role(
        Kind.CONSTANT,
        "A weight for the positive term, usually one for each class.",
        content=Content.WEIGHTS,
        positives_only=True,
    ),
]


@loss(
    formula=r"-w \left( y \log x + (1 - y) \log (1 - x) \right)",
    shapes="input: *S, target: *S, weight: ~*S",
    example={"input": [0.9, 0.2, 0.6], "target": [1.0, 0.0, 0.25]},
    source="torch.nn.functional.binary_cross_entropy",
    aliases=["BCE", "BCELoss", "binary log loss"],
)
def binary_cross_entropy(
    input: Probabilities, target: TargetProbabilities, weight: Weight | None = None, *, reduction: Reduction = "mean"
) -> Terms:
    """Cross-entropy of predicted probabilities.

    Nothing is clamped: a certain and wrong prediction has an infinite loss.
    """
    return Terms(weigh(log_loss(input, target), weight), reduction)


@loss(
    formula=r"-w \left( p \, y \log \sigma(x) + (1 - y) \log \sigma(-x) \right)",
    shapes="input: *S, target: *S, weight: ~*S, pos_weight: ~*S",
    example={"input": [2.0, -1.5, 0.3], "target": [1.0, 0.0, 0.25]},
    source="torch.nn.functional.binary_cross_entropy_with_logits",
    symbols={"p": "pos_weight"},
    aliases=[
        "BCEWithLogitsLoss",
        "sigmoid_cross_entropy_with_logits",
        "weighted_cross_entropy_with_logits",
        "binary:logistic",
    ],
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
    aliases=["logistic loss"],
)
def soft_margin_loss(input: Scores, target: Signs, *, reduction: Reduction = "mean") -> Terms:
    """Logistic loss of scores against labels of 1 and -1."""
    return Terms(softplus(-target * input), reduction)
