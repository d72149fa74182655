"""Negative log-likelihoods, element by element."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.elementary import exp_excess, log_ratio
from lossd.numerics.primitives import primitive

LOG_TWO_PI = math.log(2 * math.pi)


@primitive
def poisson_nll(x: Tensor, count: Tensor, eps: float | None, full: bool) -> Tensor:
    """`x` is the rate or, without `eps`, its logarithm. `full` adds Stirling's approximation of log(count!)."""
    value = x.exp() - count * x if eps is None else x - count * (x + eps).log()
    if not full:
        return value
    large = count.clamp(min=1)
    return value + (large * large.log() - large + 0.5 * (2 * math.pi * large).log()).where(count > 1, 0)


@poisson_nll.stable
@closed_form
def _(x: Tensor, count: Tensor, eps: float | None, full: bool) -> ClosedForm:
    rate, log_rate = (x.exp(), x) if eps is None else (x, log_ratio(x + eps, 1, x - 1 + eps))
    value = torch.where(rate == torch.inf, rate + nan_or_zero(count), rate - times(count, log_rate))
    by_count = -log_rate
    if full:
        # Stirling's terms cancel most of the loss near the best rate, so the sum is taken in one piece.
        large = count.where(count > 1, 1)
        gap = _log_rate_over_count(x, large, eps)
        deviance = torch.where(gap.abs() < 1, large * exp_excess(gap) - (eps or 0), rate - large - large * gap)
        value = torch.where((count > 1) & (rate < torch.inf), deviance + (large.log() + LOG_TWO_PI) / 2, value)
        by_count = torch.where(count > 1, 0.5 / large - gap, by_count)
    return value, lambda: _poisson_slope(x, count, eps), lambda: by_count


@closed_form
def _log_rate_over_count(x: Tensor, count: Tensor, eps: float | None) -> ClosedForm:
    if eps is None:
        return x - count.log(), lambda: torch.ones_like(x), lambda: -1 / count
    return log_ratio(x + eps, count, x - count + eps), lambda: 1 / (x + eps), lambda: -1 / count


@closed_form
def _poisson_slope(x: Tensor, count: Tensor, eps: float | None) -> ClosedForm:
    if eps is None:
        rate = x.exp()
        return torch.where(x.abs() < 1, x.expm1() + (1 - count), rate - count), lambda: rate, lambda: -x.new_ones(())
    rate = x + eps
    value = torch.where((count == 0) | (x == torch.inf), 1 + nan_or_zero(x), (x - count + eps) / rate)
    return value, lambda: times(count, 1 / rate / rate), lambda: -1 / rate


@primitive
def gaussian_nll(error: Tensor, variance: Tensor, eps: float) -> Tensor:
    floored = variance.clamp(min=eps)
    return 0.5 * (floored.log() + error**2 / floored)


@gaussian_nll.stable
@closed_form
def _(error: Tensor, variance: Tensor, eps: float) -> ClosedForm:
    floored = variance.clamp(min=eps)
    slope = error / floored
    squares = slope * error
    return (
        (floored.log() + squares) / 2,
        lambda: slope,
        lambda: ((1 - squares) / floored / 2).masked_fill(variance < eps, 0),
    )
