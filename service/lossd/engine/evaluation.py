"""Running a `Call`, a block of rows at a time, so that float64 and autograd need little memory at any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lossd.devices import CPU, to_numpy, to_torch
from lossd.engine.call import Call
from lossd.engine.non_finite import explain
from lossd.limits import checkpoint
from lossd.losses.suspicions import Notice
from lossd.losses.terms import Fused, Terms
from lossd_client.errors import InvalidError
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import DTYPES, Array


@dataclass(slots=True)
class Evaluation:
    outputs: dict[str, Array]
    grads: dict[str, Array]
    total: float
    weight: float
    warnings: list[Notice]


def evaluate(call: Call, *, overwrite: bool = False) -> Evaluation:
    """With `overwrite`, nobody else holds the inputs, and a gradient may take its input's memory."""
    run = _Run(call, {name: to_torch(array, call.device) for name, array in call.inputs.items()})
    if call.grad:
        run.grads = {name: _gradient_buffer(call, name, run.inputs[name], overwrite) for name in call.grad}
    if call.block_rows is None:
        run.add(None)
    else:
        for rows in _blocks(call.layout.rows, call.block_rows):
            checkpoint()
            run.add(rows)
    return run.finish()


def terms(call: Call, inputs: dict[str, Tensor]) -> Terms:
    """The declared function on these tensors, which are widened if it expects that."""
    if call.loss.widened:
        inputs = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    result = call.loss.function(**inputs, **call.params)
    return result if isinstance(result, Terms) else Terms(result)


@dataclass(slots=True)
class _Run:
    call: Call
    inputs: dict[str, Tensor]
    grads: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    totals: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    sums: list[float] = field(default_factory=list)
    divisors: list[tuple[slice | None, float]] = field(default_factory=list)
    warning: Notice | None = None
    reduction: str = "none"
    empty_mean: float = math.nan

    def add(self, rows: slice | None) -> None:
        call = self.call
        inputs = self._block(self.inputs, rows)
        fused = self._try_kernel(inputs)
        if fused:
            result = fused.terms
        else:
            inputs |= {name: inputs[name].detach().requires_grad_() for name in call.grad}
            with torch.set_grad_enabled(bool(call.grad)):
                result = terms(call, inputs)
        self.reduction, self.empty_mean = result.reduction, result.empty_mean

        total = _sum(result.values if result.summands is None else result.summands)
        weight = float(result.values.numel()) if result.weights is None else _sum(result.weights)
        self.totals.append(total)
        self.weights.append(weight)
        self.sums.append(total if result.summands is None else _sum(result.values))
        if not math.isfinite(total) and not self.warning:
            self.warning = explain(call, call.loss.outputs[0], rows, to_numpy(result.values))
        self._keep_outputs(result, rows)
        if call.grad:
            self._backward(result, fused, inputs, rows)

    def finish(self) -> Evaluation:
        call, main = self.call, self.call.loss.outputs[0]
        total, weight = _add_up(self.totals), _add_up(self.weights)
        if self.reduction != "none":
            value = _add_up(self.sums) if self.reduction == "sum" else total / weight if weight else self.empty_mean
            self.outputs = {main: _rounded(np.array(value), call), **self.outputs}
        if self.reduction == "mean":
            for rows, divisor in self.divisors:
                if divisor != weight or not weight:
                    for grad in self._block(self.grads, rows).values():
                        grad.mul_(divisor / weight) if weight else grad.zero_()
            if not weight:
                message = (
                    f"the mean is over nothing (no rows, or all ignored or of weight 0), so it is {self.empty_mean}"
                )
                self.warning = Notice("empty_mean", message)
        if not self.warning and not _finite(self.outputs[main]):
            self.warning = Notice(
                "not_finite", f"{main} is too large for {self.outputs[main].dtype}; ask for a wider dtype"
            )
        _check_upstream_shapes(call, self.outputs)
        grads = {name: to_numpy(grad) for name, grad in self.grads.items()}
        return Evaluation(self.outputs, grads, total, weight, [self.warning] if self.warning else [])

    def _try_kernel(self, inputs: dict[str, Tensor]) -> Fused | None:
        call = self.call
        if call.loss.kernel is None or call.grad not in ((), (next(iter(inputs)),)):
            return None
        if any(upstream.ndim for upstream in call.grad_outputs.values()):
            return None
        return call.loss.kernel(**inputs, **call.params)

    def _block(self, tensors: dict[str, Tensor], rows: slice | None) -> dict[str, Tensor]:
        if rows is None:
            return dict(tensors)
        axes, count = self.call.layout.row_axes, rows.stop - rows.start
        return {
            name: tensor.narrow(axes[name], rows.start, count) if name in axes else tensor
            for name, tensor in tensors.items()
        }

    def _keep_outputs(self, result: Terms, rows: slice | None) -> None:
        call = self.call
        unreduced = {call.loss.outputs[0]: result.values} if result.reduction == "none" else {}
        for name, tensor in (unreduced | (result.extras or {})).items():
            self._keep(name, _rounded(to_numpy(tensor), call), rows)
        if call.row_totals:
            count = call.layout.rows if rows is None else rows.stop - rows.start
            weights = torch.ones_like(result.values) if result.weights is None else result.weights
            self._keep("row_sum", _by_row(result.values if result.summands is None else result.summands, count), rows)
            self._keep("row_weight", _by_row(weights, count), rows)

    def _keep(self, name: str, part: Array, rows: slice | None) -> None:
        if rows is None:
            self.outputs[name] = part
            return
        if name not in self.outputs:
            self.outputs[name] = allocate((self.call.layout.rows, *part.shape[1:]), part.dtype)
        self.outputs[name][rows] = part

    def _backward(self, result: Terms, fused: Fused | None, inputs: dict[str, Tensor], rows: slice | None) -> None:
        call, main = self.call, self.call.loss.outputs[0]
        divisor = 1.0
        if result.reduction == "mean":
            # The whole weight is not known yet. This block's, scaled up, usually equals it; `finish` corrects the rest.
            share = 1 if rows is None else call.layout.rows / (rows.stop - rows.start)
            divisor = self.weights[-1] * share or 1.0
            if result.weights is None and rows is not None:
                divisor = round(divisor)
            self.divisors.append((rows, divisor))
        out = self._block(self.grads, rows)
        if fused:
            fused.backward(float(call.grad_outputs.get(main, 1.0)) / divisor, out[call.grad[0]])
            grads = out
        else:
            with torch.enable_grad():
                grads = _differentiate(call, _final_outputs(call, result, divisor), inputs, rows)
        for name, grad in grads.items():
            if not self.warning and not math.isfinite(float(grad.sum())) and not grad.isfinite().all():
                self.warning = explain(call, f"the gradient of {name}", None if fused else rows, None, read=not fused)
        if not fused:
            for name, grad in grads.items():
                out[name].copy_(grad)


def _final_outputs(call: Call, result: Terms, divisor: float) -> dict[str, Tensor]:
    main = result.values
    if result.reduction == "sum":
        main = main.sum()
    elif result.reduction == "mean":
        # A few frameworks divide by weights that depend on the targets.
        moving = result.weights is not None and result.weights.requires_grad
        total = (main if result.summands is None else result.summands).sum(dtype=torch.float64)
        main = total / (result.weights.sum() if moving and result.weights is not None else divisor)
    return {call.loss.outputs[0]: main, **(result.extras or {})}


def _differentiate(
    call: Call, outputs: dict[str, Tensor], inputs: dict[str, Tensor], rows: slice | None
) -> dict[str, Tensor]:
    main = call.loss.outputs[0]
    if rows is None:
        _check_upstream_shapes(call, outputs)
    pairs = []
    for name, output in outputs.items():
        if name in call.grad_outputs:
            upstream = call.grad_outputs[name]
            if rows is not None:
                _check_upstream_shape(name, upstream, (call.layout.rows, *output.shape[1:]) if output.ndim else ())
                upstream = upstream[rows] if upstream.ndim else upstream
            pairs.append((output, to_torch(upstream, call.device).to(output.dtype)))
        elif name == main and not call.grad_outputs:
            pairs.append((output, output.new_ones(()).expand(output.shape)))
    leaves = {name: inputs[name] for name in call.grad}
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    roots, upstreams = zip(*pairs, strict=True)
    grads = torch.autograd.grad(roots, list(leaves.values()), upstreams, materialize_grads=True)
    return dict(zip(leaves, grads, strict=True))


def _check_upstream_shapes(call: Call, outputs: dict[str, Tensor] | dict[str, Array]) -> None:
    for name, upstream in call.grad_outputs.items():
        _check_upstream_shape(name, upstream, tuple(outputs[name].shape))


def _check_upstream_shape(name: str, upstream: Array, shape: tuple[int, ...]) -> None:
    if upstream.shape != shape:
        message = f"grad_outputs.{name} has shape {list(upstream.shape)}, but {name} has shape {list(shape)}"
        raise InvalidError(message, f"grad_outputs.{name}", "shape")


def _gradient_buffer(call: Call, name: str, tensor: Tensor, overwrite: bool) -> Tensor:
    array = call.inputs[name]
    if call.device != CPU or (overwrite and call.block_rows and array.flags.writeable):
        return tensor if call.block_rows else torch.empty_like(tensor)
    return to_torch(allocate(array.shape, array.dtype))


def _blocks(rows: int, most: int) -> Iterator[slice]:
    return (slice(start, min(start + most, rows)) for start in range(0, rows, most))


def _sum(tensor: Tensor) -> float:
    return (tensor.detach() if tensor.requires_grad else tensor).sum(dtype=torch.float64).item()


def _add_up(parts: list[float]) -> float:
    plain = sum(parts)
    return math.fsum(parts) if len(parts) > 2 and math.isfinite(plain) else plain


def _by_row(tensor: Tensor, rows: int) -> Array:
    return to_numpy(tensor.detach().reshape(rows, tensor.numel() // max(rows, 1)).sum(1, dtype=torch.float64))


def _rounded(array: Array, call: Call) -> Array:
    dtype = DTYPES.get(call.params.get("dtype") or "", call.dtype)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def _finite(array: Array) -> bool:
    return bool(np.isfinite(array).all()) if array.ndim else math.isfinite(array)
