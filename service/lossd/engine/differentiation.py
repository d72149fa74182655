"""A declared loss on one block of rows: its terms, and their gradients through autograd."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lossd.devices import to_torch
from lossd.engine.call import Call
from lossd.spec import Terms
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array


def forward(call: Call, arrays: dict[str, Array]) -> tuple[Terms, dict[str, Tensor]]:
    """The terms, and the tensors to differentiate them by."""
    inputs = {name: to_torch(array, call.device) for name, array in arrays.items()}
    leaves = {name: inputs[name].requires_grad_() for name in call.grad}
    with torch.set_grad_enabled(bool(leaves)):
        if call.loss.widened:
            inputs = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
        result = call.loss.function(**inputs, **call.params)
    return result if isinstance(result, Terms) else Terms(result), leaves


def backward(
    call: Call, terms: Terms, leaves: dict[str, Tensor], divisor: float, rows: slice | None
) -> dict[str, Tensor]:
    """`divisor` is what a mean divides by."""
    # Scalars, since handing autograd an upstream tensor makes it import sympy, which takes over a second.
    with torch.enable_grad():
        main = _reduced(terms, divisor)
        outputs = {call.loss.outputs[0]: main, **(terms.extras or {})}
        weighed = [outputs[name] * _upstream(call, name, outputs[name], rows) for name in call.grad_outputs]
        roots = [each.sum() for each in weighed or [main] if each.requires_grad]
    if not roots:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    return dict(zip(leaves, torch.autograd.grad(roots, list(leaves.values()), materialize_grads=True), strict=True))


def _upstream(call: Call, name: str, output: Tensor, rows: slice | None) -> Tensor:
    upstream, in_part = call.grad_outputs[name], rows is not None and output.ndim > 0
    _check_shape(name, upstream, (call.layout.rows, *output.shape[1:]) if in_part else tuple(output.shape))
    return to_torch(upstream[rows] if in_part else upstream, call.device).to(output.dtype)


def check_upstream_shapes(call: Call, outputs: Mapping[str, Array]) -> None:
    for name, upstream in call.grad_outputs.items():
        _check_shape(name, upstream, outputs[name].shape)


def _reduced(terms: Terms, divisor: float) -> Tensor:
    if terms.reduction != "mean":
        return terms.values.sum() if terms.reduction == "sum" else terms.values
    total = (terms.values if terms.summands is None else terms.summands).sum(dtype=torch.float64)
    # A few frameworks divide by weights that depend on the targets.
    return total / (terms.weights.sum() if terms.weights is not None and terms.weights.requires_grad else divisor)


def _check_shape(name: str, upstream: Array, shape: tuple[int, ...]) -> None:
    if upstream.shape != shape:
        message = f"grad_outputs.{name} has shape {list(upstream.shape)}, but {name} has shape {list(shape)}"
        raise InvalidError(message, f"grad_outputs.{name}", "shape")
