"""Faults in what the inputs are taken to mean."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lossd.spec import Content, Kind, Option, Params, Terms
from lossd.verify.edits.steps import Edit, Key, PendingStep, Step, Value, axis_operand, on_result
from lossd.verify.faults.parts import conversion, with_inputs
from lossd.verify.faults.registry import fault
from lossd.verify.faults.traits import SOFTMAXES, either, has_input, has_step
from lossd.verify.reference import Reference
from lossd.verify.variants import RIGHT, Tensors, Variant

_MOST_PAIRS_FORMED = 1 << 16
_SQUASHED = (Content.LOGITS, Content.DISTRIBUTION, Content.BINARY_LOGITS, Content.PROBABILITIES)


def _squashed_predictions(reference: Reference) -> list[str]:
    return [name for name in reference.holding(*_SQUASHED) if name in reference.named(Kind.PREDICTION)]


@fault(
    "softmax-twice",
    either(_squashed_predictions, has_step(*SOFTMAXES)),
    fix="Remove the softmax or sigmoid in front of the loss.",
)
def softmax_twice(reference: Reference) -> Iterator[Variant]:
    """The prediction went through a softmax or a sigmoid once too often."""
    for name in _squashed_predictions(reference)[:1]:
        if name in reference.holding(Content.BINARY_LOGITS, Content.PROBABILITIES):
            yield with_inputs([name], torch.sigmoid)
            return
        softmax = partial(torch.softmax, dim=reference.class_axis(name))
        yield with_inputs([name], softmax)
        if len(logits := reference.holding(Content.LOGITS)) > 1:
            yield with_inputs(logits, softmax, " and ".join(logits))
        return
    for step in reference.trace.named(*SOFTMAXES):
        edit = Edit((step,), partial(_softmax_first, axis_operand(step)), "", f"_.softmax({_axis(step)})", 0)
        yield Variant(edits=(edit,))


def _axis(step: Step) -> Any:
    axis = step.operands.get(axis_operand(step), Value()).constant
    return -1 if axis is None else axis


def _softmax_first(axis: Key, operation: PendingStep) -> Any:
    return operation.run({0: operation.operands[0].softmax(operation.operands.get(axis, -1))})


def _log_predictions(reference: Reference) -> list[str]:
    return [name for name in reference.holding(Content.LOG_DISTRIBUTION) if name == reference.prediction]


def _log_softmaxes(reference: Reference) -> tuple[Step, ...]:
    return tuple(step for step in reference.trace.named("softmax", "log_softmax") if step.name == "log_softmax")


@fault("missing-log", either(_log_predictions, _log_softmaxes), fix="Use log_softmax, not softmax.")
def missing_log(reference: Reference) -> Iterator[Variant]:
    """Probabilities were used where their logarithms are due."""
    if names := _log_predictions(reference):
        yield with_inputs(names, torch.exp)
    for step in _log_softmaxes(reference):
        yield Variant(edits=(Edit((step,), on_result(torch.exp), renamed="softmax"),))


def _swaps(reference: Reference) -> Iterator[Variant]:
    roles = reference.call.roles
    for one, other in combinations(reference.named(Kind.PREDICTION, Kind.TARGET), 2):
        if reference.inputs[one].shape == reference.inputs[other].shape:
            # KL takes one distribution as logarithms, which a caller who confuses the two still does.
            there, back = (conversion(roles[a].content, roles[b].content, -1) for a, b in ((one, other), (other, one)))
            changes = (there, back) if there and back else (torch.positive, torch.positive)
            yield Variant(f"{one} and {other}", on_inputs=(partial(_swapped, one, other, *changes),))


def _swapped(one: str, other: str, there: Any, back: Any, inputs: Tensors) -> Tensors:
    return inputs | {one: back(inputs[other]), other: there(inputs[one])}


def _is_asymmetric(reference: Reference) -> bool:
    """Tried with the prediction shrunk, since this call's inputs may be alike."""
    shrunk = with_inputs([reference.prediction], lambda x: 0.75 * x)
    terms = (reference.attempt(reference.terms, shrunk + swap) for swap in (RIGHT, *_swaps(reference)))
    values = (each.values for each in terms if each)
    first = next(values, None)
    return first is not None and any(not torch.allclose(first, each, equal_nan=True) for each in values)


@fault("swapped-arguments", _is_asymmetric, fix="Swap them back.")
def swapped_arguments(reference: Reference) -> Iterator[Variant]:
    """Two inputs changed places."""
    return _swaps(reference)


@fault("wrong-axis", has_step(*SOFTMAXES), fix="Take the softmax along the class axis.")
def wrong_axis(reference: Reference) -> Iterator[Variant]:
    """The softmax ran along another axis than that of the classes."""
    steps = reference.trace.named(*SOFTMAXES)
    for group in [steps, *((step,) for step in steps if 1 < len(steps) <= 4)]:
        key, rank = axis_operand(group[0]), len(group[0].operands[0].shape or ())
        alike = tuple(step for step in group if axis_operand(step) == key)
        for axis in range(rank):
            if axis != _axis(group[0]) % rank:
                edit = Edit(alike, partial(_along, key, axis), "", str(axis), key)
                yield Variant(f"axis {axis}", edits=(edit,), rare=group is not steps)


def _along(key: Key, axis: int, operation: PendingStep) -> Any:
    return operation.run({key: axis})


@fault("padded-classes", has_step(*SOFTMAXES), rarity=1, fix="Fill the padding with -Infinity, not with 0.")
def padded_classes(reference: Reference) -> Iterator[Variant]:
    """The classes were padded with logits of 0, which took part in the softmax."""
    steps = reference.trace.named(*SOFTMAXES)
    classes = (steps[0].operands[0].shape or (1,))[_axis(steps[0])]
    for padding in sorted({-classes % (1 << power) for power in range(1, max(classes.bit_length(), 10) + 1)} - {0}):
        edits = tuple(Edit((step,), partial(_padded, step, padding)) for step in steps)
        yield Variant(f"from {classes} to {classes + padding}", edits=edits, rare=padding > max(classes, 32))


def _padded(step: Step, padding: int, operation: PendingStep) -> Any:
    """One logit of log m weighs as much as m logits of 0."""
    logits, axis = operation.operands[0], _axis(step)
    extra = torch.full_like(logits.narrow(axis, 0, 1), math.log(padding))
    result = operation.run({0: torch.cat([logits, extra], axis)})
    return result if step.name == "logsumexp" else result.narrow(axis, 0, logits.shape[axis])


@fault("label-off-by-one", has_input(Content.CLASS_IDS), fix="Count classes from 0 on both sides.")
def label_off_by_one(reference: Reference) -> Iterator[Variant]:
    """Each row was scored against the class next to its own."""
    classes, ignored = reference.call.layout.classes, reference.ignored_id
    for name in reference.holding(Content.CLASS_IDS) if classes > 1 else ():
        ids = reference.inputs[name]
        kept = ids >= 0 if ignored is None else ids != ignored
        for step in (-1, 1):
            moved = ids + step
            for relabelled in (moved % classes, moved.clamp(0, classes - 1)):
                yield with_inputs([name], partial(relabelled.where, kept), f"class y {'-+'[step > 0]} 1")
                if (relabelled == moved)[kept].all():
                    break


def _elementwise_pair(reference: Reference) -> list[str]:
    """The prediction and the target of a loss that compares them element by element."""
    names = [reference.prediction, *reference.named(Kind.TARGET)]
    shapes = {reference.inputs[name].shape for name in names} | {reference.right.values.shape}
    return names if len(names) == 2 and len({shape.numel() for shape in shapes}) == 1 else []


@fault(
    "broadcast-all-pairs",
    _elementwise_pair,
    lambda reference: not reference.holding(Content.LOG_DISTRIBUTION, Content.DISTRIBUTION),
    fix="Give the prediction and the target the same shape, by squeezing the axis of size 1.",
)
def broadcast_all_pairs(reference: Reference) -> Iterator[Variant]:
    """A column [N, 1] was broadcast against a vector [N], so every prediction met every target."""
    prediction, target = _elementwise_pair(reference)
    count = reference.inputs[prediction].numel()
    if len(reference.inputs) > 2 or count < 2 or count not in reference.inputs[prediction].shape:
        return

    def crossed(shape: tuple[int, int], inputs: Tensors) -> Tensors:
        pair = torch.broadcast_tensors(inputs[prediction].reshape(shape), inputs[target].reshape(shape[::-1]))
        return dict(zip((prediction, target), pair, strict=True))

    if count**2 <= _MOST_PAIRS_FORMED:
        yield Variant(on_inputs=(partial(crossed, (-1, 1)),))
        if reference.right.reduction == "none":
            yield Variant(on_inputs=(partial(crossed, (1, -1)),))
    elif reference.right.reduction != "none":
        yield Variant(formula=partial(_all_pairs, reference, prediction, target))


def _all_pairs(reference: Reference, prediction: str, target: str, inputs: Tensors, params: Params) -> Terms:
    """Without forming the pairs, for a loss that is a square of the error up to a threshold and a line beyond it."""
    centre = inputs[target].detach().mean()
    x, t = inputs[prediction].flatten() - centre, inputs[target].flatten().sort().values - centre

    def loss_at(error: float) -> Tensor:
        probe = {prediction: x.new_full((1, 1), error), target: x.new_zeros(1, 1)}
        return reference.loss.terms(probe, params).values.sum()

    threshold = reference.loss.option(Option.HUBER_THRESHOLD, params, math.inf if loss_at(2) > 3 * loss_at(1) else 0)
    low, high = (torch.searchsorted(t.detach(), x.detach() + reach) for reach in (-threshold, threshold))
    sums, squares = (functional.pad(power.cumsum(0), (1, 0)) for power in (t, t * t))
    totals = torch.zeros_like(x)
    if threshold > 0:
        near = (high - low) * x * x - 2 * x * (sums[high] - sums[low]) + squares[high] - squares[low]
        totals = near * loss_at(min(threshold, 1)) / min(threshold, 1) ** 2
    if threshold < math.inf:
        slope, above = loss_at(threshold + 1) - loss_at(threshold), len(t) - high
        far = low * x - sums[low] + sums[-1] - sums[high] - above * x
        totals = totals + slope * far + (low + above) * (loss_at(threshold) - slope * threshold)
    return replace(reference.right, values=totals, summands=None, weights=torch.full_like(x, len(t)), extras=None)
