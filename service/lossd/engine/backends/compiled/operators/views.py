"""Operators that rearrange, cut or join tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from lossd.engine.backends.compiled.formulas import Formula, Shape
from lossd.engine.backends.compiled.graph import Index, Scalar
from lossd.engine.backends.compiled.operators.factories import new_full
from lossd.engine.backends.compiled.operators.tables import OTHERS, VIEWS, named, refuse


@named(VIEWS, "view", "_unsafe_view")
def view(x: Formula, size: Sequence[int]) -> Formula:
    shape = tuple(math.prod(x.shape) // -math.prod(size) if each == -1 else each for each in size)
    if math.prod(shape) != math.prod(x.shape):
        refuse("a view of another size")
    return x.derive(shape, lambda index: x.at(x.space.reshaped(index, shape, x.shape)))


@named(VIEWS, "unsqueeze")
def unsqueeze(x: Formula, dim: int) -> Formula:
    dim %= len(x.shape) + 1
    return view(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@named(VIEWS, "squeeze")
def squeeze(x: Formula, dim: int | Sequence[int] | None = None) -> Formula:
    dims = axes_named(x, dim)
    return view(x, [size for at, size in enumerate(x.shape) if size != 1 or at not in dims])


@named(VIEWS, "expand")
def expand(x: Formula, size: Sequence[int]) -> Formula:
    own = (1,) * (len(size) - len(x.shape)) + x.shape
    shape = [had if wanted == -1 else wanted for had, wanted in zip(own, size, strict=True)]
    return x.derive(broadcast_shape(own, tuple(shape)), x.at)


@named(VIEWS, "permute")
def _permute(x: Formula, dims: Sequence[int]) -> Formula:
    order = [x.axis(dim) for dim in dims]
    back = [order.index(dim) for dim in range(len(x.shape))]
    return x.derive([x.shape[dim] for dim in order], lambda index: x.at(tuple(index[at] for at in back)))


@named(VIEWS, "transpose", "t")
def _transpose(x: Formula, first: int = 0, second: int = -1) -> Formula:
    swapped = {x.axis(first): second, x.axis(second): first}
    return _permute(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


@named(VIEWS, "slice")
def _slice(x: Formula, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Formula:
    dim = x.axis(dim)
    kept = range(x.shape[dim])[start:end:step]
    if step != 1:
        refuse("a slice with a step")
    shape = replaced(x.shape, dim, len(kept))
    return x.derive(shape, lambda index: x.at(replaced(index, dim, _moved(index[dim], kept.start))))


@named(VIEWS, "select")
def _select(x: Formula, dim: int, index: int) -> Formula:
    at = range(x.shape[dim])[index]
    return squeeze(_slice(x, dim, at, at + 1), dim)


@named(VIEWS, "split_with_sizes")
def _split_with_sizes(x: Formula, sizes: Sequence[int], dim: int = 0) -> list[Formula]:
    return [_slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@named(VIEWS, "unbind")
def _unbind(x: Formula, dim: int = 0) -> list[Formula]:
    return [_select(x, dim, at) for at in range(x.shape[dim])]


@named(OTHERS, "cat")
def _cat(parts: Sequence[Formula], dim: int = 0) -> Formula:
    first, dim = parts[0], parts[0].axis(dim)
    if len({(part.dtype, replaced(part.shape, dim, 1)) for part in parts}) > 1:
        refuse("joining tensors that differ in type or shape")
    *starts, size = accumulate((part.shape[dim] for part in parts), initial=0)

    def element(index: Index) -> Scalar:
        place, pieces = index[dim], list(zip(starts, parts, strict=True))
        if isinstance(place, int):
            pieces = [max(pieces, key=lambda piece: piece[0] <= place and piece[0])]
        values = [(start, part.at(replaced(index, dim, _moved(place, -start)))) for start, part in pieces]
        found = values[0][1]
        for start, value in values[1:]:
            found = (first.space.number(start) <= place).choose(value, found)
        return found

    return first.derive(replaced(first.shape, dim, size), element)


@named(OTHERS, "slice_backward")
def _slice_backward(grad: Formula, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Formula:
    dim, kept = grad.axis(dim), range(sizes[dim])[start:end:step]
    before, after = (
        [new_full(grad, replaced(grad.shape, dim, size), 0)] if size else []
        for size in (kept.start, sizes[dim] - kept.stop)
    )
    return _cat([*before, grad, *after], dim) if step == 1 else refuse("a slice with a step")


@named(OTHERS, "select_backward")
def _select_backward(grad: Formula, sizes: Sequence[int], dim: int, index: int) -> Formula:
    at = range(sizes[dim])[index]
    return _slice_backward(unsqueeze(grad, dim), sizes, dim, at, at + 1, 1)


def broadcast_shape(*shapes: Shape) -> Shape:
    """torch's own would import sympy."""
    rank = max(map(len, shapes))
    sizes = [set(column) for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)]
    return tuple(max(each) if len(each - {1}) < 2 else refuse("shapes that do not broadcast") for each in sizes)


def axes_named(x: Formula, dim: int | Sequence[int] | None) -> list[int]:
    if not x.shape:
        return []
    return sorted(map(x.axis, [dim] if isinstance(dim, int) else dim or range(len(x.shape))))


def replaced(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _moved(place: int | Scalar, offset: int) -> int | Scalar:
    return place + offset if isinstance(place, int) else place + place.graph.number(offset) if offset else place
