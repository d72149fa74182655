"""The other way in which people write a primitive. One slip in it is several changes away from the textbook form."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lossd.numerics import binary, elementary, overlap, softmax


def _logsumexp(logits: Tensor, dim: int = -1) -> Tensor:
    largest = logits.amax(dim, keepdim=True)
    return largest + (logits - largest).exp().sum(dim, keepdim=True).log()


def _softplus(x: Tensor) -> Tensor:
    return x.relu() + (-x.abs()).exp().log1p()


def _logistic_loss(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    if pos_weight is None:
        return logits.relu() - logits * target + (-logits.abs()).exp().log1p()
    log_weight = 1 + (pos_weight - 1) * target
    return (1 - target) * logits + log_weight * ((-logits.abs()).exp().log1p() + (-logits).relu())


def _log_cosh(error: Tensor) -> Tensor:
    return error + (-2 * error).exp().log1p() - math.log(2)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    quadratic = size.clamp(max=delta)
    return 0.5 * quadratic**2 + delta * (size - quadratic)


def _pinball(error: Tensor, alpha: float) -> Tensor:
    shortfall = -error
    return torch.maximum(alpha * shortfall, (alpha - 1) * shortfall)


def _tversky(regions: overlap.Regions, alpha: float, beta: float, smooth_nr: float, smooth_dr: float) -> Tensor:
    if regions.soft:
        raise ValueError("the overlap of soft labels is no product")
    p, target = regions.p, regions.target
    true_positives = regions.intersection()
    false_positives = regions.pooled(p * (1 - target))
    false_negatives = regions.pooled((1 - p) * target)
    denominator = true_positives + alpha * false_positives + beta * false_negatives
    return 1 - (true_positives + smooth_nr) / (denominator + smooth_dr)


# By the textbook form.
OTHER_FORMS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    softmax.logsumexp.textbook_form: _logsumexp,
    elementary.softplus.textbook_form: _softplus,
    binary.logistic_loss.textbook_form: _logistic_loss,
    elementary.log_cosh.textbook_form: _log_cosh,
    elementary.huber.textbook_form: _huber,
    elementary.pinball.textbook_form: _pinball,
    overlap.tversky.textbook_form: _tversky,
}
