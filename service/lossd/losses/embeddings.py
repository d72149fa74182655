"""Losses on the distances within given pairs and triplets of vectors."""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from lossd.numerics.calculus import weigh
from lossd.numerics.elementary import hinge, square
from lossd.numerics.vectors import cosine, distance_gap, length
from lossd.spec import Embeddings, Epsilon, Margin, Reduction, Signs, Swap, Terms, elementwise_cost, loss
from lossd.spec.roles import TARGET_PROBABILITIES


def _not_nan(number: float) -> float:
    if math.isnan(number):
        raise ValueError("NaN is not the order of a norm")
    return number


NormOrder = Annotated[
    float, Field(allow_inf_nan=True, description="The order of the norm; it may be Infinity."), AfterValidator(_not_nan)
]

Similarity = Annotated[Tensor, replace(TARGET_PROBABILITIES, description="1 for a similar pair, 0 for another.")]

_TRIPLETS = "anchor: *S C, positive: *S C, negative: *S C"
_EXAMPLE = {
    "anchor": [[1.0, 0.5], [-0.5, 1.0]],
    "positive": [[0.9, 0.1], [0.3, 1.2]],
    "negative": [[1.2, -0.4], [-0.6, 0.7]],
}


@loss(
    formula=r"\begin{cases} 1 - \cos(x_1, x_2) & y = 1 \\ \max(0, \cos(x_1, x_2) - m) & y = -1 \end{cases}",
    shapes="input1: *S C, input2: *S C, target: *S",
    example={"input1": [[1.0, 0.5], [-0.5, 1.0]], "input2": [[0.9, 0.1], [0.3, 1.2]], "target": [1, -1]},
    cost=lambda layout: elementwise_cost(3 * layout.elements),
    source="torch.nn.functional.cosine_embedding_loss",
    symbols={"x_1": "input1", "x_2": "input2", "y": "target", "m": "margin"},
)
def cosine_embedding_loss(
    input1: Embeddings, input2: Embeddings, target: Signs, *, margin: Margin = 0.0, reduction: Reduction = "mean"
) -> Terms:
    """Pairs should point the same way where the target is 1, and apart where it is -1.

    The cosine with a zero vector is 0, and has no gradient.
    """
    alike = target > 0
    values = cosine(input1, input2, alike[..., None]).squeeze(-1)
    return Terms(torch.where(alike, values, hinge(values - margin)), reduction)


@loss(
    formula=r"\max(0, \|a - p + \epsilon\|_p - \|a - n + \epsilon\|_p + m)",
    shapes=_TRIPLETS,
    example=_EXAMPLE,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
    source="torch.nn.functional.triplet_margin_loss",
    symbols={
        "a": "anchor",
        "p": "positive",
        "n": "negative",
        "m": "margin",
        r"\|\cdot\|_p": "the norm of degree `p`",
        r"\epsilon": "eps",
    },
    aliases=["triplet loss"],
)
def triplet_margin_loss(
    anchor: Embeddings,
    positive: Embeddings,
    negative: Embeddings,
    *,
    margin: Margin = 1.0,
    p: NormOrder = 2,
    eps: Epsilon = 1e-6,
    swap: Swap = False,
    reduction: Reduction = "mean",
) -> Terms:
    """The anchor should be nearer to the positive than to the negative, by the margin.

    A distance of 0 has a gradient of 0, so `eps` may be 0.
    """
    gap = distance_gap(anchor, positive, negative, eps, eps, p)
    if swap:
        gap = torch.maximum(gap, distance_gap(positive, anchor, negative, -eps, eps, p))
    return Terms(hinge(gap + margin).squeeze(-1), reduction)


@loss(
    formula=r"\max(0, \|a - p + 10^{-6}\|_2 - \|a - n + 10^{-6}\|_2 + m)",
    shapes=_TRIPLETS,
    example=_EXAMPLE,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
    source="torch.nn.functional.triplet_margin_with_distance_loss",
    symbols={"a": "anchor", "p": "positive", "n": "negative", "m": "margin"},
)
def triplet_margin_with_distance_loss(
    anchor: Embeddings,
    positive: Embeddings,
    negative: Embeddings,
    *,
    margin: Margin = 1.0,
    swap: Swap = False,
    reduction: Reduction = "mean",
) -> Terms:
    """The triplet loss with torch's default distance; a request cannot carry a `distance_function`."""
    return triplet_margin_loss(anchor, positive, negative, margin=margin, swap=swap, reduction=reduction)


@loss(
    formula=r"\tfrac12 \left( y \, d^2 + (1 - y) \max(0, m - d)^2 \right), \quad d = \|x_1 - x_2\|",
    shapes="input1: *S C, input2: *S C, target: *S",
    example={"input1": [[1.0, 0.5], [-0.5, 1.0]], "input2": [[0.9, 0.1], [-0.1, 1.2]], "target": [1, 0]},
    cost=lambda layout: elementwise_cost(2 * layout.elements),
    aliases=["ContrastiveLoss", "siamese loss", "pairwise contrastive loss"],
    source="Hadsell, Chopra and LeCun (2006), with 1 for similar pairs as in sentence-transformers' ContrastiveLoss",
    symbols={"x_1": "input1", "x_2": "input2", "y": "target", "m": "margin"},
)
def contrastive_loss(
    input1: Embeddings, input2: Embeddings, target: Similarity, *, margin: Margin = 1.0, reduction: Reduction = "mean"
) -> Terms:
    """Similar pairs are pulled together, and others pushed apart to the margin, by the square of the distance."""
    difference = input1 - input2
    pull, push = square(difference).sum(-1), hinge(margin - length(difference).squeeze(-1), power=2)
    return Terms(0.5 * (weigh(pull, target) + weigh(push, 1 - target)), reduction)
