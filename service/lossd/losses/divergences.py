"""Losses between two distributions."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from lossd.numerics.divergences import jensen_shannon, relative_entropy, softened_divergence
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
    signed=True,
    source="torch.nn.functional.kl_div",
    aliases=["KL", "KLD", "Kullback-Leibler divergence", "relative entropy"],
)
def kl_div(
    input: LogProbabilities,
    target: KlTarget,
    *,
    reduction: KlReduction = "mean",
    log_target: Annotated[bool, Field(description="Whether target holds logarithms.")] = False,
) -> Terms:
    """Kullback-Leibler divergence of log-probabilities from a target distribution."""
    values = relative_entropy(input, target, log_target)
    if reduction == "batchmean":
        return Terms(values, "mean", values.new_ones(values.shape[:1]))
    return Terms(values, reduction)


@loss(
    formula=r"\tfrac12 \sum_c \left( p_c \log \frac{p_c}{m_c} + q_c \log \frac{q_c}{m_c} \right),"
    r" \quad m = \frac{p + q}{2}",
    shapes="pred: *S C, target: *S C",
    example={"pred": [[0.8, 0.1, 0.1], [0.2, 0.3, 0.5]], "target": [[0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]},
    cost=lambda layout: elementwise_cost(2 * layout.elements),
    source="kornia.losses.js_div_loss_2d, with each distribution along the last axis",
    symbols={"q": "target"},
    aliases=["JSD", "Jensen-Shannon divergence"],
)
def js_div(pred: Distribution, target: TargetDistribution, *, reduction: Reduction = "mean") -> Terms:
    """Jensen-Shannon divergence between two sets of probabilities, in nats."""
    return Terms(jensen_shannon(pred, target).sum(-1), reduction)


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
    symbols={"s": "student_logits", "t": "teacher_logits", "T": "temperature"},
    aliases=["knowledge distillation", "KD"],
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
    return Terms(softened_divergence(student_logits, teacher_logits, temperature).squeeze(-1), reduction)
