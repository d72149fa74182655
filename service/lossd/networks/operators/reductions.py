"""Operators that combine or order the elements along axes."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lossd.networks.operators.registry import Flag, Floats, KnownInt, KnownInts, Numbers, Operation, operator
from lossd.networks.operators.spec import LANE_WORK, Spec, positive_axes, require

# Takes a tensor and axes, and keeps those axes with one element each.
Reducer = Callable[[Tensor, list[int]], Tensor]


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    return _sum(x, axes).div(math.prod(x.shape[axis] or 1 for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keepdim=True) if largest else x.amin(axes, keepdim=True)
    # The extreme of nothing is the value that every other one beats.
    least, most = (-math.inf, math.inf) if x.is_floating_point() else (0, 1)
    if not x.is_floating_point() and x.dtype != torch.bool:
        least, most = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return torch.full_like(_sum(x, axes), least if largest else most, dtype=x.dtype)


def _real(x: Tensor) -> Tensor:
    """Wide enough to be squared or summed on the way to a result that fits."""
    return x.to(torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float64)


def _reduce(
    reducer: Reducer,
    copies: int,
    x: Spec,
    axes: KnownInts | None = None,
    *,
    keepdims: Flag = 1,
    noop_with_empty_axes: Flag = 0,
) -> Operation:
    reduced = positive_axes(axes or range(0 if noop_with_empty_axes else x.rank), x.rank)
    sizes = [1 if axis in reduced else size for axis, size in enumerate(x.shape) if keepdims or axis not in reduced]

    def kernel(x: Tensor) -> Tensor:
        # torch reads no axes as all axes, so a reduction over none runs over a new axis of one element.
        return (reducer(x, reduced) if reduced else reducer(x[None], [0])).reshape(sizes).to(x.dtype)

    wide = x if x.dtype in (torch.float32, torch.float64) else x.typed(torch.float64)
    result = x.shaped(sizes)
    work = (30 + 60 * copies) * x.extent + LANE_WORK * result.extent
    return Operation(kernel, result, work, (copies + (wide is not x)) * wide.nbytes)


# Each with the number of copies of its input that it makes.
_REDUCERS: dict[str, tuple[Reducer, int]] = {
    "ReduceL1": (lambda x, axes: _sum(x.abs() if x.dtype.is_signed else x, axes), 1),
    "ReduceL2": (lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, keepdim=True), 0),
    "ReduceLogSum": (lambda x, axes: _sum(_real(x), axes).log(), 0),
    "ReduceLogSumExp": (lambda x, axes: _real(x).logsumexp(axes, keepdim=True), 2),
    "ReduceMax": (partial(_extreme, largest=True), 0),
    "ReduceMean": (_mean, 0),
    "ReduceMin": (partial(_extreme, largest=False), 0),
    "ReduceProd": (_product, 1),
    "ReduceSum": (_sum, 0),
    "ReduceSumSquare": (lambda x, axes: _sum(x * x, axes), 1),
}
for _name, _reducer in _REDUCERS.items():
    operator(_name)(partial(_reduce, *_reducer))


def _global_pool(reducer: Reducer, x: Floats) -> Operation:
    require(x.rank >= 3, f"its input {x} has no spatial axes")
    return _reduce(reducer, 0, x, list(range(2, x.rank)))


def _first_largest(x: Tensor, axes: list[int]) -> Tensor:
    """As in every max pool, the gradient goes to the first of equal values alone."""
    return x.flatten(axes[0]).max(-1).values if x.numel() else _extreme(x, axes, largest=True)


operator("GlobalAveragePool")(partial(_global_pool, _mean))
operator("GlobalMaxPool")(partial(_global_pool, _first_largest))


def _position(
    find: Callable[..., Tensor], x: Numbers, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Operation:
    axis = x.axis(axis)
    require(x.shape[axis], f"its input {x} is empty along axis {axis}")
    result = x.resized(axis, 1) if keepdims else x.shaped(x.shape[:axis] + x.shape[axis + 1 :])

    def kernel(x: Tensor) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    work = 30 * x.extent + LANE_WORK * result.extent
    return Operation(kernel, result.typed(torch.int64), work, scratch=select_last_index * x.nbytes)


operator("ArgMax")(partial(_position, torch.argmax))
operator("ArgMin")(partial(_position, torch.argmin))


@operator("CumSum")
def cumulative_sum(x: Numbers, axis: KnownInt, *, exclusive: Flag = 0, reverse: Flag = 0) -> Operation:
    axis = x.axis(axis)
    length = x.shape[axis]

    def kernel(x: Tensor) -> Tensor:
        sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
        if exclusive and length:
            sums = torch.cat([torch.zeros_like(sums.narrow(axis, 0, 1)), sums.narrow(axis, 0, length - 1)], axis)
        return sums.flip(axis) if reverse else sums

    return Operation(kernel, x, 40 * x.extent, scratch=(exclusive + 2 * reverse) * x.nbytes)


@operator("TopK", outputs=2)
def top_k(x: Numbers, k: KnownInt, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Operation:
    axis = x.axis(axis)
    require(0 <= k <= x.shape[axis], f"it cannot take {k} of {x.shape[axis]} elements")

    def kernel(x: Tensor) -> list[Tensor]:
        # ONNX settles ties by position, which torch.topk does not.
        return [each.narrow(axis, 0, k).clone() for each in x.sort(dim=axis, descending=bool(largest), stable=True)]

    result = x.resized(axis, k)
    work = 150 * x.extent * x.shape[axis].bit_length()
    return Operation(kernel, [result, result.typed(torch.int64)], work, scratch=2 * (x.nbytes + 8 * x.extent))
