"""Lengths and angles along the last axis, which results keep. No square overflows, and a zero vector has slope 0."""

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.exact import binade, determinant


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def norm(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The p-norm and its slope. As in torch p may be negative or infinite, and 0 counts the elements that are not 0."""
    sizes = x.abs()
    if not p or not x.numel():
        return (sizes.sign() + nan_or_zero(x)).sum(-1, keepdim=True), nan_or_zero(x)
    scale = sizes.amax(-1, keepdim=True) if p > 0 else sizes.amin(-1, keepdim=True)
    ratios = (sizes / scale).masked_fill_(sizes == scale, 1)
    total = (ratios**p).sum(-1, keepdim=True)
    slope_scale = total ** (1 / p - 1) + nan_or_zero(total)
    return scale * total ** (1 / p), times(x.sign(), ratios ** (p - 1)) * slope_scale


def unit(x: Tensor) -> Tensor:
    """`x` scaled to length 1. A zero vector stays 0."""
    scaled = x / binade(x)
    squares = dot(scaled, scaled)
    return scaled * squares.masked_fill(squares == 0, torch.inf).rsqrt()


@closed_form
def cosine(a: Tensor, b: Tensor, complement: Tensor) -> ClosedForm:
    """The cosine between float64 vectors or, where `complement` is set, 1 less it. It is 0 beside a zero vector."""
    a_scale, b_scale = binade(a), binade(b)
    a, b = a / a_scale, b / b_scale
    over_a, over_b = (dot(x, x).rsqrt().nan_to_num_(torch.nan, posinf=0) for x in (a, b))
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
    rest = determinant(b, b.gather(-1, pivot), a, a_pivot) / a_pivot.masked_fill(a_pivot == 0, 1)
    return rest - a * (dot(rest, a) * over_a * over_a)
