"""Softmax and its logarithm.

Both set the likeliest class apart. Its probability may round to 1, but the odds against it keep all their digits.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from lossd.spec import Logits, OutputType, loss
from lossd.spec.shapes import check_axis

Dim = Annotated[int | None, Field(description="The class axis; null means the last.")]

_SHAPES = ["input: *A C *B", "input: "]
_EXAMPLE = {"input": [[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]]}


@loss(
    formula=r"x_c - \log \sum_k e^{x_k}",
    shapes=_SHAPES,
    example=_EXAMPLE,
    axis="dim",
    outputs=("output",),
    source="torch.nn.functional.log_softmax",
)
def log_softmax(input: Logits, *, dim: Dim = -1, dtype: OutputType = None) -> Tensor:
    """Log-probabilities from logits."""
    return _along(_LogSoftmax, input, dim)


@loss(
    formula=r"\frac{e^{x_c}}{\sum_k e^{x_k}}",
    shapes=_SHAPES,
    example=_EXAMPLE,
    axis="dim",
    outputs=("output",),
    source="torch.nn.functional.softmax",
)
def softmax(input: Logits, *, dim: Dim = -1, dtype: OutputType = None) -> Tensor:
    """Probabilities from logits."""
    return _along(_Softmax, input, dim)


def _along(function: type[torch.autograd.Function], logits: Tensor, dim: int | None) -> Tensor:
    dim = check_axis("dim", -1 if dim is None else dim, max(logits.ndim, 1))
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


def _unless_unused(gradient: Tensor, upstream: Tensor, dim: int) -> Tensor:
    """An ignored row has no gradient, whatever it holds."""
    if math.isnan(gradient.sum()):
        gradient.masked_fill_(~upstream.any(dim, keepdim=True), 0)
    return gradient


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int) -> Tensor:
        top, logs, each, against = _odds(logits, dim)
        ctx.kept = dim, logits.detach(), top, each, against
        return logs.sub_(against.log1p())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        dim, logits, top, each, against = ctx.kept
        at_top, gradient = upstream.gather(dim, top), upstream.scatter(dim, top, 0)
        elsewhere, total = gradient.sum(dim, keepdim=True), against + 1
        gradient.addcmul_(each, (at_top + elsewhere) / total, value=-1)
        gradient.scatter_(dim, top, (at_top * against - elsewhere) / total)
        classes = logits.shape[dim] if logits.ndim else 1
        if (level := total > classes - 0.01).any():
            # Nearly equal logits have probabilities that round to 1/C, which an even upstream gradient cancels.
            dips, centred = (logits - logits.gather(dim, top)).expm1_(), upstream - at_top
            even = centred * classes - centred.sum(dim, keepdim=True)
            uneven = upstream * dips.sum(dim, keepdim=True) - dips * (at_top + elsewhere)
            gradient = torch.where(level, (even + uneven) / total, gradient)
        return _unless_unused(gradient, upstream, dim), None


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dim: int) -> Tensor:
        top, logs, _, against = _odds(logits, dim)
        probabilities = logs.exp_().div_(against + 1)
        ctx.kept = dim, top, probabilities
        return probabilities.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        dim, top, probabilities = ctx.kept
        centred = upstream - upstream.gather(dim, top)
        gradient = centred.sub_((centred * probabilities).sum(dim, keepdim=True)).mul_(probabilities)
        return _unless_unused(gradient, upstream, dim), None
