import numpy as np
from mpmath import mp

from tests.losses.oracles import oracle, reduce, stop_gradient


def _draw(d):
    corners = np.sort(d.real((2, 2, 2)), 1)
    moved = np.sort(d.near(corners), 1)
    return {"boxes1": corners.reshape(2, 4), "boxes2": moved.reshape(2, 4)} | d.maybe(eps=1e-100)


def _sides(boxes):
    return boxes[:, 2:] - boxes[:, :2]


def _intersection_union_hull(a, b):
    inner = np.maximum(0, np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).prod(1)
    hull = np.maximum(a[:, 2:], b[:, 2:]) - np.minimum(a[:, :2], b[:, :2])
    return inner, _sides(a).prod(1) + _sides(b).prod(1) - inner, hull


@oracle(_draw, interacts=True)
def box_iou_loss(boxes1, boxes2, eps=1e-7, reduction="none"):
    inner, union, _ = _intersection_union_hull(boxes1, boxes2)
    return reduce(1 - inner / (union + eps), reduction)


@oracle(_draw, interacts=True)
def generalized_box_iou_loss(boxes1, boxes2, eps=1e-7, reduction="none"):
    _, union, hull = _intersection_union_hull(boxes1, boxes2)
    return reduce(box_iou_loss(boxes1, boxes2, eps) + (hull.prod(1) - union) / (hull.prod(1) + eps), reduction)


@oracle(_draw, interacts=True)
def distance_box_iou_loss(boxes1, boxes2, eps=1e-7, reduction="none"):
    apart = (boxes1[:, :2] + boxes1[:, 2:]) / 2 - (boxes2[:, :2] + boxes2[:, 2:]) / 2
    hull = _intersection_union_hull(boxes1, boxes2)[2]
    return reduce(box_iou_loss(boxes1, boxes2, eps) + (apart**2).sum(1) / ((hull**2).sum(1) + eps), reduction)


@oracle(lambda d: _draw(d) | d.maybe(constant_alpha=True), interacts=True)
def complete_box_iou_loss(boxes1, boxes2, eps=1e-7, constant_alpha=False, reduction="none"):
    first, second = (np.array([mp.atan(w / h) for w, h in _sides(boxes)]) for boxes in (boxes1, boxes2))
    v = (second - first) ** 2 * 4 / mp.pi**2
    alpha = v / (box_iou_loss(boxes1, boxes2, eps) + v + eps)
    penalty = v * (stop_gradient(alpha) if constant_alpha else alpha)
    return reduce(distance_box_iou_loss(boxes1, boxes2, eps) + penalty, reduction)
