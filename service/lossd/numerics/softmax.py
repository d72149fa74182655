"""Softmax and its logarithm.

The stable forms set the likeliest class apart. Its probability may round to 1, but the odds against it keep all their
digits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd.numerics.calculus import ClosedForm, closed_form
from lossd.numerics.primitives import primitive


@primitive
def logsumexp(logits: Tensor, dim: int = -1) -> Tensor:
    """The result keeps its axis."""
    return logits.exp().sum(dim, keepdim=True).log()


@logsumexp.stable
@closed_form
def _(logits: Tensor, dim: int = -1) -> ClosedForm:
    if not logits.numel():
        return logits.sum(dim, keepdim=True) - torch.inf, lambda: logits
    odds = _odds(logits.detach(), dim)
    return logits.gather(dim, odds.top) + odds.against.log1p(), lambda: softmax(logits, dim)


@primitive
def log_softmax(logits: Tensor, dim: int = -1) -> Tensor:
    return logits - logsumexp(logits, dim)


@log_softmax.stable
def _(logits: Tensor, dim: int = -1) -> Tensor:
    return _apply(_LogSoftmax, logits, dim)


@primitive
def softmax(logits: Tensor, dim: int = -1) -> Tensor:
    return log_softmax(logits, dim).exp()


@softmax.stable
def _(logits: Tensor, dim: int = -1) -> Tensor:
    return _apply(_Softmax, logits, dim)


@primitive
def tempered_log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return log_softmax(logits / temperature)


@tempered_log_softmax.stable
def _(logits: Tensor, temperature: float) -> Tensor:
    return log_softmax(tempered(logits, temperature))


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Less the largest, since dividing large logits would round away the differences between them."""
    if temperature == 1 or not logits.numel():
        return logits
    return (logits - logits.detach().amax(-1, keepdim=True).nan_to_num_(0, 0, 0)) / temperature


def _apply(function: type[torch.autograd.Function], logits: Tensor, dim: int) -> Tensor:
    output: Tensor = function.apply(logits, dim) if logits.numel() else logits.clone()
    return output


class _Odds(NamedTuple):
    top: Tensor  # the index of the likeliest class
    logs: Tensor  # each logit less the largest
    each: Tensor  # their exponentials, but 0 at the top
    against: Tensor  # the sum of those


def _odds(logits: Tensor, dim: int) -> _Odds:
    largest, top = logits.max(dim, keepdim=True)
    # A single logit of +inf takes all the probability. One of NaN, or nothing but -inf, leaves it undefined.
    logs = (logits - largest).scatter_(dim, top, largest.clamp_(max=0).mul_(0))
    each = logs.exp().scatter_(dim, top, 0)
    return _Odds(top, logs, each, each.sum(dim, keepdim=True))


def _unless_unused(gradient: Tensor, upstream: Tensor, against: Tensor, dim: int) -> Tensor:
    """An ignored row has no gradient, whatever it holds."""
    if against.isnan().any():
        gradient.masked_fill_(~upstream.any(dim, keepdim=True), 0)
    return gradient


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int) -> Tensor:
        top, logs, each, against = _odds(logits, dim)
        ctx.kept = dim, logits, top, each, against
        return logs.sub_(against.log1p())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        dim, logits, top, each, against = ctx.kept
        if torch.is_grad_enabled():  # the gradient is to be differentiated in turn
            return upstream - softmax(logits, dim) * upstream.sum(dim, keepdim=True), None
        at_top, gradient = upstream.gather(dim, top), upstream.scatter(dim, top, 0)
        elsewhere, total = gradient.sum(dim, keepdim=True), against + 1
        gradient.addcmul_(each, (at_top + elsewhere) / total, value=-1)
        gradient.scatter_(dim, top, (at_top * against - elsewhere) / total)
        classes = logits.shape[dim] if logits.ndim else 1
        # Nearly equal logits have probabilities that round to 1/C, which an even upstream gradient cancels.
        level = total > classes - 0.01
        if (level & (gradient.abs() * 64 < upstream.abs())).any():
            dips, centred = (logits - logits.gather(dim, top)).expm1_(), upstream - at_top
            even = centred * classes - centred.sum(dim, keepdim=True)
            uneven = upstream * dips.sum(dim, keepdim=True) - dips * (at_top + elsewhere)
            gradient = torch.where(level, (even + uneven) / total, gradient)
        return _unless_unused(gradient, upstream, against, dim), None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int) -> Tensor:
        top, logs, _, against = _odds(logits, dim)
        probabilities = logs.exp_().mul_(1 / (against + 1))
        ctx.kept = dim, logits, top, against, probabilities
        return probabilities.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        dim, logits, top, against, probabilities = ctx.kept
        if torch.is_grad_enabled():
            probabilities = softmax(logits, dim)
        centred = upstream - upstream.gather(dim, top)
        gradient = (centred - (centred * probabilities).sum(dim, keepdim=True)).mul_(probabilities)
        return _unless_unused(gradient, upstream, against, dim), None
