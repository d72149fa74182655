"""Losses on a language model's logits."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lossd.losses.divergences import TeacherLogits
from lossd.numerics.calculus import weigh
from lossd.numerics.divergences import mixture_divergence, softened_divergence, softmax_log_ratio
from lossd.numerics.elementary import soft_cap, square
from lossd.numerics.indexing import label_weights, pick
from lossd.numerics.softmax import log_softmax, logsumexp, tempered_log_softmax
from lossd.spec import IgnoreIndex, Logits, Option, Reduction, Temperature, Terms, elementwise_cost, loss
from lossd.spec.roles import CLASS_IDS

TokenIds = Annotated[
    Tensor, replace(CLASS_IDS, description="The tokens, unshifted: each is predicted by the one before.", shifted=True)
]
ShiftedIds = Annotated[Tensor, replace(CLASS_IDS, description="Each position's own target, used in place of labels.")]
MaskingIds = Annotated[Tensor, replace(CLASS_IDS, description="Token ids, read only to leave out the ignored ones.")]
Softcap = Annotated[float | None, Field(gt=0, description="Each logit x becomes softcap * tanh(x / softcap).")]
ZLoss = Annotated[float, Field(description="The weight of the z-loss, the square of each position's logsumexp.")]
ItemsInBatch = Annotated[
    Annotated[float, Field(gt=0)] | None,
    Field(description="Divide the sum by this, as under gradient accumulation, where it counts all the steps' tokens."),
]
JsdReduction = Annotated[
    Literal["batchmean", "mean", "sum", "none"],
    Field(
        description="batchmean divides by the tokens kept or, without labels, by the rows; mean also by the classes."
    ),
    Option.REDUCTION,
]

_LOGITS = [[[2.0, 0.5, -1.0], [0.1, 0.2, 3.0], [1.0, -0.5, 0.3]], [[-0.4, 1.5, 0.2], [0.7, -1.2, 0.9], [0.0, 2.2, 0.6]]]


@loss(
    formula=r"-\log \operatorname{softmax}(x_t)_{y_{t+1}} + z \operatorname{logsumexp}(x_t)^2",
    shapes="logits: *S T C, labels: *S T, shift_labels: *S T",
    example={"logits": _LOGITS, "labels": [[1, 0, 2], [0, 1, -100]]},
    log_likelihood=True,
    aliases=["ForCausalLMLoss", "next-token cross-entropy", "language modelling loss", "perplexity"],
    source="transformers.loss.loss_utils.ForCausalLMLoss, with softcap and lse_square_scale as in Liger Kernel",
    symbols={"z": "lse_square_scale", "t": "the position"},
)
def causal_lm_loss(
    logits: Logits,
    labels: TokenIds,
    shift_labels: ShiftedIds | None = None,
    *,
    num_items_in_batch: ItemsInBatch = None,
    ignore_index: IgnoreIndex = -100,
    softcap: Softcap = None,
    lse_square_scale: ZLoss = 0.0,
    reduction: Reduction = "mean",
) -> Terms:
    """Cross-entropy of each position's logits against the next token.

    The last position predicts nothing. The totals count predicted tokens, so the perplexity is exp(sum / weight).
    """
    if shift_labels is None:
        shift_labels = torch.cat([labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)], -1)
    ids, kept = label_weights(shift_labels, None, ignore_index)
    logits = soft_cap(logits, softcap)
    values = 0 - pick(log_softmax(logits), ids)
    if lse_square_scale:
        values = values + lse_square_scale * square(logsumexp(logits)).squeeze(-1)
    return over_items(Terms(weigh(values, kept), reduction, kept), num_items_in_batch)


@loss(
    formula=r"\beta \, p \log \frac{p}{m} + (1 - \beta) \, q \log \frac{q}{m}, \quad m = \beta p + (1 - \beta) q,"
    r" \quad p = \operatorname{softmax}(t / T), \quad q = \operatorname{softmax}(s / T)",
    shapes="student_logits: N *D C, teacher_logits: N *D C, labels: N *D",
    example={"student_logits": _LOGITS[0], "teacher_logits": _LOGITS[1], "reduction": "batchmean"},
    cost=lambda layout: elementwise_cost(5 * layout.elements, unreduced=layout.elements),
    aliases=["generalised Jensen-Shannon divergence", "JSD", "GKD", "LigerJSD"],
    source="TRL's GKDTrainer.generalized_jsd_loss (1.20)",
    symbols={"s": "student_logits", "t": "teacher_logits", "T": "temperature"},
)
def generalized_jsd_loss(
    student_logits: Logits,
    teacher_logits: TeacherLogits,
    labels: MaskingIds | None = None,
    *,
    beta: Annotated[float, Field(ge=0, le=1, description="The teacher's share of the mixture.")] = 0.5,
    temperature: Temperature = 1.0,
    reduction: JsdReduction = "batchmean",
    num_items_in_batch: ItemsInBatch = None,
    ignore_index: IgnoreIndex = -100,
) -> Terms:
    """Jensen-Shannon divergence of a student and its teacher from an unequal mixture of the two.

    A `beta` of 0 gives KL(teacher || student), and 1 gives KL(student || teacher). The unreduced loss has a term for
    each class, and is 0 at an ignored token.
    """
    if beta in (0, 1) and reduction != "none":
        pair = (teacher_logits, student_logits) if beta else (student_logits, teacher_logits)
        values = softened_divergence(*pair, temperature) / temperature**2
    else:
        log_q = tempered_log_softmax(student_logits, temperature)
        log_p = tempered_log_softmax(teacher_logits, temperature)
        log_ratio = softmax_log_ratio(log_q, log_p, student_logits, teacher_logits, temperature)
        values = mixture_divergence(log_q, log_p, log_ratio, beta)
    kept = values.new_ones(values.shape[:-1]) if labels is None else labels != ignore_index
    if reduction == "batchmean":
        terms = Terms(weigh(values, kept[..., None]), "mean", values.new_ones(len(values)) if labels is None else kept)
    else:
        terms = Terms(weigh(values, kept[..., None]), reduction, kept * student_logits.shape[-1])
    return over_items(terms, num_items_in_batch)


def over_items(terms: Terms, count: float | None) -> Terms:
    """The sum over a given count, in place of a mean. The totals stay as they were, so that they still add up."""
    if count is None:
        return terms
    return Terms(terms.values / count, "none" if terms.reduction == "none" else "sum", terms.weights, terms.values)
