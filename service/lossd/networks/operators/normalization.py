"""Normalisation over a batch, a layer, groups of channels or an axis."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from lossd.networks.operators.registry import Flag, Floats, Indices, Operation, Positive, operator
from lossd.networks.operators.spec import LANE_WORK, Spec, require, require_broadcast_to, require_shape, same_type

# ONNX's codes for float32 and float64. torch gathers statistics in float32 at least, whichever is named.
StashType = Literal[1, 11]

_WORK = 30  # for each element, to gather the statistics


def _work(x: Spec, lanes: int) -> float:
    return _WORK * x.extent + LANE_WORK * lanes


def _channels(x: Spec, **per_channel: Spec) -> int:
    require(x.rank >= 2, f"its input {x} has no channel axis")
    require(all(x.shape[1:]), f"its input {x} is empty")
    for name, spec in per_channel.items():
        require_shape(spec, (x.shape[1],), name)
    return x.shape[1]


@operator("BatchNormalization")
def batch_norm(
    x: Floats,
    scale: Floats,
    bias: Floats,
    mean: Floats,
    variance: Floats,
    batches: Indices | None = None,
    *,
    epsilon: NonNegativeFloat = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
    training: bool,
) -> Operation:
    """Running statistics move as in torch, by the unbiased variance. Beyond ONNX, `batches` counts the updates."""
    channels = _channels(x, scale=scale, bias=bias, mean=mean, variance=variance)

    def normalize(x: Tensor, tensors: tuple[Tensor, ...], from_batch: bool) -> Tensor:
        scale, bias, mean, variance = tensors
        return torch.batch_norm(x, scale, bias, mean, variance, from_batch, 1 - momentum, epsilon, True)

    def evaluate(x: Tensor, *rest: Tensor) -> Tensor:
        scale, bias, mean, variance = (each.to(x.dtype) for each in rest[:4])
        if not (mean.requires_grad or variance.requires_grad):
            return normalize(x, (scale, bias, mean, variance), from_batch=False)
        # torch's kernel has no derivative by the statistics, which a graph may compute or take as inputs.
        factor = scale * (variance + epsilon).rsqrt()
        shape = (-1,) + (1,) * (x.dim() - 2)
        return torch.addcmul((bias - mean * factor).view(shape), x, factor.view(shape))

    def train(x: Tensor, *rest: Tensor) -> list[Tensor]:
        statistics = [each.detach().to(x.dtype, copy=True) for each in rest[2:4]]
        y = normalize(x, (rest[0].to(x.dtype), rest[1].to(x.dtype), *statistics), from_batch=True)
        return [y, *statistics, *([rest[4] + 1] if batches else [])]

    if not (training or training_mode):
        return Operation(evaluate, x, LANE_WORK * x.shape[0] * channels)
    require(x.size > channels, f"training needs more than one value a channel, but its input is {x}; send more rows")
    return Operation(train, x, _work(x, x.shape[0] * channels), updates=(3, 4, 5) if batches else (3, 4))


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Floats,
    scale: Floats | None = None,
    bias: Floats | None = None,
    *,
    axis: int = -1,
    epsilon: NonNegativeFloat = 1e-5,
    stash_type: StashType = 1,
    output_count: int,
    float_type: torch.dtype | None,
) -> Operation:
    same_type(x, scale, bias)
    require_broadcast_to(scale, x.shape, "scale")
    require_broadcast_to(bias, x.shape, "bias")
    first = x.axis(axis)
    shape, axes = x.shape[first:], list(range(first, x.rank))
    require(all(shape), f"its input {x} is empty")
    fused = all(each.shape == shape for each in (scale, bias) if each)
    double = stash_type == 11 or float_type == torch.float64
    statistic = Spec(x.shape[:first] + (1,) * len(shape), torch.float64 if double else torch.float32)

    def kernel(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        if fused:
            y = F.layer_norm(x, shape, scale, bias, epsilon)
        else:
            y = F.layer_norm(x, shape, eps=epsilon) * (1 if scale is None else scale) + (0 if bias is None else bias)
        if output_count == 1:
            return [y]
        wide = x.to(statistic.dtype)
        mean = wide.mean(axes, keepdim=True)
        return [y, mean, ((wide - mean).square().mean(axes, keepdim=True) + epsilon).rsqrt()]

    outputs = x if output_count == 1 else [x, statistic, statistic]
    scratch = 0 if fused and output_count == 1 else 24 * x.extent
    return Operation(kernel, outputs, _work(x, statistic.extent), scratch)


@operator("RMSNormalization")
def rms_norm(
    x: Floats, scale: Floats, *, axis: int = -1, epsilon: NonNegativeFloat = 1e-5, stash_type: StashType = 1
) -> Operation:
    require_broadcast_to(scale, x.shape, "scale")
    shape = x.shape[x.axis(axis) :]
    return Operation(
        lambda x, scale: F.rms_norm(x, shape, eps=epsilon).to(scale.dtype) * scale,
        x.typed(scale.dtype),
        _work(x, math.prod(x.shape[: x.axis(axis)])),
        scratch=3 * x.nbytes,
    )


@operator("GroupNormalization")
def group_norm(
    x: Floats,
    scale: Floats,
    bias: Floats,
    *,
    num_groups: Positive,
    epsilon: NonNegativeFloat = 1e-5,
    stash_type: StashType = 1,
    by_group: Flag = 0,
) -> Operation:
    """With `by_group`, scale and bias may have one entry for each group, as they had before opset 21."""
    same_type(x, scale, bias)
    channels = _channels(x)
    require(channels % num_groups == 0, f"its {channels} channels do not divide into {num_groups} groups")
    entries = num_groups if by_group and scale.shape == (num_groups,) else channels
    require_shape(scale, (entries,), "scale")
    require_shape(bias, (entries,), "bias")

    def kernel(x: Tensor, *affine: Tensor) -> Tensor:
        scale, bias = (each.repeat_interleave(channels // entries) for each in affine)
        return torch.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)

    return Operation(kernel, x, _work(x, x.shape[0] * channels), scratch=x.nbytes)


@operator("InstanceNormalization")
def instance_norm(x: Floats, scale: Floats, bias: Floats, *, epsilon: NonNegativeFloat = 1e-5) -> Operation:
    return group_norm(x, scale, bias, num_groups=_channels(x), epsilon=epsilon)


@operator("LpNormalization")
def lp_norm(x: Floats, *, axis: int = -1, p: Literal[1, 2] = 2) -> Operation:
    axis = x.axis(axis)

    def kernel(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
        return x / torch.where(norm == 0, 1, norm)

    return Operation(kernel, x, _work(x, x.resized(axis, 1).extent), scratch=2 * x.nbytes)
