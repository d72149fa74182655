"""Lengths and angles along the last axis, which results keep. No square overflows, and a zero vector has slope 0."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, first_order_only, nan_or_zero, times
from lossd.numerics.exact import determinant, power_of_two_scale
from lossd.numerics.primitives import primitive


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _norm(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The p-norm and its slope. As in torch p may be negative or infinite, and 0 counts the elements that are not 0."""
    first_order_only("its elements interact through a distance")
    if p == 2:
        scale = power_of_two_scale(x)
        scaled = x * (1 / scale)
        if (root := dot(scaled, scaled).sqrt()).isfinite().all():
            return scale * root, scaled / root.masked_fill(root == 0, 1)
    sizes = x.abs()
    if not p or not x.numel():
        return (sizes.sign() + nan_or_zero(x)).sum(-1, keepdim=True), nan_or_zero(x)
    scale = sizes.amax(-1, keepdim=True) if p > 0 else sizes.amin(-1, keepdim=True)
    ratios = (sizes / scale).masked_fill(sizes == scale, 1)
    total = (ratios**p).sum(-1, keepdim=True)
    slope_scale = total ** (1 / p - 1) + nan_or_zero(total)
    return scale * total ** (1 / p), times(x.sign(), ratios ** (p - 1)) * slope_scale


@primitive
def length(x: Tensor) -> Tensor:
    norm: Tensor = x.norm(2, -1, keepdim=True)
    return norm


@length.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    value, slope = _norm(x, 2)
    return value, lambda: slope


@primitive
def unit(x: Tensor) -> Tensor:
    """`x` scaled to length 1. A zero vector stays 0."""
    return x / length(x)


@unit.stable
def _(x: Tensor) -> Tensor:
    scaled = x / power_of_two_scale(x)
    squares = dot(scaled, scaled)
    return scaled * squares.masked_fill(squares == 0, torch.inf).rsqrt()


@primitive
def cosine(a: Tensor, b: Tensor, complement: Tensor) -> Tensor:
    """The cosine between float64 vectors or, where `complement` is set, 1 less it. It is 0 beside a zero vector."""
    cos = dot(a, b) / (a.norm(2, -1, keepdim=True) * b.norm(2, -1, keepdim=True))
    return torch.where(complement, 1 - cos, cos)


@cosine.stable
@closed_form
def _(a: Tensor, b: Tensor, complement: Tensor) -> ClosedForm:
    a_scale, b_scale = power_of_two_scale(a), power_of_two_scale(b)
    a, b = a * (1 / a_scale), b * (1 / b_scale)
    over_a, over_b = (dot(x, x).rsqrt().nan_to_num(torch.nan, posinf=0) for x in (a, b))
    cos = dot(a, b) * over_a * over_b
    across = _rejection(b, a, over_a) * over_b  # the part of b's direction at right angles to a
    sin_squared, sense = dot(across, across), 1 - 2 * complement
    return (
        torch.where(complement, torch.where(cos > 0.5, sin_squared / (1 + cos), 1 - cos), cos),
        lambda: across * (sense * over_a / a_scale),
        lambda: (a * (over_a * sin_squared) - across * cos) * (sense * over_b / b_scale),
    )


def _rejection(b: Tensor, a: Tensor, over_a: Tensor) -> Tensor:
    """`b` less its projection on `a`. Nearly all of that is taken off exactly, by cancelling a's largest element."""
    if not a.numel():
        return b
    pivot = a.abs().argmax(-1, keepdim=True)
    a_pivot = a.gather(-1, pivot)
    rest = determinant(b, b.gather(-1, pivot), a, a_pivot) * (1 / a_pivot.masked_fill(a_pivot == 0, 1))
    return rest - a * (dot(rest, a) * over_a * over_a)


@primitive
def distance_gap(
    centre: Tensor, first: Tensor, second: Tensor, first_eps: float, second_eps: float, p: float
) -> Tensor:
    """How much farther `first` is from the centre than `second`."""
    first_distance: Tensor = (centre - first + first_eps).norm(p, -1, keepdim=True)
    second_distance: Tensor = (centre - second + second_eps).norm(p, -1, keepdim=True)
    return first_distance - second_distance


@distance_gap.stable
@closed_form
def _(centre: Tensor, first: Tensor, second: Tensor, first_eps: float, second_eps: float, p: float) -> ClosedForm:
    """A small gap is worked out from the step between `first` and `second`, since the two distances would cancel."""
    pull, push = centre - first + first_eps, centre - second + second_eps
    (far, by_pull), (near, by_push) = _norm(pull, p), _norm(push, p)
    gap, by_centre = far - near, by_pull - by_push
    step = (second - first) + (first_eps - second_eps)
    mirrored = (first - centre) + (second - centre) - (first_eps + second_eps)
    if p == 2:  # a difference of squares is a product
        close = (gap.abs() < near / 2) & (near > 1e-300) & (near < 1e300)
        both = torch.where((pull < 0) ^ (push < 0), -mirrored, pull + push)
        gap = torch.where(close, dot(step, both / (far + near)), gap)
        by_centre = torch.where(close, (step - by_push * gap) * (1 / far), by_centre)
    elif 0 < abs(p) < math.inf:
        opposed = pull.sign() != push.sign()
        growth = torch.where(opposed, mirrored, step) / push
        logs, alike = growth.log1p(), growth.abs() * max(abs(p), 1) < 0.5
        shares = (push / near).abs() ** p
        total = torch.where(alike, shares * (p * logs).expm1(), (pull / near).abs() ** p - shares).sum(-1, keepdim=True)
        stretch, close = total.log1p() / p, total.abs() < 0.5
        gap = torch.where(close, near * stretch.expm1(), gap)
        by_centre = torch.where(close & alike & ~opposed, by_push * ((p - 1) * (logs - stretch)).expm1(), by_centre)
    return gap, lambda: by_centre, lambda: -by_pull, lambda: by_push
