"""Derivatives written by hand, for formulas on which autograd cancels or multiplies 0 by infinity."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Slope: TypeAlias = Callable[[], Tensor]
ClosedForm: TypeAlias = tuple[Tensor, *tuple[Slope, ...]]


def times(factor: Tensor, values: Tensor) -> Tensor:
    """A product that is 0 wherever `factor` is, whatever stands in `values`. For use inside closed forms."""
    return (factor * values).masked_fill_(factor.logical_not(), 0)


def nan_or_zero(values: Tensor) -> Tensor:
    """Added to a result, this carries a NaN past a comparison or a factor of 0 that would drop it."""
    return values.detach().clamp(0, 0)


def closed_form(formula: Callable[Arguments, ClosedForm]) -> Callable[Arguments, Tensor]:
    """Make a differentiable function of one that returns its value, then a slope for each of its leading arguments.

    A slope is computed only if it is needed, and must broadcast with the value, so reductions keep their axes.
    An element whose upstream gradient is 0 passes on 0, even where its slope is infinite or NaN.
    """

    @wraps(formula)
    def function(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        if not any(isinstance(argument, Tensor) and argument.requires_grad for argument in arguments):
            return formula(*arguments, **options)[0]
        value: Tensor = _ClosedForm.apply(partial(formula, **options), *arguments)  # type: ignore[no-untyped-call]
        return value

    return function


class _ClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable[..., ClosedForm], *arguments: Any) -> Tensor:
        value, *ctx.slopes = formula(*arguments)
        return value.detach()  # a slope may hold the value, which must not hold the slope in turn

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs = enumerate(ctx.needs_input_grad[1:])
        return None, *(times(upstream, ctx.slopes[index]()) if needed else None for index, needed in needs)


def weigh(values: Tensor, weight: Tensor | None) -> Tensor:
    """`values * weight`. An element of weight 0 is left out of the value and the gradient, whatever it holds."""
    return values if weight is None else _weigh(values, weight.to(values.dtype))


@closed_form
def _weigh(values: Tensor, weight: Tensor) -> ClosedForm:
    return times(weight, values), lambda: weight, lambda: values
