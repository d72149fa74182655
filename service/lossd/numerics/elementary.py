"""Functions of one number, right in value and slope from the smallest float to infinity."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.primitives import primitive

_EXPONENTIAL_SERIES = [1 / math.factorial(power) for power in range(11, 1, -1)]


@primitive
def absolute(x: Tensor) -> Tensor:
    return x.abs()


@absolute.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return x.abs(), lambda: x.sign() + nan_or_zero(x)


@primitive
def square(x: Tensor) -> Tensor:
    return x**2


@square.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return x * x, lambda: x + x


@primitive
def hinge(x: Tensor, *, power: float = 1, active_at_zero: bool = True) -> Tensor:
    """`max(x, 0) ** power`. Torch's losses differ on the slope at the kink, and ours follow each."""
    excess = x.clamp(min=0) if active_at_zero else x.relu()
    return excess if power == 1 else excess**power


@hinge.stable
@closed_form
def _(x: Tensor, *, power: float = 1, active_at_zero: bool = True) -> ClosedForm:
    excess = x.clamp(min=0)
    if power == 1:
        return excess, lambda: (x >= 0 if active_at_zero else x > 0) + nan_or_zero(x)
    return excess**power, lambda: (power * x.masked_fill(x <= 0, 1) ** (power - 1)).masked_fill(x <= 0, 0)


@primitive
def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


@sigmoid.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return x.sigmoid(), lambda: _sigmoid_slope(x)


@closed_form
def _sigmoid_slope(x: Tensor) -> ClosedForm:
    return x.sigmoid() * (-x).sigmoid(), lambda: -_sigmoid_slope(x) * tanh(x / 2)


@primitive
def opposed_sigmoids(x: Tensor, shift: Tensor) -> Tensor:
    return x.sigmoid() + (shift - x).sigmoid()


@opposed_sigmoids.stable
@closed_form
def _(x: Tensor, shift: Tensor) -> ClosedForm:
    def by_x() -> Tensor:
        # For a small shift the two slopes cancel, so their difference is taken as a product.
        near = (shift.abs() < 1) & (x.abs() < 300)
        half_shift, middle = shift.where(near, 0) / 2, (x - shift / 2).where(near, 0)
        first, second = _sigmoid_slope(x), _sigmoid_slope(x - shift)
        return torch.where(near, -4 * first * middle.sinh() * second * half_shift.sinh(), first - second)

    return x.sigmoid() + (shift - x).sigmoid(), by_x, lambda: _sigmoid_slope(x - shift)


@primitive
def tanh(x: Tensor) -> Tensor:
    return x.tanh()


@tanh.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return x.tanh(), lambda: 4 * _sigmoid_slope(2 * x)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * tanh(x / cap)


@primitive
def exp(x: Tensor) -> Tensor:
    return x.exp()


@exp.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    """A closed form, so that a result that overflowed and was then clipped or masked leaves no NaN in the gradient."""
    value = x.exp()
    return value, lambda: exp(x) if torch.is_grad_enabled() else value


@primitive
def log(x: Tensor) -> Tensor:
    return x.log()


@log.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    """A closed form, so that the logarithm of 0 leaves no NaN in the gradient where its weight is 0."""
    return x.log(), lambda: _reciprocal(x)


@closed_form
def _reciprocal(x: Tensor) -> ClosedForm:
    return 1 / x, lambda: -1 / x / x


@primitive
def expm1(x: Tensor) -> Tensor:
    return x.exp() - 1


@expm1.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return x.expm1(), x.exp  # autograd takes the slope as the value plus 1, which is 0 for x under -37


@primitive
def softplus(x: Tensor) -> Tensor:
    return (1 + x.exp()).log()


@softplus.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    return torch.nn.functional.softplus(x, threshold=40), lambda: sigmoid(x)  # from 40 on it is x to the last bit


@primitive
def log_cosh(x: Tensor) -> Tensor:
    return x.cosh().log()


@log_cosh.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    size = x.abs()
    return torch.where(size < 20, (2 * (x / 2).sinh().square()).log1p(), size - math.log(2)), lambda: tanh(x)


@primitive
def huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    return torch.where(size <= delta, 0.5 * error**2, delta * (size - 0.5 * delta))


@huber.stable
@closed_form
def _(error: Tensor, delta: float) -> ClosedForm:
    slope = error.clamp(-delta, delta)
    return slope * error.sub(slope, alpha=0.5), lambda: slope


@primitive
def smooth_l1(error: Tensor, beta: float) -> Tensor:
    size = error.abs()
    return torch.where(size < beta, 0.5 * error**2 / beta, size - 0.5 * beta)


@smooth_l1.stable
@closed_form
def _(error: Tensor, beta: float) -> ClosedForm:
    clamped = error.clamp(-beta, beta)
    slope = clamped / beta  # dividing first keeps the square from underflowing
    return slope * error.sub(clamped, alpha=0.5), lambda: slope


@primitive
def pinball(error: Tensor, alpha: float) -> Tensor:
    """`error` is the prediction less the target."""
    return alpha * (-error).relu() + (1 - alpha) * error.relu()


@pinball.stable
@closed_form
def _(error: Tensor, alpha: float) -> ClosedForm:
    slope = error.sign() * (error.new_tensor(alpha).where(error < 0, 1 - alpha)) + nan_or_zero(error)
    return times(slope, error), lambda: slope


@primitive
def fraction(part: Tensor, rest: Tensor, whole: Tensor | None = None) -> Tensor:
    """`part / (part + rest)`, whose slope autograd loses as it nears 1. `whole` is the sum, if it is better known."""
    return part / (part + rest)


@fraction.stable
@closed_form
def _(part: Tensor, rest: Tensor, whole: Tensor | None = None) -> ClosedForm:
    total = part + rest if whole is None else whole
    value = part / total
    return value, lambda: rest / total / total, lambda: -value / total


def ramp(x: Tensor) -> Tensor:
    """`max(x, 0)` with slope 1/2 at 0, as `torch.maximum` shares a tie."""
    return torch.maximum(x, x.new_zeros(()))


@primitive
def exp_excess(x: Tensor) -> Tensor:
    return x.exp() - x - 1


@exp_excess.stable
@closed_form
def _(x: Tensor) -> ClosedForm:
    """By its series where the subtraction would cancel."""
    series = x.new_full((), _EXPONENTIAL_SERIES[0])
    for coefficient in _EXPONENTIAL_SERIES[1:]:
        series = x.new_full((), coefficient).addcmul(series, x)
    return torch.where(x.abs() < 0.125, series * x * x, x.expm1() - x), lambda: expm1(x)


def log_ratio(top: Tensor, bottom: Tensor | float, difference: Tensor) -> Tensor:
    """`log(top / bottom)`, given `top - bottom` as the caller knows it before any rounding."""
    relative = difference / bottom
    return torch.where(relative > -0.9, relative.log1p(), (top / bottom).log())
