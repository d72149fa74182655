"""Losses that fall to 0 once the right answer leads by a margin."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import hinge
from lossd.numerics.indexing import is_class, pick
from lossd.numerics.margins import multilabel_hinge
from lossd.spec import (
    ClassIds,
    ClassWeight,
    Content,
    Kind,
    Margin,
    Params,
    Prediction,
    Reduction,
    Role,
    Scores,
    Signs,
    Terms,
    elementwise_cost,
    loss,
    refuse_where,
)
from lossd_client.wire.dtypes import Array

LabelLists = Annotated[
    Tensor,
    Role(
        Kind.INTEGER,
        "The ids of each row's true classes, then -1 if they do not fill it.",
        content=Content.CLASS_ID_LISTS,
    ),
]


@loss(
    formula=r"\max(0, m - y \, (x_1 - x_2))",
    shapes="input1: *S, input2: *S, target: *S",
    example={"input1": [0.8, 0.1, -0.4], "input2": [0.2, 0.7, 0.3], "target": [1, 1, -1], "margin": 1.0},
    source="torch.nn.functional.margin_ranking_loss",
    symbols={"x_1": "input1", "x_2": "input2", "y": "target", "m": "margin"},
    aliases=["pairwise ranking"],
)
def margin_ranking_loss(
    input1: Scores, input2: Scores, target: Signs, *, margin: Margin = 0.0, reduction: Reduction = "mean"
) -> Terms:
    """Hinge loss on pairs of scores: the first should be higher where the target is 1, lower where it is -1."""
    return Terms(hinge(margin - target * (input1 - input2)), reduction)


@loss(
    formula=r"\begin{cases} x & y = 1 \\ \max(0, m - x) & y = -1 \end{cases}",
    shapes="input: *S, target: *S",
    example={"input": [0.3, 0.4, 1.7], "target": [1, -1, -1]},
    signed=True,
    source="torch.nn.functional.hinge_embedding_loss",
    symbols={"m": "margin"},
)
def hinge_embedding_loss(
    input: Prediction, target: Signs, *, margin: Margin = 1.0, reduction: Reduction = "mean"
) -> Terms:
    """Distances should be small where the target is 1, and beyond the margin where it is -1."""
    return Terms(torch.where(target > 0, input, hinge(margin - input)), reduction)


@loss(
    formula=r"\frac{w_y}{C} \sum_{c \ne y} \max(0, m - x_y + x_c)^p",
    shapes=[
        "input: N C, target: N, weight: C",
        "input: C, target: , weight: C",
        "input: C, target: 1, weight: C",
    ],
    example={"input": [[0.9, 0.2, -0.5], [0.1, 0.8, 0.4]], "target": [0, 2]},
    source="torch.nn.functional.multi_margin_loss",
    symbols={"m": "margin", "p": "p"},
    aliases=["multiclass hinge", "SVM"],
)
def multi_margin_loss(
    input: Scores,
    target: ClassIds,
    weight: ClassWeight | None = None,
    *,
    p: Annotated[float, Field(gt=0, description="The power of each hinge.")] = 1,
    margin: Margin = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Multiclass hinge loss: the true class should lead every other by the margin."""
    ids = target.reshape(input.shape[:-1])
    own = is_class(ids[..., None], input.shape[-1], -1)
    shortfalls = (input - pick(input, ids, -1)[..., None] + margin).masked_fill(own, 0)
    values = hinge(shortfalls, power=p, active_at_zero=False).mean(-1)
    return Terms(weigh(values, None if weight is None else weight.take(ids)).reshape(target.shape), reduction)


def _check_label_lists(inputs: Mapping[str, Array], params: Params) -> None:
    ids = inputs["target"]
    classes = ids.shape[-1]
    read = np.cumsum(ids < 0, -1) <= (ids < 0)  # up to and including the first negative
    refuse_where(
        read & ((ids < -1) | (ids >= classes)), ids, "target", f"a class id below {classes}, or -1 to end the row"
    )


@loss(
    formula=r"\frac1C \sum_{j \in y} \sum_{c \notin y} \max(0, 1 - x_j + x_c)",
    shapes=["input: N C, target: N C", "input: C, target: C"],
    example={"input": [[0.1, 0.2, 0.4, 0.8], [0.5, -0.3, 1.9, 0.0]], "target": [[3, 0, -1, -1], [2, -1, -1, -1]]},
    check=_check_label_lists,
    cost=lambda layout: elementwise_cost(4 * layout.elements),
    source="torch.nn.functional.multilabel_margin_loss",
)
def multilabel_margin_loss(input: Scores, target: LabelLists, *, reduction: Reduction = "mean") -> Terms:
    """Multilabel hinge loss: every true class should lead every false one by 1."""
    listed = (target < 0).cumsum(-1) == 0
    ids = target * listed
    is_true = torch.zeros_like(ids).scatter_add_(-1, ids, listed.long()) > 0
    return Terms(multilabel_hinge(input, ids, listed, is_true).mean(-1), reduction)
