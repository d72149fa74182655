"""Faults in what the inputs are taken to mean."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lossd.spec import Content, Kind, Params, Terms
from lossd.verify.faults.parts import fed, logits_of, with_log_probabilities
from lossd.verify.faults.registry import (
    BCE,
    BCEL,
    CE,
    KL,
    NLL,
    NPAIR,
    REGRESSIONS,
    SOFTMAXES,
    TRIPLET,
    can_ignore,
    fault,
    has_class_ids,
)
from lossd.verify.reference import Reference, Tensors, Variant

_MOST_PAIRS_FORMED = 1 << 16


@fault(CE, NPAIR, BCEL, BCE, *SOFTMAXES, fix="Remove the softmax or sigmoid in front of the loss.")
def softmax_twice(reference: Reference) -> Iterator[Variant]:
    """The prediction went through a softmax or a sigmoid once too often."""
    if reference.family in (BCE, BCEL):
        yield fed(reference.prediction, torch.sigmoid)
    elif found := logits_of(reference, reference.inputs):
        if reference.family == NPAIR:
            yield Variant(formula=with_log_probabilities(reference, lambda x, axis: x.softmax(axis).log_softmax(axis)))
        else:
            yield fed(reference.prediction, lambda logits: logits.softmax(found[1]))


@fault(CE, NLL, KL, fix="Use log_softmax, not softmax.")
def missing_log(reference: Reference) -> Iterator[Variant]:
    """Probabilities were used where their logarithms are due."""
    if reference.family == CE:
        yield Variant(formula=with_log_probabilities(reference, torch.softmax))
    else:
        yield fed(reference.prediction, torch.exp)


@fault(KL, BCE, BCEL, "poisson_nll_loss", TRIPLET, "triplet_margin_with_distance_loss", fix="Swap them back.")
def swapped_arguments(reference: Reference) -> Iterator[Variant]:
    """Two inputs changed places."""
    names = (
        reference.named(Kind.PREDICTION)[1:]
        if "triplet" in reference.family
        else [reference.prediction, reference.target]
    )
    one, other = map(str, names)
    detail = f"{one} and {other}"
    # KL takes one distribution as logarithms, which a caller who confuses the two still does.
    if reference.family == KL and not reference.params.get("log_target") and not reference.call.roles[one].domain:
        yield Variant(detail, feeds=(lambda given: given | {one: given[other].log(), other: given[one].exp()},))
    else:
        yield Variant(detail, feeds=(lambda given: given | {one: given[other], other: given[one]},))


@fault(CE, NPAIR, *SOFTMAXES, fix="Take the softmax along the class axis.")
def wrong_axis(reference: Reference) -> Iterator[Variant]:
    """The softmax ran along another axis than that of the classes."""
    if found := logits_of(reference, reference.inputs):
        for axis in sorted(set(range(found[0].ndim)) - {found[1]}):
            yield Variant(f"axis {axis}", formula=with_log_probabilities(reference, partial(_along, axis)))


def _along(axis: int, logits: Tensor, _: int) -> Tensor:
    return logits.log_softmax(axis)


@fault(CE, NPAIR, *SOFTMAXES, fix="Fill the padding with -Infinity, not with 0.")
def padded_classes(reference: Reference) -> Iterator[Variant]:
    """The classes were padded with logits of 0, which took part in the softmax."""
    if found := logits_of(reference, reference.inputs):
        classes = found[0].shape[found[1]]
        for padding in sorted({-classes % (1 << power) for power in range(1, max(classes.bit_length(), 10) + 1)} - {0}):
            formula = with_log_probabilities(reference, partial(_padded, padding))
            yield Variant(f"from {classes} to {classes + padding}", formula=formula, rare=padding > max(classes, 32))


def _padded(padding: int, logits: Tensor, axis: int) -> Tensor:
    return logits - logits.logsumexp(axis, keepdim=True).logaddexp(logits.new_tensor(math.log(padding)))


@fault(CE, NLL, "linear_cross_entropy", needs=has_class_ids, fix="Count classes from 0 on both sides.")
def label_off_by_one(reference: Reference) -> Iterator[Variant]:
    """Each row was scored against the class next to its own."""
    name = reference.target or ""
    if reference.call.roles[name].content is not Content.CLASS_IDS:
        return
    classes, ids, ignored = reference.call.layout.classes, reference.inputs[name], reference.ignored_id
    kept = torch.ones_like(ids, dtype=torch.bool) if ignored is None else ids != ignored
    for step in (-1, 1):
        moved = ids + step
        for relabelled in (moved % classes, moved.clamp(0, classes - 1)):
            yield fed(name, partial(relabelled.where, kept), f"class y {'-+'[step > 0]} 1")
            if (relabelled == moved)[kept].all():
                break


@fault(CE, NLL, "linear_cross_entropy", needs=can_ignore, fix="Shift the targets exactly once, outside the loss.")
def target_shifted(reference: Reference) -> Iterator[Variant]:
    """Each position was scored against the target of the position next to it."""
    name, ignored = reference.target or "", reference.ignored_id
    ids = reference.inputs[name]
    if ignored is not None and not ids.is_floating_point() and ids.ndim and ids.shape[-1] > 1:
        yield fed(name, lambda ids: torch.nn.functional.pad(ids[..., 1:], (0, 1), value=ignored), "target i + 1")
        yield fed(name, lambda ids: torch.nn.functional.pad(ids[..., :-1], (1, 0), value=ignored), "target i - 1")


@fault(*REGRESSIONS, fix="Give the prediction and the target the same shape, by squeezing the axis of size 1.")
def broadcast_all_pairs(reference: Reference) -> Iterator[Variant]:
    """A column [N, 1] was broadcast against a vector [N], so every prediction met every target."""
    prediction, target = reference.prediction, reference.target
    count = reference.inputs[prediction].numel()
    if set(reference.inputs) != {prediction, target} or count < 2 or count not in reference.inputs[prediction].shape:
        return
    target = target or ""
    if reference.inputs[target].numel() != count:
        return

    def crossed(shape: tuple[int, int], inputs: Tensors) -> Tensors:
        pair = torch.broadcast_tensors(inputs[prediction].reshape(shape), inputs[target].reshape(shape[::-1]))
        return dict(zip((prediction, target), pair, strict=True))

    if count**2 <= _MOST_PAIRS_FORMED:
        yield Variant(feeds=(partial(crossed, (-1, 1)),))
        if reference.right.reduction == "none":
            yield Variant(feeds=(partial(crossed, (1, -1)),))
    elif reference.right.reduction != "none":
        yield Variant(formula=partial(_all_pairs, reference))


def _all_pairs(reference: Reference, inputs: Tensors, params: Params) -> Terms:
    """Without forming the pairs: each of these losses is a square up to a threshold and a line beyond it."""
    names = reference.prediction, reference.target or ""
    centre = inputs[names[1]].detach().mean()
    x, t = inputs[names[0]].flatten() - centre, inputs[names[1]].flatten().sort().values - centre

    def loss_at(error: float) -> Tensor:
        probe = {names[0]: x.new_full((1, 1), error), names[1]: x.new_zeros(1, 1)}
        return reference.formula(probe, params).values.sum()

    knee: float = params.get("delta", params.get("beta", 1.0))
    threshold = {"mse_loss": math.inf, "l1_loss": 0.0}.get(reference.family, knee)
    low, high = (torch.searchsorted(t.detach(), x.detach() + reach) for reach in (-threshold, threshold))
    sums, squares = (torch.nn.functional.pad(power.cumsum(0), (1, 0)) for power in (t, t * t))
    totals = torch.zeros_like(x)
    if threshold > 0:
        near = (high - low) * x * x - 2 * x * (sums[high] - sums[low]) + squares[high] - squares[low]
        totals = near * loss_at(min(threshold, 1)) / min(threshold, 1) ** 2
    if threshold < math.inf:
        slope, above = loss_at(threshold + 1) - loss_at(threshold), len(t) - high
        far = low * x - sums[low] + sums[-1] - sums[high] - above * x
        totals = totals + slope * far + (low + above) * (loss_at(threshold) - slope * threshold)
    return replace(reference.right, values=totals, summands=None, weights=torch.full_like(x, len(t)), extras=None)
