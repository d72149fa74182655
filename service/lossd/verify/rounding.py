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
_FEW_TERMS, _MOST_PAIRS, _LARGEST_COUNT = 64, 1 << 20, 1 << 24
_ONE, _PER_HASH = torch.ones((), dtype=torch.float64), 2.0**-63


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
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.error, self.random = dtype, roundings * roundoff, random.Random(seed)
        # Sums of 16-bit numbers are to be kept in float32, or made pairwise.
        self.sum_roundoff = min(roundoff, 2.0**-24) if roundings else 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def perturbed(self, values: Tensor) -> Tensor:
        return values * torch.add(_ONE, self._hashes(values), alpha=self.error * _PER_HASH).to(values.dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, exact = _described(func)
        if name in _STEPS and args[0].numel() and args[0].ndim:
            with self:
                return _STEPS[name](*args, **(kwargs or {}))
        results = func(*args, **(kwargs or {}))
        if exact:
            return results
        result = results[0] if isinstance(results, tuple | list) and results else results
        computed = any(isinstance(each, Tensor) for each in args)
        if computed and isinstance(result, Tensor) and result.is_floating_point() and result.numel():
            self._round(name, result, args, func)
        return results

    def _round(self, name: str, result: Tensor, args: Sequence[Any], func: Any) -> None:
        if name in ("mul", "div"):  # a sound implementation leaves out what has a weight of 0
            result.nan_to_num_(0, math.inf, -math.inf)
        # Counts are exact, and a formula may use one as an index or an exponent.
        if not self.error or all(_is_whole(each) for each in (result, *args) if isinstance(each, Tensor)):
            return
        noise = self._hashes(result)
        further = [*self._further_errors(name, result, args, func)]
        result.mul_(torch.add(_ONE, noise, alpha=self.error * _PER_HASH))
        for bound in further:
            result.add_(noise * bound.nan_to_num(0, 0, 0), alpha=_PER_HASH)
        if name == "sigmoid":
            result.clamp_(0, 1)

    def _further_errors(self, name: str, result: Tensor, args: Sequence[Any], func: Any) -> Iterator[Tensor]:
        """Those that are not in proportion to the result."""
        first = args[0]
        if self.dtype == np.float16:
            yield result.abs().clamp_(max=format_of(self.dtype).negligible / 4)
        if name in _NEAR_ONE or name in _LOG_SIGMOIDS:
            yield self.error * _ONE
        if name in _LOG_SIGMOIDS and first.shape == result.shape:  # as x - softplus(x), it is rounded at the size of x
            yield torch.minimum(2 * result.abs(), self.error * first.abs())
        if name in _LOG_SIGMOID_SLOPES:  # as 1 - sigmoid(x)
            yield self.error * first.abs()
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return
        terms = args[-2].shape[-1] if name in _PRODUCTS else first.numel() // result.numel()
        if terms > 1:  # in any order
            yield 2 * self.sum_roundoff * math.sqrt(terms) * result.abs()
        if terms > 1 and (name in _SUMS or name in _PRODUCTS):
            yield 2 * self.sum_roundoff * func(*(each.abs() if isinstance(each, Tensor) else each for each in args))
        if terms > _FEW_TERMS and name in _SUMS and self.dtype.itemsize > 2:
            drift = self._drift(first, args[1] if len(args) > 1 else None).reshape(result.shape)
            yield 2 * drift / (terms if name == "mean" else 1)

    def _drift(self, terms: Tensor, axes: Sequence[int] | None) -> Tensor:
        """The error of a plain loop, which drops small terms and so can drift further than chance would take it."""
        axes = list(axes or range(terms.ndim))
        # Equal terms drift by how their last digits fall, which any factor changes.
        factor = self.random.uniform(0.5, 1)
        rows = factor * terms.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        with np.errstate(all="ignore"):
            running = np.cumsum(to_numpy(rows).astype(self.dtype), axis=-1)[..., -1]
        return (torch.as_tensor(running, device=rows.device) - rows.sum(-1)).abs() / factor

    def _hashes(self, values: Tensor) -> Tensor:
        """Uniform over the 64-bit integers."""
        return values.double().view(torch.int64) * (self.random.getrandbits(63) | 1)


def _is_whole(values: Tensor) -> bool:
    if not values.is_floating_point() or not values.numel():
        return True
    first = float(values[(0,) * values.ndim].item())
    return first.is_integer() and not values.frac().any() and bool(values.abs().max() <= _LARGEST_COUNT)


@cache
def _described(func: Any) -> tuple[str, bool]:
    """An operation's name, and whether it is free of rounding."""
    name = func.overloadpacket.__name__.removesuffix("_")
    return name, func.is_view or name in _EXACT


@closed_form
def _log_sigmoid(x: Tensor) -> ClosedForm:
    """People write the slope in either way, and each loses digits on its own side."""
    return functional.logsigmoid(x), lambda: ((-x).sigmoid() + 1 - x.sigmoid()) / 2


@closed_form
def _logistic_loss(logits: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> ClosedForm:
    """The slope is usually a difference, such as `sigmoid(x) - target`, which cancels where the model is right."""
    scale = 1 if pos_weight is None else pos_weight
    positive, log_yes, log_no = scale * target, functional.logsigmoid(logits), functional.logsigmoid(-logits)
    return (
        -(positive * log_yes + (1 - target) * log_no),
        lambda: (positive + 1 - target) * (logits.sigmoid() + 1 - (-logits).sigmoid()) / 2 - positive,
        lambda: log_no - scale * log_yes,
    )


def _multilabel_hinge(scores: Tensor, ids: Tensor, listed: Tensor, is_true: Tensor) -> Tensor:
    """Pair by pair, as kernels have it, if the pairs fit in memory."""
    few = scores.numel() * int(listed.sum(-1).max() if listed.numel() else 0) <= _MOST_PAIRS
    hinge = margins.multilabel_hinge
    return (hinge.textbook_form if few else hinge.stable_form)(scores, ids, listed, is_true)


# In place of the textbook forms that overflow, take the logarithm of what has cancelled, or need far more memory.
_SOUND_FORMS: dict[Primitive[..., Any], Callable[..., Any]] = {
    softmax.logsumexp: lambda logits, dim=-1: logits.logsumexp(dim, keepdim=True),
    elementary.softplus: lambda x: -_log_sigmoid(-x),
    elementary.log_cosh: lambda x: x - _log_sigmoid(2 * x) - math.log(2),
    binary.logistic_loss: _logistic_loss,
    margins.multilabel_hinge: _multilabel_hinge,
}


def sound_forms() -> AbstractContextManager[None]:
    """Within this, a loss runs as a careful kernel would have it: the textbook formula, with the usual precautions."""
    return substituting(lambda each: _SOUND_FORMS.get(each, each.textbook_form))
