"""The unit deviance of the Tweedie family."""

from typing import NamedTuple

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, times
from lossd.numerics.elementary import exp_excess, log_ratio
from lossd.numerics.primitives import primitive


@primitive
def tweedie(prediction: Tensor, y: Tensor, power: float, log_input: bool) -> Tensor:
    mean = prediction.exp() if log_input else prediction
    if power == 0:
        return (y - mean) ** 2
    if power == 1:
        return 2 * (y * (y.where(y > 0, 1) / mean).log() - y + mean)
    if power == 2:
        return 2 * ((mean / y).log() + y / mean - 1)
    saturated = y.relu() ** (2 - power) / ((1 - power) * (2 - power))
    return 2 * (saturated - y * mean ** (1 - power) / (1 - power) + mean ** (2 - power) / (2 - power))


@tweedie.stable
@closed_form
def _(prediction: Tensor, y: Tensor, power: float, log_input: bool) -> ClosedForm:
    mean = _Mean(prediction, log_input)
    if power == 0:
        half = mean.less(y) ** 2 / 2
    else:
        # In t = log(mean / y) the deviance is y^a (expm1(a t) / a - expm1(b t) / b), whose first-order terms cancel.
        a, b, t = 2 - power, 1 - power, mean.log_over(y)
        near = (exp_excess(a * t) / a if a else 0) - (exp_excess(b * t) / b if b else 0)
        rising, falling = _box_cox(t, a), _box_cox(t, b)
        far = torch.where(rising.isinf(), rising.abs(), rising - falling)
        half = y**a * torch.where(t.abs() * max(abs(a), abs(b)) < 1, near, far)
        if a > 0:
            half = torch.where(y <= 0, mean.to_the(a) / a - times(y, mean.to_the(b) / (b or 1)), half)
    return (
        2 * half,
        lambda: _by_prediction(prediction, y, power, log_input),
        lambda: _by_target(prediction, y, power, log_input),
    )


class _Mean(NamedTuple):
    prediction: Tensor
    is_log: bool

    def to_the(self, power: float) -> Tensor:
        return (self.prediction * power).exp() if self.is_log and power else self.prediction**power

    def log_over(self, y: Tensor) -> Tensor:
        return self.prediction - y.log() if self.is_log else log_ratio(self.prediction, y, self.prediction - y)

    def less(self, y: Tensor) -> Tensor:
        if not self.is_log:
            return self.prediction - y
        return torch.where(self.prediction.abs() < 0.5, self.prediction.expm1() + (1 - y), self.prediction.exp() - y)


def _box_cox(log: Tensor, power: float) -> Tensor:
    return (power * log).expm1() / power if power else log


@closed_form
def _by_prediction(prediction: Tensor, y: Tensor, power: float, log_input: bool) -> ClosedForm:
    mean, exponent = _Mean(prediction, log_input), log_input - power
    factor = mean.to_the(exponent)

    def curvature() -> Tensor:
        # The derivative of mean^(exponent + 1) - y mean^exponent, by the mean or by its logarithm.
        first = (exponent + 1) * mean.to_the(exponent + log_input) if exponent + 1 else torch.zeros_like(factor)
        return 2 * (first - times(exponent * y, mean.to_the(exponent + log_input - 1)))

    return 2 * torch.where(y == 0, mean.to_the(exponent + 1), mean.less(y) * factor), curvature, lambda: -2 * factor


@closed_form
def _by_target(prediction: Tensor, y: Tensor, power: float, log_input: bool) -> ClosedForm:
    mean, b = _Mean(prediction, log_input), 1 - power
    if power == 0:
        half = -mean.less(y)
    else:
        at_zero = -mean.to_the(b) / b if b > 0 else -torch.inf
        half = torch.where(y <= 0, at_zero, -(y**b) * _box_cox(mean.log_over(y), b))
    return 2 * half, lambda: -2 * mean.to_the(log_input - power), lambda: 2 * y.relu() ** -power
