"""The edits that are tried on a trace: the slips of someone who writes the formula out again."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lossd.verify.edits.steps import Edit, Key, Operation, Origin, Step, Value, axis_operand, on_operand, on_result
from lossd.verify.edits.tracing import OPERATORS, Trace


class Slip(NamedTuple):
    edit: Edit
    rare: bool = False
    # It takes away a guard or a gradient, so that a result of nothing but NaN or 0 is no accident.
    degenerate: bool = False


class Transform(NamedTuple):
    words: str  # completes "x is ..."
    template: str
    function: Callable[[Any], Any]


NEGATED = Transform("negated", "-_", operator.neg)
DETACHED = Transform("detached, so that no gradient flows through it", "_.detach()", Tensor.detach)
COMPLEMENT = Transform("taken from 1", "1 - _", lambda x: 1 - x)
SQUARED = Transform("squared", "_ ** 2", lambda x: x**2)
ROOTED = Transform("put under a square root", "_ ** 0.5", lambda x: x**0.5)
DOUBLED = Transform("doubled", "2 * _", lambda x: 2 * x)
HALVED = Transform("halved", "_ / 2", lambda x: x / 2)
INVERTED = Transform("inverted", "1 / _", lambda x: 1 / x)
PLUS_ONE = Transform("1 too large", "_ + 1", lambda x: x + 1)
MINUS_ONE = Transform("1 too small", "_ - 1", lambda x: x - 1)
ABSOLUTE = Transform("taken without its sign", "_.abs()", torch.abs)
AVERAGED = Transform("replaced by its mean", "_.mean()", lambda x: x.mean().expand_as(x))
OF_NUMBERS = (NEGATED, COMPLEMENT, SQUARED, ROOTED, DOUBLED, HALVED, INVERTED, PLUS_ONE, MINUS_ONE)
OF_TENSORS = (
    ABSOLUTE,
    AVERAGED,
    Transform("clamped at 0", "_.relu()", torch.relu),
    Transform("clamped between 0 and 1", "_.clamp(0, 1)", lambda x: x.clamp(0, 1)),
    Transform("passed through exp", "_.exp()", torch.exp),
    Transform("passed through log", "_.log()", torch.log),
    Transform("passed through a sigmoid", "_.sigmoid()", torch.sigmoid),
)
_OF_MATRICES = (
    Transform("passed through a softmax", "_.softmax(-1)", lambda x: x.softmax(-1)),
    Transform("scaled to length 1", "normalize(_, dim=-1)", lambda x: functional.normalize(x, dim=-1)),
    Transform("averaged over the rows", "_.mean(0)", lambda x: x.mean(0, keepdim=True).expand_as(x)),
    Transform("averaged along its last axis", "_.mean(-1, keepdim=True)", lambda x: x.mean(-1, True).expand_as(x)),
    Transform("summed along its last axis", "_.sum(-1, keepdim=True)", lambda x: x.sum(-1, True).expand_as(x)),
)
_TRANSPOSED = Transform("transposed", "_.mT", lambda x: x.mT)
_AS_COLUMN = Transform("a column, which broadcasts against the rows", "_[:, None]", lambda x: x[:, None])
_AS_ROW = Transform("without its last axis, so it broadcasts along the wrong one", "_[..., 0]", lambda x: x[..., 0])

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_SIBLINGS = (
    ("add", "sub", "mul", "div"),
    ("pow", "mul"),
    ("lt", "le", "gt", "ge"),
    ("eq", "ne"),
    ("sum", "mean", "amax"),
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
_SUMS = ("sum", "mean")
_ALONG_AN_AXIS = (
    *_SUMS,
    *("prod", "amax", "amin", "max", "min", "var", "std", "cumsum", "norm", "vector_norm", "normalize"),
    *("logsumexp", "softmax", "log_softmax"),
)
_GUARDS = ("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "nan_to_num", "relu", "abs", "maximum")
_TAKE_NUMBERS = (*_SYMBOLS, *_COMPARISONS, *_GUARDS, "norm", "vector_norm", "normalize")
_COMMUTING = ("add", "mul", "maximum", "minimum", "eq", "ne", "weigh", "matmul", "mm", "bmm", "linear")
# These only move numbers about, so an edit to the result is one to the step before.
_REARRANGING = (
    *("reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "contiguous"),
    *("clone", "to", "double", "float", "type_as", "T", "mT", "t", "transpose", "permute", "setitem"),
)
LARGEST_EPSILON = 1e-3
_MOST_REPEATS_EDITED_SINGLY, _MOST_UNNAMED_VALUES = 4, 6


def slips(trace: Trace[Any], *, gradients: bool) -> Iterator[Slip]:
    """The likelier kinds first."""
    uses = Counter(value.origin for step in trace.steps if step.results for value in step.operands.values())
    groups = list(_groups(trace))
    kinds: list[Callable[[tuple[Step, ...]], Iterator[Slip]]] = [
        *([partial(_detached, uses)] if gradients else []),
        *([_backward_only] if gradients else []),
        _left_out,
        _siblings,
        _swapped,
        partial(_other_operands, trace, True),
        _other_axes,
        _other_numbers,
        _other_indices,
        _sums_short_of_one,
        _inserted,
        partial(_inserted_for_one_use, uses),
        partial(_other_operands, trace, False),
    ]
    for kind in kinds:
        for steps, singled_out in groups:
            for slip in kind(steps):
                yield slip._replace(rare=True) if singled_out else slip


def _groups(trace: Trace[Any]) -> Iterator[tuple[tuple[Step, ...], bool]]:
    """A slip in the source acts each time its line runs. Outer lines come first, since they say more."""
    by_place: dict[object, list[Step]] = defaultdict(list)
    by_line: dict[object, list[Step]] = defaultdict(list)
    for step in sorted(trace.steps, key=lambda step: len(list(step.ancestors()))):
        if (step.result.floating or step.result.boolean) and step.operands:
            by_place[step.place, step.name, tuple(step.operands)].append(step)
            by_line[step.place.code, step.place.line, step.name, tuple(step.operands)].append(step)
    for steps in by_place.values():
        yield tuple(steps), False
        if 1 < len(steps) <= _MOST_REPEATS_EDITED_SINGLY:
            yield from (((step,), True) for step in steps)
    for steps in by_line.values():
        if len({step.place for step in steps}) > 1 and steps[0].name not in _SYMBOLS:
            yield tuple(steps), True


def _transformed(steps: tuple[Step, ...], transform: Transform, operand: Key | None = None) -> Edit:
    change = on_result(transform.function) if operand is None else on_operand(operand, transform.function)
    return Edit(steps, change, f"`{{old}}` is {transform.words}", transform.template, operand)


def _float_tensors(step: Step) -> dict[Key, Value]:
    return {key: value for key, value in step.operands.items() if value.shape is not None and value.floating}


def _has_own_result(step: Step) -> bool:
    """The last step of a textbook form has the result of the step that it is the form of."""
    closes_form = step.parent is not None and step.index + step.inner == step.parent.index + step.parent.inner
    return len(step.results) == 1 and not closes_form and step.name not in _REARRANGING


def _is_shared(value: Value, uses: Counter[Origin | None]) -> bool:
    return value.origin is not None and (value.origin.step < 0 or uses[value.origin] > 1)


def _detached(uses: Counter[Origin | None], steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    if step.result.floating and step.result.shape is not None and _has_own_result(step):
        yield Slip(_transformed(steps, DETACHED), degenerate=True)
    for key, value in _float_tensors(step).items():
        if _is_shared(value, uses):
            yield Slip(_transformed(steps, DETACHED, key), degenerate=True)


def _backward_only(steps: tuple[Step, ...]) -> Iterator[Slip]:
    """The slips of a backward pass written by hand, which leave the value right."""
    step = steps[0]
    if len(step.results) != 1 or not step.result.floating or step.name in _REARRANGING:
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


def _straight_through(key: Key, operation: Operation) -> Any:
    operand = operation.operands[key]
    return operation.run().detach() + (operand - operand.detach())


def _scaled_gradient(factor: float, x: Tensor) -> Tensor:
    return x.detach() + factor * (x - x.detach()).nan_to_num(0)


def _left_out(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    adds_epsilon = step.name == "add" and any(map(_is_epsilon, step.operands.values()))
    for key, value in step.operands.items():
        alike = value.floating == step.result.floating and value.boolean == step.result.boolean
        if isinstance(key, int) and alike and value.shape == step.result.shape and len(step.results) == 1:
            part = {"add": "the term", "sub": "the term", "mul": "the factor", "div": "the divisor"}.get(step.name)
            words = f"{part} `{{_{1 - key}}}` is left out" if part else f"the step `{step.name}` is left out"
            edit = Edit(steps, partial(_operand, key), words, f"_{key}")
            yield Slip(edit, degenerate=adds_epsilon or _SAME_AS.get(step.name, step.name) in _GUARDS)
    if step.result.boolean:
        for word, mask in (("true", torch.ones_like), ("false", torch.zeros_like)):
            words = f"`{{old}}` is taken to be {word} everywhere"
            yield Slip(Edit(steps, on_result(mask), words, word.title()))


def _operand(key: Key, operation: Operation) -> Any:
    return operation.operands[key]


def _siblings(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step, symbols = steps[0], _SYMBOLS | _COMPARISONS
    name = _SAME_AS.get(step.name, step.name)
    for other in dict.fromkeys(each for group in _SIBLINGS if name in group for each in group if each != name):
        words = f"`{symbols.get(other, other)}` is used in place of `{symbols.get(name, step.name)}`"
        if symbol := symbols.get(other):
            change = partial(_calling, OPERATORS.get(other) or getattr(operator, other), 2)
            unlike = other in _SYMBOLS and (name in ("add", "sub")) != (other in ("add", "sub"))
            yield Slip(Edit(steps, change, words, f"_0 {symbol} _1"), rare=unlike)
        else:
            other = other.replace("log_sigmoid", "logsigmoid")
            function = getattr(torch, other, None) or getattr(functional, other)
            if "softmax" in other and len(step.operands) == 1:
                function = partial(function, dim=-1)
            taken = len(step.operands) if name in (*_ALONG_AN_AXIS, "maximum", "minimum", "triu", "tril") else 1
            yield Slip(Edit(steps, partial(_calling, function, taken), words, renamed=other))
    words = "`{new}` is computed in place of `{old}`"
    bounds = [key for key in ("min", "max") if step.operands.get(key, Value()).is_number]
    if name == "clamp" and len(bounds) == 1:
        other = "max" if bounds == ["min"] else "min"
        template = f"_0.clamp({other}={step.operands[bounds[0]].constant:g})"
        yield Slip(Edit(steps, partial(_clamped, bounds[0], other), words, template))
    if name == "pow" and step.operands.get(1, Value()).constant == 2:
        yield Slip(Edit(steps, partial(_calling, abs, 1), words, "abs(_0)"))


def _calling(function: Callable[..., Any], taken: int, operation: Operation) -> Any:
    given = [(key, value) for key, value in operation.operands.items() if value is not None and key != "_stacklevel"]
    return Operation(function, dict(given[:taken])).run()


def _clamped(bound: str, other: str, operation: Operation) -> Any:
    return operation.operands[0].clamp(**{other: operation.operands[bound]})


def _swapped(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    if step.name in _COMMUTING or step.name in _COMPARISONS:
        return
    keys = [key for key, value in step.operands.items() if isinstance(key, int) and (value.floating or value.is_number)]
    for one, other in ((one, other) for one in keys for other in keys if one < other):
        if step.name in (*_SYMBOLS, "where") or step.operands[one].shape == step.operands[other].shape:
            words = f"`{{_{one}}}` and `{{_{other}}}` change places"
            yield Slip(Edit(steps, partial(_swapping, one, other), words, swapped=(one, other)))


def _swapping(one: Key, other: Key, operation: Operation) -> Any:
    return operation.run({one: operation.operands[other], other: operation.operands[one]})


def _other_operands(trace: Trace[Any], named: bool, steps: tuple[Step, ...]) -> Iterator[Slip]:
    """Another variable in scope or, less often, another value that was worked out before."""
    step = steps[0]
    if step.name in _REARRANGING:
        return
    in_scope = {value.origin: value for value in step.variables.values()}
    unnamed = [] if named else [value for value in _earlier(trace, step) if value.origin not in in_scope]
    for key, operand in step.operands.items():
        if not operand.floating and not operand.boolean:
            continue
        others = [
            value.origin
            for value in (in_scope.values() if named else unnamed)
            if value.origin and value.origin != operand.origin and value[1:4] == operand[1:4]
        ]
        for origin in others if named else others[:_MOST_UNNAMED_VALUES]:
            # Each repeat of the step takes the value that stands as far before it.
            borrows = {
                each.index: origin._replace(step=origin.step + each.index - step.index) if origin.step >= 0 else origin
                for each in steps
            }
            edit = Edit(steps, partial(_borrowing, key), "`{new}` is used in place of `{old}`", "_borrowed", key)
            yield Slip(replace(edit, borrows=borrows), rare=not named)


def _earlier(trace: Trace[Any], step: Step) -> Iterator[Value]:
    """The latest first. A step inside another has a value only while that one is open."""
    open_steps = {None, *step.ancestors()}
    for other in reversed(trace.steps[max(step.index - 200, 0) : step.index]):
        if other.parent in open_steps and other not in open_steps and other.name not in _REARRANGING:
            yield from other.results
    yield from trace.arguments.values()


def _borrowing(key: Key, operation: Operation) -> Any:
    return operation.run({key: operation.borrowed})


def _set_to(steps: tuple[Step, ...], key: Key, value: Any, words: str, text: str = "") -> Edit:
    return Edit(steps, lambda operation: operation.run({key: value}), words, text or repr(value), key)


def _other_axes(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    rank = len(step.operands.get(0, Value()).shape or ())
    if step.name not in _ALONG_AN_AXIS or rank < 2:
        return
    key = axis_operand(step)
    given = step.operands.get(key, Value()).constant
    own = {axis % rank for axis in (given if isinstance(given, tuple | list) else [given]) if isinstance(axis, int)}
    choices = [{axis} for axis in range(rank)] + ([own ^ {axis} for axis in range(rank)] if own else [])
    choices += [set(range(rank)), set(range(1, rank))] if own else []
    for axes in dict.fromkeys(tuple(sorted(each)) for each in choices if each and each != own):
        value = axes[0] if len(axes) == 1 else axes
        words = f"`{step.name}` runs along {'axis' if len(axes) == 1 else 'axes'} {value}"
        yield Slip(_set_to(steps, key, value, words))


def _is_epsilon(value: Value) -> bool:
    return value.is_number and 0 < abs(value.constant) <= LARGEST_EPSILON


def _other_numbers(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step, words = steps[0], "`{new}` stands where the formula has `{old}`"
    for key, value in step.operands.items():
        number = value.constant
        if isinstance(number, bool) and isinstance(key, str) and key != "inplace":
            yield Slip(_set_to(steps, key, not number, f"`{key}` is {not number}"))
        takes_numbers = step.name in _TAKE_NUMBERS and not (step.name in _ALONG_AN_AXIS and key == axis_operand(step))
        if not value.is_number or not (isinstance(number, float) or takes_numbers):
            continue
        literals = [0, 1, -1, 2, 0.5]
        if _is_epsilon(value):
            literals = [0, 1, *(10.0**-power for power in range(2, 13))]
        elif not math.isfinite(number):
            literals = [0, -number]
        for literal in literals:
            if literal != number:
                yield Slip(_set_to(steps, key, literal, words), rare=literal not in (0, 1), degenerate=literal == 0)
        for transform in () if _is_epsilon(value) or number in (0, math.inf, -math.inf) else OF_NUMBERS:
            edit = replace(_transformed(steps, transform, key), words=words)
            yield Slip(edit, rare=transform not in (NEGATED, COMPLEMENT, INVERTED))


def _other_indices(steps: tuple[Step, ...]) -> Iterator[Slip]:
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


def _sums_short_of_one(steps: tuple[Step, ...]) -> Iterator[Slip]:
    step = steps[0]
    shape, axis = step.operands.get(0, Value()).shape, step.operands.get(axis_operand(step), Value()).constant
    if step.name not in _SUMS or not shape or not step.result.floating:
        return
    if len(shape) == 2 and shape[0] == shape[1]:
        diagonal = Transform("summed without its diagonal", "_ * (1 - eye(len(_)))", _without_diagonal)
        yield Slip(_transformed(steps, diagonal, 0))
    if isinstance(axis, int):
        for word, position in (("first", 0), ("last", -1)):
            template = f"_.index_fill({axis}, tensor({position}), 0)"
            without = Transform(f"summed without its {word} element", template, partial(_without, axis, position))
            yield Slip(_transformed(steps, without, 0))


def _without_diagonal(x: Tensor) -> Tensor:
    return x.masked_fill(torch.eye(len(x), dtype=torch.bool), 0)


def _without(axis: int, position: int, x: Tensor) -> Tensor:
    return x.index_fill(axis, torch.tensor(position), 0)


def _inserted(steps: tuple[Step, ...]) -> Iterator[Slip]:
    result = steps[0].result
    if not _has_own_result(steps[0]):
        return
    if result.boolean:
        yield Slip(_transformed(steps, Transform("the other way round", "~_", operator.invert)))
        return
    transforms, shape = list(OF_NUMBERS), result.shape
    if shape is not None:
        transforms += [*OF_TENSORS, *(_OF_MATRICES if len(shape) > 1 else [_AS_COLUMN] if shape else [])]
        transforms += [_TRANSPOSED] if len(shape) > 1 and shape[-1] == shape[-2] else []
        transforms += [_AS_ROW] if len(shape) > 1 and shape[-1] == 1 else []
    for transform in transforms:
        yield Slip(_transformed(steps, transform), rare=transform is not NEGATED)


def _inserted_for_one_use(uses: Counter[Origin | None], steps: tuple[Step, ...]) -> Iterator[Slip]:
    if steps[0].name not in _REARRANGING:
        for key, value in _float_tensors(steps[0]).items():
            for transform in (NEGATED, COMPLEMENT, SQUARED, ABSOLUTE, AVERAGED) if _is_shared(value, uses) else ():
                yield Slip(_transformed(steps, transform, key), rare=True)
