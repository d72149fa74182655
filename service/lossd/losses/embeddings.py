"""Losses on the distances within given pairs and triplets of vectors."""

import math
from typing import Annotated

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form
from lossd.numerics.elementary import hinge
from lossd.numerics.vectors import cosine, norm
from lossd.spec import Embeddings, Epsilon, Margin, Reduction, Signs, Swap, Terms, elementwise_cost, loss


def _not_nan(number: float) -> float:
    if math.isnan(number):
        raise ValueError("NaN is not the order of a norm")
    return number


NormOrder = Annotated[
    float, Field(allow_inf_nan=True, description="The order of the norm; it may be Infinity."), AfterValidator(_not_nan)
]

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
    lag = _lag(anchor, positive, negative, eps, eps, p)
    if swap:
        lag = torch.maximum(lag, _lag(positive, anchor, negative, -eps, eps, p))
    return Terms(hinge(lag + margin).squeeze(-1), reduction)


@loss(
    formula=r"\max(0, \|a - p + 10^{-6}\|_2 - \|a - n + 10^{-6}\|_2 + m)",
    shapes=_TRIPLETS,
    example=_EXAMPLE,
    cost=lambda layout: elementwise_cost(3 * layout.elements),
    source="torch.nn.functional.triplet_margin_with_distance_loss",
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


@closed_form
def _lag(centre: Tensor, first: Tensor, second: Tensor, first_eps: float, second_eps: float, p: float) -> ClosedForm:
    """How much farther `first` is from the centre than `second`. Where that is little, it comes from their step."""
    pull, push = centre - first + first_eps, centre - second + second_eps
    (far, by_pull), (near, by_push) = norm(pull, p), norm(push, p)
    lag, by_centre = far - near, by_pull - by_push
    if 0 < abs(p) < math.inf:
        opposed = pull.sign() != push.sign()
        mirrored = (first - centre) + (second - centre) - (first_eps + second_eps)
        growth = torch.where(opposed, mirrored, (second - first) + (first_eps - second_eps)) / push
        logs, alike = growth.log1p(), growth.abs() * max(abs(p), 1) < 0.5
        shares = (push / near).abs() ** p
        total = torch.where(alike, shares * (p * logs).expm1(), (pull / near).abs() ** p - shares).sum(-1, keepdim=True)
        stretch, close = total.log1p() / p, total.abs() < 0.5
        lag = torch.where(close, near * stretch.expm1(), lag)
        by_centre = torch.where(close & alike & ~opposed, by_push * ((p - 1) * (logs - stretch)).expm1(), by_centre)
    return lag, lambda: by_centre, lambda: -by_pull, lambda: by_push
