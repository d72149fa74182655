"""Running a `Call`, a block of rows at a time: on its compiled kernel if it has one, and otherwise on autograd."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy, to_torch
from lossd.engine.backends import autograd
from lossd.engine.backends.compiled import running
from lossd.engine.backends.compiled.kernel import Kernel
from lossd.engine.backends.compiled.library import LIBRARY
from lossd.engine.call import Call
from lossd.engine.inputs import check_domain
from lossd.engine.non_finite import explain
from lossd.limits import checkpoint
from lossd.spec import InputWarning, Terms
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import Array

_HEADROOM = 2.0**64  # finite terms, divided by this, have a finite sum


@dataclass(slots=True)
class Evaluation:
    outputs: dict[str, Array]
    grads: dict[str, Array]
    total: float
    weight: float
    coupled: bool
    warnings: list[InputWarning]


@np.errstate(all="ignore")  # what is not finite gets a warning of ours
def evaluate(call: Call, *, overwrite: bool = False) -> Evaluation:
    """With `overwrite`, nobody else holds the inputs, and a gradient may take its input's memory."""
    run, blocks = _Run(call), call.blocks()
    kernel = LIBRARY.kernel_for(call)
    if kernel and call.admit_autograd and kernel.scratch_bytes(call.layout.rows) > call.cost.memory - call.cost.reply:
        kernel = None
    if kernel or call.block_rows:
        run.allocate_grads(overwrite and call.block_rows is not None)
    if kernel:
        blocks = run.add_compiled(kernel, blocks)
    for name in call.unchecked if blocks else ():  # a kernel declines a block that has a value outside its domain
        check_domain(call.loss, call.roles[name], name, call.inputs[name])
    if blocks and call.admit_autograd:
        call.admit_autograd()
    for rows in blocks:
        checkpoint()
        run.add_by_autograd(rows)
    return run.finish()


class _Sums(NamedTuple):
    """Of one block's terms."""

    summands: float
    addends: float
    weights: float
    shrunk_summands: float  # over `_HEADROOM`


@dataclass(slots=True)
class _Run:
    """Where `rows` is None, the block is the whole call."""

    call: Call
    grads: dict[str, Array] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    sums: list[_Sums] = field(default_factory=list)
    # A mean's gradient is divided before all the blocks have been weighed, and mended if that was by the wrong number.
    divisors: list[tuple[slice | None, float]] = field(default_factory=list)
    expected_weight: float | None = None
    expected_mean: float | None = None
    warning: InputWarning | None = None
    reduction: str = "none"
    empty_mean: float = math.nan
    coupled: bool = False
    used_autograd: bool = False

    def allocate_grads(self, overwrite: bool) -> None:
        for name in self.call.grad:
            array, dtype = self.call.inputs[name], self.call.dtype
            reusable = overwrite and array.flags.carray and array.dtype == dtype and name not in self.call.unchecked
            self.grads[name] = array if reusable else allocate(array.shape, dtype)

    def add_compiled(self, kernel: Kernel, blocks: list[slice | None]) -> list[slice | None]:
        """Returns the blocks that the kernel declined."""
        if not (result := running.run(kernel, self.call, blocks, self.grads)):
            return blocks
        self.reduction, self.coupled, declined = kernel.reduction, kernel.coupled, []
        self.expected_weight, self.outputs, all_sums = result
        for rows, sums in zip(blocks, all_sums, strict=True):
            if sums:
                self.sums.append(_Sums(*sums, sums[0] / _HEADROOM))
                self.divisors.append((rows, result.weight))
            else:
                declined.append(rows)
        return declined

    def add_by_autograd(self, rows: slice | None) -> None:
        call, self.used_autograd = self.call, True
        terms, leaves = autograd.forward(call, call.block(call.inputs, rows))
        self.reduction, self.empty_mean, self.coupled = terms.reduction, terms.empty_mean, terms.coupled
        self.sums.append(sums := _sums_of(terms))
        if not math.isfinite(sums.summands) and not self.warning:
            self.warning = explain(call, call.loss.outputs[0], rows, to_numpy(terms.values))
        for name, tensor in autograd.unreduced(call.loss, terms).items():
            self._keep_output(name, to_numpy(tensor).astype(call.output_dtype, copy=False), rows)
        if call.row_totals:
            count = call.layout.rows if rows is None else rows.stop - rows.start
            for name, tensor in autograd.row_totals(call.loss, terms, count).items():
                self._keep_output(name, to_numpy(tensor), rows)
        if leaves:
            divisor = self._divisor(terms, sums, rows)
            grads = autograd.backward(call, _linearised(terms, self.expected_mean), leaves, divisor, rows)
            self._keep_grads(grads, rows)

    def finish(self) -> Evaluation:
        call, main = self.call, self.call.loss.outputs[0]
        sums = self.sums[0] if len(self.sums) == 1 else _Sums(*map(_add_up, zip(*self.sums, strict=True)))
        weight = sums.weights
        if self.reduction != "none":
            value = sums.addends if self.reduction == "sum" else self._finish_mean(sums, weight)
            self.outputs = {main: np.array(value, call.output_dtype), **self.outputs}
        # A kernel declines what is not finite, and a pass over a large output is worth sparing.
        if not self.warning and (self.used_autograd or self.reduction != "none") and not _finite(self.outputs[main]):
            dtype = self.outputs[main].dtype
            fix = "scale the inputs down" if dtype == np.float64 else "ask for a wider dtype"
            self.warning = InputWarning("not_finite", f"{main} is too large for {dtype}; {fix}")
        autograd.check_upstream_shapes(call, self.outputs)
        warnings = [self.warning] if self.warning else []
        return Evaluation(self.outputs, self.grads, sums.summands, weight, self.coupled, warnings)

    def _divisor(self, terms: Terms, sums: _Sums, rows: slice | None) -> float:
        if rows is None or self.reduction != "mean":
            return sums.weights or 1.0
        call, varying = self.call, terms.weights is not None and terms.weights.requires_grad
        # Neither of these can be mended: in float16 a gradient may have become 0 or infinite by then.
        if self.expected_weight is None and (varying or call.dtype == np.float16):
            whole = evaluate(replace(call, grad=(), grad_outputs={}))
            self.expected_weight = whole.weight
            self.expected_mean = whole.total / whole.weight if varying and whole.weight else None
        guess = sums.weights * call.layout.rows / (rows.stop - rows.start)
        divisor = self.expected_weight or (round(guess) if terms.weights is None else guess) or 1.0
        self.divisors.append((rows, divisor))
        return divisor

    def _finish_mean(self, sums: _Sums, weight: float) -> float:
        if not weight:
            self.grads = {name: np.zeros_like(grad) for name, grad in self.grads.items()}
            message = f"the mean is over nothing (no rows, or all ignored or of weight 0), so it is {self.empty_mean}"
            self.warning = InputWarning("empty_mean", message)
            return self.empty_mean
        for rows, divisor in self.divisors:
            for name in () if math.isclose(divisor, weight, rel_tol=1e-15) else self.grads:
                self._rows_of_grad(name, rows).mul_(divisor / weight)
        if math.isinf(sums.summands) and self.call.loss.plain:  # the mean may be in range where the sum is not
            return sums.shrunk_summands / weight * _HEADROOM
        return sums.summands / weight

    def _keep_output(self, name: str, part: Array, rows: slice | None) -> None:
        if rows is None:
            self.outputs[name] = part
            return
        if part.shape[:1] != (rows.stop - rows.start,):
            raise autograd.not_by_rows(self.call.loss, "params")
        if name not in self.outputs:
            self.outputs[name] = allocate((self.call.layout.rows, *part.shape[1:]), part.dtype)
        self.outputs[name][rows] = part

    def _keep_grads(self, grads: dict[str, Tensor], rows: slice | None) -> None:
        # All are looked at before any is stored, since storing may overwrite the input that a warning points to.
        for name, grad in grads.items():
            if not self.warning and not math.isfinite(float(grad.sum())) and not grad.isfinite().all():
                self.warning = explain(self.call, f"the gradient of {name}", rows, None)
        for name, grad in grads.items():
            if rows is None:
                self.grads[name] = to_numpy(grad.contiguous())
            else:
                self._rows_of_grad(name, rows).copy_(grad)

    def _rows_of_grad(self, name: str, rows: slice | None) -> Tensor:
        grad = to_torch(self.grads[name])
        return grad.narrow(self.call.layout.row_axes[name], rows.start, rows.stop - rows.start) if rows else grad


def _linearised(terms: Terms, mean: float | None) -> Terms:
    """Terms whose sum, over a constant weight, has the gradient of a mean whose weights are differentiated too."""
    if mean is None or terms.weights is None:
        return terms
    return replace(terms, summands=terms.mean_summands.sum() - mean * terms.weights.sum(), weights=None)


@torch.no_grad()
def _sums_of(terms: Terms) -> _Sums:
    summands = terms.mean_summands.sum(dtype=torch.float64).item()
    shrunk = (terms.mean_summands / _HEADROOM).sum().item() if math.isinf(summands) else summands / _HEADROOM
    addends = summands if terms.addends is terms.mean_summands else terms.addends.sum(dtype=torch.float64).item()
    return _Sums(summands, addends, terms.total_weight().item(), shrunk)


def _add_up(parts: Sequence[float]) -> float:
    plain = sum(parts)
    return math.fsum(parts) if math.isfinite(plain) else plain


def _finite(array: Array) -> bool:
    return bool(np.isfinite(array).all()) if array.ndim else math.isfinite(array)
