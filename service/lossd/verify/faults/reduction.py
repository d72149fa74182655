"""Faults in how the terms are combined."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lossd.spec import Content, Option, Params, Terms
from lossd.verify.edits.steps import Edit, Step, Value, on_operand
from lossd.verify.faults.parts import divided_by, each_term, reduced_as, with_inputs, with_steps
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.faults.traits import either, has_input, has_option, has_rows_apart, reduces
from lossd.verify.reference import Reference
from lossd.verify.variants import RIGHT, Tensors, Variant

_USUAL_BATCHES = {*range(1, 9), 10, 16, 32, 50, 64, 100, 128, 256, 512, 1000, 1024}
_MOST_CALLS = 32
_BY_SEQUENCE = "Each sequence was averaged by itself, and then the sequences; here each token should weigh alike."


def _item_count(reference: Reference) -> float | None:
    """The divisor that the call gives for its mean, if it does."""
    count: float | None = reference.loss.option(Option.ITEM_COUNT, reference.params)
    return count if reference.right.reduction == "sum" else None


def last_reduction(reference: Reference, name: str, instead: str) -> Iterator[Variant]:
    """For a function that reduces by itself: the step that makes one number of many, if that is a `name`."""
    steps = [step for step in reference.trace.steps if not step.parent and step.result.floating]
    steps = [step for step in steps if step.result.shape == () and step.operands.get(0, Value()).shape]
    for step in steps if len(steps) == 1 and reference.right.reduction == "none" else ():
        if step.name == name:
            yield Variant(edits=(Edit((step,), lambda last: getattr(last.operands[0], instead)(), renamed=instead),))
        elif step.operands.get("reduction", Value()).constant == name:
            yield Variant(
                edits=(Edit((step,), on_operand("reduction", lambda _: instead), "", repr(instead), "reduction"),)
            )


@fault(
    "sum-for-mean",
    either(reduces, lambda reference: any(last_reduction(reference, "mean", "sum"))),
    fix="Divide the sum by the number of terms, or by their total weight.",
)
def sum_for_mean(reference: Reference) -> Iterator[Variant]:
    """The terms were added up, but their mean was asked for."""
    right, rows = reference.right, reference.call.layout.rows
    yield from last_reduction(reference, "mean", "sum")
    if count := _item_count(reference):
        yield Variant(factor=count)
    elif right.reduction == "mean":
        yield divided_by(1)
        if right.summands is not None:
            yield reduced_as("sum")
    elif right.reduction == "none" and not right.values.ndim and rows > 1 and reduces(reference):
        yield Variant(factor=rows)


@fault(
    "mean-for-sum",
    either(has_option(Option.REDUCTION), lambda reference: any(last_reduction(reference, "sum", "mean"))),
    fix="Return the sum undivided.",
)
def mean_for_sum(reference: Reference) -> Iterator[Variant]:
    """The terms were averaged, but their sum was asked for."""
    yield from last_reduction(reference, "sum", "mean")
    if reference.right.reduction == "sum" and not _item_count(reference):
        yield reduced_as("mean")
        if reference.right.weights is not None:
            yield divided_by(reference.right.values.numel(), "over all positions", rare=True)


def _counted(reference: Reference) -> Tensor | None:
    """In a mean with a weight for each term, the terms that count."""
    right = reference.right
    if right.reduction != "mean" or right.weights is None or right.weights.numel() != right.values.numel():
        return None
    for ids in map(reference.scored_ids, reference.holding(Content.CLASS_IDS)[-1:]):
        if ids.numel() == right.values.numel() and reference.ignored_id is not None:
            return ids != reference.ignored_id
    return right.weights != 0


def _can_leave_out_terms(reference: Reference) -> bool:
    declared = either(has_option(Option.IGNORE_INDEX), has_input(Content.MASK))(reference) and reduces(reference)
    return bool(declared) and (reference.right.weights is not None or not reference.holding(Content.CLASS_IDS))


def _ignoring_calls(reference: Reference) -> tuple[Step, ...]:
    """The calls of a user's function to one of torch's that takes a mean over the ids that are not ignored."""
    steps = (step for step in reference.trace.steps if "ignore_index" in step.operands and not reference.built_in)
    return tuple(step for step in steps if step.operands.get("reduction", Value()).constant == "mean")


@fault(
    "ignored-counted-in-mean",
    either(_can_leave_out_terms, _ignoring_calls),
    fix="Divide by the number of positions that are not ignored.",
)
def ignored_counted_in_mean(reference: Reference) -> Iterator[Variant]:
    """The mean divides by all positions, the ignored ones included."""
    if steps := _ignoring_calls(reference):
        yield with_steps(steps, lambda call: call.run({"reduction": "none"}).mean())
    elif (counted := _counted(reference)) is not None and not counted.all():
        yield divided_by(counted.numel())
        if any(role.shifted for role in reference.call.roles.values()):
            yield divided_by(counted[..., 1:].numel(), "all but the last, which predicts nothing")
    elif (mask := _token_mask(reference)) is not None and not mask.all():
        yield reduced_as("sum") + Variant(factor=1 / mask.numel())


def _token_mask(reference: Reference) -> Tensor | None:
    """In a mean that weighs each sequence alike, the tokens that count."""
    right, masks = reference.right, (reference.inputs[name] for name in reference.holding(Content.MASK))
    by_sequence = right.reduction == "mean" and right.summands is not None
    return next((mask for mask in masks if by_sequence and mask.shape == right.values.shape), None)


@fault(
    "mean-by-token",
    lambda reference: _token_mask(reference) is not None,
    scope=Scope.BROAD,
    fix="Divide each sequence's sum by its own length or divisor, and then average the sequences.",
)
def mean_by_token(reference: Reference) -> Iterator[Variant]:
    """The mean is over all the batch's tokens, so long sequences weigh more; here each sequence should weigh alike."""
    if (mask := _token_mask(reference)) is not None:
        yield reduced_as("sum") + Variant(factor=1 / max(int(mask.sum()), 1))


@fault(
    "weighted-mean-by-count",
    has_input(Content.WEIGHTS),
    lambda reference: reference.right.weights is not None,
    fix="Divide by the sum of the weights of the positions that count.",
)
def weighted_mean_by_count(reference: Reference) -> Iterator[Variant]:
    """The weighted mean divides by the number of positions, not by their total weight."""
    if (counted := _counted(reference)) is not None and reference.holding(Content.WEIGHTS):
        yield divided_by(float(counted.sum()))
        if reference.ignored_id is None and not counted.all():
            yield divided_by(counted.numel(), "those of weight 0 too")


@fault(
    "batchmean-vs-mean",
    reduces,
    lambda reference: not reference.holding(Content.EMBEDDINGS, Content.BOXES, Content.TRANSCRIPTS),
    fix="Check the divisor: batchmean divides by the rows, and mean by the number of terms.",
)
def batchmean_vs_mean(reference: Reference) -> Iterator[Variant]:
    """The sum was divided by the number of rows where the number of elements is due, or the reverse."""
    right, shape = reference.right, reference.inputs[reference.prediction].shape
    if right.reduction != "mean" or len(shape) < 2:
        return
    if len(shape) > 2 or right.values.numel() != shape[0]:
        yield divided_by(shape[0], "divided by the rows")
    yield divided_by(shape.numel(), "divided by the elements")
    if right.weights is None and (per_term := shape.numel() / right.values.numel()) > 1:
        yield divided_by(shape[0] / per_term, "each term summed, not averaged, and divided by the rows")


def _averages_its_rows(reference: Reference) -> bool:
    """Whether a function that reduces by itself gives the same for its batch twice over."""
    if reference.right.values.ndim or set(reference.row_axes.values()) != {0}:
        return False
    twice = reference.terms(with_inputs(reference.row_axes, lambda x: torch.cat([x, x])))
    return torch.allclose(twice.values, reference.right.values)


def _mean_of_calls(reference: Reference, size: int, inputs: Tensors, params: Params) -> Terms:
    pieces = {name: inputs[name].split(size) for name in reference.row_axes}
    batches = (inputs | dict(zip(pieces, batch, strict=True)) for batch in zip(*pieces.values(), strict=True))
    return Terms(torch.stack([reference.loss.terms(batch, params).values for batch in batches]).mean())


@fault(
    "mean-of-batch-means",
    either(reduces, _averages_its_rows),
    rarity=1,
    fix="Add up the sums and the weights of all batches, and divide once at the end.",
)
def mean_of_batch_means(reference: Reference) -> Iterator[Variant]:
    """The means of several batches were averaged, though the batches do not weigh the same."""
    if not reduces(reference):
        rows = len(reference.inputs[reference.prediction])
        for size in sorted({math.ceil(rows / parts) for parts in (2, 3, 4, 8, min(rows, _MOST_CALLS))} - {rows}):
            detail, explanation = _batches_of(size, reference.inputs[reference.prediction].ndim > 1)
            yield Variant(detail, formula=partial(_mean_of_calls, reference, size), explanation=explanation)
        return
    own_mean = RIGHT
    if _item_count(reference):
        own_mean = Variant(params={reference.loss.option_names[Option.ITEM_COUNT]: None})
        explanation = "This is the mean over this batch alone, where the count of all the accumulated batches is due."
        yield replace(own_mean, detail="this batch's own mean", explanation=explanation)
        for steps in (2, 3, 4, 8, 16, 32):
            yield replace(
                own_mean, detail=f"this batch's own mean, over {steps} steps", factor=1 / steps, rare=steps > 4
            )
    terms = reference.terms(own_mean)
    if terms.reduction != "mean" or not terms.values.ndim:
        return
    rows = len(terms.values)
    usual = _USUAL_BATCHES | {math.ceil(rows / parts) for parts in (2, 3, 4)}
    for size in sorted(usual | {*range(1, 33), 48, 96, 200, 500, *(math.ceil(rows / parts) for parts in range(5, 9))}):
        if size < rows and (terms.weights is not None or rows % size):
            detail, explanation = _batches_of(size, terms.values.ndim > 1)
            means = own_mean + Variant(on_terms=(partial(_batch_means, size),))
            yield replace(means, detail=detail, explanation=explanation, rare=size not in usual)


def _batches_of(size: int, of_sequences: bool) -> tuple[str, str]:
    return (f"batches of {size} rows", "") if size > 1 else ("one row at a time", _BY_SEQUENCE * of_sequences)


def _batch_means(size: int, terms: Terms, _: Tensors) -> Terms:
    parts = terms.addends
    rows = len(parts)
    if terms.weights is None or not terms.weights.ndim:
        weights = parts.new_full((rows,), parts.numel() / rows)
    else:
        weights = terms.weights.reshape(rows, -1).sum(1, dtype=parts.dtype)
    batches = torch.arange(rows, device=parts.device) // size
    totals = parts.new_zeros(math.ceil(rows / size)).index_add(0, batches, weights)
    shares = (1 / totals).nan_to_num(0, 0, 0)[batches].reshape(rows, *[1] * (parts.ndim - 1))
    return Terms(parts * shares, "mean", (totals != 0).double(), extras=terms.extras)


@fault("tail-dropped", has_rows_apart, rarity=1, fix="Round the number of blocks up, and mask the last one.")
def tail_dropped(reference: Reference) -> Iterator[Variant]:
    """The elements after the last full block were left out."""
    shape = reference.right.values.shape
    axes: dict[int | None, str] = {None: "elements"}
    if len(shape) > 1 and shape.numel() > max(shape):
        axes |= {0: "rows", len(shape) - 1: "columns"}
    for axis, unit in axes.items():
        count = shape.numel() if axis is None else shape[axis]
        blocks = {count - count % block: block for block in (1 << power for power in range(1, count.bit_length()))}
        for kept, block in blocks.items():
            if kept < count:
                detail = f"the last {count - kept} of {count} {unit}, as with blocks of {block}"
                yield each_term(partial(_without_tail, axis, kept), detail, rare=axis is not None)


def _without_tail(axis: int | None, kept: int, values: Tensor) -> Tensor:
    trimmed = values.clone(memory_format=torch.contiguous_format)
    (trimmed.view(-1) if axis is None else trimmed.movedim(axis, 0))[kept:] = 0
    return trimmed
