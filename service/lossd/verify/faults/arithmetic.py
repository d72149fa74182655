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
from lossd.spec import Content, Terms
from lossd.verify.edits.steps import Edit, PendingStep, Step, Value, on_result
from lossd.verify.faults.parts import coarse_sigmoids, rounded, straight_through, with_steps
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.faults.traits import either, has_input, has_soft_target, has_step, reduces, takes_logarithms
from lossd.verify.reference import Reference
from lossd.verify.tolerance import format_of
from lossd.verify.variants import Tensors, Variant
from lossd_client.wire.dtypes import DTYPES, NAMES

_EXPONENTIALS = ("exp", "cosh", "sinh")


def _working_types(reference: Reference) -> list[np.dtype[Any]]:
    """A result may have been computed in a wider type, and rounded at the end."""
    wider = (DTYPES[name] for name in ("float32", "float64") if DTYPES[name].itemsize > reference.claimed.itemsize)
    return [reference.claimed, *wider]


def _steps_of_logits(reference: Reference, *names: str) -> tuple[Step, ...]:
    """Without those that undo a logarithm, and so cannot overflow."""
    logarithms = {reference.trace.arguments[name].origin for name in reference.holding(Content.LOG_DISTRIBUTION)}
    logarithms |= {step.result.origin for step in reference.trace.named("log_softmax")}
    steps = (step for step in reference.trace.steps if step.name in names and step.result.floating)
    return tuple(step for step in steps if step.operands.get(0, Value()).origin not in logarithms)


def _in_range(dtype: np.dtype[Any], values: Tensor) -> Tensor:
    """Infinite or 0 where the type would be, and otherwise exact."""
    narrow = values.detach().to(TORCH_DTYPES[dtype])
    return values * torch.where(narrow.isinf(), math.inf, (narrow != 0).double())


@fault(
    "exp-overflow",
    lambda reference: _steps_of_logits(reference, *_EXPONENTIALS, "sigmoid"),
    standalone=True,
    fix="Subtract the largest exponent before exp; for log(1 + exp(x)), use max(x, 0) + log1p(exp(-|x|)).",
)
def exp_overflow(reference: Reference) -> Iterator[Variant]:
    """An exponential overflowed."""
    trace, exponentials = reference.trace, _steps_of_logits(reference, *_EXPONENTIALS)
    sums = tuple(step for step in trace.named("sum") if trace.source_of(step.operands[0]) in exponentials)
    for dtype in _working_types(reference):
        limit = math.log(format_of(dtype).largest)
        detail = f"exp overflows {NAMES[dtype]} from {limit:.1f}"
        if exponentials:
            edit = Edit(exponentials + sums, on_result(partial(_in_range, dtype)))
            yield Variant(detail, edits=(edit,), degenerate=True)
        # These hide an exponential of x, of -x or of both, depending on how they are written.
        if hiding := _steps_of_logits(reference, "sigmoid", "cosh", "sinh"):
            for side in (torch.positive, torch.negative, torch.abs):
                yield Variant(detail, edits=(Edit(hiding, partial(_lost_beyond, side, limit)),), degenerate=True)


def _lost_beyond(side: Any, limit: float, operation: PendingStep) -> Tensor:
    x = operation.operands[0]
    # Further out the textbook sigmoid rounds to 1 even in float64, which is another fault.
    return operation.run({0: x.clamp(max=limit)}) * torch.where(side(x) > limit, math.nan, 1.0)  # type: ignore[no-any-return]


def _logs_of_sigmoids(reference: Reference) -> tuple[Step, ...]:
    return _steps_of_logits(reference, "sigmoid") if reference.trace.named("log") else ()


@fault(
    "log-underflow",
    either(has_step("log_softmax", "softplus"), _logs_of_sigmoids),
    standalone=True,
    fix="Never form the probability: use log_softmax, or softplus for the logarithm of a sigmoid.",
)
def log_underflow(reference: Reference) -> Iterator[Variant]:
    """A probability was formed first and rounded to 0 or 1, so its logarithm was lost."""
    for dtype in _working_types(reference):
        tiny = math.log(torch.finfo(TORCH_DTYPES[dtype]).smallest_normal)
        for name, sign in (("log_softmax", 1), ("softplus", -1)):
            steps = reference.trace.named(name)
            if any(float((sign * result).min()) < tiny for result in reference.results_of(steps)):
                logarithm = partial(_through_probability, dtype, sign)
                yield replace(with_steps(steps, on_result(logarithm)), degenerate=True)
                if name == "log_softmax":
                    spread = on_result(partial(_spoiling_its_row, logarithm))
                    yield replace(with_steps(steps, spread, "then multiplied by a target of 0"), degenerate=True)
        steps = _logs_of_sigmoids(reference)
        if any(float((p * (1 - p)).min()) < 0.01 for p in reference.results_of(steps)):
            products = reference.trace.named("mul")
            for sigmoid in coarse_sigmoids(dtype):
                yield Variant(edits=(Edit(steps, sigmoid),), degenerate=True)
                yield Variant(edits=(Edit(steps, sigmoid), Edit(products, _zero_wins)), degenerate=True)


def _through_probability(dtype: np.dtype[Any], sign: int, logs: Tensor) -> Tensor:
    return straight_through(logs, sign * rounded((sign * logs).exp(), dtype).log())


def _spoiling_its_row(logarithm: Any, logs: Tensor) -> Tensor:
    lost = (logarithm(logs).isinf() & logs.isfinite()).any(min(logs.ndim - 1, 1), keepdim=True)
    return logs * torch.where(lost, math.nan, 1.0)


def _zero_wins(operation: PendingStep) -> Any:
    """A product as code has it that picks one term by the label, and never forms the other."""
    product = operation.run()
    absent = (operation.operands[0] == 0) | (operation.operands[1] == 0)
    return product.masked_fill(absent & product.isnan(), 0) if isinstance(absent, Tensor) else product


@fault(
    "zero-times-infinity",
    has_soft_target,
    takes_logarithms,
    either(has_input(Content.DISTRIBUTION), lambda reference: not _logs_of_sigmoids(reference)),
    standalone=True,
    fix="Skip the terms whose factor is 0, as xlogy does.",
)
def zero_times_infinity(reference: Reference) -> Iterator[Variant]:
    """A term 0 * log 0 became NaN, where it is 0."""
    trace = reference.trace
    # Editing a step, even to itself, makes it run as the textbook has it.
    products = Edit(tuple(step for step in trace.steps if step.name == "mul"), PendingStep.run)
    sources = (trace.source_of(step.operands[0]) for step in trace.steps if step.name == "log")
    guards = Edit(tuple(step for step in sources if step and step.name == "where"), lambda step: step.operands[0])
    yield Variant(edits=(products, guards), degenerate=True)


@fault("half-precision-accumulation", reduces, fix="Accumulate in float32, or add pairwise.")
def half_precision_accumulation(reference: Reference) -> Iterator[Variant]:
    """The running sum was kept in 16 bits, where it stalls once a term is under half a step."""
    if reference.right.reduction == "none" or reference.right.values.numel() < 3:
        return
    for dtype in (DTYPES["bfloat16"], DTYPES["float16"]):
        if reference.claimed.itemsize > 2 or reference.claimed == dtype:
            for divide_first in (False, True) if reference.right.reduction == "mean" else (False,):
                change = partial(_accumulated, dtype, divide_first)
                rare = divide_first or reference.claimed != dtype
                yield Variant(f"in {NAMES[dtype]}", on_terms=(change,), precision=dtype, rare=rare)


def _accumulated(dtype: np.dtype[Any], divide_first: bool, terms: Terms, _: Tensors) -> Terms:
    parts, share = terms.addends, terms.divisor().detach() if divide_first else 1
    with np.errstate(all="ignore"):
        running = np.add.accumulate(to_numpy(parts / share).astype(dtype).ravel(), dtype=dtype)
    lost = (float(running[-1]) * share - parts.sum()).detach()
    return replace(terms, values=parts + lost / parts.numel(), summands=None)


@fault(
    "unstable-formula",
    scope=Scope.GENERAL,
    rarity=1,
    standalone=True,
    fix="Compute it in a wider type, or rewrite the step that overflows or subtracts nearly equal numbers.",
)
def unstable_formula(reference: Reference) -> Iterator[Variant]:
    """The textbook formula gives exactly this in the claimed type: it overflows there, or loses its digits."""
    steps = (step for step in reference.trace.steps if step.result.floating and step.result.shape is not None)
    if innermost := tuple(step for step in steps if not step.inner and len(step.results) == 1):
        edit = Edit(innermost, on_result(partial(rounded, dtype=reference.claimed)))
        yield Variant(f"in {NAMES[reference.claimed]}", edits=(edit,), degenerate=True)
