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
from lossd.verify.subject import Subject, Tensors, Variant, addends, divisor
from lossd.verify.tolerance import format_of
from lossd_client.wire.dtypes import DTYPES


def _working_types(subject: Subject) -> list[np.dtype[Any]]:
    """A result may have been computed in a wider type, and rounded at the end."""
    wider = (DTYPES[name] for name in ("float32", "float64") if DTYPES[name].itemsize > claimed(subject).itemsize)
    return [claimed(subject), *wider]


@fault(
    *(CE, NPAIR, BCEL, SOFT_MARGIN, *SOFTMAXES),
    fix="Subtract the row's maximum before exp; for log(1 + exp(x)), use max(x, 0) + log1p(exp(-|x|)).",
)
def exp_overflow(subject: Subject) -> Iterator[Variant]:
    """The exponential of a large logit overflowed."""
    x = subject.inputs[subject.prediction]
    for dtype in _working_types(subject):
        limit = math.log(format_of(dtype).largest)
        if subject.family == SOFT_MARGIN:
            marks = [-x * subject.inputs[subject.target or ""] > limit]
        elif subject.family == BCEL:
            marks = [x > limit, -x > limit, x.abs() > limit]
        elif found := logits_of(subject, subject.inputs):
            logs = found[0].logsumexp(found[1], keepdim=True)
            marks = [(logs > limit) | (rounded(logs.exp(), dtype) == 0)]
        else:
            return
        yield from (spoilt(subject, marked, f"exp overflows from {limit:.1f}") for marked in marks if marked.any())


@fault(CE, NPAIR, BCEL, "log_softmax", fix="Never form the probability: use log_softmax, or softplus for log sigmoid.")
def log_underflow(subject: Subject) -> Iterator[Variant]:
    """A probability was formed first and rounded to 0 or 1, so its logarithm was lost."""
    for dtype in _working_types(subject):
        if subject.family == BCEL:
            yield from _binary_underflow(subject, dtype)
        elif found := logits_of(subject, subject.inputs):
            p = found[0].softmax(found[1])
            if (p < torch.finfo(TORCH_DTYPES[dtype]).smallest_normal).any():
                yield Variant(formula=with_log_probabilities(subject, partial(_log_of_softmax, dtype)))
            if subject.family != "log_softmax" and (lost := (rounded(p, dtype) == 0).any(found[1])).any():
                yield spoilt(subject, lost, "then multiplied by a target of 0")


def _log_of_softmax(dtype: np.dtype[Any], logits: Tensor, axis: int) -> Tensor:
    logs = logits.log_softmax(axis)
    return logs + (rounded(logs.exp(), dtype).log() - logs).nan_to_num(0, 0, -math.inf).detach()


def _binary_underflow(subject: Subject, dtype: np.dtype[Any]) -> Iterator[Variant]:
    def logs(form: int, guarded: bool, x: Tensor) -> tuple[Tensor, Tensor]:
        narrow = x.detach().to(TORCH_DTYPES[dtype])
        p = (rounded(x.detach().sigmoid(), dtype), 1 / (1 + (-narrow).exp()), narrow.sigmoid())[form].double()
        target = subject.inputs[subject.target or ""]
        exact = torch.nn.functional.logsigmoid(x), torch.nn.functional.logsigmoid(-x)
        yes, no = (
            right * torch.where(coarse.isinf(), math.inf, 1.0) + (coarse - right).nan_to_num(0, 0, 0).detach()
            for right, coarse in zip(exact, (p.log(), (1 - p).log()), strict=True)
        )
        return (
            (torch.where(target == 0, exact[0], yes), torch.where(target == 1, exact[1], no)) if guarded else (yes, no)
        )

    if float(subject.inputs[subject.prediction].abs().max()) > (2 if dtype == claimed(subject) else 10):
        for form in range(3):
            for guarded in (False, True):
                yield Variant(formula=with_binary_logs(subject, partial(logs, form, guarded)), rare=form > 0)


@fault(
    CE,
    KL,
    BCE,
    needs=lambda loss: any(each.role.kind is Kind.TARGET or each.role.dense for each in loss.inputs.values()),
    fix="Skip the terms whose factor is 0, as xlogy does.",
)
def zero_times_infinity(subject: Subject) -> Iterator[Variant]:
    """A term 0 * log 0 became NaN, where it is 0."""
    x, target = subject.inputs[subject.prediction], subject.inputs[subject.target or ""]
    if subject.family == CE:
        absent = x.isneginf() & (target == 0) if target.shape == x.shape else x.isneginf()
    elif subject.family == BCE:
        absent = (x == target) & ((x == 0) | (x == 1))
    else:
        absent = target.isneginf() if subject.params.get("log_target") else target == 0
    if absent.numel() != subject.right.values.numel():
        absent = absent.any(subject.class_axis(subject.prediction))
    if absent.any():
        yield spoilt(subject, absent)


@fault(needs=has_option("reduction"), fix="Accumulate in float32, or add pairwise.")
def half_precision_accumulation(subject: Subject) -> Iterator[Variant]:
    """The running sum was kept in 16 bits, where it stalls once a term is under half a step."""
    if subject.right.reduction == "none" or subject.right.values.numel() < 3:
        return
    for name in ("bfloat16", "float16"):
        dtype = DTYPES[name]
        if claimed(subject).itemsize > 2 or claimed(subject) == dtype:
            for early in (False, True) if subject.right.reduction == "mean" else (False,):
                yield Variant(f"in {name}", edits=(partial(_accumulated, dtype, early),), precision=dtype, rare=early)


def _accumulated(dtype: np.dtype[Any], divide_first: bool, terms: Terms, _: Tensors) -> Terms:
    parts, share = addends(terms), divisor(terms).detach() if divide_first else 1
    with np.errstate(all="ignore"):
        running = np.add.accumulate(to_numpy(parts / share).astype(dtype).ravel(), dtype=dtype)
    lost = (float(running[-1]) * share - parts.sum()).detach()
    return replace(terms, values=parts + lost / parts.numel(), summands=None)
