"""Functions of one float tensor that keep its shape."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lossd.networks.operators.registry import Flag, Floats, KnownNumber, Numbers, Operation, RunContext, operator
from lossd.networks.operators.spec import LANE_WORK, require, require_broadcast_to, same_type

_TRANSCENDENTAL_WORK = 60  # for each element


def _each(function: Callable[[Tensor], Tensor], x: Floats) -> Operation:
    return Operation(function, x, work=_TRANSCENDENTAL_WORK * x.extent)


_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "HardSwish": F.hardswish,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Mish": F.mish,
    "Reciprocal": torch.reciprocal,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    # Past 40, and not before, log(1 + e^x) equals x in float64.
    "Softplus": partial(F.softplus, threshold=40),
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}
for _name, _function in _PLAIN.items():
    operator(_name)(partial(_each, _function))


@operator("Relu")
def relu(x: Numbers) -> Operation:
    return Operation(torch.relu, x)


@operator("LeakyRelu")
def leaky_relu(x: Floats, *, alpha: float = 0.01) -> Operation:
    return Operation(lambda x: F.leaky_relu(x, alpha), x)


@operator("PRelu")
def prelu(x: Numbers, slope: Numbers) -> Operation:
    same_type(x, slope)
    require_broadcast_to(slope, x.shape, "slope")
    return Operation(lambda x, slope: torch.where(x > 0, x, x * slope), x, scratch=2 * x.nbytes)


@operator("ThresholdedRelu")
def thresholded_relu(x: Floats, *, alpha: float = 1.0) -> Operation:
    return Operation(lambda x: torch.where(x > alpha, x, 0), x, scratch=x.extent)


@operator("Elu")
def elu(x: Floats, *, alpha: float = 1.0) -> Operation:
    return _each(lambda x: F.elu(x, alpha), x)


@operator("Celu")
def celu(x: Floats, *, alpha: float = 1.0) -> Operation:
    require(alpha != 0, "its attribute alpha cannot be 0", "param")
    return _each(lambda x: F.celu(x, alpha), x)


@operator("Selu")
def selu(x: Floats, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Operation:
    return _each(lambda x: torch.ops.aten.elu(x, alpha, gamma), x)


@operator("Gelu")
def gelu(x: Floats, *, approximate: Literal["none", "tanh"] = "none") -> Operation:
    return _each(lambda x: F.gelu(x, approximate=approximate), x)


@operator("Swish")
def swish(x: Floats, *, alpha: float = 1.0) -> Operation:
    if alpha == 1:
        return _each(F.silu, x)
    return Operation(lambda x: x * torch.sigmoid(alpha * x), x, _TRANSCENDENTAL_WORK * x.extent, scratch=2 * x.nbytes)


@operator("HardSigmoid")
def hard_sigmoid(x: Floats, *, alpha: float = 0.2, beta: float = 0.5) -> Operation:
    return Operation(lambda x: F.hardtanh(alpha * x + beta, 0, 1), x, scratch=2 * x.nbytes)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """torch's own takes log(1 + odds) for the likeliest class, which loses all digits once the odds are small."""
    if not x.numel():
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    largest, top = wide.max(axis, keepdim=True)
    shifted = (wide - largest).scatter(axis, top, 0)
    odds = shifted.exp().scatter(axis, top, 0).sum(axis, keepdim=True).where(largest.isfinite(), math.nan)
    return (shifted - odds.log1p()).to(x.dtype)


def _softmax(
    function: Callable[[Tensor, int], Tensor], copies: int, x: Floats, *, axis: int = -1, flatten: Flag = 0
) -> Operation:
    """With `flatten`, the axes from `axis` on count as one, which is what these operators meant before opset 13."""
    axis = x.axis(axis)
    return Operation(
        lambda x: function(x.flatten(axis), axis).reshape(x.shape) if flatten else function(x, axis),
        x,
        (_TRANSCENDENTAL_WORK + 30 * copies) * x.extent + LANE_WORK * x.resized(axis, 1).extent,
        scratch=copies * x.extent * max(x.dtype.itemsize, 4),
    )


operator("Softmax")(partial(_softmax, torch.softmax, 0))
log_softmax = operator("LogSoftmax")(partial(_softmax, _log_softmax, 5))


@operator("Dropout", outputs=2)
def dropout(
    x: Floats,
    ratio: KnownNumber | None = None,
    training_mode: KnownNumber | None = None,
    *,
    seed: int = 0,  # unused: the seed of the request decides
    training: bool,
    output_count: int,
) -> Operation:
    outputs = [x, x.typed(torch.bool)][:output_count]
    rate = 0.5 if ratio is None else ratio
    require(0 <= rate <= 1, f"its ratio is {rate}, but must be from 0 to 1", "param")
    if not (training or training_mode) or rate == 0:
        if output_count == 1:
            return Operation(lambda x: x, x, view=True)
        return Operation(lambda x: (x, torch.ones_like(x, dtype=torch.bool)), outputs)

    def kernel(context: RunContext, x: Tensor) -> tuple[Tensor, ...]:
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate, generator=context.generator)
        return (x * kept * (1 / (1 - rate) if rate < 1 else 0), kept)[:output_count]

    work = _TRANSCENDENTAL_WORK * x.extent
    return Operation(kernel, outputs, work, scratch=x.nbytes + x.extent, takes_context=True, random=True)
