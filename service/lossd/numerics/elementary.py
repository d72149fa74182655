"""Functions of one number, right in value and slope from the smallest float to infinity."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero

_EXPONENTIAL_SERIES = [1 / math.factorial(power) for power in range(11, 1, -1)]


def sign(x: Tensor) -> Tensor:
    return x.sign() + nan_or_zero(x)


@closed_form
def absolute(x: Tensor) -> ClosedForm:
    return x.abs(), lambda: sign(x)


@closed_form
def square(x: Tensor) -> ClosedForm:
    return x * x, lambda: x + x


@closed_form
def hinge(x: Tensor, *, power: float = 1, active_at_zero: bool = True) -> ClosedForm:
    """`max(x, 0) ** power`. Torch's losses differ on the slope at the kink, and ours follow each."""
    excess = x.clamp(min=0)
    if power == 1:
        return excess, lambda: (x >= 0 if active_at_zero else x > 0) + nan_or_zero(x)
    return excess**power, lambda: (power * excess ** (power - 1)).masked_fill_(x <= 0, 0)


@closed_form
def softplus(x: Tensor) -> ClosedForm:
    """`log(1 + exp(x))`, which from 40 on is x to the last bit."""
    return torch.nn.functional.softplus(x, threshold=40), x.sigmoid


@closed_form
def huber(x: Tensor, delta: float) -> ClosedForm:
    slope = x.clamp(-delta, delta)
    return slope * x.sub(slope, alpha=0.5), lambda: slope


@closed_form
def log_cosh(x: Tensor) -> ClosedForm:
    size = x.abs()
    return torch.where(size < 20, (2 * (x / 2).sinh().square()).log1p(), size - math.log(2)), x.tanh


def exp_excess(x: Tensor) -> Tensor:
    """`exp(x) - 1 - x`, by its series where the subtraction would cancel."""
    series = torch.zeros_like(x)
    for coefficient in _EXPONENTIAL_SERIES:
        series.add_(coefficient).mul_(x)
    return torch.where(x.abs() < 0.125, series * x, x.expm1() - x)


def log_ratio(top: Tensor, bottom: Tensor | float, difference: Tensor) -> Tensor:
    """`log(top / bottom)`, given `top - bottom` as the caller knows it before any rounding."""
    relative = difference / bottom
    return torch.where(relative.abs() < 0.5, relative.log1p(), (top / bottom).log())


def ramp(x: Tensor) -> Tensor:
    """`max(x, 0)` with slope 1/2 at 0, as `torch.maximum` shares a tie."""
    return torch.maximum(x, x.new_zeros(()))


def share(part: Tensor, rest: Tensor, whole: Tensor | None = None) -> Tensor:
    """`part / (part + rest)`, whose slope autograd loses as it nears 1. `whole` is the sum, if it is better known."""
    return _share(part, rest, (part + rest if whole is None else whole).detach())


@closed_form
def _share(part: Tensor, rest: Tensor, whole: Tensor) -> ClosedForm:
    value = part / whole
    return value, lambda: rest / whole / whole, lambda: -value / whole
