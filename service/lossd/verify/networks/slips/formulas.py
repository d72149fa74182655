"""The textbook formulas of fused layers. Causes quote these lines, so they are written to be read."""

from torch import Tensor


def normalization(x: Tensor, weight: Tensor, bias: Tensor, axes: tuple[int, ...], count: float, eps: float) -> Tensor:
    mean = x.sum(axes, keepdim=True) / count
    centred = x - mean
    variance = (centred**2).sum(axes, keepdim=True) / count
    deviation = (variance + eps).sqrt()
    return centred / deviation * weight + bias


def rms_normalization(x: Tensor, weight: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    mean_square = (x**2).mean(axes, keepdim=True)
    return x / (mean_square + eps).sqrt() * weight


def batch_normalization(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    deviation = (variance + eps).sqrt()
    return (x - mean) / deviation * weight + bias


def mean(x: Tensor, axes: tuple[int, ...], count: float) -> Tensor:
    return x.sum(axes, keepdim=True) / count


def softmax(x: Tensor, axis: int) -> Tensor:
    odds = x.exp()
    return odds / odds.sum(axis, keepdim=True)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = query @ key.mT * scale + mask
    return scores.softmax(-1) @ value
