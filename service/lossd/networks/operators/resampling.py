"""Padding and resizing: each output element is read from computed positions, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lossd.networks.operators.registry import Flag, KnownFloats, KnownInts, Operation, operator
from lossd.networks.operators.spec import Spec, positive_axes, require, same_type, shown
from lossd.networks.operators.windows import pad_sides

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # input elements read for each output element, along one axis
_POSITION_BYTES = 64  # for each tap, to work out where it is and what it weighs


def _envelope(x: Spec, result: Spec) -> Spec:
    """A shape that holds every step on the way from one to the other."""
    return x.shaped(map(max, x.shape, result.shape))


def _mirrored(positions: Tensor, size: int) -> Tensor:
    return size - 1 - (positions % max(2 * size - 2, 1) - (size - 1)).abs()


@operator("Pad")
def pad(
    x: Spec,
    pads: KnownInts,
    value: Spec | None = None,
    axes: KnownInts | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Operation:
    same_type(x, value)
    require(value is None or value.size == 1, "its value must be a single number")
    padded = positive_axes(range(x.rank) if axes is None else axes, x.rank)
    require(len(pads) == 2 * len(padded), f"its pads {shown(pads)} must have {2 * len(padded)} entries")
    sides = dict(zip(padded, zip(pads, pads[len(padded) :], strict=False), strict=True))
    before, after = ([sides.get(axis, (0, 0))[side] for axis in range(x.rank)] for side in (0, 1))
    kept = [size + min(start, 0) + min(end, 0) for size, start, end in zip(x.shape, before, after, strict=True)]
    nothing_left = f"its pads {shown(pads)} leave nothing of its input {x}"
    require(min(kept, default=1) >= (mode != "constant"), nothing_left, "unsupported")
    result = x.shaped(map(sum, zip(x.shape, before, after, strict=True)))

    def fill(x: Tensor, value: Tensor | None) -> Tensor:
        if value is None:
            return pad_sides(x, before, after)
        inside = pad_sides(torch.ones_like(x, dtype=torch.bool), before, after)
        return torch.where(inside, pad_sides(x, before, after), value.reshape(()))

    def repeat(x: Tensor, _value: Tensor | None) -> Tensor:
        for axis, (start, end) in sides.items():
            if start or end:
                size = kept[axis]
                positions = torch.arange(-max(start, 0), size + max(end, 0), device=x.device)
                if mode == "reflect":
                    positions = _mirrored(positions, size)
                positions = positions % size if mode == "wrap" else positions.clamp(0, size - 1)
                x = x.index_select(axis, positions + max(-start, 0))
        return x

    envelope = _envelope(x, result)
    if mode == "constant":
        return Operation(fill, result, scratch=2 * envelope.nbytes if value else 0)
    scratch = 2 * envelope.nbytes + _POSITION_BYTES * sum(result.shape)
    return Operation(repeat, result, 40 * len(sides) * envelope.extent, scratch)


@dataclass(frozen=True)
class _Stretch:
    """One resized axis."""

    axis: int
    size: int
    new_size: int
    scale: float

    def sources(self, mode: Coordinates, device: torch.device) -> Tensor:
        """Where in the input each output element lies."""
        places = torch.arange(self.new_size, dtype=torch.float64, device=device)
        centred = (places + 0.5) / self.scale
        match mode:
            case "half_pixel":
                return centred - 0.5
            case "half_pixel_symmetric":
                return centred - 0.5 + (self.size - self.new_size / self.scale) / 2
            case "pytorch_half_pixel":
                return centred - 0.5 if self.new_size > 1 else places
            case "align_corners":
                return places * (self.size - 1) / max(self.new_size - 1, 1)
            case "asymmetric":
                return places / self.scale
            case "tf_half_pixel_for_nn":
                return centred


def _nearest(sources: Tensor, rounding: Rounding) -> Tensor:
    # Scales are stored in float32, so a position within its rounding error of a boundary is meant to lie on it.
    halves = (2 * sources).round() / 2
    sources = torch.where((sources - halves).abs() <= 1.2e-7 * (1 + halves.abs()), halves, sources)
    shifted = sources + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return shifted.ceil() if rounding in ("ceil", "round_prefer_floor") else shifted.floor()


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return torch.where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _stretches(x: Spec, axes: Sequence[int], scales: list[float] | None, sizes: list[int] | None) -> list[_Stretch]:
    require(bool(scales) != bool(sizes), "it takes either scales or sizes")
    given: Sequence[float] = scales or sizes or []
    fits = len(given) == len(axes) and all(0 < each < 2**31 for each in given) and all(x.shape[axis] for axis in axes)
    require(fits, f"it cannot resize {x} by {shown(given)}")
    stretches = []
    for axis, amount in zip(axes, given, strict=True):
        size = x.shape[axis]
        new_size = math.floor(np.float32(size * amount)) if scales and amount != 1 else size if scales else int(amount)
        require(new_size, f"resizing {x} by {shown(given)} leaves nothing")
        stretches.append(_Stretch(axis, size, new_size, amount if scales else new_size / size))
    return [each for each in stretches if each.scale != 1]


@operator("Resize")
def resize(
    x: Spec,
    roi: Spec | None = None,  # this and extrapolation_value concern only tf_crop_and_resize, which is refused
    scales: KnownFloats | None = None,
    sizes: KnownInts | None = None,
    *,
    antialias: Literal[0] = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Operation:
    require(mode == "nearest" or x.dtype.is_floating_point, "only floats can be interpolated", "dtype")
    stretches = _stretches(x, positive_axes(range(x.rank) if axes is None else axes, x.rank), scales, sizes)
    taps, result = _TAPS[mode], x
    for each in stretches:
        result = result.resized(each.axis, each.new_size)
        whole = math.isclose(each.size * each.scale, each.new_size, rel_tol=1e-6)
        disputed = "ONNX and torch disagree on align_corners with a fractional size; export with sizes, not scales"
        require(whole or coordinate_transformation_mode != "align_corners", disputed, "unsupported")

    def stretched(x: Tensor, stretch: _Stretch) -> Tensor:
        axis, last = stretch.axis, stretch.size - 1
        sources = stretch.sources(coordinate_transformation_mode, x.device)
        if mode == "nearest":
            return x.index_select(axis, _nearest(sources, nearest_mode).clamp(0, last).long())
        positions = sources.floor() + torch.arange(1 - taps // 2, 1 + taps // 2, device=x.device)[:, None]
        distances = (positions - sources).abs()
        weights = 1 - distances if mode == "linear" else _cubic(distances, cubic_coeff_a)
        inside = positions.clamp(0, last)
        if exclude_outside:
            weights = weights * (inside == positions)
            weights = weights / weights.sum(0)
        weights = weights.to(x.dtype).view(taps, -1, *[1] * (x.dim() - 1 - axis))
        total = x.index_select(axis, inside[0].long()) * weights[0]
        for tap in range(1, taps):
            total = torch.addcmul(total, x.index_select(axis, inside[tap].long()), weights[tap])
        return total

    def kernel(x: Tensor) -> Tensor:
        for stretch in stretches:
            x = stretched(x, stretch)
        return x

    envelope = _envelope(x, result)
    scratch = 4 * envelope.nbytes + taps * _POSITION_BYTES * sum(result.shape)
    work = 80 * taps * (len(stretches) * envelope.extent + 10 * sum(result.shape))
    return Operation(kernel, result, work, scratch, keeps_scratch=False, reads=1)
