"""The maximum or the mean of each place of a sliding window."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.networks.operators import pieces
from lossd.networks.operators.pieces import FreeAxis
from lossd.networks.operators.registry import Flag, Floats, Operation, Positive, operator
from lossd.networks.operators.spec import LANE_WORK, Spec, require, shown
from lossd.networks.operators.windows import AutoPad, Pads, Sizes, Window, pad_sides, sliding_window

_POOL_WORK = 40  # for each element of each window

Pool = Callable[[Tensor], Tensor]


def _plane_work(window: Window) -> float:
    """For one channel of one row."""
    return _POOL_WORK * math.prod(window.output) * math.prod(window.kernel) + LANE_WORK


def _padded_by_torch(window: Window) -> bool:
    """torch's pools pad by half a window at most, and would pad each piece of a plane."""
    within = all(2 * pad <= size for pad, size in zip(window.before, window.kernel, strict=True))
    return window.padded_by_torch and within and _plane_work(window) <= pieces.PIECE_WORK


def _reaches(window: Window) -> list[int]:
    return [gap * (size - 1) + 1 for gap, size in zip(window.dilations, window.kernel, strict=True)]


def _sliding(pool: Pool, window: Window) -> Pool:
    """A pool of what is padded already, in pieces if even one plane is too much work."""
    axes = [
        FreeAxis(count, axis, [axis], overlap=reach - stride, stride=stride)
        for axis, (count, reach, stride) in enumerate(
            zip(window.output, _reaches(window), window.strides, strict=True), 2
        )
    ]
    work = _plane_work(window)
    return pieces.in_pieces(pool, axes, work) if work > pieces.PIECE_WORK else pool


def _pooling(x: Spec, window: Window, kernel: Pool, scratch: float, passes: int = 1) -> Operation:
    reaches = _reaches(window)
    inside = all(max(pads) < reach for reach, *pads in zip(reaches, window.before, window.after, strict=True))
    require(inside, f"its padding must be smaller than its window {shown(window.kernel)}", "param")
    result = x.shaped((*x.shape[:2], *window.output))
    work = passes * _plane_work(window) * x.shaped(x.shape[:2]).extent
    return Operation(
        kernel, result, work, scratch, free_axes=[FreeAxis(x.shape[axis], axis, [axis]) for axis in (0, 1)]
    )


@operator("MaxPool")
def max_pool(
    x: Floats,
    *,
    kernel_shape: Sequence[Positive],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Sizes = None,
    pads: Pads = None,
    storage_order: Flag = 0,  # concerns only the second output, the indices
    strides: Sizes = None,
) -> Operation:
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.rank - 3]
    # With gaps, a window may hold nothing but padding, and torch's backward pass then writes out of bounds.
    direct = _padded_by_torch(window) and max(window.dilations) == 1
    options = (window.kernel, window.strides, window.before if direct else 0, window.dilations)
    largest = _sliding(lambda x: pool(x, *options), window)

    def kernel(x: Tensor) -> Tensor:
        return largest(x if direct else pad_sides(x, window.before, window.beyond, -math.inf))

    indices = Spec((*x.shape[:2], *window.output), torch.int64)
    return _pooling(x, window, kernel, indices.nbytes + (0 if direct else window.padded(x).nbytes))


@operator("AveragePool")
def average_pool(
    x: Floats,
    *,
    kernel_shape: Sequence[Positive],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Sequence[Literal[1]] | None = None,
    pads: Pads = None,
    strides: Sizes = None,
) -> Operation:
    window = sliding_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.rank - 3]
    if _padded_by_torch(window) and x.rank < 5:  # in three dimensions torch has no half types and needs a whole window
        options = (window.kernel, window.strides, window.before, False, bool(count_include_pad))
        return _pooling(x, window, lambda x: pool(x, *options), scratch=0)
    wide = torch.promote_types(x.dtype, torch.float32)
    average = _sliding(lambda x: pool(x, window.kernel, window.strides), window)

    def kernel(x: Tensor) -> Tensor:
        counted = pad_sides(x.new_ones(1, 1, *x.shape[2:], dtype=wide), window.before, window.after, count_include_pad)
        share = average(pad_sides(counted, (0,) * len(window.kernel), window.overhang))
        mean = average(pad_sides(x.to(wide), window.before, window.beyond))
        return (mean / share).to(x.dtype)

    return _pooling(x, window, kernel, 4 * window.padded(x).typed(wide).nbytes, passes=2)
