"""Attention and rotary positions, which torch exports as single operators from opset 23 on."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.networks.operators.linear import product_work
from lossd.networks.operators.pieces import FreeAxis
from lossd.networks.operators.registry import Flag, Floats, Indices, NonNegative, Operation, Positive, operator
from lossd.networks.operators.spec import Spec, checked_indices, require, require_broadcast_to, require_shape, same_type


def _by_head(x: Spec, heads: int | None) -> Spec:
    """The shape (batch, heads, sequence, features), given that or (batch, sequence, heads * features)."""
    if x.rank == 3 and heads and x.shape[2] % heads == 0:
        x = x.shaped((x.shape[0], heads, x.shape[1], x.shape[2] // heads))
    require(x.rank == 4 and all(x.shape[1:]), f"its input {x} does not divide into heads")
    return x


@operator("Attention")
def attention(
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Spec | None = None,
    *,
    is_causal: Flag = 0,
    kv_num_heads: Positive | None = None,
    q_num_heads: Positive | None = None,
    qk_matmul_output_mode: int = 0,  # concerns only the fourth output
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 11, 16] | None = None,
) -> Operation:
    """`softmax_precision` is an ONNX type code. torch takes the softmax in float32 at least, whichever is named."""
    require(not softcap, "its attribute softcap is not supported", "unsupported")
    same_type(query, key, value, mask if mask and mask.dtype != torch.bool else None)
    q, k, v = _by_head(query, q_num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    batch, heads, length, features = q.shape
    fits = k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (batch, features) and heads % k.shape[1] == 0
    require(fits and query.rank == key.rank == value.rank, f"its inputs {query}, {key} and {value} do not fit together")
    dtype = torch.float64 if softmax_precision == 11 else q.dtype
    scores = Spec((batch, heads, length, k.shape[2]), torch.promote_types(dtype, torch.float32))
    require_broadcast_to(mask, scores.shape, "mask")
    require(not mask or mask.shape[-1:] == scores.shape[-1:], "its mask must cover every key", "unsupported")
    result = q.resized(3, v.shape[3]) if query.rank == 4 else query.resized(2, heads * v.shape[3])

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        packed = query.dim() == 3
        query, key, value = (
            (each.unflatten(2, (-1, spec.shape[3])).transpose(1, 2) if packed else each).to(dtype)
            for each, spec in ((query, q), (key, k), (value, v))
        )
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())].to(dtype if mask.is_floating_point() else torch.bool)
            if is_causal:
                past = torch.ones(scores.shape[2:], dtype=torch.bool, device=mask.device).tril()
                mask = mask & past if mask.dtype == torch.bool else torch.where(past, mask, -math.inf)
        causal, grouped = bool(is_causal) and mask is None, k.shape[1] != heads
        y = F.scaled_dot_product_attention(query, key, value, mask, 0, causal, scale=scale, enable_gqa=grouped)
        return (y.transpose(1, 2).flatten(2) if packed else y).to(q.dtype)

    work = product_work(scores.extent * (features + v.shape[3] + 100), dtype)
    repeated = sum(each.resized(1, heads).typed(dtype).nbytes for each in (q, k, v))
    head, position = (1, 2) if query.rank == 4 else (2, 1)
    axes = [FreeAxis(batch, 0, [0, 0, 0, -4]), FreeAxis(k.shape[1], head, [head, head, head, -3])]
    axes += [] if is_causal else [FreeAxis(length, position, [position, None, None, -2])]
    return Operation(kernel, result, work, scratch=3 * scores.nbytes + 2 * repeated, free_axes=axes)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Floats,
    cos: Floats,
    sin: Floats,
    positions: Indices | None = None,
    *,
    interleaved: Flag = 0,
    num_heads: NonNegative = 0,
    rotary_embedding_dim: NonNegative = 0,
) -> Operation:
    same_type(x, cos, sin)
    batch, _, length, features = _by_head(x, num_heads).shape
    rotated = rotary_embedding_dim or features
    require(rotated <= features and rotated % 2 == 0, f"it cannot rotate {rotated} of {features} features in pairs")
    require_shape(sin, cos.shape, "sines")
    require(cos.rank == (2 if positions else 3) and cos.shape[-1] == rotated // 2, f"its cosines {cos} do not suit {x}")
    require_broadcast_to(positions or cos.shaped(cos.shape[:2]), (batch, length), "table of positions")

    def kernel(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Tensor:
        if positions is not None:
            rows = checked_indices(positions, len(cos), wrap=False).expand(batch, length)
            cos, sin = cos[rows], sin[rows]
        packed = x.dim() == 3
        heads = x.unflatten(2, (num_heads, features)) if packed else x
        cos, sin = (each.unsqueeze(2 if packed else 1) for each in (cos, sin))
        pairs, pair_axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
        a, b = heads[..., :rotated].unflatten(-1, pairs).unbind(pair_axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
        return torch.cat([turned, heads[..., rotated:]], -1).reshape(x.shape)

    return Operation(kernel, x, 100 * x.extent, scratch=5 * x.nbytes + 32 * batch * length)
