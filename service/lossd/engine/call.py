"""From a request to a `Call`: everything is checked and priced here, on numpy arrays, before torch runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from lossd import devices
from lossd.engine.inputs import as_role, check_values, float_type
from lossd.engine.requests import ComputeRequest, request_model
from lossd.limits import STEP_WORK, Cost, Limits
from lossd.losses.registry import Loss, Params, elementwise
from lossd.losses.roles import Kind, Role
from lossd.losses.shapes import Layout, Shape, fit
from lossd.losses.suspicions import Notice
from lossd.validation import parse, read_tensors
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.tensors import Bare, WireTensor, convert, values

# Elements in a block of rows: on the CPU few enough to stay in cache, on a GPU enough to hide the launches.
BLOCK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 25}


@dataclass(slots=True)
class Call:
    loss: Loss
    inputs: dict[str, Array]  # those given, each in the type that its role asks for
    roles: dict[str, Role]
    params: Params  # defaults included
    layout: Layout
    dtype: np.dtype[Any]
    grad: tuple[str, ...]
    grad_outputs: dict[str, Array]
    row_totals: bool
    coupling: str | None  # why the rows interact, if they do
    device: torch.device
    block_rows: int | None  # None: all at once
    cost: Cost
    warnings: list[Notice]


def bind(loss: Loss, document: Mapping[str, Any], limits: Limits, default_device: str = "auto") -> Call:
    request = parse(request_model(loss), read_tensors(document))
    params = vars(request.params)
    given = _given(loss, vars(request.inputs))
    shapes = {name: values(tensor).shape for name, tensor in given.items()}
    layout = layout_of(loss, params, shapes, limits)
    roles = {name: _role(loss, name, layout) for name in given}
    dtype = DTYPES[request.dtype] if request.dtype else float_type(loss, given, roles)
    if "params" in request.model_fields_set:
        _check_magnitudes(params, DTYPES["float64"] if loss.plain else dtype)
    grad = _differentiated(request.grad, given, roles) if request.grad else ()

    cost = _price(loss, layout, params, dtype, sum(math.prod(shapes[name]) for name in grad))
    device = devices.choose(request.device or default_device, cost.work, layout.elements * dtype.itemsize + cost.reply)
    coupling = _coupling(loss, params, layout, shapes)
    block_rows = None if coupling else _block_rows(loss, layout, grad, device)
    if block_rows:
        cost = Cost(cost.memory * block_rows / layout.rows + cost.reply + 8 * layout.elements, cost.work, cost.reply)
    limits.admit(cost)

    inputs = {name: as_role(tensor, roles[name], dtype, name) for name, tensor in given.items()}
    warnings = check_values(loss, inputs, roles, params, layout)
    if loss.check and (notice := loss.check(inputs, params)):
        warnings.append(notice)
    if request.row_totals:
        _check_separable(loss, coupling, layout)
    upstream = _upstream(loss, request, dtype) if request.grad_outputs else {}
    return Call(
        loss,
        inputs,
        roles,
        params,
        layout,
        dtype,
        grad,
        upstream,
        request.row_totals,
        coupling,
        device,
        block_rows,
        cost,
        warnings,
    )


def _given(loss: Loss, inputs: dict[str, WireTensor | None]) -> dict[str, WireTensor]:
    given = {}
    for name, tensor in inputs.items():
        if tensor is not None:
            given[name] = tensor
        elif loss.inputs[name].required:
            raise DTypeError(f"{name} is null; send a number, nested lists or a tensor object", f"inputs.{name}")
    return given


def layout_of(loss: Loss, params: Params, shapes: dict[str, Shape], limits: Limits) -> Layout:
    for name, shape in shapes.items():
        if len(shape) > limits.max_rank:
            limits.check("max_rank", len(shape), f"the rank of {name}", f"inputs.{name}")
    signatures = loss.shapes(params, shapes) if callable(loss.shapes) else loss.shapes
    axis = loss.axis and (loss.axis, params[loss.axis] if isinstance(params[loss.axis], int) else -1)
    return fit((signatures,) if isinstance(signatures, str) else tuple(signatures), tuple(shapes.items()), axis or None)


def _role(loss: Loss, name: str, layout: Layout) -> Role:
    role = loss.inputs[name].role
    return role.dense if role.dense and "C" in layout.axes[name] else role


def _check_magnitudes(params: Params, dtype: np.dtype[Any]) -> None:
    """torch raises when it cannot hold a Python number in the type of the tensor beside it."""
    for name, value in params.items():
        if type(value) is int and abs(value) >= 2**63:
            raise InvalidError(f"{name} does not fit int64", f"params.{name}", "param")
        if type(value) is float and float(ml_dtypes.finfo(dtype).max) < abs(value) < math.inf:
            raise InvalidError(f"{name} is {value}, which overflows {NAMES[dtype]}", f"params.{name}", "param")


def _differentiated(asked: bool | list[str], given: dict[str, WireTensor], roles: dict[str, Role]) -> tuple[str, ...]:
    able = [
        name
        for name, tensor in given.items()
        if roles[name].kind in (Kind.PREDICTION, Kind.TARGET) and (isinstance(tensor, Bare) or tensor.dtype in FLOATS)
    ]
    if isinstance(asked, bool):
        return tuple(able)
    for name in asked:
        if name not in able:
            problem = "is not differentiable" if name in given else "is not among the inputs given"
            raise InvalidError(f"{clip(name)} {problem}; {suggest(name, able)}", "grad", "grad")
    return tuple(dict.fromkeys(asked))


def _price(loss: Loss, layout: Layout, params: Params, dtype: np.dtype[Any], grad_elements: int) -> Cost:
    cost = loss.cost(layout) if loss.cost else elementwise(layout.elements)
    unreduced = params.get("reduction", "none") in ("none", None)
    outputs = layout.elements // (layout["C"] or 1 if loss.outputs[0] == "loss" else 1) if unreduced else 1
    return Cost(cost.memory, cost.work + 10 * STEP_WORK, (outputs * len(loss.outputs) + grad_elements) * dtype.itemsize)


def _block_rows(loss: Loss, layout: Layout, grad: tuple[str, ...], device: torch.device) -> int | None:
    """Frameworks see a batch whole, and some of their quirks depend on it, so only plain losses are split."""
    most = BLOCK_ELEMENTS[device.type]
    if layout.elements <= most or not loss.widened or layout.rows < 2:
        return None
    return max(most * layout.rows // layout.elements, 1) if layout.row_axes.keys() >= set(grad) else None


def _coupling(loss: Loss, params: Params, layout: Layout, shapes: dict[str, Shape]) -> str | None:
    if layout.broadcast and all(0 < math.prod(shapes[name]) < layout.elements for name in shapes):
        return "its inputs broadcast into every pair of rows"
    return loss.coupling(params)


def _check_separable(loss: Loss, coupling: str | None, layout: Layout) -> None:
    reason = "it is not a loss" if loss.outputs[0] != "loss" else coupling
    if reason or not layout.row_axes:
        message = f"{loss.name} has no totals by row: {reason or 'these inputs have no leading row axis'}"
        raise InvalidError(message, "row_totals", "coupled")


def _upstream(loss: Loss, request: ComputeRequest, dtype: np.dtype[Any]) -> dict[str, Array]:
    upstream = {}
    for name, tensor in (request.grad_outputs or {}).items():
        field = f"grad_outputs.{name}"
        if name not in loss.outputs:
            raise InvalidError(f"{loss.name} has no output {clip(name)}; {suggest(name, loss.outputs)}", field, "grad")
        if tensor is not None:
            upstream[name] = convert(values(tensor), DTYPES.get(vars(request.params).get("dtype", ""), dtype), field)
    if upstream and not request.grad:
        raise InvalidError(
            "grad_outputs has no effect without grad; name the inputs to differentiate by", "grad", "grad"
        )
    return upstream
