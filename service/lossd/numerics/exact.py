"""Differences that keep their digits when nearly everything cancels, by carrying each rounding error along."""

import torch
from torch import Tensor

from lossd.numerics.primitives import primitive

_SPLITTER = 2.0**27 + 1  # cuts a float64 into halves whose products are exact


@primitive
def second_difference(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return (a - b) - (c - d)


@second_difference.stable
def _(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    errors = subtraction_error(a, b) - subtraction_error(c, d)
    return (a - b) - (c - d) + errors.nan_to_num_(0, 0, 0)


def determinant(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """`a * d - b * c`, for float64 of moderate size."""
    return (a * d - b * c) + (_product_error(a, d) - _product_error(b, c))


def power_of_two_scale(x: Tensor) -> Tensor:
    """A power of two near the largest element along the last axis, to divide by without rounding.

    Its reciprocal is exact too.
    """
    if not x.numel():
        return x.new_ones(())
    return (
        (x.detach().abs().amax(-1, keepdim=True).frexp().exponent - 1)
        .to(x.dtype)
        .exp2()
        .clamp(min=torch.finfo(x.dtype).tiny)
    )


def subtraction_error(a: Tensor, b: Tensor) -> Tensor:
    """What `a - b` loses to rounding, by Knuth's two-sum."""
    a, b = a.detach(), b.detach()
    rounded = a - b
    taken = a - rounded
    return (a - (rounded + taken)) + (taken - b)


def _product_error(a: Tensor, b: Tensor) -> Tensor:
    """Dekker's two-product."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return (a_high * b_high - a * b) + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    spread = x * _SPLITTER
    high = spread - (spread - x)
    return high, x - high
