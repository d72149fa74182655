"""Running a `Call`, a block of rows at a time, so that float64 and autograd need little memory at any size."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, to_numpy, to_torch
from lossd.engine.backends import autograd
from lossd.engine.backends.fused.registry import KERNELS, Fused, Kernel
from lossd.engine.call import Call
from lossd.engine.non_finite import explain
from lossd.limits import checkpoint
from lossd.spec import InputWarning, Option
from lossd_client.errors import InvalidError
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import FLOATS, Array

FLOAT32_KERNEL_FROM = 1 << 17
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
    run = _Run(call, _kernel_for(call))
    if call.block_rows is None:
        run.add(None)
        return run.finish()
    if call.grad and call.dtype == np.float16 and call.loss.option(Option.REDUCTION, call.params) == "mean":
        # float16 has too little range to mend a gradient afterwards: it may have become 0 or infinite by then.
        run.known_weight = evaluate(replace(call, grad=(), grad_outputs={})).weight
    for name in call.grad:
        array = call.inputs[name]
        reusable = overwrite and array.flags.carray and array.dtype == call.dtype
        run.grads[name] = array if reusable else allocate(array.shape, call.dtype)
    for rows in call.blocks():
        checkpoint()
        run.add(rows)
    return run.finish()


def _kernel_for(call: Call) -> Kernel | None:
    kernel = KERNELS.get(call.loss.function)
    if kernel is None or call.device != CPU:
        return None
    name, first = next(iter(call.inputs.items()))
    ordinary = all(upstream.ndim == 0 and 1e-6 < abs(float(upstream)) < 1e6 for upstream in call.grad_outputs.values())
    return kernel if ordinary and first.ndim and first.size and call.grad in ((), (name,)) else None


@dataclass(slots=True)
class _Run:
    """Where `rows` is None, the block is the whole call."""

    call: Call
    kernel: Kernel | None
    grads: dict[str, Array] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    totals: list[float] = field(default_factory=list)
    shrunk_totals: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    sums: list[float] = field(default_factory=list)
    divisors: list[tuple[slice | None, float]] = field(default_factory=list)
    known_weight: float | None = None
    warning: InputWarning | None = None
    reduction: str = "none"
    empty_mean: float = math.nan
    coupled: bool = False

    def add(self, rows: slice | None) -> None:
        inputs = self.call.block(self.call.inputs, rows)
        if self.kernel and (fused := self.kernel(**self._for_kernel(inputs), **self.call.params)):
            self._add_fused(fused, rows)
        else:
            self._add_declared(inputs, rows)

    def finish(self) -> Evaluation:
        call, main = self.call, self.call.loss.outputs[0]
        total, weight = _add_up(self.totals), _add_up(self.weights)
        if self.reduction != "none":
            value = _add_up(self.sums) if self.reduction == "sum" else self._mean(total, weight)
            self.outputs = {main: _rounded(np.array(value), call), **self.outputs}
        if self.reduction == "mean":
            self._finish_mean(weight)
        if not self.warning and not _finite(self.outputs[main]):
            dtype = self.outputs[main].dtype
            fix = "scale the inputs down" if dtype == np.float64 else "ask for a wider dtype"
            self.warning = InputWarning("not_finite", f"{main} is too large for {dtype}; {fix}")
        autograd.check_upstream_shapes(call, self.outputs)
        return Evaluation(self.outputs, self.grads, total, weight, self.coupled, [self.warning] if self.warning else [])

    def _mean(self, total: float, weight: float) -> float:
        if not weight:
            return self.empty_mean
        if math.isinf(total) and self.call.loss.plain:  # the mean may be in range where the sum is not
            return _add_up(self.shrunk_totals) / weight * _HEADROOM
        return total / weight

    def _for_kernel(self, inputs: dict[str, Array]) -> dict[str, Array]:
        # float32 is for large calls alone, so that totals elsewhere do not depend on how the rows were split.
        call = self.call
        narrow = call.layout.elements >= FLOAT32_KERNEL_FROM and call.dtype.itemsize < 8 and not call.row_totals
        narrow = narrow and not any(each.dtype == np.float64 for each in inputs.values())
        dtype = np.float32 if narrow else np.float64
        return {name: np.asarray(each, dtype, "C") if each.dtype in FLOATS else each for name, each in inputs.items()}

    def _add_fused(self, fused: Fused, rows: slice | None) -> None:
        call = self.call
        self.reduction = call.params["reduction"]
        weight = fused.values.size if fused.kept is None else np.count_nonzero(fused.kept)
        self._count(fused.total, float(weight), fused.total)
        if self.reduction == "none":
            self._keep("loss", _rounded(fused.values, call), rows)
        if call.row_totals:
            self._keep_row_totals(fused.values, fused.kept, rows)
        for name in call.grad:
            if rows is None:
                self.grads[name] = allocate(call.inputs[name].shape, call.dtype)
            out = self.call.block(self.grads, rows)[name]
            fused.backward(float(call.grad_outputs.get("loss", 1)) / self._divisor(rows, fused.kept is None), out)
            if out.itemsize == 2 and not self.warning and not _finite(out):
                self.warning = explain(call, f"the gradient of {name}", None, None, read=False)

    def _add_declared(self, inputs: dict[str, Array], rows: slice | None) -> None:
        call, main = self.call, self.call.loss.outputs[0]
        terms, leaves = autograd.forward(call, inputs)
        self.reduction, self.empty_mean, self.coupled = terms.reduction, terms.empty_mean, terms.coupled
        summands = terms.mean_summands
        total = _sum(summands)
        weight = float(terms.values.numel()) if terms.weights is None else _sum(terms.weights)
        self._count(total, weight, total if terms.summands is None else _sum(terms.values))
        if math.isinf(total):
            self.shrunk_totals[-1] = _sum(summands / _HEADROOM)
        if not math.isfinite(total) and not self.warning:
            self.warning = explain(call, main, rows, to_numpy(terms.values))
        unreduced = {main: terms.values} if terms.reduction == "none" else {}
        for name, tensor in (unreduced | (terms.extras or {})).items():
            self._keep(name, _rounded(to_numpy(tensor), call), rows)
        if call.row_totals:
            weights = torch.ones_like(terms.values) if terms.weights is None else terms.weights
            self._keep_row_totals(to_numpy(summands), to_numpy(weights), rows)
        if leaves:
            divisor = self._divisor(rows, terms.weights is None)
            self._keep_grads(autograd.backward(call, terms, leaves, divisor, rows), rows)

    def _count(self, total: float, weight: float, plain_sum: float) -> None:
        self.totals.append(total)
        self.shrunk_totals.append(total / _HEADROOM)
        self.weights.append(weight)
        self.sums.append(plain_sum)

    def _divisor(self, rows: slice | None, unweighted: bool) -> float:
        """A mean's whole weight is not known yet. This block's, scaled up, usually equals it; the rest is mended."""
        if self.reduction != "mean":
            return 1.0
        if self.known_weight:
            return self.known_weight
        share = 1 if rows is None else self.call.layout.rows / (rows.stop - rows.start)
        divisor = (round(self.weights[-1] * share) if unweighted else self.weights[-1] * share) or 1.0
        self.divisors.append((rows, divisor))
        return divisor

    def _finish_mean(self, weight: float) -> None:
        if not weight:
            self.grads = {name: np.zeros_like(grad) for name, grad in self.grads.items()}
            message = f"the mean is over nothing (no rows, or all ignored or of weight 0), so it is {self.empty_mean}"
            self.warning = InputWarning("empty_mean", message)
            return
        for rows, divisor in self.divisors:
            if rows is not None and divisor != weight:
                for name, grad in self.grads.items():
                    self._rows_of(to_torch(grad), name, rows).mul_(divisor / weight)

    def _keep(self, name: str, part: Array, rows: slice | None) -> None:
        if rows is None:
            self.outputs[name] = part
            return
        if name not in self.outputs:
            self.outputs[name] = allocate((self.call.layout.rows, *part.shape[1:]), part.dtype)
        self.outputs[name][rows] = part

    def _keep_row_totals(self, summands: Array, weights: Array | None, rows: slice | None) -> None:
        if self.coupled:
            message = f"{self.call.loss.name} has no totals by row: on these inputs its rows interact"
            raise InvalidError(message, "row_totals", "coupled")
        count = self.call.layout.rows if rows is None else rows.stop - rows.start
        width = summands.size // max(count, 1)
        self._keep("row_sum", _by_row(summands, count), rows)
        self._keep("row_weight", np.full(count, float(width)) if weights is None else _by_row(weights, count), rows)

    def _keep_grads(self, grads: dict[str, Tensor], rows: slice | None) -> None:
        # All are looked at before any is stored, since storing may overwrite the input that a warning points to.
        for name, grad in grads.items():
            if not self.warning and not math.isfinite(float(grad.sum())) and not grad.isfinite().all():
                self.warning = explain(self.call, f"the gradient of {name}", rows, None)
        for name, grad in grads.items():
            if rows is None:
                self.grads[name] = to_numpy(grad.contiguous())
            else:
                self._rows_of(to_torch(self.grads[name]), name, rows).copy_(grad)

    def _rows_of(self, tensor: Tensor, name: str, rows: slice) -> Tensor:
        return tensor.narrow(self.call.layout.row_axes[name], rows.start, rows.stop - rows.start)


def _sum(tensor: Tensor) -> float:
    return (tensor.detach() if tensor.requires_grad else tensor).sum(dtype=torch.float64).item()


def _add_up(parts: list[float]) -> float:
    plain = sum(parts)
    return math.fsum(parts) if len(parts) > 2 and math.isfinite(plain) else plain


def _by_row(parts: Array, rows: int) -> Array:
    if parts.size == rows:
        return np.asarray(parts, np.float64).reshape(rows)
    return np.asarray(parts.reshape(rows, -1).sum(1, np.float64))


def _rounded(array: Array, call: Call) -> Array:
    return array.astype(call.output_dtype, copy=False)


def _finite(array: Array) -> bool:
    return bool(np.isfinite(array).all()) if array.ndim else math.isfinite(array)
