"""Convolution: a window slides over one to three spatial axes, which follow batch and channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.networks.operators.linear import product_work
from lossd.networks.operators.pieces import FreeAxis
from lossd.networks.operators.registry import Floats, NonNegative, Operation, Positive, operator
from lossd.networks.operators.spec import Shape, Spec, require, require_shape, same_type, shown

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes = Sequence[Positive] | None
Pads = Sequence[NonNegative] | None

_UNFOLD_WORK = 30  # for each element of each window
# torch's general convolution kernels loop over the groups, and over the rows in each.
_GROUP_WORK, _ROW_WORK, _FAST_ROW_WORK = 100_000, 25_000, 3_000


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape
    overhang: Shape  # how far the last window reaches past the padding, in ceil mode
    output: Shape

    @property
    def padded_by_torch(self) -> bool:
        """Whether torch's own padding will do, which is the same on both sides."""
        return self.before == self.after and not any(self.overhang)

    @property
    def beyond(self) -> Shape:
        return tuple(map(sum, zip(self.after, self.overhang, strict=True)))

    def padded(self, x: Spec) -> Spec:
        return x.shaped((*x.shape[:2], *map(sum, zip(x.shape[2:], self.before, self.beyond, strict=True))))


def pad_sides(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes; a negative amount crops."""
    return F.pad(x, [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair], value=value)


def _spatial_rank(x: Spec) -> int:
    require(3 <= x.rank <= 5, f"its input {x} must have a batch, a channel and one to three spatial axes")
    require(all(x.shape[1:]), f"its input {x} is empty")
    return x.rank - 2


def _per_axis(name: str, given: Sequence[int] | None, count: int, default: int = 1) -> Shape:
    require(given is None or len(given) == count, f"its {name} {shown(given or [])} must have {count} entries")
    return tuple(given or (default,) * count)


def _split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def sliding_window(
    x: Spec, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Pads, auto_pad: AutoPad, ceil: int = 0
) -> Window:
    rank = _spatial_rank(x)
    kernel = _per_axis("kernel", kernel, rank)
    strides, dilations = _per_axis("strides", strides, rank), _per_axis("dilations", dilations, rank)
    pads = _per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        stride, reach = strides[axis], dilations[axis] * (kernel[axis] - 1) + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            before, after = _split_padding(max((size - 1) // stride * stride + reach - size, 0), auto_pad)
        room = size + before + after - reach
        count = room // stride + 1
        if ceil and auto_pad == "NOTSET" and room % stride and count * stride < size + before:
            count += 1
        require(count > 0, f"its window {shown(kernel)} does not fit in its input {x}")
        axes.append((before, after, max((count - 1) * stride - room, 0), count))
    # Some kernels size their buffers by strides and dilations, so those that are never taken are cut down.
    strides = tuple(
        min(stride, size + sum(axis[:3])) for stride, size, axis in zip(strides, x.shape[2:], axes, strict=True)
    )
    dilations = tuple(dilation if size > 1 else 1 for dilation, size in zip(dilations, kernel, strict=True))
    return Window(kernel, strides, dilations, *zip(*axes, strict=True))


def _check_filters(x: Spec, weight: Spec, bias: Spec | None, kernel_shape: Sizes, group: int) -> None:
    same_type(x, weight, bias)
    require(weight.rank == 2 + _spatial_rank(x) and weight.size, f"its weight {weight} does not suit its input {x}")
    require(tuple(kernel_shape or weight.shape[2:]) == weight.shape[2:], f"its kernel_shape is not that of {weight}")
    require(weight.shape[0] % group == 0, f"its weight {weight} does not divide into {group} groups")


def _convolution_axes(result: Spec, group: int, filter_axis: int) -> list[FreeAxis]:
    rows, filters = result.shape[:2]
    return [
        FreeAxis(group, 1, [1, 0, 0]),
        FreeAxis(rows, 0, [0]),
        FreeAxis(filters // group, 1, [None, filter_axis, 0]),
    ]


@operator("Conv")
def conv(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: Positive = 1,
    kernel_shape: Sizes = None,
    pads: Pads = None,
    strides: Sizes = None,
) -> Operation:
    _check_filters(x, weight, bias, kernel_shape, group)
    filters, channels = weight.shape[0], weight.shape[1] * group
    require(x.shape[1] == channels, f"its input {x} has {x.shape[1]} channels, but its weight takes {channels}")
    require_shape(bias, (filters,), "bias")
    window = sliding_window(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    result = x.shaped((x.shape[0], filters, *window.output))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.rank - 3]

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        groups = x.shape[1] // weight.shape[1]
        if window.padded_by_torch:
            return convolve(x, weight, bias, window.strides, window.before, window.dilations, groups)
        return convolve(
            pad_sides(x, window.before, window.after), weight, bias, window.strides, 0, window.dilations, groups
        )

    # Some of torch's kernels first unfold the input, into one column for each place of the window.
    columns = x.shaped((*x.shape[:2], *window.kernel, *window.output))
    fast = x.dtype == torch.float32 and max(window.dilations) == 1
    work = (
        product_work(result.extent * weight.size // filters, x.dtype) + (5 if fast else _UNFOLD_WORK) * columns.extent
    )
    work += group * (_GROUP_WORK + x.shape[0] * (_FAST_ROW_WORK if fast else _ROW_WORK))
    scratch = columns.nbytes + window.padded(x).nbytes + result.nbytes + weight.nbytes
    axes = _convolution_axes(result, group, filter_axis=0)
    return Operation(kernel, result, work, scratch, keeps_scratch=not window.padded_by_torch, free_axes=axes)


@operator("ConvTranspose")
def conv_transpose(
    x: Floats,
    weight: Floats,
    bias: Floats | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: Positive = 1,
    kernel_shape: Sizes = None,
    output_padding: Pads = None,
    output_shape: Sizes = None,
    pads: Pads = None,
    strides: Sizes = None,
) -> Operation:
    _check_filters(x, weight, bias, kernel_shape, group)
    rank, filters = x.rank - 2, weight.shape[1] * group
    require(x.shape[1] == weight.shape[0], f"its input {x} has other channels than its weight {weight}")
    require_shape(bias, (filters,), "bias")
    steps, gaps = _per_axis("strides", strides, rank), _per_axis("dilations", dilations, rank)
    extra = _per_axis("output_padding", output_padding, rank, 0)
    pads = _per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    wanted = _per_axis("output_shape", output_shape, rank, 0)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        whole = steps[axis] * (size - 1) + gaps[axis] * (weight.shape[2 + axis] - 1) + 1
        before, after = pads[axis], pads[rank + axis]
        if due := wanted[axis] or (size * steps[axis] if auto_pad.startswith("SAME") else 0):
            before, _ = _split_padding(max(whole + extra[axis] - due, 0), auto_pad)
            after = whole + extra[axis] - due - before
        length = whole + extra[axis] - before - after
        require(length > 0 and max(before, after - extra[axis]) < whole, "its padding leaves nothing of the output")
        axes.append((whole, -before, extra[axis] - after, length))
    uncropped, starts, ends, output = zip(*axes, strict=True)
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
    steps = tuple(step if size > 1 else 1 for step, size in zip(steps, x.shape[2:], strict=True))
    gaps = tuple(gap if size > 1 else 1 for gap, size in zip(gaps, weight.shape[2:], strict=True))
    group_size = x.shape[1] // group

    def kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = pad_sides(convolve(x, weight, None, steps, groups=x.shape[1] // group_size, dilation=gaps), starts, ends)
        return y if bias is None else y + bias.view(-1, *[1] * rank)

    result, whole_result = (x.shaped((x.shape[0], filters, *sizes)) for sizes in (output, uncropped))
    columns = x.shaped((x.shape[0], filters, *weight.shape[2:], *x.shape[2:]))
    work = product_work(whole_result.extent * weight.size // filters, x.dtype) + _UNFOLD_WORK * columns.extent
    work += group * (_GROUP_WORK + x.shape[0] * _ROW_WORK)
    scratch = columns.nbytes + 2 * whole_result.nbytes + result.nbytes
    free_axes = _convolution_axes(result, group, filter_axis=1)
    return Operation(kernel, result, work, scratch, keeps_scratch=False, free_axes=free_axes)
