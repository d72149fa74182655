"""Losses between pairs of boxes, from their intersection over union."""

import math
from collections.abc import Callable
from typing import Annotated, Unpack

from pydantic import Field
from torch import Tensor

from lossd.numerics.boxes import aspect_angle, giou_loss, hull_sides, iou_loss
from lossd.numerics.elementary import fraction
from lossd.spec import Content, Domain, Epsilon, Kind, Reduction, Role, Terms, elementwise_cost, loss
from lossd.spec.declaration import LossFunction, LossTraits

_CORNERS = Domain(
    "in the order x1, y1, x2, y2, with x1 <= x2 and y1 <= y2",
    lambda boxes: boxes < boxes[..., [0, 1, 0, 1]],
    traceable=True,
)
Boxes = Annotated[Tensor, Role(Kind.PREDICTION, "Predicted boxes, as x1, y1, x2, y2.", _CORNERS, content=Content.BOXES)]
TrueBoxes = Annotated[Tensor, Role(Kind.TARGET, "True boxes, as x1, y1, x2, y2.", _CORNERS, content=Content.BOXES)]

_IOU = r"1 - \frac{I}{U + \epsilon}"
_SYMBOLS = {"I": "the area of the intersection", "U": "that of the union", r"\epsilon": "eps"}
_DISTANCE = r" + \frac{\|\text{centre}_1 - \text{centre}_2\|^2}{\text{hull diagonal}^2 + \epsilon}"


def _box_loss(formula: str, source: str, /, **traits: Unpack[LossTraits]) -> Callable[[LossFunction], LossFunction]:
    traits["source"], traits["symbols"] = source, {**_SYMBOLS, **traits.get("symbols", {})}
    traits["cost"] = lambda layout: elementwise_cost(3 * layout.elements)
    return loss(
        formula=formula,
        shapes="boxes1: *S 4, boxes2: *S 4",
        example={"boxes1": [[0, 0, 4, 3], [1, 1, 2, 2.5]], "boxes2": [[1, 0.5, 5, 4.5], [3, 0, 6, 2]]},
        **traits,
    )


@_box_loss(
    _IOU,
    "the arguments of torchvision.ops.generalized_box_iou_loss; 1 less torchvision.ops.box_iou",
    aliases=["IoU", "intersection over union"],
)
def box_iou_loss(boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7) -> Terms:
    """1 less the intersection over union of each pair of boxes."""
    return Terms(iou_loss(boxes1, boxes2, eps), reduction)


@_box_loss(
    _IOU + r" + \frac{\text{hull} - U}{\text{hull} + \epsilon}",
    "torchvision.ops.generalized_box_iou_loss",
    aliases=["GIoU"],
)
def generalized_box_iou_loss(
    boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7
) -> Terms:
    """GIoU loss: the IoU loss, plus the empty share of the smallest box around both."""
    return Terms(giou_loss(boxes1, boxes2, eps), reduction)


@_box_loss(_IOU + _DISTANCE, "torchvision.ops.distance_box_iou_loss", aliases=["DIoU"])
def distance_box_iou_loss(
    boxes1: Boxes, boxes2: TrueBoxes, *, reduction: Reduction = "none", eps: Epsilon = 1e-7
) -> Terms:
    """DIoU loss: the IoU loss, plus the squared distance between the centres, relative to the box around both."""
    return Terms(iou_loss(boxes1, boxes2, eps) + _separation(boxes1, boxes2, eps), reduction)


@_box_loss(
    _IOU + _DISTANCE + r" + \alpha v, \quad v = \frac{4}{\pi^2} \left( \arctan \frac{w_2}{h_2} - \arctan"
    r" \frac{w_1}{h_1} \right)^2, \quad \alpha = \frac{v}{1 - \text{IoU} + v + \epsilon}",
    "torchvision.ops.complete_box_iou_loss",
    symbols={"w": "a box's width", "h": "its height"},
    aliases=["CIoU"],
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
    overlap_loss = iou_loss(boxes1, boxes2, eps)
    aspect = 4 / math.pi**2 * aspect_angle(boxes1, boxes2).square()
    alpha = fraction(aspect, (overlap_loss + eps).masked_fill(aspect == 0, 1))
    penalty = (alpha.detach() if constant_alpha else alpha) * aspect
    return Terms(overlap_loss + _separation(boxes1, boxes2, eps) + penalty, reduction)


def _separation(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    moves = boxes1 - boxes2
    centre_distance = ((moves[..., :2] + moves[..., 2:]) / 2).square().sum(-1)
    diagonal = hull_sides(boxes1, boxes2).square().sum(-1)
    return centre_distance / (diagonal + eps)
