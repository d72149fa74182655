"""Running a formula in float64 as if each operation rounded its result to a narrower type (Monte Carlo arithmetic)."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lossd.devices import TORCH_DTYPES, to_numpy
from lossd.numerics import binary, elementary, margins, softmax
from lossd.numerics.calculus import ClosedForm, closed_form
from lossd.numerics.primitives import Primitive, substituting


class Format(NamedTuple):
    roundoff: float
    largest: float
    negligible: float  # what underflow may cost


@cache
def format_of(dtype: np.dtype[Any]) -> Format:
    info = torch.finfo(TORCH_DTYPES[dtype])
    # Hardware often flushes subnormal numbers to 0, except in float16, which cannot spare them.
    negligible = 4 * info.smallest_normal * (info.eps if dtype == np.float16 else 1)
    return Format(info.eps / 2, info.max, negligible)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Torch's operations, by how they round. Any other gets an error in proportion to its result.
_EXACT = _names(
    """
    _to_copy _unsafe_view abs amax amin aminmax cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy copysign
    cummax cummin diagonal_backward embedding empty_like fill flip floor fmax fmin full_like gather hardtanh index
    index_fill index_put _index_put_impl index_select lift_fresh masked_fill masked_scatter masked_select max maximum
    median min minimum nan_to_num neg new_empty new_empty_strided new_full new_ones new_zeros ones_like put relu repeat
    roll round scatter select_backward sgn sign slice_backward sort squeeze stack take threshold_backward topk tril triu
    trunc unsqueeze where zero zeros_like
    """
)
_SUMS = _names("sum mean nansum")
_PRODUCTS = _names("mm bmm addmm baddbmm mv dot")
# People write these with a sum such as 1 + x, which leaves an absolute error however small the result is.
_NEAR_ONE = _names("log1p expm1 logaddexp binary_cross_entropy")
_LOG_SIGMOIDS = _names("log_sigmoid_forward softplus binary_cross_entropy_with_logits soft_margin_loss")
_LOG_SIGMOID_SLOPES = _names("log_sigmoid_backward softplus_backward soft_margin_loss_backward")
_FEW_TERMS = 64


def _logsumexp(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    axes = [dim] if isinstance(dim, int) else list(dim)
    largest = x.amax(axes, keepdim=True).nan_to_num(0, 0, 0)
    result = largest + (x - largest).exp().sum(axes, keepdim=True).log()
    return result if keepdim else result.squeeze(axes)


# Fused operations whose inner steps round in ways that matter.
_STEPS: dict[str, Callable[..., Tensor]] = {
    "logsumexp": _logsumexp,
    "_log_softmax": lambda x, dim, _: x - _logsumexp(x, dim, True),
    "_softmax": lambda x, dim, _: (x - _logsumexp(x, dim, True)).exp().clamp(max=1),
    "_log_softmax_backward_data": lambda up, logs, dim, _: up - logs.exp() * up.sum(dim, keepdim=True),
    "_softmax_backward_data": lambda up, p, dim, _: p * up - p * (p * up).sum(dim, keepdim=True),
}


class RandomRounding(TorchDispatchMode):
    """Within this, each operation of the forward and backward passes is off by up to `roundings` roundings.

    The error is a hash of the result, so that equal numbers round alike and their errors add up, as real ones do.
    """

    def __init__(self, dtype: np.dtype[Any], roundoff: float, roundings: float, seed: int) -> None:
        super().__init__()
        self.dtype, self.error, self.random = dtype, roundings * roundoff, random.Random(seed)
        # Sums of 16-bit numbers are to be kept in float32, or made pairwise.
        self.sum_roundoff = min(roundoff, 2.0**-24) if roundings else 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def perturbed(self, values: Tensor) -> Tensor:
        return torch.addcmul(values, self._noise(values), values.nan_to_num(0, 0, 0), value=self.error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in _STEPS and args[0].numel() and args[0].ndim:
            with self:
                return _STEPS[name](*args, **(kwargs or {}))
        results = func(*args, **(kwargs or {}))
        result = results[0] if isinstance(results, tuple | list) and results else results
        computed = not func.is_view and name not in _EXACT and any(isinstance(each, Tensor) for each in args)
        if computed and isinstance(result, Tensor) and result.is_floating_point() and result.numel():
            self._round(name, result, args, func)
        return results

    def _round(self, name: str, result: Tensor, args: Sequence[Any], func: Any) -> None:
        if name in ("mul", "div"):  # a sound implementation leaves out what has a weight of 0
            result.nan_to_num_(0, math.inf, -math.inf)
        if not self.error:
            return
        size = result.abs().nan_to_num_(0, 0, 0)
        bound = size * self.error
        for extra in self._further_errors(name, size, args, func):
            bound += extra.nan_to_num(0, 0, 0) if isinstance(extra, Tensor) else extra
        result.addcmul_(self._noise(result), bound)
        if name == "sigmoid":
            result.clamp_(0, 1)

    def _further_errors(self, name: str, size: Tensor, args: Sequence[Any], func: Any) -> Iterator[Tensor | float]:
        first = args[0]
        if self.dtype == np.float16:
            yield size.clamp(max=format_of(self.dtype).negligible / 4)
        if name in _NEAR_ONE or name in _LOG_SIGMOIDS:
            yield self.error
        if name in _LOG_SIGMOIDS and first.shape == size.shape:  # as x - softplus(x), it is rounded at the size of x
            yield torch.minimum(2 * size, self.error * first.abs())
        if name in _LOG_SIGMOID_SLOPES:  # as 1 - sigmoid(x)
            yield self.error * first.abs()
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return
        terms = args[-2].shape[-1] if name in _PRODUCTS else first.numel() // size.numel()
        if terms > 1:  # in any order
            yield 2 * self.sum_roundoff * math.sqrt(terms) * size
        if terms > 1 and (name in _SUMS or name in _PRODUCTS):
            yield 2 * self.sum_roundoff * func(*(each.abs() if isinstance(each, Tensor) else each for each in args))
        if terms > _FEW_TERMS and name in _SUMS and self.dtype.itemsize > 2:
            drift = self._drift(first, args[1] if len(args) > 1 else None).reshape(size.shape)
            yield 2 * drift / (terms if name == "mean" else 1)

    def _drift(self, terms: Tensor, axes: Sequence[int] | None) -> Tensor:
        """The error of a plain loop, which drops small terms and so can drift further than chance would take it."""
        axes = list(axes or range(terms.ndim))
        rows = terms.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        with np.errstate(all="ignore"):
            running = np.cumsum(to_numpy(rows).astype(self.dtype), axis=-1)[..., -1]
        return (torch.as_tensor(running, device=rows.device) - rows.sum(-1)).abs()

    def _noise(self, values: Tensor) -> Tensor:
        """Uniform from -1 to 1."""
        hashed = values.double().view(torch.int64) * (self.random.getrandbits(63) | 1)
        return hashed.to(values.dtype).mul_(2.0**-63)


@closed_form
def _log_sigmoid(x: Tensor) -> ClosedForm:
    """People write the slope in either way, and each loses digits on its own side."""
    return functional.logsigmoid(x), lambda: ((-x).sigmoid() + 1 - x.sigmoid()) / 2


def _logistic_loss(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    positive = target if pos_weight is None else pos_weight * target
    return -(positive * _log_sigmoid(logits) + (1 - target) * _log_sigmoid(-logits))


# In place of the textbook forms that overflow, take the logarithm of what has cancelled, or need far more memory.
_SOUND_FORMS: dict[Primitive[..., Any], Callable[..., Any]] = {
    softmax.logsumexp: lambda logits, dim=-1: logits.logsumexp(dim, keepdim=True),
    elementary.softplus: lambda x: -_log_sigmoid(-x),
    elementary.log_cosh: lambda x: x - _log_sigmoid(2 * x) - math.log(2),
    binary.logistic_loss: _logistic_loss,
    margins.multilabel_hinge: margins.multilabel_hinge.stable_form,
}


def sound_forms() -> AbstractContextManager[None]:
    """Within this, a loss runs as a careful kernel would have it: the textbook formula, with the usual precautions."""
    return substituting(lambda each: _SOUND_FORMS.get(each, each.textbook_form))
