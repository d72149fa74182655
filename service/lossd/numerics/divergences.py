"""Divergences between two distributions."""

import math

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.elementary import exp, exp_excess, expm1, log_ratio, sigmoid
from lossd.numerics.exact import second_difference
from lossd.numerics.primitives import primitive
from lossd.numerics.softmax import softmax, tempered, tempered_log_softmax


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
    near = difference * (log_p - log_q) / 2 + total / 2 * (-tilt * tilt).log1p()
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
    q, p = softmax(tempered(student, temperature)), softmax(tempered(teacher, temperature))
    gap = _log_ratio_from_logits(log_q, log_p, q, p, student, teacher, temperature)

    # Adding q - p, which sums to 0, leaves no term negative.
    near = gap.abs() < 1
    surplus = torch.where(near, p * gap.expm1(), q - p)
    terms = torch.where(near, p * exp_excess(gap), surplus - times(p, gap))
    divergence = terms.masked_fill((gap == -torch.inf) & ~q.isnan(), torch.inf).sum(-1, keepdim=True)
    return (
        divergence * temperature * temperature,
        lambda: surplus * temperature,
        lambda: _by_teacher(p, -gap, teacher.argmax(-1, keepdim=True)) * temperature,
    )


def _by_teacher(p: Tensor, gap: Tensor, top: Tensor) -> Tensor:
    """`p * (gap - mean gap)`, measured from the likeliest class, whose gap may be nearly all of the mean."""
    terms = times(p, gap - gap.gather(-1, top))
    return terms - times(p, terms.sum(-1, keepdim=True))


def _log_ratio_from_logits(
    log_q: Tensor, log_p: Tensor, q: Tensor, p: Tensor, student: Tensor, teacher: Tensor, temperature: float
) -> Tensor:
    """For a student near its teacher, log(q / p) is better known from the logits than from log_q and log_p."""
    top = teacher.argmax(-1, keepdim=True)
    student_top, teacher_top = student.gather(-1, top), teacher.gather(-1, top)
    lead = log_p.gather(-1, top) - log_q.gather(-1, top)
    near = (lead.abs() < 0.5) & (student_top - teacher_top).isfinite()
    shift = second_difference(student, teacher, student_top, teacher_top) / temperature
    growth = torch.where(shift < 1, p * shift.expm1(), q * lead.exp() - p).where(near, 0).sum(-1, keepdim=True)
    return torch.where(near, shift - growth.log1p(), log_q - log_p)


@primitive
def softmax_log_ratio(log_q: Tensor, log_p: Tensor, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """`log_q` and `log_p` are the log_softmax of those logits over the temperature."""
    return log_q - log_p


@softmax_log_ratio.stable
@closed_form
def _(log_q: Tensor, log_p: Tensor, student: Tensor, teacher: Tensor, temperature: float) -> ClosedForm:
    value = log_q - log_p
    if value.numel():
        value = _log_ratio_from_logits(log_q, log_p, log_q.exp(), log_p.exp(), student, teacher, temperature)
    return value, lambda: log_q.new_ones(()), lambda: -log_q.new_ones(())


@primitive
def mixture_divergence(log_q: Tensor, log_p: Tensor, log_q_over_p: Tensor, beta: float) -> Tensor:
    """Each class's term of the generalised Jensen-Shannon divergence; at a beta of 0 or 1, of the KL divergence."""
    q, p = log_q.exp(), log_p.exp()
    if beta in (0, 1):
        return q * log_q_over_p if beta else -p * log_q_over_p
    log_mixture = (beta * p + (1 - beta) * q).log()
    return beta * p * (log_p - log_mixture) + (1 - beta) * q * (log_q - log_mixture)


@mixture_divergence.stable
def _(log_q: Tensor, log_p: Tensor, log_q_over_p: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        log_weight, gap = (log_q, log_q_over_p) if beta else (log_p, -log_q_over_p)
        return times(exp(log_weight), gap.masked_fill(log_weight == -torch.inf, 0))
    return _mixture_terms(log_q, log_p, log_q_over_p, beta)


@closed_form
def _mixture_terms(log_q: Tensor, log_p: Tensor, gap: Tensor, beta: float) -> ClosedForm:
    q, p = (1 - beta) * log_q.exp(), beta * log_p.exp()
    over_q, over_p = _log_mixture(-gap, beta, 1 - beta), _log_mixture(gap, 1 - beta, beta)  # log(mixture / each)
    by_q, by_p = 0 - times(q, over_q.masked_fill(q == 0, 0)), 0 - times(p, over_p.masked_fill(p == 0, 0))
    # Adding the mixture less its two parts, which is 0, leaves no term negative.
    near = q * exp_excess(over_q) + p * exp_excess(over_p)
    return torch.where(gap.abs() < 1, near, by_q + by_p), lambda: by_q, lambda: by_p


@closed_form
def _log_mixture(x: Tensor, share: float, rest: float) -> ClosedForm:
    """`log(rest + share * exp(x))`. The two add up to 1, but either may be too small to be had from the other."""
    far = torch.logaddexp(x + math.log(share), x.new_tensor(math.log(rest)))
    rise = share * x.expm1()
    value = torch.where((x < 700) & (rise > -0.9), rise.log1p(), far)
    return value, lambda: sigmoid(x + (math.log(share) - math.log(rest)))


@primitive
def importance_weighted_kl(logps: Tensor, ref_logps: Tensor, old_logps: Tensor) -> Tensor:
    """One sample's estimate of KL(policy || reference), where the sample was drawn from the old policy."""
    kl = (ref_logps - logps).exp() - (ref_logps - logps) - 1
    return kl * (logps - old_logps).exp()


@importance_weighted_kl.stable
@closed_form
def _(logps: Tensor, ref_logps: Tensor, old_logps: Tensor) -> ClosedForm:
    ratio, gap = exp(logps - old_logps), ref_logps - logps
    near, small, reference_ratio = gap < 1, gap.clamp(max=1), exp(ref_logps - old_logps)
    value = torch.where(near, ratio * exp_excess(small), reference_ratio - ratio * (gap + 1))
    return (
        value,
        lambda: -ratio * gap,
        lambda: torch.where(near, ratio * expm1(small), reference_ratio - ratio),
        lambda: -value,
    )
