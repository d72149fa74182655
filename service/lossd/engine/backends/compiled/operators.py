"""What torch's operators compute, as formulas. Each has the name and the arguments that it has in `torch.ops.aten`.

An operator that is not here is run as torch's own decomposition of it, if it has one.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch

from lossd.engine.backends.compiled import functions
from lossd.engine.backends.compiled.formulas import Formula, Shape, Space
from lossd.engine.backends.compiled.graph import Index, Node, Type, UnsupportedError, axes_of, reachable

_LARGEST = torch.finfo(torch.float64).max


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    for bound, apply in ((min, functions.at_least), (max, functions.at_most)):
        if bound is not None:
            x = apply(x, bound).unless(bound.is_nan())
    return x


def _nan_to_num(x: Node, nan: Node | None = None, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    mended = x.equals(math.inf).choose(_LARGEST if posinf is None else posinf, x)
    mended = x.equals(-math.inf).choose(-_LARGEST if neginf is None else neginf, mended)
    return x.is_nan().choose(0 if nan is None else nan, mended)


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op in ("literal", "argument"):
        return functions.power(x, exponent.detail)
    return functions.exp(functions.log(x) * exponent).unless(~((x > 0) & (abs(exponent) + x < math.inf)))


def _softplus(x: Node, beta: Node | int = 1, threshold: Node | int = 20) -> Node:
    return (x * beta > threshold).choose(x, functions.softplus(x * beta) / beta)


def _instruction(name: str) -> Callable[[Node], Node]:
    return lambda x: x.to(Type.FLOAT).apply(name)


# These take nodes, which have the type of the result where that is a float.
POINTWISE: dict[str, Callable[..., Node]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, y, z, value=1: y.apply("fma", z * value, x, at_least=Type.FLOAT),
    "pow": _power,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "round": _instruction("rint"),
    **{name: _instruction(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Node.equals,
    "ne": lambda x, y: ~x.equals(y),
    "isnan": Node.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": lambda x, y: x.to(Type.BOOL) & y.to(Type.BOOL),
    "logical_or": lambda x, y: x.to(Type.BOOL) | y.to(Type.BOOL),
    "logical_not": lambda x: ~x.to(Type.BOOL),
    "where": lambda condition, x, y: condition.choose(x, y),
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "copy": lambda x, source, non_blocking=None: source,
    "fill": lambda x, value: value,
    "zero": lambda x: x.graph.literal(0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x: functions.at_least(x, 0),
    "nan_to_num": _nan_to_num,
    "copysign": lambda x, y: x.apply("copysign", y),
    "sign": functions.sign,
    "sgn": functions.sign,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "exp": functions.exp,
    "exp2": functions.exp2,
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "log2": lambda x: functions.log(x) / math.log(2),
    "log10": lambda x: functions.log(x) / math.log(10),
    "sigmoid": functions.sigmoid,
    "softplus": _softplus,
    "logaddexp": functions.logaddexp,
    "tanh": functions.tanh,
    "sinh": functions.sinh,
    "cosh": functions.cosh,
    "atanh": functions.atanh,
    "atan": lambda x: functions.atan2(x, x.graph.literal(1.0)),
    "atan2": functions.atan2,
}

# These take formulas. The first table's results share their argument's memory.
VIEWS: dict[str, Callable[..., Any]] = {}
OTHERS: dict[str, Callable[..., Any]] = {}
# These take a space first, then what the operator does.
FACTORIES: dict[str, Callable[..., Formula]] = {}


def _named(table: dict[str, Callable[..., Any]], *names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(names, function))
        return function

    return register


@_named(FACTORIES, "full")
def full(space: Space, size: Sequence[int], value: float, dtype: torch.dtype | None = None) -> Formula:
    default = torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, int) else None
    return Formula(space, tuple(size), dtype or default or torch.get_default_dtype(), lambda _: space.number(value))


@_named(FACTORIES, "scalar_tensor")
def _scalar_tensor(space: Space, value: float, dtype: torch.dtype | None = None) -> Formula:
    return full(space, (), value, dtype or torch.get_default_dtype())


@_named(FACTORIES, "arange")
def _arange(space: Space, *ends: int, dtype: torch.dtype | None = None) -> Formula:
    numbers = range(*ends)

    def element(index: Index) -> Node:
        place = space.literal(index[0]) * space.number(numbers.step)
        return place + space.number(numbers.start) if numbers.start else place

    return Formula(space, (len(numbers),), dtype or torch.int64, element)


@_named(OTHERS, "new_full")
def _new_full(x: Formula, size: Sequence[int], value: float, dtype: torch.dtype | None = None) -> Formula:
    return full(x.space, size, value, dtype or x.dtype)


@_named(OTHERS, "full_like")
def _full_like(x: Formula, value: float, dtype: torch.dtype | None = None) -> Formula:
    return _new_full(x, x.shape, value, dtype)


for _name, _value in (("zeros", 0.0), ("ones", 1.0)):
    FACTORIES[_name] = partial(full, value=_value)
    OTHERS[f"new_{_name}"] = partial(_new_full, value=_value)
    OTHERS[f"{_name}_like"] = partial(_full_like, value=_value)


@_named(VIEWS, "detach", "alias")
@_named(OTHERS, "clone", "lift_fresh", "_to_copy", "convert_element_type")
def _converted(x: Formula, dtype: torch.dtype | None = None) -> Formula:
    return x if dtype in (None, x.dtype) else x.derive(x.shape, x.at, dtype)


@_named(OTHERS, "frexp")
def _frexp(x: Formula) -> tuple[Formula, Formula]:
    exponents = x.derive(x.shape, lambda index: functions.exponent(x.at(index)), torch.int32)
    return x.derive(x.shape, lambda _: _refuse("the mantissa of frexp")), exponents


@_named(VIEWS, "view", "_unsafe_view")
def _view(x: Formula, size: Sequence[int]) -> Formula:
    shape = tuple(math.prod(x.shape) // -math.prod(size) if each == -1 else each for each in size)
    if math.prod(shape) != math.prod(x.shape):
        _refuse("a view of another size")
    return x.derive(shape, lambda index: x.at(x.space.reshaped(index, shape, x.shape)))


@_named(VIEWS, "unsqueeze")
def _unsqueeze(x: Formula, dim: int) -> Formula:
    dim %= len(x.shape) + 1
    return _view(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@_named(VIEWS, "squeeze")
def _squeeze(x: Formula, dim: int | Sequence[int] | None = None) -> Formula:
    dims = _dims(x, dim)
    return _view(x, [size for at, size in enumerate(x.shape) if size != 1 or at not in dims])


@_named(VIEWS, "expand")
def _expand(x: Formula, size: Sequence[int]) -> Formula:
    own = (1,) * (len(size) - len(x.shape)) + x.shape
    shape = [had if wanted == -1 else wanted for had, wanted in zip(own, size, strict=True)]
    return x.derive(broadcast_shape(own, tuple(shape)), x.at)


@_named(VIEWS, "permute")
def _permute(x: Formula, dims: Sequence[int]) -> Formula:
    order = [x.axis(dim) for dim in dims]
    back = [order.index(dim) for dim in range(len(x.shape))]
    return x.derive([x.shape[dim] for dim in order], lambda index: x.at(tuple(index[at] for at in back)))


@_named(VIEWS, "transpose", "t")
def _transpose(x: Formula, first: int = 0, second: int = -1) -> Formula:
    swapped = {x.axis(first): second, x.axis(second): first}
    return _permute(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


@_named(VIEWS, "slice")
def _slice(x: Formula, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Formula:
    dim = x.axis(dim)
    kept = range(x.shape[dim])[start:end:step]
    if step != 1:
        _refuse("a slice with a step")
    shape = _replaced(x.shape, dim, len(kept))
    return x.derive(shape, lambda index: x.at(_replaced(index, dim, _moved(index[dim], kept.start))))


@_named(VIEWS, "select")
def _select(x: Formula, dim: int, index: int) -> Formula:
    at = range(x.shape[dim])[index]
    return _squeeze(_slice(x, dim, at, at + 1), dim)


@_named(VIEWS, "split_with_sizes")
def _split_with_sizes(x: Formula, sizes: Sequence[int], dim: int = 0) -> list[Formula]:
    return [_slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@_named(VIEWS, "unbind")
def _unbind(x: Formula, dim: int = 0) -> list[Formula]:
    return [_select(x, dim, at) for at in range(x.shape[dim])]


@_named(OTHERS, "cat")
def _cat(parts: Sequence[Formula], dim: int = 0) -> Formula:
    first, dim = parts[0], parts[0].axis(dim)
    if len({(part.dtype, _replaced(part.shape, dim, 1)) for part in parts}) > 1:
        _refuse("joining tensors that differ in type or shape")
    *starts, size = accumulate((part.shape[dim] for part in parts), initial=0)

    def element(index: Index) -> Node:
        place, pieces = index[dim], list(zip(starts, parts, strict=True))
        if isinstance(place, int):
            pieces = [max(pieces, key=lambda piece: piece[0] <= place and piece[0])]
        values = [(start, part.at(_replaced(index, dim, _moved(place, -start)))) for start, part in pieces]
        found = values[0][1]
        for start, value in values[1:]:
            found = (first.space.number(start) <= place).choose(value, found)
        return found

    return first.derive(_replaced(first.shape, dim, size), element)


@_named(OTHERS, "slice_backward")
def _slice_backward(grad: Formula, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Formula:
    dim, kept = grad.axis(dim), range(sizes[dim])[start:end:step]
    before, after = (
        [_new_full(grad, _replaced(grad.shape, dim, size), 0)] if size else []
        for size in (kept.start, sizes[dim] - kept.stop)
    )
    return _cat([*before, grad, *after], dim) if step == 1 else _refuse("a slice with a step")


@_named(OTHERS, "select_backward")
def _select_backward(grad: Formula, sizes: Sequence[int], dim: int, index: int) -> Formula:
    at = range(sizes[dim])[index]
    return _slice_backward(_unsqueeze(grad, dim), sizes, dim, at, at + 1, 1)


@_named(OTHERS, "gather")
def _gather(x: Formula, dim: int, ids: Formula) -> Formula:
    dim = x.axis(dim)
    if _replaced(ids.shape, dim, 1) != _replaced(x.shape, dim, 1):
        _refuse("gathering from a part of a tensor")

    def element(index: Index) -> Node:
        wanted = _in_range(ids.at(index), x.shape[dim])
        [place], *unrolled = x.space.indices(x.shape[dim : dim + 1], beside=index)
        value, along = x.at(_replaced(index, dim, place)), axes_of((place,))
        if unrolled or not any(node.op == "reduce" and node.axes & along for node in reachable([value])):
            return x.at(_replaced(index, dim, wanted))
        # The element is picked from a pass over all of them, or its own reductions would be run again for each id.
        return _add_up(x.space.literal(wanted).equals(place).choose(value, 0), (place,))

    return x.derive(ids.shape, element)


@_named(OTHERS, "take")
def _take(x: Formula, ids: Formula) -> Formula:
    flat = _view(x, [-1])
    return x.derive(ids.shape, lambda index: flat.at((_in_range(ids.at(index), flat.shape[0]),)))


@_named(OTHERS, "index")
def _index(x: Formula, indices: Sequence[Formula | None]) -> Formula:
    """`x[ids]`, `x[rows, ids]` and `x[..., ids]`."""
    given = [each for each in indices if each is not None and each.dtype is torch.int64]
    whole = len(x.shape) - len(given)
    if list(indices) != [None] * whole + given:
        _refuse("indexing by a mask, or along other axes than the last")

    def element(index: Index) -> Node:
        places = (_in_range(ids.at(index), size) for ids, size in zip(given, x.shape[whole:], strict=True))
        return x.at((*index[:whole], *places))

    return x.derive(x.shape[:whole] + broadcast_shape(*(ids.shape for ids in given)), element)


@_named(OTHERS, "index_put", "_index_put_impl")
def _index_put(x: Formula, indices: Sequence[Formula], values: Formula, add: bool = False, _: bool = False) -> Formula:
    """The gradient of `x[torch.arange(len(x)), ids]`."""
    rows, ids = indices
    place = x.space.indices(x.shape[:1])[0]
    if not rows.shape == ids.shape == x.shape[:-1] or rows.at(place) is not place[0]:
        _refuse("writing to anything but one element of each row")
    return _scatter(x, 1, _unsqueeze(ids, 1), _unsqueeze(_expand(values, ids.shape), 1), add=add)


@_named(OTHERS, "scatter")
def _scatter(x: Formula, dim: int, ids: Formula, source: Formula | float, *, add: bool = False) -> Formula:
    dim = x.axis(dim)
    values = source if isinstance(source, Formula) else _new_full(x, ids.shape, source)
    if not ids.shape == values.shape == _replaced(x.shape, dim, 1):
        _refuse("writing to anything but one element of each row")

    def element(index: Index) -> Node:
        old, new = x.at(index), values.at(index)
        if add and not old.is_literal(0):
            new = old + new
        return x.space.literal(_in_range(ids.at(index), x.shape[dim])).equals(index[dim]).choose(new, old)

    return x.derive(x.shape, element)


OTHERS["scatter_add"] = partial(_scatter, add=True)


@_named(OTHERS, "sum")
def _sum(
    x: Formula, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Formula:
    x = _converted(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return _reduced(x, dim, keepdim, _add_up, operator.add)


@_named(OTHERS, "mean")
def _mean(
    x: Formula, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Formula:
    total = _sum(x, dim, keepdim, dtype)
    count = x.space.number(math.prod(x.shape) // math.prod(total.shape))
    return total.derive(total.shape, lambda index: total.at(index) / count)


@_named(OTHERS, "amax")
def _amax(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    return _reduced(x, dim, keepdim, partial(_largest, "max"), functions.maximum)


@_named(OTHERS, "amin")
def _amin(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    return _negated(_amax(_negated(x), dim, keepdim))


@_named(OTHERS, "argmax")
def _argmax(x: Formula, dim: int, keepdim: bool = False) -> Formula:
    return _reduced(x, dim, keepdim, partial(_largest, "argmax"), lambda *_: _refuse("a short argmax"), torch.int64)


@_named(OTHERS, "max")
def _max(x: Formula, dim: int, keepdim: bool = False) -> tuple[Formula, Formula]:
    at = _argmax(x, dim, keepdim=True)
    largest = _gather(x, dim, at)
    return (largest, at) if keepdim else (_squeeze(largest, dim), _squeeze(at, dim))


@_named(OTHERS, "min")
def _min(x: Formula, dim: int, keepdim: bool = False) -> tuple[Formula, Formula]:
    largest, at = _max(_negated(x), dim, keepdim)
    return _negated(largest), at


@_named(OTHERS, "any")
def _any(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    marks = _converted(x, torch.bool)
    found = _converted(_amax(_converted(marks, torch.float64), dim, keepdim), torch.bool)
    found.assumption = marks, False
    return found


@_named(OTHERS, "all")
def _all(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    failures = x.derive(x.shape, lambda index: ~x.at(index).to(Type.BOOL), torch.bool)
    failed = _any(failures, dim, keepdim)
    return Formula(x.space, failed.shape, torch.bool, lambda index: ~failed.at(index), (failures, True))


def broadcast_shape(*shapes: Shape) -> Shape:
    """torch's own would import sympy."""
    rank = max(map(len, shapes))
    sizes = [set(column) for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    return tuple(max(each) if len(each - {1}) < 2 else _refuse("shapes that do not broadcast") for each in sizes)


def _reduced(
    x: Formula,
    dim: int | Sequence[int] | None,
    keepdim: bool,
    over_loops: Callable[[Node, Index], Node],
    combine: Callable[[Node, Node], Node],
    dtype: torch.dtype | None = None,
) -> Formula:
    dims = _dims(x, dim)

    def element(index: Index) -> Node:
        parts = []
        for places in x.space.indices(tuple(x.shape[at] for at in dims), beside=index):
            within = dict(zip(dims, places, strict=True))
            parts.append(over_loops(x.at(tuple(within.get(at, place) for at, place in enumerate(index))), places))
        return reduce(combine, parts)

    kept = x.derive([1 if at in dims else size for at, size in enumerate(x.shape)], element, dtype)
    return kept if keepdim else _squeeze(kept, dims)


def _add_up(value: Node, places: Index) -> Node:
    axes = axes_of(places)
    total = value.graph.reduction("sum", value, axes & value.axes) if axes & value.axes else value
    return total * value.graph.number(math.prod(axis.size for axis in axes - value.axes))


def _largest(kind: str, value: Node, places: Index) -> Node:
    axes = axes_of(places) & value.axes
    if not axes:
        return value if kind == "max" else value.graph.literal(0)
    if value.type is not Type.FLOAT or (kind == "argmax" and len(axes_of(places)) > 1):
        _refuse("a maximum of integers, or an argmax over several axes")
    return value.graph.reduction(kind, value.unless(value.is_nan()), axes)


def _in_range(place: Node, size: int) -> int | Node:
    if place.op in ("literal", "argument") and 0 <= place.detail < size:
        return int(place.detail)
    if (place.op == "index" and place.detail.size <= size) or (place.op == "reduce" and place.detail[0] == "argmax"):
        return place
    return place.unless((place < 0) | (place >= place.graph.number(size)))


def _moved(place: int | Node, offset: int) -> int | Node:
    return place + offset if isinstance(place, int) else place + place.graph.number(offset) if offset else place


def _negated(x: Formula) -> Formula:
    return x.derive(x.shape, lambda index: -x.at(index))


def _dims(x: Formula, dim: int | Sequence[int] | None) -> list[int]:
    if not x.shape:
        return []
    return sorted(map(x.axis, [dim] if isinstance(dim, int) else dim or range(len(x.shape))))


def _replaced(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _refuse(what: str) -> Any:
    raise UnsupportedError(what)
