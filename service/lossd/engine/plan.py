"""All that follows from a request's options and its inputs' shapes and types: layout, price and device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch

from lossd import devices
from lossd.engine.requests import request_model
from lossd.limits import ELEMENT_WORK, STEP_WORK, Cost
from lossd.spec import Kind, Layout, Option, Params, Role, elementwise_cost
from lossd.spec.declaration import Loss
from lossd.spec.shapes import Shape
from lossd.validation import parse
from lossd_client.errors import DTypeError, InvalidError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES
from lossd_client.wire.tensors import WireTensor

# Elements in a block of rows: on the CPU few enough to stay in cache, on a GPU enough to hide the launches.
BLOCK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
LONG_BLOCK = 1 << 23  # as one long sequence is; autograd takes longer over it than compiling does
_FLOAT_KINDS = (Kind.PREDICTION, Kind.TARGET, Kind.CONSTANT)
_PLAIN_JSON = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_SUBCLASS
_MOST_REMEMBERED_BYTES = 1024
_HESSIAN_PASSES = 8


class TensorType(NamedTuple):
    """A tensor without its values."""

    shape: Shape
    dtype: np.dtype[Any] | None  # None for a bare list


@dataclass
class CallPlan:
    loss: Loss
    roles: dict[str, Role]  # of the inputs given, in the order of their declaration
    params: Params  # defaults included
    layout: Layout
    dtype: np.dtype[Any]
    rounds_inputs: bool  # to `dtype`; otherwise each keeps its exact values
    grad: tuple[str, ...]
    hessian: tuple[str, ...]
    upstream: Mapping[str, WireTensor | None]  # as it was sent
    row_totals: bool
    coupling: str | None  # why the rows interact, if they do
    device: torch.device
    block_rows: int | None  # None: all at once
    cost: Cost

    @property
    def output_dtype(self) -> np.dtype[Any]:
        return DTYPES.get(self.loss.option(Option.OUTPUT_TYPE, self.params), self.dtype)

    @property
    def kernel_cost(self) -> Cost | None:
        """The price on a compiled kernel, of a call whose blocks are too long for autograd to be a good stand-in."""
        elements, rows, work = self.layout.elements, max(self.layout.rows, 1), self.cost.work
        if elements * (self.block_rows or rows) < LONG_BLOCK * rows or work > 10 * ELEMENT_WORK * elements:
            return None
        able = self.loss.widened and self.device.type == "cpu" and not self.hessian
        return Cost(self.cost.reply + 8 * elements, work, self.cost.reply) if able else None


def plan(loss: Loss, types: dict[str, TensorType | None], options: dict[str, Any], default_device: str) -> CallPlan:
    """`options` is the request without its inputs. Callers repeat themselves, so recent plans are remembered."""
    try:
        text = orjson.dumps(options, option=_PLAIN_JSON).decode()
    except orjson.JSONEncodeError:
        text = None
    if text is None or len(text) > _MOST_REMEMBERED_BYTES or "null" in text:  # orjson writes null for infinity too
        return _plan(loss, {"inputs": types} | options, default_device)
    return remembered_plan(loss, tuple(types.items()), text, default_device)


@lru_cache(maxsize=1024)
def remembered_plan(
    loss: Loss, types: tuple[tuple[str, TensorType | None], ...], options: str, device: str
) -> CallPlan:
    return _plan(loss, {"inputs": dict(types)} | orjson.loads(options), device)


def _plan(loss: Loss, document: dict[str, Any], default_device: str) -> CallPlan:
    request = parse(request_model(loss), document)
    params = vars(request.params)
    given = _given(loss, vars(request.inputs))
    shapes = {name: tensor.shape for name, tensor in given.items()}
    layout = loss.layout(params, shapes)
    roles = loss.roles(params, layout)
    dtype = DTYPES[request.dtype] if request.dtype else _float_type(loss, given, roles)
    if "params" in request.model_fields_set:
        _check_magnitudes(params, DTYPES["float64"] if loss.plain else dtype)
    grad = _differentiated(request.grad, "grad", given, roles)
    hessian = _differentiated(request.hessian, "hessian", given, roles)
    coupling = _coupling(loss, params, layout, shapes)
    if request.row_totals:
        _check_separable(loss, coupling, layout)
    if hessian:
        _check_twice_differentiable(loss, coupling)

    cost = _price(loss, layout, params, dtype, sum(math.prod(shapes[name]) for name in grad + hessian))
    if hessian:
        cost += Cost(memory=2 * cost.memory, work=_HESSIAN_PASSES * len(hessian) * cost.work)
    device = devices.choose(request.device or default_device, cost.work, layout.elements * dtype.itemsize + cost.reply)
    block_rows = None if coupling else _block_rows(loss, layout, grad + hessian, device)
    if block_rows:
        cost = Cost(cost.memory * block_rows / layout.rows + cost.reply + 8 * layout.elements, cost.work, cost.reply)
    return CallPlan(
        loss,
        roles,
        params,
        layout,
        dtype,
        bool(request.dtype) or not loss.plain,
        grad,
        hessian,
        request.grad_outputs or {},
        request.row_totals,
        coupling,
        device,
        block_rows,
        cost,
    )


def _given(loss: Loss, inputs: dict[str, TensorType | None]) -> dict[str, TensorType]:
    for name, tensor in inputs.items():
        if tensor is None and loss.inputs[name].required:
            raise DTypeError(f"{name} is null; send a number, nested lists or a tensor object", f"inputs.{name}")
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


def _float_type(loss: Loss, given: dict[str, TensorType], roles: dict[str, Role]) -> np.dtype[Any]:
    """The widest declared among the float inputs. Labels that happen to be floats have no say."""
    declared = {
        tensor.dtype
        for name, tensor in given.items()
        if tensor.dtype is not None and tensor.dtype in FLOATS and roles[name].kind in _FLOAT_KINDS
    }
    if len(declared) == 1:
        return declared.pop()
    wide = DTYPES["float64"] in declared if declared else loss.plain
    return DTYPES["float64" if wide else "float32"]  # float32 also for float16 beside bfloat16


def _check_magnitudes(params: Params, dtype: np.dtype[Any]) -> None:
    """torch raises when it cannot hold a Python number in the type of the tensor beside it."""
    for name, value in params.items():
        if type(value) is int and abs(value) >= 2**63:
            raise InvalidError(f"{name} does not fit int64", f"params.{name}", "param")
        if type(value) is float and torch.finfo(devices.TORCH_DTYPES[dtype]).max < abs(value) < math.inf:
            raise InvalidError(f"{name} is {value}, which overflows {NAMES[dtype]}", f"params.{name}", "param")


def _differentiated(
    asked: bool | list[str], field: str, given: dict[str, TensorType], roles: dict[str, Role]
) -> tuple[str, ...]:
    if not asked:
        return ()
    able = [
        name
        for name, tensor in given.items()
        if roles[name].differentiable and (tensor.dtype is None or tensor.dtype in FLOATS)
    ]
    if isinstance(asked, bool):
        return tuple(able)
    for name in asked:
        if name not in able:
            problem = "is not differentiable" if name in given else "is not among the inputs given"
            raise InvalidError(f"{clip(name)} {problem}; {suggest(name, able)}", field, field)
    return tuple(dict.fromkeys(asked))


def _price(loss: Loss, layout: Layout, params: Params, dtype: np.dtype[Any], grad_elements: int) -> Cost:
    cost = loss.cost(layout) if loss.cost else elementwise_cost(layout.elements)
    unreduced = loss.option(Option.REDUCTION, params) in ("none", None)
    usual = layout.elements // (layout.classes or 1 if loss.outputs[0] == "loss" else 1)
    outputs = (cost.reply // 8 or usual) if unreduced else 1  # a loss prices its reply as float64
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


def _check_twice_differentiable(loss: Loss, coupling: str | None) -> None:
    if not loss.plain:
        raise InvalidError(f"{loss.name} has no hessian; ask {loss.like or 'a plain loss'}", "hessian", "hessian")
    if coupling:
        raise InvalidError(f"{loss.name} has no hessian: {coupling}", "hessian", "hessian")


def _check_separable(loss: Loss, coupling: str | None, layout: Layout) -> None:
    reason = "it is not a loss" if loss.outputs[0] != "loss" else coupling
    if reason or not layout.row_axes:
        message = f"{loss.name} has no totals by row: {reason or 'these inputs have no leading row axis'}"
        raise InvalidError(message, "row_totals", "coupled")
