"""pytorch-metric-learning's losses, each with its default distance and reducer."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize, softplus

from lossd.frameworks import examples
from lossd.frameworks.arguments import PAIR_SYMBOLS, Nonzero
from lossd.frameworks.arithmetic import in_float32_or_wider, masked_logsumexp, pair_masks, straight_through
from lossd.frameworks.declaration import ArgumentMapping, Derived, Framework, Quirk
from lossd.frameworks.shapes import ROWS_ARE_COMPARED
from lossd.limits import Cost, checkpoint
from lossd.spec import Embeddings, Groups, Layout, Margin, Swap, elementwise_cost, pairwise_cost
from lossd.spec.declaration import LossFunction

pml = Framework("pml", "PyTorch Metric Learning", "pytorch-metric-learning 2.9.0", losses_are_classes=True)

_Temperature = Annotated[Nonzero, Field(description="What the cosines are divided by.")]
_DISTANCES = {"d": "the distance of two rows", "p": PAIR_SYMBOLS["p"], "n": PAIR_SYMBOLS["n"]}
_NON_ZERO = "Only the terms above 0 are averaged."
_NOTHING_TO_COMPARE = Quirk(
    "A batch with no positive pair, or no negative one, gives 0.",
    lambda call: not all(pairs.any() for pairs in pair_masks(call.labels)),
)
_TRIPLETS_AT_ONCE = 1 << 20
_TRIPLET_WORK = 200


def _pairs_cost(layout: Layout) -> Cost:
    return pairwise_cost(layout["N"], layout["N"], layout["D"])


def _triplets_cost(layout: Layout) -> Cost:
    """The labels decide how many triplets there are, so this is the most that there can be."""
    triplets = layout["N"] ** 3
    return (
        _pairs_cost(layout) + elementwise_cost(min(triplets, _TRIPLETS_AT_ONCE)) + Cost(work=_TRIPLET_WORK * triplets)
    )


def _loss(
    formula: str,
    *traits: ArgumentMapping | Quirk | str,
    symbols: Mapping[str, str],
    name: str | None = None,
    cost: Callable[[Layout], Cost] = _pairs_cost,
    true_gradient: bool = True,
) -> Callable[[LossFunction], LossFunction]:
    return pml.loss(
        formula,
        "embeddings: N D, labels: N",
        examples.LABELLED_EMBEDDINGS,
        "Embeddings are scaled to unit length.",
        *traits,
        name=name,
        symbols=symbols,
        cost=cost,
        coupled=ROWS_ARE_COMPARED,
        true_gradient=true_gradient,
    )


def _cosines(embeddings: Tensor) -> Tensor:
    units = normalize(embeddings)
    return units @ units.T


def _distances(embeddings: Tensor) -> Tensor:
    return in_float32_or_wider(lambda units: torch.cdist(units, units), normalize(embeddings))


def _mean(values: Tensor, kept: Tensor) -> Tensor:
    return (values.where(kept, 0).sum(dtype=torch.float64) / kept.sum().clamp_min(1)).to(values.dtype)


def _mean_above_zero(values: Tensor, kept: Tensor) -> Tensor:
    return _mean(values, kept & (values > 0))


@_loss(
    r"\operatorname{mean}_{(i, p)} -\log \frac{e^{s_{ip}/\tau}}{e^{s_{ip}/\tau} + \sum_{n} e^{s_{in}/\tau}}",
    Quirk(
        "The smallest normal number is added to each probability, which caps a term at 87.3 in float32.",
        lambda call: 2 / call.temperature > -math.log(torch.finfo(call.embeddings.dtype).tiny),
    ),
    _NOTHING_TO_COMPARE,
    name="NTXentLoss",
    symbols=PAIR_SYMBOLS | {r"\tau": "temperature"},
)
def ntxent_loss(embeddings: Embeddings, labels: Groups, *, temperature: _Temperature = 0.07) -> Tensor:
    """Cross-entropy of each positive pair's cosine against those of its anchor's negatives."""
    scores, (positive, negative) = _cosines(embeddings) / temperature, pair_masks(labels)
    probabilities = (scores - masked_logsumexp(scores, negative)).sigmoid()
    return _mean(-(probabilities + torch.finfo(scores.dtype).tiny).log(), positive & negative.any())


@_loss(
    r"\operatorname{mean}_i \operatorname{mean}_p -\log \frac{e^{s_{ip}/\tau}}{\sum_{k \ne i} e^{s_{ik}/\tau}}",
    ArgumentMapping("supervised_contrastive_loss"),
    _NON_ZERO,
    _NOTHING_TO_COMPARE,
    symbols=PAIR_SYMBOLS | {r"\tau": "temperature"},
)
def sup_con_loss(embeddings: Embeddings, labels: Groups, *, temperature: _Temperature = 0.1) -> Tensor:
    """Supervised contrastive loss: each anchor's positives against all the other rows."""
    scores, (positive, negative) = _cosines(embeddings) / temperature, pair_masks(labels)
    pair_losses = masked_logsumexp(scores, positive | negative) - scores
    return _mean_above_zero(pair_losses.where(positive, 0).sum(1) / positive.sum(1).clamp_min(1), negative.any(1))


@_loss(
    r"\operatorname{mean}_c -\log \operatorname{softmax}_k(\cos(a_c, p_k))_c",
    ArgumentMapping(
        "npair_loss",
        embeddings=Derived(
            "anchor",
            "interleaved with positive",
            lambda call: torch.stack([call.anchor, call.positive], 1).flatten(0, 1),
        ),
        labels=Derived("labels", "each twice", lambda call: call.labels.repeat_interleave(2)),
        accounts_for=["positive", "l2_reg"],
    ),
    Quirk("Only the first two members of each class are used, by their cosines, with no penalty on the norms."),
    symbols={"a": "the first row of a class", "p": "its second"},
)
def n_pairs_loss(embeddings: Embeddings, labels: Groups) -> Tensor:
    """Cross-entropy of one anchor of each class against one positive of each."""
    positive, _ = pair_masks(labels)
    earlier = positive.tril()
    partners, anchors = (earlier & (earlier.sum(1, keepdim=True) == 1)).nonzero(as_tuple=True)
    units = normalize(embeddings)
    values = -(units[anchors] @ units[partners].T).log_softmax(1).diagonal()
    return values.sum() / max(len(values), 1)


@_loss(
    r"\operatorname{mean}_i \tfrac1\alpha \log(1 + \sum_p e^{\alpha (b - s_{ip})})"
    r" + \tfrac1\beta \log(1 + \sum_n e^{\beta (s_{in} - b)})",
    symbols=PAIR_SYMBOLS | {"b": "base"},
)
def multi_similarity_loss(
    embeddings: Embeddings,
    labels: Groups,
    *,
    alpha: Annotated[Nonzero, Field(description="The sharpness of the hinge on positives.")] = 2.0,
    beta: Annotated[Nonzero, Field(description="The sharpness of the hinge on negatives.")] = 50.0,
    base: Annotated[float, Field(description="The cosine that parts positives from negatives.")] = 0.5,
) -> Tensor:
    """Soft hinges that pull positives' cosines above `base` and push negatives' below it."""
    excess, (positive, negative) = _cosines(embeddings) - base, pair_masks(labels)
    pull = softplus(masked_logsumexp(-alpha * excess, positive), threshold=40) / alpha
    push = softplus(masked_logsumexp(beta * excess, negative), threshold=40) / beta
    return (pull + push).sum() / max(len(labels), 1)


@_loss(
    r"\operatorname{mean} \max(0, d_{ip} - m_+) + \operatorname{mean} \max(0, m_- - d_{in})",
    "Distances are not squared, and the positives' average is added to the negatives'.",
    _NON_ZERO,
    symbols=_DISTANCES | {"m_+": "pos_margin", "m_-": "neg_margin"},
)
def contrastive_loss(
    embeddings: Embeddings,
    labels: Groups,
    *,
    pos_margin: Annotated[float, Field(description="The distance within which a positive pair costs nothing.")] = 0.0,
    neg_margin: Annotated[float, Field(description="The distance beyond which a negative pair costs nothing.")] = 1.0,
) -> Tensor:
    """Hinges that pull positive pairs within one margin and push negative pairs beyond another."""
    distances, (positive, negative) = _distances(embeddings), pair_masks(labels)
    return _mean_above_zero(distances - pos_margin, positive) + _mean_above_zero(neg_margin - distances, negative)


@_loss(
    r"\operatorname{mean}_{(a, p, n)} \max(0, d_{ap} - d_{an} + m)",
    "All triplets are mined from the labels, and the default margin is 0.05.",
    _NON_ZERO,
    cost=_triplets_cost,
    symbols=_DISTANCES | {"a": "an anchor", "m": "margin"},
)
def triplet_margin_loss(
    embeddings: Embeddings,
    labels: Groups,
    *,
    margin: Margin = 0.05,
    swap: Swap = False,
    smooth_loss: Annotated[bool, Field(description="Use softplus in place of the hinge.")] = False,
) -> Tensor:
    """A hinge that wants each anchor nearer its positives than its negatives."""
    distances, (positive, negative) = _distances(embeddings), pair_masks(labels)
    total = count = torch.zeros((), dtype=torch.float64, device=embeddings.device)
    slopes = torch.zeros_like(distances, dtype=torch.float64)
    # Each block is differentiated at once, so that memory grows with the pairs and not with the triplets.
    for pairs in positive.nonzero().split(max(_TRIPLETS_AT_ONCE // max(len(labels), 1), 1)):
        checkpoint()
        anchors, partners = pairs.T
        from_anchor, from_partner = (
            distances.detach()[rows].requires_grad_(distances.requires_grad) for rows in pairs.T
        )
        far = torch.minimum(from_anchor, from_partner) if swap else from_anchor
        violations = from_anchor.gather(1, partners[:, None]) - far + margin
        values = softplus(violations) if smooth_loss else violations
        kept = negative[anchors] & (values > 0)
        part = values.where(kept, 0).sum(dtype=torch.float64)
        total, count = total + part.detach(), count + kept.sum()
        if part.requires_grad:
            block_slopes = torch.autograd.grad(part, [from_anchor, from_partner], materialize_grads=True)
            slopes.index_add_(0, pairs.T.flatten(), torch.cat(block_slopes).double())
    return (straight_through(total, surrogate=(distances * slopes).sum()) / count.clamp_min(1)).to(embeddings.dtype)


@_loss(
    r"\operatorname{mean}_i \log(1 + \sum_n e^{\gamma [s_{in} + m]_+ (s_{in} - m)}"
    r" \sum_p e^{-\gamma [1 + m - s_{ip}]_+ (s_{ip} - 1 + m)})",
    "The gradient treats the pair weights, in square brackets, as constants.",
    _NON_ZERO,
    true_gradient=False,
    symbols=PAIR_SYMBOLS | {"m": "m"},
)
def circle_loss(
    embeddings: Embeddings,
    labels: Groups,
    *,
    m: Annotated[float, Field(description="How far from ideal a cosine may be.")] = 0.4,
    gamma: Annotated[float, Field(description="The scale of the exponents.")] = 80.0,
) -> Tensor:
    """A soft hinge between each anchor's positives and negatives, weighing pairs by how far they are from ideal."""
    cosines, (positive, negative) = _cosines(embeddings), pair_masks(labels)
    pull = masked_logsumexp(-gamma * (1 + m - cosines.detach()).relu() * (cosines - (1 - m)), positive)
    push = masked_logsumexp(gamma * (cosines.detach() + m).relu() * (cosines - m), negative)
    return _mean_above_zero(softplus(pull + push)[:, 0], positive.any(1) & negative.any(1))
