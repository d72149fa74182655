"""Arithmetic, comparisons and logic, element by element, with broadcasting."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from lossd.networks.operators.registry import Bools, Flag, Floats, Indices, Numbers, Operation, operator
from lossd.networks.operators.spec import Spec, broadcast, require, same_type

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]

_SLOW_WORK = 200  # for each element of a power or an integer division


def _joined(*operands: Spec) -> Spec:
    return Spec(broadcast(*(each.shape for each in operands)), same_type(*operands))


def _unary(function: Unary, x: Numbers) -> Operation:
    return Operation(function, x)


def _binary(function: Binary, a: Numbers, b: Numbers) -> Operation:
    return Operation(function, _joined(a, b))


def _comparison(function: Binary, a: Spec, b: Spec) -> Operation:
    return Operation(function, _joined(a, b).typed(torch.bool))


def _logical(function: Binary, a: Bools, b: Bools) -> Operation:
    return Operation(function, _joined(a, b))


def _bitwise(function: Binary, a: Indices, b: Indices) -> Operation:
    return Operation(function, _joined(a, b))


def _folded(function: Binary, *operands: Numbers) -> Operation:
    result = _joined(*operands)
    partial_results = max(len(operands) - 2, 0)
    work = 30 * len(operands) * result.extent
    return Operation(lambda *tensors: reduce(function, tensors), result, work, scratch=partial_results * result.nbytes)


_FAMILIES: dict[Callable[..., Operation], dict[str, Callable[..., Tensor]]] = {
    _unary: {"Abs": torch.abs, "Neg": torch.neg, "Sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign())},
    _binary: {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul},
    _comparison: {
        "Equal": torch.eq,
        "Greater": torch.gt,
        "GreaterOrEqual": torch.ge,
        "Less": torch.lt,
        "LessOrEqual": torch.le,
    },
    _logical: {"And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor},
    _bitwise: {"BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or, "BitwiseXor": torch.bitwise_xor},
    _folded: {"Sum": torch.add, "Max": torch.maximum, "Min": torch.minimum},
}
for _rule, _functions in _FAMILIES.items():
    for _name, _function in _functions.items():
        operator(_name)(partial(_rule, _function))


@operator("Mean")
def mean(*operands: Floats) -> Operation:
    total = _folded(torch.add, *operands)
    scratch = total.scratch + total.specs[0].nbytes
    return Operation(lambda *tensors: total.kernel(*tensors) / len(tensors), total.outputs, total.work, scratch)


def _divisor(b: Tensor) -> Tensor:
    """An integer divisor with -1 made 1: the least integer over -1 overflows, and the processor kills the process."""
    require(b.all(), "it divides an integer by zero", "out_of_range")
    return torch.where(b == -1, 1, b) if b.dtype.is_signed else b


@operator("Div")
def div(a: Numbers, b: Numbers) -> Operation:
    result = _joined(a, b)
    if result.dtype.is_floating_point:
        return Operation(torch.div, result)

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        quotient = torch.div(a, _divisor(b), rounding_mode="trunc")
        return torch.where(b == -1, -quotient, quotient) if b.dtype.is_signed else quotient

    return Operation(kernel, result, _SLOW_WORK * result.extent, scratch=3 * result.nbytes)


@operator("Mod")
def mod(a: Numbers, b: Numbers, *, fmod: Flag = 0) -> Operation:
    result = _joined(a, b)
    remainder = torch.fmod if fmod else torch.remainder

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return remainder(a, b if b.is_floating_point() else _divisor(b))

    return Operation(kernel, result, _SLOW_WORK * result.extent, scratch=b.nbytes)


@operator("Pow")
def power(base: Numbers, exponent: Numbers) -> Operation:
    result = base.shaped(broadcast(base.shape, exponent.shape))
    common = torch.promote_types(base.dtype, exponent.dtype) if base.dtype.is_floating_point else torch.float64
    if not (base.dtype.is_floating_point or exponent.dtype.is_floating_point):
        common = torch.int64
    return Operation(
        lambda base, exponent: torch.pow(base.to(common), exponent.to(common)).to(result.dtype),
        result,
        _SLOW_WORK * result.extent,
        scratch=0 if base.dtype == exponent.dtype == common else 3 * result.typed(common).nbytes,
    )


@operator("Clip")
def clip(x: Numbers, low: Numbers | None = None, high: Numbers | None = None) -> Operation:
    same_type(x, low, high)
    require(all(bound.size == 1 for bound in (low, high) if bound), "its bounds must be single numbers")

    def kernel(x: Tensor, *bounds: Tensor | None) -> Tensor:
        least, most = (None if bound is None else bound.reshape(()) for bound in bounds)
        return torch.clamp(x, least, most) if low or high else x

    return Operation(kernel, x)


@operator("Where")
def where(condition: Bools, a: Spec, b: Spec) -> Operation:
    return Operation(torch.where, Spec(broadcast(condition.shape, a.shape, b.shape), same_type(a, b)))


@operator("Not")
def logical_not(x: Bools) -> Operation:
    return Operation(torch.logical_not, x)


@operator("BitwiseNot")
def bitwise_not(x: Indices) -> Operation:
    return Operation(torch.bitwise_not, x)


@operator("IsNaN")
def is_nan(x: Floats) -> Operation:
    return Operation(torch.isnan, x.typed(torch.bool))


@operator("IsInf")
def is_inf(x: Floats, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Operation:
    return Operation(
        lambda x: (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive)),
        x.typed(torch.bool),
        scratch=3 * x.extent,
    )
