"""Losses between pairs of boxes, from their intersection over union.

Areas are sums of the strips that the boxes' edges cut, never differences, so nearly equal boxes keep their digits.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lossd.numerics.elementary import ramp, share
from lossd.numerics.exact import binade, determinant, subtraction_error
from lossd.spec import Content, Domain, Epsilon, Kind, Reduction, Role, Terms, elementwise_cost, loss
from lossd.spec.declaration import LossFunction

_CORNERS = Domain(
    "in the order x1, y1, x2, y2, with x1 <= x2 and y1 <= y2",
    lambda boxes: boxes < np.concatenate([boxes[..., :2], boxes[..., :2]], -1),
)
Boxes = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted boxes, as x1, y1, x2, y2.", _CORNERS, content=Content.BOXES)]
TrueBoxes = Annotated[Tensor, Role(Kind.TARGET, "True boxes, as x1, y1, x2, y2.", _CORNERS, content=Content.BOXES)]

_IOU = r"1 - \frac{I}{U + \epsilon}"
_DISTANCE = r" + \frac{\|\text{centre}_1 - \text{centre}_2\|^2}{\text{hull diagonal}^2 + \epsilon}"


def _box_loss(formula: str, source: str) -> Callable[[LossFunction], LossFunction]:
    return loss(
        formula=formula,
        shapes="boxes1: *S 4, boxes2: *S 4",
        example={"boxes1": [[0, 0, 4, 3], [1, 1, 2, 2.5]], "boxes2": [[1, 0.5, 5, 4.5], [3, 0, 6, 2]]},
        cost=lambda layout: elementwise_cost(3 * layout.elements),
        source=source,
    )


@_box_loss(_IOU, "the arguments of torchvision.ops.generalized_box_iou_loss; 1 less torchvision.ops.box_iou")
def box_iou_loss(boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7) -> Terms:
    """1 less the intersection over union of each pair of boxes."""
    return Terms(_Strips.of(boxes1, boxes2).iou_loss(eps), reduction)


@_box_loss(_IOU + r" + \frac{\text{hull} - U}{\text{hull} + \epsilon}", "torchvision.ops.generalized_box_iou_loss")
def generalized_box_iou_loss(
    boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7
) -> Terms:
    """GIoU loss: the IoU loss, plus the empty share of the smallest box around both."""
    strips = _Strips.of(boxes1, boxes2)
    return Terms(strips.iou_loss(eps) + share(strips.empty(), strips.unshared() + strips.shared() + eps), reduction)


@_box_loss(_IOU + _DISTANCE, "torchvision.ops.distance_box_iou_loss")
def distance_box_iou_loss(
    boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7
) -> Terms:
    """DIoU loss: the IoU loss, plus the squared distance between the centres, relative to the box around both."""
    return Terms(_Strips.of(boxes1, boxes2).iou_loss(eps) + _separation(boxes1, boxes2, eps), reduction)


@_box_loss(
    _IOU + _DISTANCE + r" + \alpha v, \quad v = \frac{4}{\pi^2} \left( \arctan \frac{w_2}{h_2} - \arctan"
    r" \frac{w_1}{h_1} \right)^2, \quad \alpha = \frac{v}{1 - \text{IoU} + v + \epsilon}",
    "torchvision.ops.complete_box_iou_loss",
)
def complete_box_iou_loss(
    boxes1: Boxes,
    boxes2: TrueBoxes,
    *,
    reduction: Reduction = "none",
    eps: Epsilon = 1e-7,
    constant_alpha: Annotated[bool, Field(description="Hold alpha constant in the gradient.")] = False,
) -> Terms:
    """CIoU loss: the DIoU loss, plus a term for the difference in aspect ratio.

    The gradient is the true derivative; `constant_alpha` gives torchvision's. A box that is a point has an angle of 0.
    `eps` stands in every denominator, where torchvision passes it to alpha alone.
    """
    iou_loss = _Strips.of(boxes1, boxes2).iou_loss(eps)
    aspect = (2 / math.pi * _turn(boxes1, boxes2)).square()
    alpha = share(aspect, (iou_loss + eps).masked_fill(aspect == 0, 1))
    penalty = (alpha.detach() if constant_alpha else alpha) * aspect
    return Terms(iou_loss + _separation(boxes1, boxes2, eps) + penalty, reduction)


class _Strips(NamedTuple):
    """Along x and along y, the length that only the first box covers, only the second, both, and neither."""

    first: Tensor
    second: Tensor
    both: Tensor
    gap: Tensor

    @classmethod
    def of(cls, boxes1: Tensor, boxes2: Tensor) -> "_Strips":
        (low1, high1), (low2, high2) = boxes1.split(2, -1), boxes2.split(2, -1)
        overlap = torch.minimum(high1, high2) - torch.maximum(low1, low2)
        apart = overlap <= 0
        return cls(
            torch.where(apart, high1 - low1, ramp(low2 - low1) + ramp(high1 - high2)),
            torch.where(apart, high2 - low2, ramp(low1 - low2) + ramp(high2 - high1)),
            overlap.masked_fill(apart, 0),
            (-overlap).where(apart, 0),
        )

    def shared(self) -> Tensor:
        return _area(self.both, self.both)

    def unshared(self) -> Tensor:
        alone = self.first + self.second
        corners = _area(self.first, self.first) + _area(self.second, self.second)
        return corners + _area(alone, self.both) + _area(self.both, alone)

    def empty(self) -> Tensor:
        covered = self.first + self.second + self.both
        corners = _area(self.first, self.second) + _area(self.second, self.first)
        return corners + _area(self.gap, covered + self.gap) + _area(covered, self.gap)

    def iou_loss(self, eps: float) -> Tensor:
        return share(self.unshared() + eps, self.shared())


def _area(widths: Tensor, heights: Tensor) -> Tensor:
    return widths[..., 0] * heights[..., 1]


def _turn(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The angle between the diagonals, taken in one piece since their own angles may be nearly equal."""
    (w1, h1, w1_error, h1_error), (w2, h2, w2_error, h2_error) = _diagonal(boxes1), _diagonal(boxes2)
    rough = w2 * h1 - w1 * h2
    with torch.no_grad():
        cross = determinant(w2, w1, h2, h1) + (w2_error * h1 + w2 * h1_error) - (w1_error * h2 + w1 * h2_error)
    return torch.atan2(cross + (rough - rough.detach()), w1 * w2 + h1 * h2)


def _diagonal(boxes: Tensor) -> tuple[Tensor, ...]:
    """Width, height and their rounding errors, scaled to about 1. A point stands upright."""
    low, high = boxes.split(2, -1)
    sides = high - low
    sides = sides.where(sides.any(-1, keepdim=True), sides.new_tensor([0, 1]))
    return (torch.cat([sides, subtraction_error(high, low)], -1) / binade(sides)).unbind(-1)


def _separation(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    moves = boxes1 - boxes2
    hull = torch.maximum(boxes1[..., 2:], boxes2[..., 2:]) - torch.minimum(boxes1[..., :2], boxes2[..., :2])
    return ((moves[..., :2] + moves[..., 2:]) / 2).square().sum(-1) / (hull.square().sum(-1) + eps)
