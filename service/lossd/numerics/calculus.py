"""Derivatives written by hand, for formulas on which autograd cancels or multiplies 0 by infinity."""

from collections.abc import Callable
from functools import partial, wraps
from itertools import zip_longest
from typing import Any, ParamSpec, TypeAlias

import torch
from torch import Tensor

from lossd.numerics.primitives import primitive

Arguments = ParamSpec("Arguments")
Slope: TypeAlias = Callable[[], Tensor]
ClosedForm: TypeAlias = tuple[Tensor, *tuple[Slope, ...]]


class NoSecondDerivativeError(RuntimeError):
    """The message completes "it has no second derivative: ..."."""


def closed_form(formula: Callable[Arguments, ClosedForm]) -> Callable[Arguments, Tensor]:
    """Make a differentiable function of one that returns its value, then a slope for each of its leading arguments.

    A slope is computed only if it is needed, and must broadcast with the value, so reductions keep their axes.
    An element whose upstream gradient is 0 passes on 0, even where its slope is infinite or NaN.
    Higher derivatives are those of the slopes, so a slope that autograd would spoil is itself a closed form.
    """

    @wraps(formula)
    def function(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        if not torch.is_grad_enabled():
            return formula(*arguments, **options)[0]
        value: Tensor = _ClosedForm.apply(partial(formula, **options), *arguments)  # type: ignore[no-untyped-call]
        return value

    return function


class _ClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable[..., ClosedForm], *arguments: Any) -> Tensor:
        value, *ctx.slopes = formula(*arguments)
        ctx.rerun = partial(formula, *arguments)
        return value.detach()  # a slope may hold the value, which must not hold the slope in turn

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The forward pass recorded no graph, which the slopes need if they are to be differentiated in turn.
        slopes = ctx.rerun()[1:] if torch.is_grad_enabled() else ctx.slopes
        pairs = zip_longest(ctx.needs_input_grad[1:], slopes)
        return None, *(times(upstream, slope()) if needed and slope else None for needed, slope in pairs)


def first_order_only(reason: str) -> None:
    """Call this in a closed form or a backward pass that autograd cannot differentiate."""
    if torch.is_grad_enabled():
        raise NoSecondDerivativeError(reason)


@closed_form
def times(factor: Tensor, values: Tensor) -> ClosedForm:
    """A product that is 0 wherever `factor` is, whatever stands in `values`."""
    return (factor * values).masked_fill_(factor.logical_not(), 0), lambda: values, lambda: factor


def nan_or_zero(values: Tensor) -> Tensor:
    """Added to a result, this carries a NaN past a comparison or a factor of 0 that would drop it."""
    return values.detach().clamp(0, 0)


@primitive
def weigh(values: Tensor, weight: Tensor | None) -> Tensor:
    """`values * weight`. An element of weight 0 is left out of the value and the gradient, whatever it holds."""
    return values if weight is None else values * weight


@weigh.stable
def _(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else times(weight.to(values.dtype), values)
