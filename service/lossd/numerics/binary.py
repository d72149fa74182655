"""The cross-entropy of a yes-or-no prediction, element by element, and its focal form."""

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, times
from lossd.numerics.elementary import expm1, sigmoid, softplus, tanh
from lossd.numerics.primitives import primitive

_TINY = torch.finfo(torch.float64).tiny


@primitive
def log_loss(p: Tensor, target: Tensor) -> Tensor:
    return -(target * p.log() + (1 - target) * (1 - p).log())


@log_loss.stable
@closed_form
def _(p: Tensor, target: Tensor) -> ClosedForm:
    log_yes, log_no = p.log(), (-p).log1p()
    return (
        0 - times(target, log_yes) - times(1 - target, log_no),
        lambda: _log_loss_slope(p, target),
        lambda: torch.where(p < 0.25, log_no - log_yes, 2 * (1 - 2 * p).atanh()),
    )


@closed_form
def _log_loss_slope(p: Tensor, y: Tensor) -> ClosedForm:
    return (
        torch.where((y == 0) | (y == 1), 1 / ((1 - y) - p), (p - y) / (p * (1 - p))),
        lambda: times(y, 1 / p / p) + times(1 - y, 1 / (1 - p) / (1 - p)),
        lambda: -1 / (p * (1 - p)),
    )


@primitive
def logistic_loss(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    p = logits.sigmoid()
    positive = target * p.log() if pos_weight is None else pos_weight * target * p.log()
    return -(positive + (1 - target) * (1 - p).log())


@logistic_loss.stable
@closed_form
def _(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> ClosedForm:
    yes, no = target if pos_weight is None else target * pos_weight, 1 - target
    if_yes, if_no = softplus(-logits), softplus(logits)

    def by_target() -> Tensor:
        if pos_weight is None:
            return -logits
        return torch.where(logits.abs() < 1, (pos_weight - 1) * if_yes - logits, times(pos_weight, if_yes) - if_no)

    return times(yes, if_yes) + times(no, if_no), lambda: _logistic_slope(logits, yes, no), by_target


@closed_form
def _logistic_slope(logits: Tensor, yes: Tensor, no: Tensor) -> ClosedForm:
    """The sigmoid rounds to 1/2 near 0, where tanh does not; in the tails it is the other way round."""
    p, not_p = sigmoid(logits), sigmoid(-logits)
    central = ((no - yes) + (no + yes) * (logits / 2).tanh()) / 2
    value = torch.where(logits.abs() < 1, central, no * p - yes * not_p)
    return value, lambda: (yes + no) * p * not_p, lambda: -not_p, lambda: p


@primitive
def focal_logistic_loss(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    p = logits.sigmoid()
    p_true = p * target + (1 - p) * (1 - target)
    return (1 - p_true) ** gamma * logistic_loss(logits, target)


@focal_logistic_loss.stable
@closed_form
def _(logits: Tensor, target: Tensor, gamma: float) -> ClosedForm:
    p, not_p = sigmoid(logits), sigmoid(-logits)
    miss, nll = p * (1 - target) + not_p * target, logistic_loss(logits, target)
    # Where the chance of a miss underflows, it and the log loss are both exp(-|logit|), whose powers may not.
    sure = (miss < _TINY) & (target == target.round())
    miss, lead = miss.masked_fill(sure, 1), logits.abs().where(sure, 0)
    focus = torch.where(sure, (-gamma * lead).exp(), miss**gamma)
    value = torch.where(sure, (-(gamma + 1) * lead).exp(), focus * nll)
    ratio, direction = (nll / miss).masked_fill(sure, 1), 1 - 2 * target

    def by_logits() -> Tensor:
        slope = _logistic_slope(logits, target, 1 - target) + gamma * times(direction * p * not_p, ratio)
        return torch.where(sure, (gamma + 1) * direction * value, focus * slope)

    return value, by_logits, lambda: times(focus, -logits - gamma * ratio * tanh(logits / 2))


@primitive
def focal_nll(log_p: Tensor, gamma: float) -> Tensor:
    return -((1 - log_p.exp()) ** gamma) * log_p


@focal_nll.stable
@closed_form
def _(log_p: Tensor, gamma: float) -> ClosedForm:
    miss = 0 - expm1(log_p)
    ratio, focus = (-log_p / miss).masked_fill(miss == 0, 1), miss**gamma
    return miss ** (gamma + 1) * ratio, lambda: -focus * (1 + gamma * times(log_p.exp(), ratio))


@primitive
def noisy_logistic_loss(logits: Tensor, floor: float) -> Tensor:
    """The log loss of a positive whose probability runs from `floor` to 1, as under label noise."""
    return -(logits.sigmoid() + floor * (-logits).sigmoid()).log()


@noisy_logistic_loss.stable
def _(logits: Tensor, floor: float) -> Tensor:
    return _noisy_logistic_loss(logits, floor) if floor else softplus(-logits)


@closed_form
def _noisy_logistic_loss(logits: Tensor, floor: float) -> ClosedForm:
    p, not_p = sigmoid(logits), sigmoid(-logits)
    value = -torch.where(logits > 0, ((floor - 1) * not_p).log1p(), (p + floor * not_p).log())
    return value, lambda: (floor - 1) * p * not_p / (p + floor * not_p)
