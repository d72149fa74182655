"""A declared loss on one block of rows: its terms, and their derivatives through autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES, to_torch
from lossd.engine.call import Call
from lossd.numerics.backward import gradients
from lossd.numerics.calculus import NoSecondDerivativeError
from lossd.numerics.hessian import hessian_diagonal
from lossd.spec import Content, Terms
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array


def forward(call: Call, arrays: dict[str, Array]) -> tuple[Terms, dict[str, Tensor]]:
    """The terms, and the tensors to differentiate them by."""
    inputs = _tensors(call, arrays)
    leaves = {name: inputs[name].requires_grad_() for name in call.grad}
    with torch.set_grad_enabled(bool(leaves)):
        return call.loss.terms(inputs, call.params), leaves


def backward(
    call: Call, terms: Terms, leaves: dict[str, Tensor], divisor: float, rows: slice | None
) -> dict[str, Tensor]:
    """`divisor` is what a mean divides by."""
    with torch.enable_grad():
        outputs = _with_upstreams(call, terms, divisor, rows)
    return {name: grad.to(TORCH_DTYPES[call.dtype]) for name, grad in gradients(outputs, leaves).items()}


def hessian(call: Call, arrays: dict[str, Array], name: str, divisor: float, rows: slice | None) -> Tensor:
    inputs = _tensors(call, arrays)

    def outputs(leaf: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        return _with_upstreams(call, call.loss.terms(inputs | {name: leaf}, call.params), divisor, rows)

    logits = call.roles[name].content is Content.LOGITS
    try:
        return hessian_diagonal(outputs, inputs[name], call.layout.class_axes.get(name) if logits else None)
    except NoSecondDerivativeError as error:
        raise InvalidError(f"{call.loss.name} has no hessian by {name}: {error}", "hessian", "hessian") from None


def check_upstream_shapes(call: Call, outputs: Mapping[str, Array]) -> None:
    for name, upstream in call.grad_outputs.items():
        _check_shape(name, upstream, outputs[name].shape)


def _tensors(call: Call, arrays: dict[str, Array]) -> dict[str, Tensor]:
    tensors = {name: to_torch(array, call.device) for name, array in arrays.items()}
    if not call.loss.widened:
        return tensors
    return {name: each.double() if each.is_floating_point() else each for name, each in tensors.items()}


def _with_upstreams(call: Call, terms: Terms, divisor: float, rows: slice | None) -> list[tuple[Tensor, Tensor | None]]:
    # A few frameworks divide by weights that depend on the targets.
    main = terms.reduced(None if terms.weights is not None and terms.weights.requires_grad else divisor)
    if not call.grad_outputs:
        return [(main, None)]
    outputs = {call.loss.outputs[0]: main, **(terms.extras or {})}
    return [(outputs[name], _upstream(call, name, outputs[name], rows)) for name in call.grad_outputs]


def _upstream(call: Call, name: str, output: Tensor, rows: slice | None) -> Tensor:
    upstream, in_part = call.grad_outputs[name], rows is not None and output.ndim > 0
    _check_shape(name, upstream, (call.layout.rows, *output.shape[1:]) if in_part else tuple(output.shape))
    return to_torch(upstream[rows] if in_part else upstream, call.device).to(output.dtype)


def _check_shape(name: str, upstream: Array, shape: tuple[int, ...]) -> None:
    if upstream.shape != shape:
        message = f"grad_outputs.{name} has shape {list(upstream.shape)}, but {name} has shape {list(shape)}"
        raise InvalidError(message, f"grad_outputs.{name}", "shape")
