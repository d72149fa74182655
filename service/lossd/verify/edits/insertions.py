"""Edits that add something to a step: a function of its value, an option, an epsilon, or a wrong gradient."""

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lossd.verify.edits.interception import OPERATORS
from lossd.verify.edits.names import REARRANGING, SUMS, SYMBOLS
from lossd.verify.edits.steps import Edit, Key, PendingStep, Slip, Step, Value, axis_operand, on_operand
from lossd.verify.edits.tracing import Trace
from lossd.verify.edits.transforms import (
    ABSOLUTE,
    AS_COLUMN,
    AS_ROW,
    AVERAGED,
    COMPLEMENT,
    DETACHED,
    DOUBLED,
    HALVED,
    NEGATED,
    OF_MATRICES,
    OF_NUMBERS,
    OF_TENSORS,
    ROOTED,
    SQUARED,
    TRANSPOSED,
    Transform,
    transformed,
)

_APPLIED = {"mul": "multiplied by", "div": "divided by", "add": "raised by", "pow": "raised to the power"}
_GUARDED_OPERANDS = {"log": 0, "sqrt": 0, "rsqrt": 0, "div": 1}
_MOST_OPTIONS = 4
_RESCALINGS = (SQUARED, ROOTED, DOUBLED, HALVED)


def _float_tensors(step: Step) -> dict[Key, Value]:
    return {key: value for key, value in step.operands.items() if value.shape is not None and value.floating}


def _has_own_result(step: Step) -> bool:
    """The last step of a textbook form has the result of the step that it is the form of."""
    outer, following = step.parent, step.index + step.inner + 1
    closes_form = outer is not None and following in (outer.other_form.start, outer.index + outer.inner + 1)
    sizes = {math.prod(value.shape or ()) for value in (step.operands.get(0, Value()), step.result)}
    rearranges = step.name in REARRANGING or (step.name == "getitem" and len(sizes) == 1)
    return len(step.results) == 1 and not closes_form and not rearranges


def detached(trace: Trace[Any], steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    if step.result.floating and step.result.shape is not None and _has_own_result(step):
        yield Slip(transformed(steps, DETACHED), degenerate=True)
    for key, value in _float_tensors(step).items():
        if trace.is_shared(value):
            yield Slip(transformed(steps, DETACHED, key), degenerate=True)


def backward_only(steps: tuple[Step, ...]) -> Iterator[Slip]:
    """The slips of a backward pass written by hand, which leave the value right."""
    step = steps[0]
    if len(step.results) != 1 or not step.result.floating or step.name in REARRANGING:
        return
    for key, value in _float_tensors(step).items():
        if isinstance(key, int) and value.shape == step.result.shape and step.name not in ("add", "neg"):
            words = "the backward pass leaves out the derivative of `{old}`"
            yield Slip(Edit(steps, partial(_straight_through, key), words, f"_{key} + (_ - _{key}).detach()"))
        for factor, size in ((-1, "of the wrong sign"), (2, "twice too large"), (0.5, "half of what it should be")):
            template = f"_.detach() + {factor} * (_ - _.detach())"
            words = f"the gradient that flows into `{{old}}` here is {size}"
            edit = Edit(steps, on_operand(key, partial(_scaled_gradient, factor)), words, template, key)
            yield Slip(edit, rare=factor > 0)


def _straight_through(key: Key, operation: PendingStep) -> Any:
    operand = operation.operands[key]
    return operation.run().detach() + (operand - operand.detach())


def _scaled_gradient(factor: float, x: Tensor) -> Tensor:
    return x.detach() + factor * (x - x.detach()).nan_to_num(0)


def other_sums(steps: tuple[Step, ...]) -> Iterator[Slip]:
    """A sum that takes in too much or too little, or that is taken before a division and not after it."""
    step = steps[0]
    shape, axis = step.operands.get(0, Value()).shape, step.operands.get(axis_operand(step), Value()).constant
    if step.name == "div" and shape and shape == step.operands.get(1, Value()).shape:
        words = "`{_0}` and `{_1}` are each added up before the division, which gives a ratio of sums"
        yield Slip(Edit(steps, _ratio_of_sums, words, "_0.sum() / _1.sum()"))
    if step.name == "sum" and shape:
        counted = Transform("counted with every element as 1", "ones_like(_)", torch.ones_like)
        yield Slip(transformed(steps, counted, 0))
    if step.name not in SUMS or not shape or not step.result.floating:
        return
    if step.name == "mean" and not step.result.shape:
        words = "the mean is over only those elements of `{_0}` that are not 0"
        yield Slip(Edit(steps, _mean_of_nonzero, words, "_0.sum() / _0.count_nonzero()"))
    if len(shape) == 2 and shape[0] == shape[1]:
        diagonal = Transform("summed without its diagonal", "_ * (1 - eye(len(_)))", _without_diagonal)
        yield Slip(transformed(steps, diagonal, 0))
    if isinstance(axis, int):
        for word, position in (("first", 0), ("last", -1)):
            template = f"_.index_fill({axis}, tensor({position}), 0)"
            without = Transform(f"summed without its {word} element", template, partial(_without, axis, position))
            yield Slip(transformed(steps, without, 0))


def _mean_of_nonzero(operation: PendingStep) -> Any:
    return operation.operands[0].sum() / operation.operands[0].count_nonzero()


def _ratio_of_sums(operation: PendingStep) -> Any:
    dividend, divisor = operation.operands[0], operation.operands[1]
    return (dividend.sum() / divisor.sum()).expand(dividend.shape)


def _without_diagonal(x: Tensor) -> Tensor:
    return x.masked_fill(torch.eye(len(x), dtype=torch.bool), 0)


def _without(axis: int, position: int, x: Tensor) -> Tensor:
    return x.index_fill(axis, torch.tensor(position), 0)


def rescaled(steps: tuple[Step, ...]) -> Iterator[Slip]:
    """Of the functions that can come between two steps, a power or a factor of 2 is the likeliest."""
    if _has_own_result(steps[0]) and not steps[0].result.boolean:
        yield from (Slip(transformed(steps, transform), rare=True) for transform in _RESCALINGS)


def inserted(steps: tuple[Step, ...]) -> Iterator[Slip]:
    result = steps[0].result
    if not _has_own_result(steps[0]):
        return
    if result.boolean:
        yield Slip(transformed(steps, Transform("the other way round", "~_", operator.invert)))
        return
    transforms, shape = [each for each in OF_NUMBERS if each not in _RESCALINGS], result.shape
    if shape is not None:
        transforms += [*OF_TENSORS, *(OF_MATRICES if len(shape) > 1 else [AS_COLUMN] if shape else [])]
        transforms += [TRANSPOSED] if len(shape) > 1 and shape[-1] == shape[-2] else []
        transforms += [AS_ROW] if len(shape) > 1 and shape[-1] == 1 else []
    for transform in transforms:
        yield Slip(transformed(steps, transform), rare=transform is not NEGATED)


def inserted_for_one_use(trace: Trace[Any], steps: tuple[Step, ...]) -> Iterator[Slip]:
    if steps[0].name not in REARRANGING:
        for key, value in _float_tensors(steps[0]).items():
            for transform in (NEGATED, COMPLEMENT, SQUARED, ABSOLUTE, AVERAGED) if trace.is_shared(value) else ():
                yield Slip(transformed(steps, transform, key), rare=True)


def options_applied(trace: Trace[Any], steps: tuple[Step, ...]) -> Iterator[Slip]:
    """An option acts where it should not, or once too often."""
    step = steps[0]
    if not step.result.floating or step.result.shape is None or not _has_own_result(step):
        return
    options = [value for value in trace.arguments.values() if value.origin and value.floating and value.is_number]
    options = [value for value in options if value.constant not in (0, 1) and not value.is_epsilon]
    for option in [value for value in options if trace.is_used(value)][:_MOST_OPTIONS]:
        for name, verb in _APPLIED.items():
            words, template = f"`{{old}}` is also {verb} `{{borrowed}}`", f"_ {SYMBOLS[name]} _borrowed"
            borrows = {each.index: option.origin for each in steps if option.origin}
            yield Slip(Edit(steps, partial(_applying, name), words, template, borrows=borrows), rare=True)


def _applying(name: str, operation: PendingStep) -> Any:
    return OPERATORS[name](operation.run(), operation.borrowed)


def epsilons(steps: tuple[Step, ...]) -> Iterator[Slip]:
    """A guard against 0 that the formula does not have."""
    key = _GUARDED_OPERANDS.get(steps[0].name)
    if key in _float_tensors(steps[0]):
        for epsilon in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12):
            raised = Transform(f"kept from 0 by adding {epsilon:g}", f"_ + {epsilon:g}", partial(operator.add, epsilon))
            yield Slip(transformed(steps, raised, key), rare=True)
