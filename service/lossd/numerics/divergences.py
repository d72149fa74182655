"""Divergences between two distributions."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.elementary import exp_excess, log_ratio
from lossd.numerics.exact import second_difference
from lossd.numerics.primitives import primitive
from lossd.numerics.softmax import tempered_log_softmax


@primitive
def relative_entropy(log_q: Tensor, target: Tensor, log_target: bool) -> Tensor:
    """Each class's term of KL(p || q). `target` holds p or, with `log_target`, its logarithm."""
    p, log_p = (target.exp(), target) if log_target else (target, target.where(target > 0, 1).log())
    return p * (log_p - log_q)


@relative_entropy.stable
@closed_form
def _(log_q: Tensor, target: Tensor, log_target: bool) -> ClosedForm:
    p, log_p = (target.exp(), target) if log_target else (target, target.log())
    gap = log_p - log_q
    # The gap is infinite only under a target that is not 0, though its exponential may have underflowed.
    value = torch.where(gap == torch.inf, gap, times(p, gap) + nan_or_zero(log_q))

    def by_log_target() -> Tensor:
        return times(p, (gap + 1).masked_fill(p == 0, 0))

    return value, lambda: nan_or_zero(log_q) - p, by_log_target if log_target else lambda: gap + 1


@primitive
def jensen_shannon(p: Tensor, q: Tensor) -> Tensor:
    """Each class's term."""
    log_middle = ((p + q) / 2).where(p + q > 0, 1).log()
    return (relative_entropy(log_middle, p, False) + relative_entropy(log_middle, q, False)) / 2


@jensen_shannon.stable
@closed_form
def _(p: Tensor, q: Tensor) -> ClosedForm:
    total, difference = p + q, p - q
    log_p, log_q = _log_over_middle(p, q), _log_over_middle(q, p)
    tilt = difference / total
    near = difference * tilt.atanh() + total / 2 * (-tilt * tilt).log1p()
    return (
        torch.where(tilt.abs() < 0.5, near, times(p, log_p) + times(q, log_q)) / 2,
        lambda: log_p / 2,
        lambda: log_q / 2,
    )


@closed_form
def _log_over_middle(p: Tensor, q: Tensor) -> ClosedForm:
    total = p + q
    # Where both are 0, p can only rise, and would then be twice the middle.
    value = log_ratio(2 * p, total, p - q).masked_fill(total == 0, math.log(2))
    return value, lambda: times(q, 1 / total / p), lambda: -1 / total


@primitive
def softened_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) of logits over a temperature, times its square. The result keeps the class axis."""
    log_q, log_p = tempered_log_softmax(student, temperature), tempered_log_softmax(teacher, temperature)
    return relative_entropy(log_q, log_p, True).sum(-1, keepdim=True) * temperature**2


@softened_divergence.stable
@closed_form
def _(student: Tensor, teacher: Tensor, temperature: float) -> ClosedForm:
    if not student.numel():
        return student.sum(-1, keepdim=True), lambda: student, lambda: teacher
    log_q, log_p = tempered_log_softmax(student, temperature), tempered_log_softmax(teacher, temperature)
    q, p = log_q.exp(), log_p.exp()

    # For a student near its teacher, log(q / p) is better known from the logits than from log_q and log_p.
    log_top, top = log_p.max(-1, keepdim=True)
    student_top = student.gather(-1, top)
    shift = second_difference(student, teacher, student_top, teacher.gather(-1, top)) / temperature
    shifted = ((student - student_top) / temperature + log_top).exp()
    growth = torch.where(shift < 1, p * shift.expm1(), shifted - p).sum(-1, keepdim=True)
    gap = torch.where(growth.abs() < 0.5, shift - growth.log1p(), log_q - log_p)

    # Adding q - p, which sums to 0, leaves no term negative.
    near = gap.abs() < 1
    surplus = torch.where(near, p * gap.expm1(), q - p)
    terms = torch.where(near, p * exp_excess(gap), surplus - times(p, gap))
    divergence = terms.masked_fill((gap == -torch.inf) & ~q.isnan(), torch.inf).sum(-1, keepdim=True)
    return (
        divergence * temperature * temperature,
        lambda: surplus * temperature,
        lambda: _by_teacher(p, -gap, top) * temperature,
    )


def _by_teacher(p: Tensor, gap: Tensor, top: Tensor) -> Tensor:
    """`p * (gap - mean gap)`, measured from the likeliest class, whose gap may be nearly all of the mean."""
    terms = times(p, gap - gap.gather(-1, top))
    return terms - times(p, terms.sum(-1, keepdim=True))
