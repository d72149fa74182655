"""Arithmetic that several frameworks share. It rounds as they do, which is not always the most accurate way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lossd.losses.divergences import KlReduction
from lossd.spec import Terms
from lossd.spec.shapes import Shape
from lossd_client.wire.dtypes import FloatName


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """The numbers of `value` with the gradient of `surrogate`, for gradients that are not derivatives."""
    if not surrogate.requires_grad:
        return value
    result: Tensor = _StraightThrough.apply(value.detach(), surrogate)  # type: ignore[no-untyped-call]
    return result


def at_least(values: Tensor, floor: float) -> Tensor:
    """jax's maximum, which gives each side of a tie half the gradient."""
    return torch.maximum(values, values.new_tensor(floor))


def at_most(values: Tensor, ceiling: float) -> Tensor:
    return torch.minimum(values, values.new_tensor(ceiling))


def abs_with_unit_slope(values: Tensor) -> Tensor:
    """The absolute value, with slope 1 at 0."""
    return torch.where(values >= 0, values, -values)


def huber(errors: Tensor, delta: float) -> Tensor:
    """Unlike torch's, defined for any `delta`."""
    size = errors.abs()
    return torch.where(size <= delta, 0.5 * errors * errors, delta * (size - 0.5 * delta))


def softplus(values: Tensor) -> Tensor:
    """Unlike torch's, with no threshold."""
    return -logsigmoid(-values)


def sigmoid_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -labels * logsigmoid(logits) - (1 - labels) * logsigmoid(-logits)


def weight_by_label(labels: Tensor, positive: Tensor | float) -> Tensor:
    """`positive` where the label is 1, and its complement where it is 0."""
    return labels * positive + (1 - labels) * (1 - positive)


def one_hot(ids: Tensor, classes: int, like: Tensor) -> Tensor:
    """Along a new last axis. An id that is out of range gives zeros."""
    return (ids.unsqueeze(-1) == torch.arange(classes, device=ids.device)).to(like.dtype)


def cast(values: Tensor, dtype: FloatName | None) -> Tensor:
    return values.to(getattr(torch, dtype)) if dtype else values


def in_float32_or_wider(function: Callable[..., Tensor], first: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Call a torch function that has no 16-bit kernel, and round its result to the type of `first`."""
    wide = torch.promote_types(first.dtype, torch.float32)
    arguments = (each.to(wide) if getattr(each, "dtype", None) == first.dtype else each for each in (first, *rest))
    return function(*arguments, **options).to(first.dtype)


def kl_terms(values: Tensor, reduction: KlReduction, rows: Shape) -> Terms:
    if reduction != "batchmean":
        return Terms(values, reduction)
    return Terms(values, "mean", values.new_ones(rows))


def pair_masks(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Which pairs of distinct rows share a label, and which do not."""
    same = labels[:, None] == labels
    return same & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device), ~same


def masked_logsumexp(scores: Tensor, kept: Tensor) -> Tensor:
    """Over each row. With nothing kept it is the lowest finite number, since -inf would have a NaN gradient."""
    return scores.masked_fill(~kept, torch.finfo(scores.dtype).min).logsumexp(1, keepdim=True)
