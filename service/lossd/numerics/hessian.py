"""The diagonal of a loss's Hessian, in time linear in the size of its input.

Where no two elements interact, the diagonal is the gradient of the gradient's sum. A softmax makes a whole row
interact, so the graph is cut there, and the diagonal is carried across the cut by the formulas below.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd.numerics.backward import gradients
from lossd.numerics.calculus import ClosedForm, NoSecondDerivativeError, closed_form, times
from lossd.numerics.divergences import softened_divergence
from lossd.numerics.indexing import along
from lossd.numerics.primitives import Primitive, substituting
from lossd.numerics.softmax import log_softmax, logsumexp, softmax

# Gives a loss's outputs from one of its inputs, each with its upstream gradient or None for ones.
Outputs: TypeAlias = Callable[[Tensor], Sequence[tuple[Tensor, Tensor | None]]]

MOST_CLASSES_ONE_BY_ONE = 4096
_INTERACTING = "its elements interact other than through one softmax over a row"
# Their textbook forms are elementwise functions of a log_softmax.
_EXPANDED: tuple[Primitive[..., Any], ...] = (softmax, softened_divergence)


def hessian_diagonal(outputs: Outputs, input: Tensor, class_axis: int | None = None) -> Tensor:
    """`class_axis` is given where `input` holds logits."""
    with torch.enable_grad():
        leaf = input.detach().requires_grad_()
        if class_axis is None:
            return _derivatives(_total(outputs(leaf)), [leaf])[0].second
        try:
            return _across_softmaxes(outputs, leaf)
        except NoSecondDerivativeError:
            if leaf.shape[class_axis] > MOST_CLASSES_ONE_BY_ONE:
                raise
        return _class_by_class(outputs, leaf, class_axis)  # as for a formula that calls torch's own softmax


class _Derivatives(NamedTuple):
    first: Tensor
    second: Tensor


class _Cut(NamedTuple):
    logits: Tensor
    axis: int
    result: Tensor  # a leaf, which stands for the softmax's result in the rest of the formula
    carry: Callable[[Tensor, int, _Derivatives], _Derivatives]  # from the result's derivatives to the logits'


def _total(outputs: Sequence[tuple[Tensor, Tensor | None]]) -> Tensor:
    return torch.stack([(output if up is None else times(up, output)).sum() for output, up in outputs]).sum()


def _derivatives(total: Tensor, leaves: list[Tensor], among: list[Tensor] | None = None) -> list[_Derivatives]:
    """For leaves whose elements do not interact, or with `among`, for just the elements that it marks."""
    keyed = dict(enumerate(leaves))
    slopes = list(gradients([(total, None)], keyed, create_graph=True).values())
    marks = among or [torch.ones_like(leaf, dtype=torch.bool) for leaf in leaves]

    def hessian_times(vectors: list[Tensor]) -> list[Tensor]:
        products = [(times(vector, slope), None) for vector, slope in zip(vectors, slopes, strict=True)]
        return list(gradients(products, keyed, retain_graph=True).values())

    # A diagonal matrix leaves zeros where they were. Each round catches a given pair that interacts half the time.
    generator = torch.Generator().manual_seed(0)
    for _ in range(min(max((1 << 14) // (leaves[0].numel() + 1), 2), 24)):
        draws = [torch.rand(mark.shape, generator=generator).to(mark.device) for mark in marks]
        probes = [(draw * (mark & (draw > 0.5))).double() for draw, mark in zip(draws, marks, strict=True)]
        for product, probe, mark in zip(hessian_times(probes), probes, marks, strict=True):
            if (mark & (probe == 0) & (product.abs() > 0)).any():
                raise NoSecondDerivativeError(_INTERACTING)
    seconds = hessian_times([mark.double() for mark in marks])
    return [
        _Derivatives(slope.detach(), second.masked_fill(slope.isnan(), torch.nan))
        for slope, second in zip(slopes, seconds, strict=True)
    ]


def _across_softmaxes(outputs: Outputs, leaf: Tensor) -> Tensor:
    cuts: list[_Cut] = []

    def cut(function: Primitive[[Tensor, int], Tensor], logits: Tensor, dim: int = -1) -> Tensor:
        if not logits.requires_grad or not logits.numel():
            return function.stable_form(logits, dim)
        earlier = [each.result for each in cuts]
        chained = earlier and torch.autograd.grad(logits.sum(), earlier, retain_graph=True, allow_unused=True)
        if logits.numel() > leaf.numel() or any(grad is not None for grad in chained):
            raise NoSecondDerivativeError(_INTERACTING)
        result = function.stable_form(logits.detach(), dim).requires_grad_()
        cuts.append(_Cut(logits, dim, result, _CARRIES[function]))
        return result

    def substitute(function: Primitive[..., Any]) -> Callable[..., Any]:
        if function in _CARRIES:
            return partial(cut, function)
        return function.textbook_form if function in _EXPANDED else function.stable_form

    with substituting(substitute):
        total = _total(outputs(leaf))
    _, *at_results = _derivatives(total, [leaf, *(each.result for each in cuts)])
    for each, derivatives in zip(cuts, at_results, strict=True):
        total = total + _quadratic(each.logits, *each.carry(each.logits.detach(), each.axis, derivatives)).sum()
    return _derivatives(total, [leaf])[0].second


def _class_by_class(outputs: Outputs, leaf: Tensor, axis: int) -> Tensor:
    total, diagonal = _total(outputs(leaf)), torch.zeros_like(leaf)
    classes = along(torch.arange(leaf.shape[axis], device=leaf.device), axis, leaf.ndim).expand_as(leaf)
    for index in range(leaf.shape[axis]):
        checkpoint()
        diagonal = _derivatives(total, [leaf], [classes == index])[0].second.where(classes == index, diagonal)
    return diagonal


@closed_form
def _quadratic(x: Tensor, first: Tensor, second: Tensor) -> ClosedForm:
    """A function of `x` that has just these two derivatives here."""
    return torch.zeros_like(x), lambda: _linear(x, first, second)


@closed_form
def _linear(x: Tensor, value: Tensor, slope: Tensor) -> ClosedForm:
    return value, lambda: slope


def _across_log_softmax(logits: Tensor, axis: int, result: _Derivatives) -> _Derivatives:
    log_p = log_softmax(logits, axis)
    p, not_p = log_p.exp(), -log_p.expm1()
    first = times(result.first, not_p) - times(_sum_of_others(result.first, p, axis), p)
    second = times(not_p * not_p, result.second) + times(p * p, _sum_of_others(result.second, p, axis))
    unused = ((result.first == 0) & (result.second == 0)).all(axis, keepdim=True)
    return _Derivatives(first, (second - times(result.first.sum(axis, keepdim=True), p * not_p)).masked_fill(unused, 0))


def _across_logsumexp(logits: Tensor, axis: int, result: _Derivatives) -> _Derivatives:
    log_p = log_softmax(logits, axis)
    p, not_p = log_p.exp(), -log_p.expm1()
    return _Derivatives(times(result.first, p), times(result.second, p * p) + times(result.first, p * not_p))


def _sum_of_others(values: Tensor, p: Tensor, axis: int) -> Tensor:
    """The likeliest class's own value may be nearly all of the row's sum, so its others are added up by themselves."""
    likeliest = p > 0.5
    rest = values.masked_fill(likeliest, 0).sum(axis, keepdim=True)
    return torch.where(likeliest, rest, values.sum(axis, keepdim=True) - values)


_CARRIES: dict[Primitive[..., Any], Callable[[Tensor, int, _Derivatives], _Derivatives]] = {
    log_softmax: _across_log_softmax,
    logsumexp: _across_logsumexp,
}
