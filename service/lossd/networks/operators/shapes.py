"""Operators that read, make, rearrange or retype tensors without computing on their values."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from lossd.networks.operators.registry import (
    Flag,
    Known,
    KnownInt,
    KnownInts,
    NonNegative,
    Operation,
    Positive,
    RunContext,
    as_list,
    operator,
)
from lossd.networks.operators.spec import LANE_WORK, Spec, broadcast, positive_axes, require, same_type, shown

# ONNX's code for each element type that lossd has.
ELEMENT_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}
SHAPE_READERS = ("EyeLike", "Shape", "Size")  # they never look at their input's values
_MOST_AXES = 64  # torch's own limit; the planner applies the tighter setting to what an operator gives


def _sizes(sizes: Sequence[int], least: int = 0) -> tuple[int, ...]:
    require(len(sizes) <= _MOST_AXES and min(sizes, default=0) >= least, f"{shown(sizes)} is not a shape")
    return tuple(sizes)


def _reshaped(x: Spec, shape: Sequence[int]) -> Operation:
    """Not priced as a view, because a transposed input is copied."""
    return Operation(lambda x: x.reshape(shape), x.shaped(shape))


def _integers(values: int | Sequence[int]) -> Operation:
    result = Spec(() if isinstance(values, int) else (len(values),), torch.int64)
    return Operation(
        lambda context: torch.tensor(values, dtype=torch.int64, device=context.device),
        result,
        takes_context=True,
        reads=0,
    )


@operator("Identity")
def identity(x: Spec) -> Operation:
    return Operation(lambda x: x, x, view=True)


def _element_type(code: int) -> torch.dtype:
    require(code in ELEMENT_TYPES, f"lossd has no element type with the ONNX code {code}", "unsupported")
    dtype: torch.dtype = getattr(torch, ELEMENT_TYPES[code])
    return dtype


# `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
@operator("Cast")
def cast(x: Spec, *, to: int, saturate: Flag = 1, round_mode: str = "up", float_type: torch.dtype | None) -> Operation:
    dtype = _element_type(to)
    if float_type and dtype.is_floating_point:
        dtype = float_type
    return Operation(lambda x: x.to(dtype), x.typed(dtype), view=dtype == x.dtype)


@operator("CastLike")
def cast_like(x: Spec, like: Spec, *, saturate: Flag = 1, round_mode: str = "up") -> Operation:
    return Operation(lambda x: x.to(like.dtype), x.typed(like.dtype), view=like.dtype == x.dtype, reads=1)


@operator("Shape")
def shape_of(x: Spec, *, start: int = 0, end: int | None = None) -> Operation:
    return _integers(x.shape[start:end])


@operator("Size")
def size_of(x: Spec) -> Operation:
    return _integers(x.size)


@operator("ConstantOfShape")
def constant_of_shape(shape: KnownInts, value: Spec | None = None) -> Operation:
    """ONNX's attribute `value` is an input here, so that tensors are stored in one way only."""
    require(value is None or value.size == 1, "its value must be a single number")
    result = Spec(_sizes(shape), value.dtype if value else torch.float32)

    def kernel(context: RunContext, value: Tensor | None) -> Tensor:
        fill = torch.zeros((), dtype=result.dtype, device=context.device) if value is None else value.reshape(())
        return fill.expand(result.shape)

    return Operation(kernel, result, takes_context=True)


@operator("EyeLike")
def eye_like(x: Spec, *, dtype: int | None = None, k: int = 0) -> Operation:
    require(x.rank == 2, f"its input {x} is not a matrix")
    result = x if dtype is None else x.typed(_element_type(dtype))
    diagonal = min(max(k, -x.shape[0]), x.shape[1])

    def kernel(context: RunContext) -> Tensor:
        eye = torch.zeros(result.shape, dtype=result.dtype, device=context.device)
        eye.diagonal(diagonal).fill_(1)
        return eye

    return Operation(kernel, result, takes_context=True, reads=0)


@operator("Range")
def number_range(start: Known, limit: Known, delta: Known, *, stash_type: Literal[1, 11] = 1) -> Operation:
    dtype = same_type(*map(Spec.of, (start, limit, delta)))
    require(dtype != torch.bool and start.numel() == limit.numel() == delta.numel() == 1, "it takes three numbers")
    first, last, step = start.item(), limit.item(), delta.item()
    require(step and math.isfinite((last - first) / step), f"it cannot count from {first} to {last} by {step}", "param")
    count = max(math.ceil((last - first) / step) if dtype.is_floating_point else -int((first - last) // step), 0)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return Operation(
        lambda context: (torch.arange(count, dtype=wide, device=context.device) * step + first).to(dtype),
        Spec((count,), dtype),
        scratch=16 * count,
        takes_context=True,
    )


@operator("Reshape")
def reshape(x: Spec, shape: KnownInts, *, allowzero: Flag = 0) -> Operation:
    problem = f"it cannot reshape {x} to {shown(shape)}"
    sizes = list(_sizes(shape, least=-1))
    if not allowzero:
        require(0 not in sizes[x.rank :], problem)
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    require(-1 not in sizes and math.prod(sizes) == x.size, problem)
    return _reshaped(x, sizes)


@operator("Flatten")
def flatten(x: Spec, *, axis: int = 1) -> Operation:
    axis = axis if axis == x.rank else x.axis(axis)
    return _reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Spec, axes: KnownInts | None = None) -> Operation:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = positive_axes(axes, x.rank) if axes else ones
    require(set(dropped) <= set(ones), f"it cannot drop the axes {shown(dropped)} of {x}")
    shape = [size for axis, size in enumerate(x.shape) if axis not in dropped]
    return Operation(lambda x: x.view(shape), x.shaped(shape), view=True)


@operator("Unsqueeze")
def unsqueeze(x: Spec, axes: KnownInts) -> Operation:
    rank = x.rank + len(axes)
    added, sizes = set(positive_axes(axes, rank)), iter(x.shape)
    shape = [1 if axis in added else next(sizes) for axis in range(rank)]
    return Operation(lambda x: x.view(shape), x.shaped(shape), view=True)


@operator("Transpose")
def transpose(x: Spec, *, perm: Sequence[NonNegative] | None = None) -> Operation:
    order = list(reversed(range(x.rank)) if perm is None else perm)
    require(sorted(order) == list(range(x.rank)), f"{shown(order)} is no order of the axes of {x}")
    return Operation(lambda x: x.permute(order), x.shaped(x.shape[axis] for axis in order), view=True)


@operator("Expand")
def expand(x: Spec, shape: KnownInts) -> Operation:
    """Priced as a copy, which whatever reads the result may make."""
    result = x.shaped(broadcast(x.shape, _sizes(shape)))
    return Operation(lambda x: x.expand(result.shape), result)


@operator("Tile")
def tile(x: Spec, repeats: KnownInts) -> Operation:
    require(len(_sizes(repeats)) == x.rank, f"it cannot repeat {x} by {shown(repeats)}")
    result = x.shaped(size * times for size, times in zip(x.shape, repeats, strict=True))
    return Operation(lambda x: x.repeat(repeats) if result.size else x.flatten()[:0].view(result.shape), result)


@operator("Concat")
def concat(*parts: Spec, axis: int) -> Operation:
    same_type(*parts)
    first, axis = parts[0], parts[0].axis(axis)
    for part in parts:
        fits = part.rank == first.rank and part.resized(axis, 0) == first.resized(axis, 0)
        require(fits, f"it cannot join {first} and {part} along axis {axis}")
    return Operation(
        lambda *tensors: torch.cat(tensors, axis), first.resized(axis, sum(part.shape[axis] for part in parts))
    )


@operator("Split", outputs=math.inf)
def split(
    x: Spec, sizes: KnownInts | None = None, *, axis: int = 0, num_outputs: Positive | None = None, output_count: int
) -> Operation:
    axis = x.axis(axis)
    length = x.shape[axis]
    if sizes is None:
        count = num_outputs or output_count
        require(count == output_count, f"it has {output_count} outputs, but num_outputs is {count}")
        piece = -(length // -count)
        sizes = [piece] * (count - 1) + [length - piece * (count - 1)]
    fits = len(sizes) == output_count and min(sizes) >= 0 and sum(sizes) == length
    require(fits, f"it cannot split an axis of {length} into {output_count} parts of {shown(sizes)}")
    return Operation(lambda x: x.split(sizes, axis), [x.resized(axis, size) for size in sizes], view=True)


@operator("SequenceAt")
def piece(x: Spec, position: KnownInt, sizes: Known | None = None, *, axis: int = 0, keepdims: Flag = 1) -> Operation:
    """One piece of a split. A graph has no sequences, so this takes the arguments of ONNX's `SplitToSequence` too."""
    axis = x.axis(axis)
    length = x.shape[axis]
    if sizes is None or sizes.dim() == 0:
        step = 1 if sizes is None else int(sizes.long())
        require(step > 0, f"it cannot split into pieces of {step}")
        starts: Sequence[int] = range(0, length, step)
    else:
        lengths = as_list(sizes.long())
        require(min(lengths, default=0) >= 0 and sum(lengths) == length, f"{shown(lengths)} is no split of {length}")
        starts = list(accumulate(lengths, initial=0))[:-1]
    require(-len(starts) <= position < len(starts), f"there is no piece {position} among {len(starts)}")
    start, end, *_ = *starts[position % len(starts) :][:2], length
    if sizes is None and not keepdims:
        return Operation(lambda x: x.select(axis, start), x.shaped(x.shape[:axis] + x.shape[axis + 1 :]), view=True)
    return Operation(lambda x: x.narrow(axis, start, end - start), x.resized(axis, end - start), view=True)


@operator("Trilu")
def triangle(x: Spec, k: KnownInt | None = None, *, upper: Flag = 1) -> Operation:
    require(x.rank >= 2, f"its input {x} is not a matrix")
    diagonal = min(max(k or 0, -x.shape[-2]), x.shape[-1])
    return Operation(
        lambda x: x.triu(diagonal) if upper else x.tril(diagonal), x, LANE_WORK * x.resized(x.rank - 1, 1).extent
    )


@operator("DepthToSpace")
def depth_to_space(x: Spec, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR") -> Operation:
    require(x.rank == 4 and x.shape[1] and x.shape[1] % blocksize**2 == 0, f"{x} has no blocks of {blocksize}")
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    blocks, order = (blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)
    if mode == "CRD":
        blocks, order = (channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    result = x.shaped((batch, channels, height * blocksize, width * blocksize))
    return Operation(lambda x: x.unflatten(1, blocks).permute(order).reshape(result.shape), result)


@operator("SpaceToDepth")
def space_to_depth(x: Spec, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR") -> Operation:
    fits = x.rank == 4 and all(size and size % blocksize == 0 for size in x.shape[2:])
    require(fits, f"{x} has no blocks of {blocksize}")
    batch, channels, height, width = x.shape
    blocks = (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    result = x.shaped((batch, channels * blocksize**2, blocks[2], blocks[4]))
    return Operation(lambda x: x.reshape(blocks).permute(order).reshape(result.shape), result)
