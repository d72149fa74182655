"""Faults of floating point: the formula is right, but not as it was evaluated."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES, to_numpy
from lossd.spec import Kind, Terms
from lossd.verify.faults.parts import claimed, logits_of, rounded, spoilt, with_binary_logs, with_log_probabilities
from lossd.verify.faults.registry import BCE, BCEL, CE, KL, NPAIR, SOFT_MARGIN, SOFTMAXES, fault, has_option
from lossd.verify.reference import Reference, Tensors, Variant, addends, divisor
from lossd.verify.tolerance import format_of
from lossd_client.wire.dtypes import DTYPES


def _working_types(reference: Reference) -> list[np.dtype[Any]]:
    """A result may have been computed in a wider type, and rounded at the end."""
    wider = (DTYPES[name] for name in ("float32", "float64") if DTYPES[name].itemsize > claimed(reference).itemsize)
    return [claimed(reference), *wider]


@fault(
    *(CE, NPAIR, BCEL, SOFT_MARGIN, *SOFTMAXES),
    fix="Subtract the row's maximum before exp; for log(1 + exp(x)), use max(x, 0) + log1p(exp(-|x|)).",
)
def exp_overflow(reference: Reference) -> Iterator[Variant]:
    """The exponential of a large logit overflowed."""
    x = reference.inputs[reference.prediction]
    for dtype in _working_types(reference):
        limit = math.log(format_of(dtype).largest)
        if reference.family == SOFT_MARGIN:
            marks = [-x * reference.inputs[reference.target or ""] > limit]
        elif reference.family == BCEL:
            marks = [x > limit, -x > limit, x.abs() > limit]
        elif found := logits_of(reference, reference.inputs):
            logs = found[0].logsumexp(found[1], keepdim=True)
            marks = [(logs > limit) | (rounded(logs.exp(), dtype) == 0)]
        else:
            return
        yield from (spoilt(reference, marked, f"exp overflows from {limit:.1f}") for marked in marks if marked.any())


@fault(CE, NPAIR, BCEL, "log_softmax", fix="Never form the probability: use log_softmax, or softplus for log sigmoid.")
def log_underflow(reference: Reference) -> Iterator[Variant]:
    """A probability was formed first and rounded to 0 or 1, so its logarithm was lost."""
    for dtype in _working_types(reference):
        if reference.family == BCEL:
            yield from _binary_underflow(reference, dtype)
        elif found := logits_of(reference, reference.inputs):
            p = found[0].softmax(found[1])
            if (p < torch.finfo(TORCH_DTYPES[dtype]).smallest_normal).any():
                yield Variant(formula=with_log_probabilities(reference, partial(_log_of_softmax, dtype)))
            if reference.family != "log_softmax" and (lost := (rounded(p, dtype) == 0).any(found[1])).any():
                yield spoilt(reference, lost, "then multiplied by a target of 0")


def _log_of_softmax(dtype: np.dtype[Any], logits: Tensor, axis: int) -> Tensor:
    logs = logits.log_softmax(axis)
    return logs + (rounded(logs.exp(), dtype).log() - logs).nan_to_num(0, 0, -math.inf).detach()


def _binary_underflow(reference: Reference, dtype: np.dtype[Any]) -> Iterator[Variant]:
    def logs(form: int, guarded: bool, x: Tensor) -> tuple[Tensor, Tensor]:
        narrow = x.detach().to(TORCH_DTYPES[dtype])
        p = (rounded(x.detach().sigmoid(), dtype), 1 / (1 + (-narrow).exp()), narrow.sigmoid())[form].double()
        target = reference.inputs[reference.target or ""]
        exact = torch.nn.functional.logsigmoid(x), torch.nn.functional.logsigmoid(-x)
        yes, no = (
            right * torch.where(coarse.isinf(), math.inf, 1.0) + (coarse - right).nan_to_num(0, 0, 0).detach()
            for right, coarse in zip(exact, (p.log(), (1 - p).log()), strict=True)
        )
        return (
            (torch.where(target == 0, exact[0], yes), torch.where(target == 1, exact[1], no)) if guarded else (yes, no)
        )

    if float(reference.inputs[reference.prediction].abs().max()) > (2 if dtype == claimed(reference) else 10):
        for form in range(3):
            for guarded in (False, True):
                yield Variant(formula=with_binary_logs(reference, partial(logs, form, guarded)), rare=form > 0)


@fault(
    CE,
    KL,
    BCE,
    needs=lambda loss: any(each.role.kind is Kind.TARGET or each.role.dense for each in loss.inputs.values()),
    fix="Skip the terms whose factor is 0, as xlogy does.",
)
def zero_times_infinity(reference: Reference) -> Iterator[Variant]:
    """A term 0 * log 0 became NaN, where it is 0."""
    x, target = reference.inputs[reference.prediction], reference.inputs[reference.target or ""]
    if reference.family == CE:
        absent = x.isneginf() & (target == 0) if target.shape == x.shape else x.isneginf()
    elif reference.family == BCE:
        absent = (x == target) & ((x == 0) | (x == 1))
    else:
        absent = target.isneginf() if reference.params.get("log_target") else target == 0
    if absent.numel() != reference.right.values.numel():
        absent = absent.any(reference.class_axis(reference.prediction))
    if absent.any():
        yield spoilt(reference, absent)


@fault(needs=has_option("reduction"), fix="Accumulate in float32, or add pairwise.")
def half_precision_accumulation(reference: Reference) -> Iterator[Variant]:
    """The running sum was kept in 16 bits, where it stalls once a term is under half a step."""
    if reference.right.reduction == "none" or reference.right.values.numel() < 3:
        return
    for name in ("bfloat16", "float16"):
        dtype = DTYPES[name]
        if claimed(reference).itemsize > 2 or claimed(reference) == dtype:
            for early in (False, True) if reference.right.reduction == "mean" else (False,):
                yield Variant(f"in {name}", edits=(partial(_accumulated, dtype, early),), precision=dtype, rare=early)


def _accumulated(dtype: np.dtype[Any], divide_first: bool, terms: Terms, _: Tensors) -> Terms:
    parts, share = addends(terms), divisor(terms).detach() if divide_first else 1
    with np.errstate(all="ignore"):
        running = np.add.accumulate(to_numpy(parts / share).astype(dtype).ravel(), dtype=dtype)
    lost = (float(running[-1]) * share - parts.sum()).detach()
    return replace(terms, values=parts + lost / parts.numel(), summands=None)
