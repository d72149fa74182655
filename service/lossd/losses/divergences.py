"""Losses between two distributions."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.losses.softmax import log_softmax
from lossd.numerics.calculus import ClosedForm, closed_form, nan_or_zero, times
from lossd.numerics.elementary import exp_excess, log_ratio
from lossd.numerics.exact import second_difference
from lossd.spec import (
    NON_NEGATIVE,
    Kind,
    Logits,
    LogProbabilities,
    Option,
    Reduction,
    Temperature,
    Terms,
    When,
    elementwise_cost,
    loss,
)
from lossd.spec.roles import LOG_PROBABILITIES, LOGITS, TARGET_DISTRIBUTION

Distribution = Annotated[Tensor, replace(TARGET_DISTRIBUTION, kind=Kind.PREDICTION, description="Probabilities.")]
TargetDistribution = Annotated[Tensor, TARGET_DISTRIBUTION]
TeacherLogits = Annotated[Tensor, replace(LOGITS, frozen=True)]
KlTarget = Annotated[
    Tensor,
    replace(
        TARGET_DISTRIBUTION,
        description="Target probabilities, or with log_target their logarithms.",
        domain=replace(NON_NEGATIVE, description="0 or more; for logarithms set log_target"),
        when=(When("log_target", True, replace(LOG_PROBABILITIES, kind=Kind.TARGET)),),
    ),
]
KlReduction = Annotated[
    Literal["mean", "batchmean", "sum", "none"],
    Field(description="batchmean divides by the rows, and is the KL divergence; mean divides by all the elements."),
    Option.REDUCTION,
]


@loss(
    formula=r"y \, (\log y - x)",
    shapes="input: *S, target: *S",
    example={
        "input": [[-0.2231, -2.3026, -2.3026], [-1.6094, -1.2040, -0.6931]],
        "target": [[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]],
        "reduction": "batchmean",
    },
    source="torch.nn.functional.kl_div",
)
def kl_div(
    input: LogProbabilities,
    target: KlTarget,
    *,
    reduction: KlReduction = "mean",
    log_target: Annotated[bool, Field(description="Whether target holds logarithms.")] = False,
) -> Terms:
    """Kullback-Leibler divergence of log-probabilities from a target distribution."""
    values = _relative_entropy(input, target, log_target)
    if reduction == "batchmean":
        return Terms(values, "mean", values.new_ones(values.shape[:1]))
    return Terms(values, reduction)


@closed_form
def _relative_entropy(x: Tensor, target: Tensor, log_target: bool) -> ClosedForm:
    y, log_y = (target.exp(), target) if log_target else (target, target.log())
    gap = log_y - x
    # The gap is infinite only under a target that is not 0, though its exponential may have underflowed.
    value = torch.where(gap == torch.inf, gap, times(y, gap) + nan_or_zero(x))
    return value, lambda: nan_or_zero(x) - y, lambda: times(y, gap + 1) if log_target else gap + 1


@loss(
    formula=r"\tfrac12 \sum_c \left( p_c \log \frac{p_c}{m_c} + q_c \log \frac{q_c}{m_c} \right),"
    r" \quad m = \frac{p + q}{2}",
    shapes="pred: *S C, target: *S C",
    example={"pred": [[0.8, 0.1, 0.1], [0.2, 0.3, 0.5]], "target": [[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]},
    cost=lambda layout: elementwise_cost(2 * layout.elements),
    source="kornia.losses.js_div_loss_2d, with each distribution along the last axis",
)
def js_div(pred: Distribution, target: TargetDistribution, *, reduction: Reduction = "mean") -> Terms:
    """Jensen-Shannon divergence between two sets of probabilities, in nats."""
    return Terms(_jensen_shannon(pred, target).sum(-1), reduction)


@closed_form
def _jensen_shannon(p: Tensor, q: Tensor) -> ClosedForm:
    total, difference = p + q, p - q
    # Where both are 0, either can only rise, and would then be twice the middle.
    log_p, log_q = (
        log_ratio(2 * x, total, lead).masked_fill_(total == 0, math.log(2))
        for x, lead in ((p, difference), (q, -difference))
    )
    tilt = difference / total
    near = difference * tilt.atanh() + total / 2 * (-tilt * tilt).log1p()
    return (
        torch.where(tilt.abs() < 0.5, near, times(p, log_p) + times(q, log_q)) / 2,
        lambda: log_p / 2,
        lambda: log_q / 2,
    )


@loss(
    formula=r"T^2 \sum_c p_c \log \frac{p_c}{q_c}, \quad p = \operatorname{softmax}(t / T),"
    r" \quad q = \operatorname{softmax}(s / T)",
    shapes="student_logits: *S C, teacher_logits: *S C",
    example={
        "student_logits": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]],
        "teacher_logits": [[3.0, 0.0, -2.0], [-1.0, 1.5, 2.0]],
        "temperature": 2.0,
    },
    cost=lambda layout: elementwise_cost(4 * layout.elements),
    source="Hinton, Vinyals and Dean (2015), with the arguments of TRL's GKDTrainer.generalized_jsd_loss, "
    "which at beta 0 is this without the factor T^2",
)
def distillation_loss(
    student_logits: Logits,
    teacher_logits: TeacherLogits,
    *,
    temperature: Temperature = 1.0,
    reduction: Reduction = "mean",
) -> Terms:
    """KL divergence of a student from its teacher, both softened by a temperature.

    The factor T^2 keeps the gradient's size as the temperature changes. The mean divides by the distributions.
    """
    if not student_logits.numel():
        return Terms(student_logits.sum(-1), reduction)
    return Terms(_distillation(student_logits, teacher_logits, temperature).squeeze(-1), reduction)


@closed_form
def _distillation(student: Tensor, teacher: Tensor, temperature: float) -> ClosedForm:
    log_q, log_p = _soften(student, temperature), _soften(teacher, temperature)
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
    divergence = terms.masked_fill_((gap == -torch.inf) & ~q.isnan(), torch.inf).sum(-1, keepdim=True)
    return (
        divergence * temperature * temperature,
        lambda: surplus * temperature,
        lambda: _by_teacher(p, -gap, top) * temperature,
    )


def _by_teacher(p: Tensor, gap: Tensor, top: Tensor) -> Tensor:
    """`p * (gap - mean gap)`, measured from the likeliest class, whose gap may be nearly all of the mean."""
    terms = times(p, gap - gap.gather(-1, top))
    return terms - times(p, terms.sum(-1, keepdim=True))


def _soften(logits: Tensor, temperature: float) -> Tensor:
    return log_softmax((logits - logits.amax(-1, keepdim=True).nan_to_num_(0, 0, 0)) / temperature)
