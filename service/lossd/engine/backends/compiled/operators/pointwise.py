"""Operators on single elements."""

import math
import operator
from collections.abc import Callable

import torch

from lossd.engine.backends.compiled import functions
from lossd.engine.backends.compiled.graph import Scalar, Type

_LARGEST = torch.finfo(torch.float64).max


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    for bound, apply in ((min, functions.at_least), (max, functions.at_most)):
        if bound is not None:
            x = apply(x, bound).unless(bound.is_nan())
    return x


def _nan_to_num(
    x: Scalar, nan: Scalar | None = None, posinf: Scalar | None = None, neginf: Scalar | None = None
) -> Scalar:
    mended = x.equals(math.inf).choose(_LARGEST if posinf is None else posinf, x)
    mended = x.equals(-math.inf).choose(-_LARGEST if neginf is None else neginf, mended)
    return x.is_nan().choose(0 if nan is None else nan, mended)


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    if exponent.op in ("literal", "argument"):
        return functions.power(x, exponent.detail)
    return functions.exp(functions.log(x) * exponent).unless(~((x > 0) & (abs(exponent) + x < math.inf)))


def _softplus(x: Scalar, beta: Scalar | int = 1, threshold: Scalar | int = 20) -> Scalar:
    return (x * beta > threshold).choose(x, functions.softplus(x * beta) / beta)


def _instruction(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.to(Type.FLOAT).apply(name)


# These take nodes, which have the type of the result where that is a float.
POINTWISE: dict[str, Callable[..., Scalar]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, y, z, value=1: y.apply("fma", z * value, x, at_least=Type.FLOAT),
    "pow": _power,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "round": _instruction("rint"),
    **{name: _instruction(name) for name in ("sqrt", "floor", "ceil", "trunc")},
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Scalar.equals,
    "ne": lambda x, y: ~x.equals(y),
    "isnan": Scalar.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": lambda x, y: x.to(Type.BOOL) & y.to(Type.BOOL),
    "logical_or": lambda x, y: x.to(Type.BOOL) | y.to(Type.BOOL),
    "logical_not": lambda x: ~x.to(Type.BOOL),
    "where": lambda condition, x, y: condition.choose(x, y),
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "copy": lambda x, source, non_blocking=None: source,
    "fill": lambda x, value: value,
    "zero": lambda x: x.graph.literal(0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "relu": lambda x: functions.at_least(x, 0),
    "nan_to_num": _nan_to_num,
    "copysign": lambda x, y: x.apply("copysign", y),
    "sign": functions.sign,
    "sgn": functions.sign,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "exp": functions.exp,
    "exp2": functions.exp2,
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "log2": lambda x: functions.log(x) / math.log(2),
    "log10": lambda x: functions.log(x) / math.log(10),
    "sigmoid": functions.sigmoid,
    "softplus": _softplus,
    "logaddexp": functions.logaddexp,
    "tanh": functions.tanh,
    "sinh": functions.sinh,
    "cosh": functions.cosh,
    "atanh": functions.atanh,
    "atan": lambda x: functions.atan2(x, x.graph.literal(1.0)),
    "atan2": functions.atan2,
}
