"""Edits to what a step is given beside its tensors: an axis, a number, a switch or an index."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lossd.verify.edits.names import ALONG_AN_AXIS, SUMS, TAKE_NUMBERS
from lossd.verify.edits.steps import Edit, Key, PendingStep, Slip, Step, Value, axis_operand, on_operand
from lossd.verify.edits.transforms import COMPLEMENT, INVERTED, NEGATED, OF_NUMBERS, ROOTED, transformed

_USUAL_OF_NUMBERS = (NEGATED, COMPLEMENT, INVERTED)
_REDUCTIONS = ("sum", "mean", "batchmean", "none")


def _set_to(steps: tuple[Step, ...], key: Key, value: Any, words: str, text: str = "") -> Edit:
    return Edit(steps, lambda operation: operation.run({key: value}), words, text or repr(value), key)


def other_axes(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    rank = len(step.operands.get(0, Value()).shape or ())
    if step.name not in ALONG_AN_AXIS or rank < 2:
        return
    key = axis_operand(step)
    given = step.operands.get(key, Value()).constant
    own = {axis % rank for axis in (given if isinstance(given, tuple | list) else [given]) if isinstance(axis, int)}
    choices = [{axis} for axis in range(rank)] + ([own ^ {axis} for axis in range(rank)] if own else [])
    choices += [set(range(rank)), set(range(1, rank))] if own else []
    for axes in dict.fromkeys(tuple(sorted(each)) for each in choices if each and each != own):
        value = axes[0] if len(axes) == 1 else axes
        words = f"`{step.name}` runs along {'axis' if len(axes) == 1 else 'axes'} {value}"
        edit = _set_to(steps, key, value, words)
        yield Slip(edit)
        if step.name in SUMS and own and own < set(axes):
            yield Slip(replace(edit, change=partial(_pooled, key, axes), words=f"{words}, pooling what they hold"))


def _pooled(key: Key, axes: tuple[int, ...], operation: PendingStep) -> Any:
    """The wider sum in the shape of the narrower one, since later steps may count on that shape."""
    spread = operation.run({key: axes, "keepdim": True}).expand_as(operation.operands[0])
    return PendingStep(torch.amax, operation.operands).run({0: spread})


def other_numbers(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step, words = steps[0], "`{new}` stands where the formula has `{old}`"
    for key, value in step.operands.items():
        number = value.constant
        takes_numbers = step.name in TAKE_NUMBERS and not (step.name in ALONG_AN_AXIS and key == axis_operand(step))
        if not value.is_number or not (isinstance(number, float) or takes_numbers):
            continue
        literals: list[float] = [0, 1, -1, 2, 0.5]
        if value.is_epsilon:
            literals = [0, 1, *(10.0**-power for power in range(2, 13))]
        elif not math.isfinite(number):
            literals = [0, -number]
        usual = [0, 1]
        derived = () if value.is_epsilon or number in (0, math.inf, -math.inf) else OF_NUMBERS
        if value.origin is None:  # it is written out, so another number reads better than arithmetic on it
            usual += [each.function(number) for each in derived if each in _USUAL_OF_NUMBERS]
            literals += [each.function(number) for each in derived if number > 0 or each is not ROOTED]
            literals += [number * math.pi, number / math.pi] if derived and round(number, 6) != number else []
        for literal in dict.fromkeys(each for each in literals if each != number):
            edit = _set_to(steps, key, literal, words, f"{literal:.6g}".replace("inf", "math.inf"))
            yield Slip(edit, rare=literal not in usual, degenerate=literal == 0 and value.is_epsilon)
        for transform in derived if value.origin else ():
            yield Slip(
                replace(transformed(steps, transform, key), words=words), rare=transform not in _USUAL_OF_NUMBERS
            )


def other_switches(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    given = {key: value.constant for key, value in step.operands.items() if isinstance(key, str) and key != "inplace"}
    if step.name in ("var", "std") and "unbiased" not in given:
        given.setdefault("correction", 1)
    for key, value in given.items():
        others: list[object] = []
        if isinstance(value, bool) or key == "correction":
            others = [type(value)(not value)]
        elif value in _REDUCTIONS:
            others = [each for each in _REDUCTIONS if each != value]
        yield from (Slip(_set_to(steps, key, other, f"`{key}` is {other!r}")) for other in others)


def other_indices(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    index = step.operands.get(1, Value()).constant
    if step.name != "getitem" or index is None:
        return
    parts = index if isinstance(index, tuple) else (index,)
    for position, part in enumerate(parts):
        for other in _neighbouring(part):
            changed = (*parts[:position], other, *parts[position + 1 :])
            text = f"_0[{', '.join(map(_index_text, changed))}]"
            change = on_operand(1, partial(_constant, changed))
            yield Slip(Edit(steps, change, "`{new}` is read in place of `{old}`", text))


def _constant(value: Any, _: Any) -> Any:
    return value


def _neighbouring(part: object) -> list[int | slice]:
    if type(part) is int:
        return [part + 1, part - 1]
    if isinstance(part, slice) and isinstance(part.start, int) and part.stop is None:
        return [slice(None, part.start), slice(None, -part.start), slice(None)]
    if isinstance(part, slice) and isinstance(part.stop, int) and part.start is None:
        return [slice(abs(part.stop), None), slice(None)]
    return []


def _index_text(part: object) -> str:
    if isinstance(part, slice):
        return ":".join("" if end is None else str(end) for end in (part.start, part.stop))
    return "..." if part is ... else str(part)
