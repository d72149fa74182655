"""How far a sound implementation can be from each exact number, given the data and the claimed type."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.engine.evaluation import evaluate
from lossd.spec import Content, Kind
from lossd.verify.reference import RIGHT, Numbers, Precisions, Reference, Tensors, Variant
from lossd.verify.rounding import RandomRounding, format_of, sound_forms
from lossd.verify.user_function import FunctionLoss
from lossd_client.wire.dtypes import DTYPES

__all__ = ["PASSES", "ROUNDINGS", "Expected", "SumBound", "allowances", "errors", "expected", "format_of"]

ROUNDINGS = 4  # of its own size, which any number is allowed
# A number is also allowed the most that it moves in this many runs, with every input and operation off by up to so
# many roundings. A real operation is off by at most one; the rest is for other ways to write the same formula.
_RUNS, _RUN_ROUNDINGS, _RUN_ROUNDINGS_IN_16_BITS = 16, 7, 3.5
PASSES = 4 * (_RUNS + 1)  # forward and backward, at twice the usual price, for each type claimed

_LENGTH_GUARD = 2e-13  # everybody keeps a zero vector from dividing by 0, torch by adding 1e-12 to its squared length
_LEAST_IN_A_DERIVATIVE = 2.0**-46  # kernels build one by many small additions, and our own is only float64 too
_FEW_PRINTED, _PRINT_RUNS = 48, 24
_LONG = 1 << 14
_NUDGE, _MOST_CODES = 2.0**-50, 8
PRINT_PASSES = 2 * _FEW_PRINTED + 1


class SumBound(NamedTuple):
    """Rounding errors largely cancel in a sum, so it is allowed less than its elements are together."""

    axis: int
    allowed: Tensor  # keeps the axis


@dataclass(frozen=True)
class Expected:
    want: Numbers
    allowed: Numbers
    sums: Mapping[str, SumBound] = field(default_factory=dict)

    def sum_excess(self, path: str, got: Tensor) -> Tensor:
        """The error of each sum, as a share of what it is allowed."""
        axis, allowed = self.sums[path]
        return _finite(_finite(got - self.want[path]).sum(axis, keepdim=True).abs() / allowed)

    def tightened(self, got: Numbers) -> "Expected":
        """Where small misses add up to a wrong sum, the elements get only their shares of what the sum is allowed."""
        allowed = dict(self.allowed)
        for path, (axis, bound) in self.sums.items():
            if path in got and got[path].shape == self.want[path].shape:
                within = _finite(got[path] - self.want[path]).abs() <= allowed[path]
                hidden = within.all(axis, keepdim=True) & (self.sum_excess(path, got[path]) > 1)
                shares = allowed[path] / allowed[path].sum(axis, keepdim=True) * bound
                allowed[path] = torch.where(hidden, shares.clamp(min=math.ulp(0)), allowed[path])
        return Expected(self.want, allowed, self.sums)


def expected(reference: Reference) -> Expected:
    """The right numbers, and the errors that they are allowed."""
    result = _bounds(reference, RIGHT, reference.numbers(RIGHT), reference.precisions)
    if not reference.loss.plain and reference.call.dtype != np.float64:
        return _with_narrow_quirks(reference, result)
    return result


def allowances(reference: Reference, variant: Variant, want: Numbers, precisions: Precisions) -> Numbers:
    """The errors allowed to an implementation of `variant`, whose exact numbers are `want`."""
    return _bounds(reference, variant, want, precisions).allowed


def errors(got: Tensor, want: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Absolute differences: 0 where both are NaN or the same infinity, and infinite where only one is finite."""
    gaps = (got - want).abs()
    if math.isfinite(float(gaps.sum())):
        return gaps
    overflowed = got.isinf() & (got.sign() * want >= format_of(dtype).largest * (1 - format_of(dtype).roundoff))
    alike = (got == want) | (got.isnan() & want.isnan()) | overflowed
    return gaps.nan_to_num(math.inf, math.inf).masked_fill(alike, 0)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().double().nan_to_num(0, 0, 0)


def _bounds(reference: Reference, variant: Variant, want: Numbers, precisions: Precisions) -> Expected:
    # A framework that computes in float32 whatever it is given promises no more than that.
    inner = DTYPES["float32" if reference.terms(variant).values.dtype == torch.float32 else "float64"]
    types = {
        path: min(dtype, inner, key=lambda each: each.itemsize) for path, dtype in precisions.items() if path in want
    }
    printed = print_errors(reference, variant, want)
    allowed, sums = {}, {}
    for dtype in set(types.values()):
        paths, roundoff = [path for path in types if types[path] == dtype], _roundoff(reference, dtype)
        own = ROUNDINGS * roundoff * (1 if dtype.itemsize > 2 else 0.5)
        axes = {path: axis for path in paths if (axis := _summed_axis(reference, path, want[path])) is not None}
        most = {path: torch.zeros_like(want[path]) for path in paths}
        most_in_sums = {path: most[path].sum(axis, keepdim=True) for path, axis in axes.items()}
        for moves in _rounding_errors(reference, variant, want, dtype):
            most = {path: most[path].maximum(moves[path].abs()) for path in paths}
            for path, axis in axes.items():
                most_in_sums[path] = most_in_sums[path].maximum(moves[path].sum(axis, keepdim=True).abs())
        for path in paths:
            share = own if path.startswith("outputs.") else max(own, _LEAST_IN_A_DERIVATIVE)
            least = share * _finite(want[path]).abs() + printed[path] + format_of(precisions[path]).negligible
            # A little over, so that the whole jump at a kink is within it.
            allowed[path] = least + 1.02 * most[path]
            if path in axes:
                sums[path] = SumBound(axes[path], least.sum(axes[path], keepdim=True) + 1.5 * most_in_sums[path])
    return Expected(want, allowed, sums)


def _roundoff(reference: Reference, dtype: np.dtype[Any]) -> float:
    vectors = (reference.inputs[name] for name in reference.holding(Content.EMBEDDINGS))
    squares = [float(each.square().sum(-1).min()) for each in vectors if each.numel()]
    guard = _LENGTH_GUARD / np.clip(np.nan_to_num(min(squares)), 1e-4, 1) if squares else 0
    return max(format_of(dtype).roundoff, float(guard))


def _summed_axis(reference: Reference, path: str, want: Tensor) -> int | None:
    """The class axis, or else the last."""
    section, _, name = path.partition(".")
    owner = reference.loss.prediction if section == "outputs" else name
    like_input = want.shape == reference.inputs[owner].shape
    axis = reference.call.layout.class_axes.get(owner, want.ndim - 1) if like_input else want.ndim - 1
    return axis if want.ndim and want.shape[axis] > 2 else None


def _rounding_errors(reference: Reference, variant: Variant, want: Numbers, dtype: np.dtype[Any]) -> Iterator[Numbers]:
    """How far the numbers move in each run with random rounding."""
    roundoff = _roundoff(reference, dtype)
    roundings = _RUN_ROUNDINGS if dtype.itemsize > 2 else _RUN_ROUNDINGS_IN_16_BITS
    with sound_forms(), RandomRounding(dtype, roundoff, 0, 0):
        sound = reference.numbers(variant, reference.inputs)
    # At the ends of float64's range a textbook formula overflows, and the careful one has to stand in.
    intact = all(_is_near(sound[path], want[path]) for path in want)
    if intact:  # in float64 the right numbers have rounding errors of their own
        yield {path: _finite(sound[path] - want[path]) for path in want}
    # One number has fewer chances than many to move little in every run, and a long sum's error varies little.
    runs = (
        _RUNS // 2 if sum(map(Tensor.numel, want.values())) == 1 and reference.call.layout.elements > _LONG else _RUNS
    )
    exact = _exact_elements(reference)
    for forms, unrounded in [(sound_forms, sound)] + [(nullcontext, want)] * (not intact):
        for seed in range(runs):
            rounding = RandomRounding(dtype, roundoff, roundings, seed)
            given = reference.inputs
            rounded = {name: given[name].where(marks, rounding.perturbed(given[name])) for name, marks in exact.items()}
            inputs = _moved(reference, rounded)
            # A formula may refuse a number that rounding has pushed out of its range.
            with suppress(RuntimeError, AssertionError):
                with forms(), rounding:
                    moved = reference.numbers(variant, inputs)
                if all(moved[path].shape == want[path].shape for path in want):
                    yield {path: _finite(moved[path] - unrounded[path]) for path in want}


def _is_near(one: Tensor, other: Tensor) -> bool:
    scale = float(_finite(other).abs().max()) if other.numel() else 0
    return bool((((one - other).abs() <= 1e-6 * scale + 1e-12) | ~other.isfinite()).all())


def _exact_elements(reference: Reference) -> Tensors:
    """For each input that may have been rounded, the elements that were not."""
    exact = {}
    for name, role in reference.call.roles.items():
        values = reference.inputs[name]
        if not role.differentiable:
            continue
        if role.kind is Kind.TARGET:  # a label was never rounded
            exact[name] = values.frac() == 0
        elif role.domain:  # nor was a probability of 1
            exact[name] = values.abs() == 1
        elif isinstance(reference.loss, FunctionLoss):
            exact[name] = _codes(reference, name)
        else:
            exact[name] = values.new_zeros((), dtype=torch.bool)
    return exact


@torch.no_grad()
def _codes(reference: Reference, name: str) -> Tensor:
    """The input's round and commonest numbers, if the loss jumps at them, as it does at ids or at -100 for "ignore".

    Rounding those would allow the whole jump, and any answer would pass. At a kink only the gradient jumps.
    """
    values = reference.inputs[name]
    numbers, counts = values.flatten()[:: values.numel() // _LONG | 1].unique(return_counts=True)
    commonest = numbers[counts > 1][counts[counts > 1].argsort(descending=True)[:_MOST_CODES]]
    marks = (((2 * values).frac() == 0) | torch.isin(values, commonest)) & (values != 0)
    if not marks.any():
        return marks

    def loss_at(factor: float) -> Tensor:
        inputs = reference.inputs | {name: values.where(~marks, values * factor)}
        return reference.loss.terms(inputs, reference.params).values

    want, nudged = loss_at(1), (reference.attempt(loss_at, 1 + step) for step in (-_NUDGE, _NUDGE))
    return marks & any(each is None or each.shape != want.shape or not _is_near(each, want) for each in nudged)


def _moved(reference: Reference, moved: Tensors) -> Tensors:
    """All the inputs, with the moves that keep them legal."""
    inputs = reference.inputs | moved
    for name, values in moved.items():
        if domain := reference.call.roles[name].domain:
            outside = torch.as_tensor(domain.outside(to_numpy(values)), device=values.device)
            inputs[name] = torch.where(outside, reference.inputs[name], values)
    return inputs


def print_errors(reference: Reference, variant: Variant, want: Numbers) -> Mapping[str, Tensor | float]:
    """What the rounding of a printed candidate, and of printed inputs, can account for."""
    own, steps = reference.printing.candidate, reference.printing.inputs

    def shifts(moves: Tensors) -> Numbers:
        moved = {name: reference.inputs[name] + move for name, move in moves.items()}
        numbers = reference.numbers(variant, _moved(reference, moved))
        return {path: _finite(numbers[path] - want[path]).abs() for path in want}

    total = {path: torch.zeros_like(tensor) for path, tensor in want.items()}
    if sum(step.numel() for step in steps.values()) <= _FEW_PRINTED:
        # The worst case, in which each input was rounded the unlucky way.
        for name, step in steps.items():
            for mark in torch.eye(step.numel(), device=step.device):
                up, down = (shifts({name: sign * step * mark.reshape(step.shape)}) for sign in (1, -1))
                total = {path: total[path] + 1.02 * up[path].maximum(down[path]) for path in want}
    else:
        # Among many roundings the worst case does not happen. This is five standard deviations.
        for seed in range(_PRINT_RUNS):
            generator = np.random.default_rng(seed)
            signs = {name: step.new_tensor(generator.choice([-1, 1], step.shape)) for name, step in steps.items()}
            moved = shifts({name: signs[name] * step for name, step in steps.items()})
            total = {path: total[path].hypot(3 / math.sqrt(_PRINT_RUNS) * moved[path]) for path in want}
    return {
        path: each + own[path] if path in own and own[path].shape == each.shape else each
        for path, each in total.items()
    }


def _with_narrow_quirks(reference: Reference, exact: Expected) -> Expected:
    """Some quirks exist only in a narrow type, such as how 1 - 1e-7 rounds. There the framework's number is due."""
    result, call = evaluate(reference.call), reference.call
    want, allowed, sums = dict(exact.want), dict(exact.allowed), dict(exact.sums)
    for path in want:
        section, _, name = path.partition(".")
        narrow = reference.widened(getattr(result, section)[name])
        gaps = errors(narrow, want[path], call.dtype)
        # An answer that is narrower than the claim differs by its own rounding, which is no quirk.
        coarseness = format_of(call.dtype).roundoff / format_of(reference.precisions[path]).roundoff
        quirky = gaps > allowed[path] * max(coarseness, 1)
        want[path] = torch.where(quirky, narrow, want[path])
        allowed[path] = allowed[path] + _finite(gaps) * quirky
        if quirky.any() or (path in sums and exact.sum_excess(path, narrow).gt(max(coarseness, 1)).any()):
            sums.pop(path, None)
    return Expected(want, allowed, sums)
