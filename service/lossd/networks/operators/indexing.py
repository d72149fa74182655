"""Picking elements and putting them back. Indices are checked before any kernel sees them."""

import math
from typing import Literal

import torch
from torch import Tensor

from lossd.networks.operators.registry import (
    Flag,
    Indices,
    Known,
    KnownInts,
    KnownNumber,
    NonNegative,
    Numbers,
    Operation,
    operator,
)
from lossd.networks.operators.spec import Shape, Spec, checked_indices, positive_axes, require, require_shape, same_type

Reduction = Literal["none", "add", "mul", "max", "min"]

_TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_INDEX_BYTES = 32  # for each index, to widen, check and wrap it
_INDEX_WORK = 150  # likewise, and to write where it points


@operator("Slice")
def take_slice(
    x: Spec, starts: KnownInts, ends: KnownInts, axes: KnownInts | None = None, steps: KnownInts | None = None
) -> Operation:
    axes = positive_axes(range(len(starts)) if axes is None else axes, x.rank)
    steps = [1] * len(axes) if steps is None else steps
    require(len(starts) == len(ends) == len(axes) == len(steps), "its starts, ends, axes and steps differ in length")
    require(all(steps), "a step cannot be 0", "param")
    shape, index, flipped = list(x.shape), [slice(None)] * x.rank, []
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Unlike Python, ONNX moves a start that lies before the axis onto its first element, also going backwards.
        picked = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        shape[axis] = len(picked)
        if step < 0:
            picked = picked[::-1]
            flipped.append(axis)
        index[axis] = slice(picked[0], picked[-1] + 1, min(picked.step, x.shape[axis])) if picked else slice(0)
    where = tuple(index)
    return Operation(lambda x: x[where].flip(flipped) if flipped else x[where], x.shaped(shape), view=not flipped)


@operator("Gather")
def gather(x: Spec, indices: Indices, *, axis: int = 0, wrap: Flag = 1, frozen: NonNegative | None = None) -> Operation:
    """Beyond ONNX, for embeddings: `wrap=0` refuses negative indices, and the entry `frozen` gets no gradient."""
    axis = x.axis(axis)
    result = x.shaped(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])

    def kernel(x: Tensor, indices: Tensor) -> Tensor:
        flat = checked_indices(indices, x.shape[axis], wrap=bool(wrap)).flatten()
        picked = x.index_select(axis, flat)
        if frozen is not None and picked.requires_grad:
            picked = torch.where((flat == frozen).view(-1, *[1] * (x.dim() - 1 - axis)), picked.detach(), picked)
        return picked.reshape(result.shape)

    return Operation(
        kernel, result, scratch=_INDEX_BYTES * indices.extent + (frozen is not None) * result.nbytes, sparse=True
    )


def _element_axis(x: Spec, indices: Spec, axis: int) -> int:
    axis = x.axis(axis)
    fits = x.rank == indices.rank and all(indices.shape[i] <= x.shape[i] for i in range(x.rank) if i != axis)
    require(fits, f"its indices {indices} do not fit its input {x}")
    return axis


@operator("GatherElements")
def gather_elements(x: Spec, indices: Indices, *, axis: int = 0) -> Operation:
    axis = _element_axis(x, indices, axis)
    return Operation(
        lambda x, indices: x.gather(axis, checked_indices(indices, x.shape[axis])),
        indices.typed(x.dtype),
        scratch=_INDEX_BYTES * indices.extent,
    )


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _TORCH_REDUCTIONS[reduction])


@operator("ScatterElements")
def scatter_elements(
    x: Spec, indices: Indices, updates: Spec, *, axis: int = 0, reduction: Reduction = "none"
) -> Operation:
    same_type(x, updates)
    require_shape(updates, indices.shape, "updates")
    axis = _element_axis(x, indices, axis)
    return Operation(
        lambda x, indices, updates: _scatter(x, axis, checked_indices(indices, x.shape[axis]), updates, reduction),
        x,
        _INDEX_WORK * indices.extent,
        scratch=_INDEX_BYTES * indices.extent,
    )


def _as_rows(x: Spec, indices: Spec, batch_rank: int = 0) -> tuple[Shape, Shape]:
    """The axes of `x` that the last axis of `indices` addresses, and the shape of what one address holds."""
    require(batch_rank < min(x.rank, indices.rank), f"its indices {indices} do not fit its input {x}")
    end = batch_rank + indices.shape[-1]
    fits = batch_rank < end <= x.rank and x.shape[:batch_rank] == indices.shape[:batch_rank]
    require(fits, f"its indices {indices} do not fit its input {x}")
    return x.shape[batch_rank:end], x.shape[end:]


def _row_numbers(indices: Tensor, sizes: Shape) -> Tensor:
    rows = checked_indices(indices[..., 0], sizes[0])
    for axis, size in enumerate(sizes[1:], 1):
        rows = rows * size + checked_indices(indices[..., axis], size)
    return rows


@operator("GatherND")
def gather_nd(x: Spec, indices: Indices, *, batch_dims: NonNegative = 0) -> Operation:
    addressed, held = _as_rows(x, indices, batch_dims)
    batches, rows = math.prod(x.shape[:batch_dims]), math.prod(addressed)
    result = x.shaped(indices.shape[:-1] + held)

    def kernel(x: Tensor, indices: Tensor) -> Tensor:
        numbers = _row_numbers(indices, addressed).reshape(batches, math.prod(indices.shape[batch_dims:-1]))
        numbers = numbers + rows * torch.arange(batches, device=x.device)[:, None]
        return x.reshape(batches * rows, *held).index_select(0, numbers.flatten()).reshape(result.shape)

    return Operation(kernel, result, scratch=x.nbytes + _INDEX_BYTES * indices.extent)


@operator("ScatterND")
def scatter_nd(x: Spec, indices: Indices, updates: Spec, *, reduction: Reduction = "none") -> Operation:
    same_type(x, updates)
    addressed, held = _as_rows(x, indices)
    require_shape(updates, indices.shape[:-1] + held, "updates")
    rows, count, width = math.prod(addressed), math.prod(indices.shape[:-1]), math.prod(held)

    def kernel(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        numbers = _row_numbers(indices, addressed).reshape(count, 1).expand(count, width)
        return _scatter(x.reshape(rows, width), 0, numbers, updates.reshape(count, width), reduction).reshape(x.shape)

    work = _INDEX_WORK * (indices.extent + updates.extent)
    return Operation(kernel, x, work, scratch=x.nbytes + updates.nbytes + _INDEX_BYTES * indices.extent)


@operator("OneHot")
def one_hot(indices: Numbers, depth: KnownNumber, values: Spec, *, axis: int = -1) -> Operation:
    require(1 <= depth < 1 << 62, f"its depth is {depth}, but must be 1 or more", "param")
    require_shape(values, (2,), "values")
    (axis,), classes = positive_axes([axis], indices.rank + 1), int(depth)
    result = values.shaped((*indices.shape[:axis], classes, *indices.shape[axis:]))

    def kernel(indices: Tensor, values: Tensor) -> Tensor:
        places = torch.arange(classes, device=indices.device).view(-1, *[1] * (indices.dim() - axis))
        indices = indices.long().unsqueeze(axis)
        return torch.where(torch.where(indices < 0, indices + classes, indices) == places, values[1], values[0])

    scratch = result.extent + 8 * classes + _INDEX_BYTES * indices.extent
    return Operation(kernel, result, _INDEX_WORK * indices.extent, scratch)


@operator("NonZero")
def non_zero(x: Known) -> Operation:
    """The shape of the result depends on the values, so they are found while planning."""
    require(x.dim(), "its input is a single number")
    result = Spec((x.dim(), int(x.count_nonzero())), torch.int64)
    return Operation(lambda context: x.nonzero().T.to(context.device), result, 15 * x.numel(), takes_context=True)
