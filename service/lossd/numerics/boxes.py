"""The geometry of pairs of boxes, each given as x1, y1, x2, y2.

In the stable forms an area is a sum of the strips that the boxes' edges cut, never a difference, so nearly equal boxes
keep their digits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lossd.numerics.elementary import fraction, ramp
from lossd.numerics.exact import determinant, power_of_two_scale, subtraction_error
from lossd.numerics.primitives import primitive


def hull_sides(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The width and height of the smallest box around both."""
    return torch.maximum(boxes1[..., 2:], boxes2[..., 2:]) - torch.minimum(boxes1[..., :2], boxes2[..., :2])


def _intersection_and_union(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    overlap = torch.minimum(boxes1[..., 2:], boxes2[..., 2:]) - torch.maximum(boxes1[..., :2], boxes2[..., :2])
    intersection = overlap.relu().prod(-1)
    area1 = (boxes1[..., 2:] - boxes1[..., :2]).prod(-1)
    area2 = (boxes2[..., 2:] - boxes2[..., :2]).prod(-1)
    union = area1 + area2 - intersection
    return intersection, union


@primitive
def iou_loss(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    intersection, union = _intersection_and_union(boxes1, boxes2)
    return 1 - intersection / (union + eps)


@iou_loss.stable
def _(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    strips = _Strips.of(boxes1, boxes2)
    return fraction(strips.unshared() + eps, strips.shared())


@primitive
def giou_loss(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    intersection, union = _intersection_and_union(boxes1, boxes2)
    iou = intersection / (union + eps)
    hull = hull_sides(boxes1, boxes2).prod(-1)
    return 1 - iou + (hull - union) / (hull + eps)


@giou_loss.stable
def _(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    strips = _Strips.of(boxes1, boxes2)
    shared, unshared = strips.shared(), strips.unshared() + eps
    return fraction(unshared, shared) + fraction(strips.empty(), unshared + shared)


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


def _area(widths: Tensor, heights: Tensor) -> Tensor:
    return widths[..., 0] * heights[..., 1]


@primitive
def aspect_angle(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The angle between the boxes' diagonals."""
    sides1, sides2 = boxes1[..., 2:] - boxes1[..., :2], boxes2[..., 2:] - boxes2[..., :2]
    return (sides2[..., 0] / sides2[..., 1]).atan() - (sides1[..., 0] / sides1[..., 1]).atan()


@aspect_angle.stable
def _(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Taken in one piece, since the diagonals' own angles may be nearly equal."""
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
    return (torch.cat([sides, subtraction_error(high, low)], -1) / power_of_two_scale(sides)).unbind(-1)
