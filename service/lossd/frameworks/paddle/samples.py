"""Paddle's losses that score each sample as a whole."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.arguments import DISTRIBUTION
from lossd.frameworks.arithmetic import one_hot
from lossd.frameworks.declaration import ArgumentMapping, Derived, Precondition, Quirk
from lossd.frameworks.paddle import paddle
from lossd.frameworks.shapes import check_norm_order
from lossd.losses.embeddings import NormOrder
from lossd.spec import ClassIds, Embeddings, Epsilon, Margin, Reduction, Swap, Terms

_Regions = Annotated[Tensor, replace(DISTRIBUTION, warning_check=None)]  # each class may have had its own sigmoid


@paddle.loss(
    r"1 - \frac{2 \sum p y}{\sum p + \sum y + \epsilon}",
    "input: N *D C, label: N *D 1",
    (examples.PROBABILITIES, [[0], [2]]),
    ArgumentMapping(
        "dice_loss",
        precondition=Precondition(
            "class ids, and the mean", lambda call: call.to_onehot_y and call.reduction == "mean"
        ),
        adds=lambda call: {"to_onehot_y": True, "reduction": "mean"},
        accounts_for=["to_onehot_y", "smooth_nr", "reduction"],
        input=Derived(
            "input", "classes last", lambda call: call.input.movedim(1, -1), lambda call: call.input.movedim(-1, 1)
        ),
        label=Derived(
            "target", "classes last", lambda call: call.target.movedim(1, -1), lambda call: call.label.movedim(-1, 1)
        ),
        epsilon="smooth_dr",
    ),
    Quirk(
        "Each sample has one score, over all its classes and positions together; epsilon is in the denominator only."
    ),
    "The classes are last, and labels are class ids with a trailing axis of size 1.",
)
def dice_loss(input: _Regions, label: ClassIds, *, epsilon: Epsilon = 1e-5) -> Terms:
    """One minus the Dice overlap of each sample, averaged."""
    predicted, true = input.flatten(1), one_hot(label[..., 0], input.shape[-1], input).flatten(1)
    return Terms(1 - 2 * (predicted * true).sum(1) / (predicted.sum(1) + true.sum(1) + epsilon), "mean")


@paddle.loss(
    r"\max(0, \|a - p + \epsilon\|_p - \|a - n + \epsilon\|_p + m)",
    "input: *S C, positive: *S C, negative: *S C",
    examples.TRIPLET,
    ArgumentMapping("triplet_margin_loss", input="anchor", epsilon="eps"),
    check=check_norm_order,
    symbols={"a": "input", "p": "positive", "n": "negative", "m": "margin", r"\|\cdot\|_p": "the norm of degree `p`"},
)
def triplet_margin_loss(
    input: Embeddings,
    positive: Embeddings,
    negative: Embeddings,
    *,
    margin: Annotated[Margin, Field(ge=0)] = 1.0,
    p: NormOrder = 2,
    epsilon: Epsilon = 1e-6,
    swap: Swap = False,
    reduction: Reduction = "mean",
) -> Terms:
    """The input should be nearer to the positive than to the negative, by the margin."""

    def distance(left: Tensor, right: Tensor) -> Tensor:
        return torch.pairwise_distance(left, right, p, epsilon)

    far = distance(input, negative)
    if swap:
        far = torch.minimum(far, distance(positive, negative))
    return Terms((distance(input, positive) - far + margin).clamp_min(0), reduction)
