"""Losses that contrast each embedding with the others in its batch."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.losses.calculus import weigh
from lossd.losses.registry import loss, pairwise
from lossd.losses.roles import Embeddings, Kind, Role
from lossd.losses.softmax import log_softmax
from lossd.losses.terms import Terms

Labels = Annotated[Tensor, Role(Kind.KEY, "Any numbers; rows with equal ones belong together.")]


@loss(
    formula=r"\frac1N \sum_i \left( \frac{\lambda}{4} (\|a_i\|^2 + \|p_i\|^2) - \operatorname*{mean}_{j : y_j = y_i}"
    r" \log \operatorname{softmax}(a_i P^\top)_j \right)",
    shapes=["anchor: N D, positive: N D, labels: N", "anchor: N D, positive: N D, labels: N 1"],
    example={
        "anchor": [[1.0, 0.5], [-0.5, 1.0], [0.8, 0.2]],
        "positive": [[0.9, 0.4], [-0.3, 1.2], [1.1, -0.1]],
        "labels": [0, 1, 0],
    },
    cost=lambda layout: pairwise(layout["N"], layout["N"], layout["D"]),
    coupled="each anchor is compared with every positive in the batch",
    source="paddle.nn.functional.npair_loss",
)
def npair_loss(
    anchor: Embeddings,
    positive: Embeddings,
    labels: Labels,
    *,
    l2_reg: Annotated[float, Field(description="The weight of the penalty on the embeddings' lengths.")] = 0.002,
) -> Terms:
    """N-pair loss: each anchor must pick the positives of its label out of the batch, by dot product."""
    labels = labels.flatten()
    same = (labels[:, None] == labels).to(anchor.dtype)
    values = -weigh(log_softmax(anchor @ positive.T), same).sum(1) / same.sum(1)
    if l2_reg:
        values = values + l2_reg / 4 * (anchor.square() + positive.square()).sum(1)
    return Terms(values, "mean")
