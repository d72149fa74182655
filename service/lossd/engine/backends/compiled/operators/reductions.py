"""Operators that reduce along axes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch

from lossd.engine.backends.compiled import functions
from lossd.engine.backends.compiled.formulas import Formula
from lossd.engine.backends.compiled.graph import Index, Scalar, Type, axes_of
from lossd.engine.backends.compiled.operators.factories import converted
from lossd.engine.backends.compiled.operators.indexing import add_up, gather
from lossd.engine.backends.compiled.operators.tables import OTHERS, named, refuse
from lossd.engine.backends.compiled.operators.views import (
    axes_named,
    squeeze,
)


@named(OTHERS, "sum")
def _sum(
    x: Formula, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Formula:
    x = converted(x, dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    return _reduced(x, dim, keepdim, add_up, operator.add)


@named(OTHERS, "mean")
def _mean(
    x: Formula, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Formula:
    total = _sum(x, dim, keepdim, dtype)
    count = x.space.number(math.prod(x.shape) // math.prod(total.shape))
    return total.derive(total.shape, lambda index: total.at(index) / count)


@named(OTHERS, "var")
def _var(
    x: Formula, dim: Sequence[int] | None = None, *, correction: float | None = 1, keepdim: bool = False
) -> Formula:
    mean = _mean(x, dim, keepdim=True)
    squares = _sum(x.derive(x.shape, lambda index: functions.power(x.at(index) - mean.at(index), 2)), dim, keepdim)
    freedom = max(math.prod(x.shape) // math.prod(mean.shape) - (1 if correction is None else correction), 0)
    return squares.derive(squares.shape, lambda index: squares.at(index) / x.space.number(freedom))


@named(OTHERS, "amax")
def _amax(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    return _reduced(x, dim, keepdim, partial(_largest, "max"), functions.maximum)


@named(OTHERS, "amin")
def _amin(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    return _negated(_amax(_negated(x), dim, keepdim))


@named(OTHERS, "argmax")
def _argmax(x: Formula, dim: int, keepdim: bool = False) -> Formula:
    return _reduced(x, dim, keepdim, partial(_largest, "argmax"), lambda *_: refuse("a short argmax"), torch.int64)


@named(OTHERS, "max")
def _max(x: Formula, dim: int, keepdim: bool = False) -> tuple[Formula, Formula]:
    at = _argmax(x, dim, keepdim=True)
    largest = gather(x, dim, at)
    return (largest, at) if keepdim else (squeeze(largest, dim), squeeze(at, dim))


@named(OTHERS, "min")
def _min(x: Formula, dim: int, keepdim: bool = False) -> tuple[Formula, Formula]:
    largest, at = _max(_negated(x), dim, keepdim)
    return _negated(largest), at


@named(OTHERS, "any")
def _any(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    marks = converted(x, torch.bool)
    found = converted(_amax(converted(marks, torch.float64), dim, keepdim), torch.bool)
    found.assumption = marks, False
    return found


@named(OTHERS, "all")
def _all(x: Formula, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Formula:
    failures = x.derive(x.shape, lambda index: ~x.at(index).to(Type.BOOL), torch.bool)
    failed = _any(failures, dim, keepdim)
    return Formula(x.space, failed.shape, torch.bool, lambda index: ~failed.at(index), (failures, True))


def _reduced(
    x: Formula,
    dim: int | Sequence[int] | None,
    keepdim: bool,
    over_loops: Callable[[Scalar, Index], Scalar],
    combine: Callable[[Scalar, Scalar], Scalar],
    dtype: torch.dtype | None = None,
) -> Formula:
    dims = axes_named(x, dim)

    def element(index: Index) -> Scalar:
        parts = []
        for places in x.space.indices(tuple(x.shape[at] for at in dims), beside=index):
            within = dict(zip(dims, places, strict=True))
            parts.append(over_loops(x.at(tuple(within.get(at, place) for at, place in enumerate(index))), places))
        return reduce(combine, parts)

    kept = x.derive([1 if at in dims else size for at, size in enumerate(x.shape)], element, dtype)
    return kept if keepdim else squeeze(kept, dims)


def _largest(kind: str, value: Scalar, places: Index) -> Scalar:
    axes = axes_of(places) & value.axes
    if not axes:
        return value if kind == "max" else value.graph.literal(0)
    if value.type is not Type.FLOAT or (kind == "argmax" and len(axes_of(places)) > 1):
        refuse("a maximum of integers, or an argmax over several axes")
    return value.graph.reduction(kind, value.unless(value.is_nan()), axes)


def _negated(x: Formula) -> Formula:
    """Or, of truth values, inverted: either way their order is reversed."""
    return x.derive(x.shape, lambda index: ~x.at(index) if x.dtype is torch.bool else -x.at(index))
