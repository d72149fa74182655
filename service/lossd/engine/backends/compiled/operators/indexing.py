"""Operators that read or write at places that a tensor gives."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from lossd.engine.backends.compiled.formulas import Formula
from lossd.engine.backends.compiled.graph import Index, Scalar, axes_of, reachable
from lossd.engine.backends.compiled.operators.factories import new_full
from lossd.engine.backends.compiled.operators.tables import OTHERS, named, refuse
from lossd.engine.backends.compiled.operators.views import (
    broadcast_shape,
    expand,
    replaced,
    unsqueeze,
    view,
)


@named(OTHERS, "gather")
def gather(x: Formula, dim: int, ids: Formula) -> Formula:
    dim = x.axis(dim)
    if replaced(ids.shape, dim, 1) != replaced(x.shape, dim, 1):
        refuse("gathering from a part of a tensor")

    def element(index: Index) -> Scalar:
        wanted = _in_range(ids.at(index), x.shape[dim])
        [place], *unrolled = x.space.indices(x.shape[dim : dim + 1], beside=index)
        value, along = x.at(replaced(index, dim, place)), axes_of((place,))
        if unrolled or not any(node.op == "reduce" and node.axes & along for node in reachable([value])):
            return x.at(replaced(index, dim, wanted))
        # The element is picked from a pass over all of them, or its own reductions would be run again for each id.
        return add_up(x.space.literal(wanted).equals(place).choose(value, 0), (place,))

    return x.derive(ids.shape, element)


@named(OTHERS, "take")
def _take(x: Formula, ids: Formula) -> Formula:
    flat = view(x, [-1])
    return x.derive(ids.shape, lambda index: flat.at((_in_range(ids.at(index), flat.shape[0]),)))


@named(OTHERS, "index")
def _index(x: Formula, indices: Sequence[Formula | None]) -> Formula:
    """`x[ids]`, `x[rows, ids]` and `x[..., ids]`."""
    given = [each for each in indices if each is not None and each.dtype is torch.int64]
    whole = len(x.shape) - len(given)
    if list(indices) != [None] * whole + given:
        refuse("indexing by a mask, or along other axes than the last")

    def element(index: Index) -> Scalar:
        places = (_in_range(ids.at(index), size) for ids, size in zip(given, x.shape[whole:], strict=True))
        return x.at((*index[:whole], *places))

    return x.derive(x.shape[:whole] + broadcast_shape(*(ids.shape for ids in given)), element)


@named(OTHERS, "index_put", "_index_put_impl")
def _index_put(x: Formula, indices: Sequence[Formula], values: Formula, add: bool = False, _: bool = False) -> Formula:
    """The gradient of `x[torch.arange(len(x)), ids]`."""
    rows, ids = indices
    place = x.space.indices(x.shape[:1])[0]
    if not rows.shape == ids.shape == x.shape[:-1] or rows.at(place) is not place[0]:
        refuse("writing to anything but one element of each row")
    return _scatter(x, 1, unsqueeze(ids, 1), unsqueeze(expand(values, ids.shape), 1), add=add)


@named(OTHERS, "scatter")
def _scatter(x: Formula, dim: int, ids: Formula, source: Formula | float, *, add: bool = False) -> Formula:
    dim = x.axis(dim)
    values = source if isinstance(source, Formula) else new_full(x, ids.shape, source)
    if not ids.shape == values.shape == replaced(x.shape, dim, 1):
        refuse("writing to anything but one element of each row")

    def element(index: Index) -> Scalar:
        old, new = x.at(index), values.at(index)
        if add and not old.is_literal(0):
            new = old + new
        return x.space.literal(_in_range(ids.at(index), x.shape[dim])).equals(index[dim]).choose(new, old)

    return x.derive(x.shape, element)


OTHERS["scatter_add"] = partial(_scatter, add=True)


def add_up(value: Scalar, places: Index) -> Scalar:
    axes = axes_of(places)
    total = value.graph.reduction("sum", value, axes & value.axes) if axes & value.axes else value
    return total * value.graph.number(math.prod(axis.size for axis in axes - value.axes))


def _in_range(place: Scalar, size: int) -> int | Scalar:
    if place.op in ("literal", "argument") and 0 <= place.detail < size:
        return int(place.detail)
    if (place.op == "index" and place.detail.size <= size) or (place.op == "reduce" and place.detail[0] == "argmax"):
        return place
    return place.unless((place < 0) | (place >= place.graph.number(size)))
