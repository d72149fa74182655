"""Faults in how the terms are combined."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lossd.spec import Terms
from lossd.verify.faults.parts import divided_by, each_term
from lossd.verify.faults.registry import BCE, BCEL, CE, KL, NLL, REGRESSIONS, SOFT_MARGIN, can_ignore, fault, has_option
from lossd.verify.reference import Reference, Tensors, Variant, addends

_reduces = has_option("reduction")
_USUAL_BATCHES = {*range(1, 9), 10, 16, 32, 50, 64, 100, 128, 256, 512, 1000, 1024}


@fault(needs=_reduces, fix="Divide the sum by the number of terms, or by their total weight.")
def sum_for_mean(reference: Reference) -> Iterator[Variant]:
    """The terms were added up, but their mean was asked for."""
    if reference.right.reduction == "mean":
        yield divided_by(1)
    elif reference.right.reduction == "none" and not reference.right.values.ndim and reference.call.layout.rows > 1:
        yield divided_by(1 / reference.call.layout.rows)


@fault(needs=_reduces, fix="Return the sum undivided.")
def mean_for_sum(reference: Reference) -> Iterator[Variant]:
    """The terms were averaged, but their sum was asked for."""
    if reference.right.reduction == "sum":
        yield Variant(edits=(lambda terms, _: replace(terms, reduction="mean"),))
        if reference.right.weights is not None:
            yield replace(divided_by(reference.right.values.numel(), "over all positions"), rare=True)


@fault(CE, NLL, needs=can_ignore, fix="Divide by the number of positions that are not ignored.")
def ignored_counted_in_mean(reference: Reference) -> Iterator[Variant]:
    """The mean divides by all positions, the ignored ones included."""
    if (kept := _kept(reference)) is not None and not kept.all():
        yield divided_by(kept.numel())


@fault(CE, NLL, needs=has_option("weight"), fix="Divide by the sum of weight[target] over the kept positions.")
def weighted_mean_by_count(reference: Reference) -> Iterator[Variant]:
    """The weighted mean divides by the number of positions, not by their total weight."""
    if (kept := _kept(reference)) is not None and "weight" in reference.inputs:
        yield divided_by(float(kept.sum()))


def _kept(reference: Reference) -> Tensor | None:
    """Which class ids count, in a mean over class ids."""
    ids = reference.inputs[reference.target or ""]
    if reference.right.reduction != "mean" or ids.is_floating_point():
        return None
    return torch.ones_like(ids, dtype=torch.bool) if reference.ignored_id is None else ids != reference.ignored_id


@fault(
    *(KL, CE, BCE, BCEL, SOFT_MARGIN, *REGRESSIONS, "poisson_nll_loss", "gaussian_nll_loss", "hinge_embedding_loss"),
    *("log_cosh_loss", "quantile_loss", "sigmoid_focal_loss", "multilabel_soft_margin_loss"),
    needs=_reduces,
    fix="Check the divisor: batchmean divides by the rows, and mean by the number of terms.",
)
def batchmean_vs_mean(reference: Reference) -> Iterator[Variant]:
    """The sum was divided by the number of rows where the number of elements is due, or the reverse."""
    shape = reference.inputs[reference.prediction].shape
    if reference.right.reduction == "mean" and len(shape) > 1:
        positions = reference.right.values.numel()
        per_term = shape.numel() // positions if reference.family != CE and reference.right.weights is None else 1
        if shape[0] != positions or reference.family != CE:
            yield divided_by(shape[0] / per_term, "divided by the rows")
        yield divided_by(shape.numel() / per_term, "divided by the elements")


@fault(needs=_reduces, fix="Add up the sums and the weights of all batches, and divide once at the end.")
def mean_of_batch_means(reference: Reference) -> Iterator[Variant]:
    """The means of several batches were averaged, though the batches do not weigh the same."""
    terms = reference.right
    if terms.reduction != "mean" or not terms.values.ndim:
        return
    rows = len(terms.values)
    usual = _USUAL_BATCHES | {math.ceil(rows / parts) for parts in (2, 3, 4)}
    for size in sorted(usual | {*range(1, 33), 48, 96, 200, 500, *(math.ceil(rows / parts) for parts in range(5, 9))}):
        if size < rows and (terms.weights is not None or rows % size):
            detail = f"batches of {size} rows" if size > 1 else "one row at a time"
            yield Variant(detail, edits=(partial(_batch_means, size),), rare=size not in usual)


def _batch_means(size: int, terms: Terms, _: Tensors) -> Terms:
    parts = addends(terms)
    rows = len(parts)
    if terms.weights is None or not terms.weights.ndim:
        weights = parts.new_full((rows,), parts.numel() / rows)
    else:
        weights = terms.weights.reshape(rows, -1).sum(1, dtype=parts.dtype)
    batches = torch.arange(rows, device=parts.device) // size
    totals = parts.new_zeros(math.ceil(rows / size)).index_add(0, batches, weights)
    shares = (1 / totals).nan_to_num(0, 0, 0)[batches].reshape(rows, *[1] * (parts.ndim - 1))
    return Terms(parts * shares, "mean", (totals != 0).double(), extras=terms.extras)


@fault(
    needs=lambda loss: _reduces(loss) or not loss.coupled,
    fix="Round the number of blocks up, and mask the last one.",
)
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
