"""A declared loss on one block of rows: its terms, and their derivatives through autograd."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES, to_torch
from lossd.engine.call import Call
from lossd.limits import has_deadline
from lossd.numerics.backward import gradients
from lossd.numerics.calculus import NoSecondDerivativeError
from lossd.numerics.checkpoints import checkpoint_each_operation
from lossd.numerics.hessian import hessian_diagonal
from lossd.spec import Content, Terms
from lossd.spec.declaration import Loss
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array

ROW_TOTALS = ("row_sum", "row_weight")
_LONG_BLOCK_WORK = 2e9  # a tenth of a second


def forward(call: Call, arrays: dict[str, Array]) -> tuple[Terms, dict[str, Tensor]]:
    """The terms, and the tensors to differentiate them by."""
    inputs = _tensors(call, arrays)
    leaves = {name: inputs[name].requires_grad_() for name in call.grad}
    with torch.set_grad_enabled(bool(leaves)), _checkpoints(call):
        return call.loss.terms(inputs, call.params), leaves


def backward(
    call: Call, terms: Terms, leaves: dict[str, Tensor], divisor: float, rows: slice | None
) -> dict[str, Tensor]:
    """`divisor` is what a mean divides by."""
    with torch.enable_grad():
        outputs = seeds(call.loss, terms, divisor, _upstreams(call, terms, rows))
    return {name: grad.to(TORCH_DTYPES[call.dtype]) for name, grad in gradients(outputs, leaves).items()}


def hessian(call: Call, arrays: dict[str, Array], name: str, divisor: float, rows: slice | None) -> Tensor:
    inputs = _tensors(call, arrays)

    def outputs(leaf: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        with _checkpoints(call):
            terms = call.loss.terms(inputs | {name: leaf}, call.params)
        return seeds(call.loss, terms, divisor, _upstreams(call, terms, rows))

    logits = call.roles[name].content is Content.LOGITS
    try:
        return hessian_diagonal(outputs, inputs[name], call.layout.class_axes.get(name) if logits else None)
    except NoSecondDerivativeError as error:
        raise InvalidError(f"{call.loss.name} has no hessian by {name}: {error}", "hessian", "hessian") from None


def unreduced(loss: Loss, terms: Terms) -> dict[str, Tensor]:
    """The outputs that have rows."""
    return ({loss.outputs[0]: terms.values} if terms.reduction == "none" else {}) | (terms.extras or {})


def row_totals(loss: Loss, terms: Terms, rows: int) -> dict[str, Tensor]:
    if terms.coupled:
        message = f"{loss.name} has no totals by row: on these inputs its rows interact"
        raise InvalidError(message, "row_totals", "coupled")
    parts = terms.mean_summands, torch.ones_like(terms.values) if terms.weights is None else terms.weights
    if loss.plain and rows != 1 and any(part.shape[:1] != (rows,) for part in parts):
        raise not_by_rows(loss, "row_totals")
    by_row = (part.reshape(rows, part.numel() // max(rows, 1)).sum(1, dtype=torch.float64) for part in parts)
    return dict(zip(ROW_TOTALS, by_row, strict=True))


def not_by_rows(loss: Loss, field: str) -> InvalidError:
    message = f"the terms of {loss.name} lack the rows as their first axis; it should weigh by a mask, not index by it"
    return InvalidError(message, field, "coupled")


def seeds(
    loss: Loss, terms: Terms, divisor: float | Tensor, upstreams: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor | None]]:
    """The outputs to differentiate, each with its upstream gradient."""
    # A few frameworks divide by weights that depend on the targets.
    main = terms.reduced(None if terms.weights is not None and terms.weights.requires_grad else divisor)
    outputs = {loss.outputs[0]: main, **(terms.extras or {})}
    if any(upstream.shape != outputs[name].shape for name, upstream in upstreams.items()):
        raise ValueError("an upstream gradient must have its output's shape")
    return [(outputs[name], upstream.to(outputs[name].dtype)) for name, upstream in upstreams.items()] or [(main, None)]


def check_upstream_shapes(call: Call, outputs: Mapping[str, Array]) -> None:
    for name, upstream in call.grad_outputs.items():
        _check_shape(name, upstream, outputs[name].shape)


def _checkpoints(call: Call) -> AbstractContextManager[None]:
    work = call.cost.work * (call.block_rows / call.layout.rows if call.block_rows else 1)
    return checkpoint_each_operation() if work > _LONG_BLOCK_WORK and has_deadline() else nullcontext()


def _tensors(call: Call, arrays: dict[str, Array]) -> dict[str, Tensor]:
    tensors = {name: to_torch(array, call.device) for name, array in arrays.items()}
    if not call.loss.widened:
        return tensors
    return {name: each.double() if each.is_floating_point() else each for name, each in tensors.items()}


def _upstreams(call: Call, terms: Terms, rows: slice | None) -> dict[str, Tensor]:
    outputs, upstreams = unreduced(call.loss, terms), {}
    for name, upstream in call.grad_outputs.items():
        shape = tuple(outputs[name].shape) if name in outputs else ()
        in_part = rows is not None and shape
        _check_shape(name, upstream, (call.layout.rows, *shape[1:]) if in_part else shape)
        upstreams[name] = to_torch(upstream[rows] if in_part else upstream, call.device)
    return upstreams


def _check_shape(name: str, upstream: Array, shape: tuple[int, ...]) -> None:
    if upstream.shape != shape:
        message = f"grad_outputs.{name} has shape {list(upstream.shape)}, but {name} has shape {list(shape)}"
        raise InvalidError(message, f"grad_outputs.{name}", "shape")
