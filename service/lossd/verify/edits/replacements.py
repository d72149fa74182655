"""Edits that leave a step out, or replace its function or one of its operands."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from lossd.verify.edits.interception import OPERATORS
from lossd.verify.edits.names import ALONG_AN_AXIS, COMPARISONS, GUARDS, REARRANGING, SUMS, SYMBOLS
from lossd.verify.edits.steps import Edit, Key, Origin, PendingStep, Slip, Step, Value, on_operand, on_result
from lossd.verify.edits.tracing import Trace

_SIBLINGS = (
    ("add", "sub", "mul", "div"),
    ("pow", "mul"),
    ("lt", "le", "gt", "ge"),
    ("eq", "ne"),
    ("sum", "mean", "amax"),
    ("logsumexp", "amax", "sum"),
    ("prod", "sum"),
    ("max", "min"),
    ("amax", "amin"),
    ("maximum", "minimum"),
    ("abs", "square", "relu"),
    ("log", "log2", "log10", "log1p"),
    ("exp", "exp2", "expm1"),
    ("sqrt", "rsqrt", "square"),
    ("sigmoid", "tanh", "log_sigmoid"),
    ("softplus", "relu", "log_sigmoid", "sigmoid"),
    ("softmax", "log_softmax"),
    ("cosh", "sinh", "cos"),
    ("sin", "cos"),
    ("atan", "tan", "tanh"),
    ("var", "std"),
    ("floor", "ceil", "round"),
    ("triu", "tril"),
)
_SAME_AS = {"absolute": "abs", "hinge": "relu", "clip": "clamp"}
_COMMUTING = ("add", "mul", "maximum", "minimum", "eq", "ne", "weigh", "matmul", "mm", "bmm", "linear")
_MOST_LIKELY_VARIABLES, _MOST_UNNAMED_VALUES = 4, 6
_KL_DIVERGENCES = ("kl_div", "relative_entropy")  # both take logarithms, a target, and whether that is logarithms
_IN_PLACE_OF = "`{new}` is computed in place of `{old}`"


def left_out(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    adds_epsilon = step.name == "add" and any(value.is_epsilon for value in step.operands.values())
    for key, value in step.operands.items():
        alike = value.floating == step.result.floating and value.boolean == step.result.boolean
        if isinstance(key, int) and alike and value.shape == step.result.shape and len(step.results) == 1:
            part = {"add": "the term", "sub": "the term", "mul": "the factor", "div": "the divisor"}.get(step.name)
            words = f"{part} `{{_{1 - key}}}` is left out" if part else f"the step `{step.name}` is left out"
            words = _IN_PLACE_OF if step.name in ("sub", "div", "pow") and (key or not part) else words
            edit = Edit(steps, partial(_operand, key), words, f"_{key}")
            yield Slip(edit, degenerate=adds_epsilon or _SAME_AS.get(step.name, step.name) in GUARDS)
    if step.name == "sub" and step.operands.get(1, Value()).shape == step.result.shape:
        yield Slip(Edit(steps, _without_minuend, "the term `{_0}` is left out", "-_1"))
    if step.name in SUMS and step.result.shape:
        yield Slip(Edit(steps, partial(_operand, 0), f"the step `{step.name}` is left out", "_0"), rare=True)
    if step.result.boolean:
        for word, mask in (("true", torch.ones_like), ("false", torch.zeros_like)):
            words = f"`{{old}}` is taken to be {word} everywhere"
            yield Slip(Edit(steps, on_result(mask), words, word.title()))


def _operand(key: Key, operation: PendingStep) -> Any:
    return operation.operands[key]


def _without_minuend(operation: PendingStep) -> Any:
    return -operation.operands[1]


def bounds_left_out(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    bounds = [key for key in (1, "min", 2, "max") if step.operands.get(key, Value()).is_number]
    if _SAME_AS.get(step.name, step.name) == "clamp" and len(bounds) == 2:
        for key, side in zip(bounds, ("lower", "upper"), strict=True):
            words = f"the {side} bound `{{old}}` is left out"
            yield Slip(Edit(steps, on_operand(key, lambda _: None), words, "None", key))


def two_left_out(trace: Trace[Any], steps: tuple[Step, ...]) -> Iterator[Slip]:
    """Of two steps in a row only one operand is left, as `-b` of `a - b + c`."""
    step = steps[0]
    if step.name in REARRANGING or not step.result.floating or len(step.results) != 1:
        return
    for key, operand in step.operands.items():
        inner = trace.source_of(operand)
        for inner_key, value in inner.operands.items() if inner and inner.name not in REARRANGING else ():
            if inner and value.origin and value[1:4] == step.result[1:4]:
                of_terms = {step.name, inner.name} <= {"add", "sub"}
                negated = of_terms and ((step.name, key) == ("sub", 1)) != ((inner.name, inner_key) == ("sub", 1))
                change, template = partial(_borrowed_times, -1 if negated else 1), "-" * negated + "_borrowed"
                edit = Edit(steps, change, _IN_PLACE_OF, template, borrows=_borrows(steps, value.origin))
                yield Slip(edit, rare=not of_terms)


def _borrowed_times(sign: int, operation: PendingStep) -> Any:
    return sign * operation.borrowed


def siblings(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step, symbols = steps[0], SYMBOLS | COMPARISONS
    name = _SAME_AS.get(step.name, step.name)
    for other in dict.fromkeys(each for group in _SIBLINGS if name in group for each in group if each != name):
        words = f"`{symbols.get(other, other)}` is used in place of `{symbols.get(name, step.name)}`"
        if symbol := symbols.get(other):
            change = partial(_calling, OPERATORS.get(other) or getattr(operator, other), 2)
            unlike = other in SYMBOLS and (name in ("add", "sub")) != (other in ("add", "sub"))
            yield Slip(Edit(steps, change, words, f"_0 {symbol} _1"), rare=unlike)
        else:
            other = other.replace("log_sigmoid", "logsigmoid")
            function = getattr(torch, other, None) or getattr(functional, other)
            if "softmax" in other and len(step.operands) == 1:
                function = partial(function, dim=-1)
            taken = len(step.operands) if name in (*ALONG_AN_AXIS, "maximum", "minimum", "triu", "tril") else 1
            yield Slip(Edit(steps, partial(_calling, function, taken), words, renamed=other))
    words = _IN_PLACE_OF
    bounds = [key for key in ("min", "max") if step.operands.get(key, Value()).is_number]
    if name == "clamp" and len(bounds) == 1:
        other = "max" if bounds == ["min"] else "min"
        template = f"_0.clamp({other}={step.operands[bounds[0]].constant:g})"
        yield Slip(Edit(steps, partial(_clamped, bounds[0], other), words, template))
    if name == "pow" and step.operands.get(1, Value()).constant == 2:
        yield Slip(Edit(steps, partial(_calling, abs, 1), words, "abs(_0)"))
    # Under abs or a square it does not matter which way round a difference is taken. Without them, it does.
    if name in ("abs", "square") or (name == "pow" and step.operands.get(1, Value()).constant == 2):
        yield Slip(Edit(steps, partial(_calling, operator.neg, 1), words, "-_0"))


def _calling(function: Callable[..., Any], taken: int, operation: PendingStep) -> Any:
    given = [(key, value) for key, value in operation.operands.items() if value is not None and key != "_stacklevel"]
    return PendingStep(function, dict(given[:taken])).run()


def _clamped(bound: str, other: str, operation: PendingStep) -> Any:
    return operation.operands[0].clamp(**{other: operation.operands[bound]})


def swapped(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    if step.name in _COMMUTING or step.name in COMPARISONS:
        return
    if step.name in _KL_DIVERGENCES:
        in_logs = step.operands.get("log_target", step.operands.get(2, Value())).constant
        first, second = ("_1", "_0") if in_logs else ("_1.log()", "_0.exp()")
        words, template = "the divergence runs the other way", f"{step.name}({first}, {second}, ...)"
        yield Slip(Edit(steps, partial(_swapping, 0, 1) if in_logs else _reversed_divergence, words, template))
    keys = [key for key, value in step.operands.items() if isinstance(key, int) and (value.floating or value.is_number)]
    for one, other in ((one, other) for one in keys for other in keys if one < other):
        if step.name in (*SYMBOLS, "where") or step.operands[one].shape == step.operands[other].shape:
            words = f"`{{_{one}}}` and `{{_{other}}}` change places"
            yield Slip(Edit(steps, partial(_swapping, one, other), words, swapped=(one, other)))


def _reversed_divergence(operation: PendingStep) -> Any:
    return operation.run({0: operation.operands[1].log(), 1: operation.operands[0].exp()})


def _swapping(one: Key, other: Key, operation: PendingStep) -> Any:
    return operation.run({one: operation.operands[other], other: operation.operands[one]})


def other_operands(trace: Trace[Any], likely: bool, steps: tuple[Step, ...]) -> Iterator[Slip]:
    """A variable of a similar name or, less likely, any other value that was worked out before."""
    step = steps[0]
    if step.name in REARRANGING:
        return
    names = {value.origin: name for name, value in reversed(step.variables.items())}
    in_scope = [step.variables[name] for name in names.values()]
    unnamed = [] if likely else [value for value in _earlier(trace, step) if value.origin not in names]
    for key, operand in step.operands.items():
        if not operand.floating and not operand.boolean:
            continue
        others, name = _fitting(in_scope, operand), names.get(operand.origin, "")
        count = _MOST_LIKELY_VARIABLES if name or len(others) <= _MOST_LIKELY_VARIABLES else 0
        if count and len(others) > count:
            likeness = {origin: SequenceMatcher(None, name, names[origin]).quick_ratio() for origin in others}
            others.sort(key=likeness.__getitem__, reverse=True)
        unlikely = others[count:] + _fitting(unnamed, operand)[:_MOST_UNNAMED_VALUES]
        signed = trace.source_of(operand)
        if not likely and signed and signed.name in ("abs", "absolute") and (origin := signed.operands[0].origin):
            edit = Edit(
                steps, partial(_borrowing_negated, key), "`{new}` is used in place of `{old}`", "-_borrowed", key
            )
            yield Slip(replace(edit, borrows=_borrows(steps, origin)), rare=True)
        for origin in others[:count] if likely else unlikely:
            edit = Edit(steps, partial(_borrowing, key), "`{new}` is used in place of `{old}`", "_borrowed", key)
            yield Slip(replace(edit, borrows=_borrows(steps, origin)), rare=not likely)


def _fitting(values: list[Value], operand: Value) -> list[Origin]:
    return [each.origin for each in values if each.origin and each != operand and each[1:4] == operand[1:4]]


def _borrows(steps: tuple[Step, ...], origin: Origin) -> dict[int, Origin]:
    """Each repeat of the step takes the value that stands as far before it."""
    return {
        each.index: origin._replace(step=origin.step + each.index - steps[0].index) if origin.step >= 0 else origin
        for each in steps
    }


def _earlier(trace: Trace[Any], step: Step) -> Iterator[Value]:
    """The latest first. A step inside another has a value only while that one is open."""
    open_steps = {None, *step.ancestors()}
    for other in reversed(trace.recorded[max(step.index - 200, 0) : step.index]):
        apart = other.parent is not None and other.in_other_form != step.in_other_form
        if other.parent in open_steps and other not in open_steps and other.name not in REARRANGING and not apart:
            yield from other.results
    yield from trace.arguments.values()


def _borrowing(key: Key, operation: PendingStep) -> Any:
    return operation.run({key: operation.borrowed})


def _borrowing_negated(key: Key, operation: PendingStep) -> Any:
    return operation.run({key: -operation.borrowed})
