"""Losses and networks as the protocol's models."""

import re

import numpy as np

from lossd.engine import catalogue, compute
from lossd.engine.task import Task
from lossd.server.job import priced_as_json
from lossd.server.routes.open_inference.codec import DATATYPES, InferOutput, InferRequest
from lossd.server.service import Service
from lossd_client.errors import InvalidError, NotFoundError, clip, suggest
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

NETWORK_PREFIX = "network."
# Triton's clients may send these with any request, so they get a warning and not a refusal.
_SCHEDULING_PARAMETERS = ("priority", "timeout")
_TRANSPORT_PARAMETERS = ("binary_data_output", "content_type", *_SCHEDULING_PARAMETERS)
_DERIVATIVES = {"grads": "grad", "hessians": "hessian"}  # a reply's section, and the field that asks for it


def metadata(service: Service, model: str, version: str | None) -> Document:
    number = _version_number(model, version)
    if model.startswith(NETWORK_PREFIX):
        network = service.networks.describe(model.removeprefix(NETWORK_PREFIX), number)
        batch = [-1] if network["batched"] else []

        def ports(section: str) -> list[Document]:
            return [_port(name, port["dtype"], port["shape"], batch) for name, port in network[section].items()]

        versions, inputs, outputs = [str(network["version"])], ports("inputs"), ports("outputs")
    else:
        entry = catalogue.describe(catalogue.find(model))
        dtypes = {"integer": "int64", "key": "int64", "mask": "bool"}
        inputs = [_port(name, dtypes.get(each["kind"]), None, []) for name, each in entry["inputs"].items()]
        grads = [f"grads.{name}" for name, each in entry["inputs"].items() if each["differentiable"]]
        versions, outputs = ["1"], [_port(name, None, None, []) for name in entry["outputs"] + grads]
    return {"name": model, "versions": versions, "platform": "lossd", "inputs": inputs, "outputs": outputs}


def infer(service: Service, model: str, version: str | None, request: InferRequest, tensors: dict[str, Array]) -> Task:
    number = _version_number(model, version)
    params = {name: value for name, value in request.parameters.items() if name not in _TRANSPORT_PARAMETERS}
    if request.model_name not in (None, "", model):
        raise InvalidError(f"model_name is {clip(request.model_name)}, but the path names {clip(model)}", "model_name")
    document: Document = {"inputs": {}}
    for output in request.outputs:
        section, dot, name = output.name.partition(".")
        if dot and section in _DERIVATIVES:
            document.setdefault(_DERIVATIVES[section], []).append(name)
    for key, tensor in tensors.items():
        section, dot, name = key.partition(".")
        section, name = (section, name) if dot and section in ("targets", "grad_outputs") else ("inputs", key)
        document.setdefault(section, {})[name] = tensor

    if model.startswith(NETWORK_PREFIX):
        task = _run_network(service, model.removeprefix(NETWORK_PREFIX), number, document, params)
    else:
        own = catalogue.find(model).params
        document |= {name: params.pop(name) for name in ("dtype", "device") if name in params and name not in own}
        settings = service.settings
        task = compute.prepare(model, document | {"params": params}, settings, settings.device, overwrite=True)
    if not (all(map(request.is_binary, request.outputs)) if request.outputs else request.is_binary()):
        task = priced_as_json(task, service.settings)
    return Task(task.cost, lambda: _reply(model, request, task.run()))


def _run_network(service: Service, name: str, version: int | None, document: Document, params: Document) -> Task:
    """Targets, or the name of a loss, ask for an evaluation; the parameters left over are then the loss's."""
    document |= {key: params.pop(key) for key in ("dtype", "device", "training", "seed") if key in params}
    if "targets" not in document and "loss" not in params:
        if unused := next((key for key in params if key in ("inputs", "grad", "grad_outputs")), None):
            raise InvalidError(
                f"{unused} cannot be a parameter; see the inputs and outputs", f"parameters.{unused}", "param"
            )
        return service.networks.forward(name, params | document, version)
    if params:
        document["loss"] = {"name": params.pop("loss", None), "params": params}
    return service.networks.evaluate(name, document, version)


def _reply(model: str, request: InferRequest, answer: Document) -> Document:
    available = dict(answer["outputs"])
    for section in _DERIVATIVES:
        available |= {f"{section}.{name}": array for name, array in answer.get(section, {}).items()}
    for section in ("totals", "metrics"):
        available |= {f"{section}.{name}": np.float64(value) for name, value in answer.get(section, {}).items()}
    outputs = {}
    for output in request.outputs or [InferOutput(name=name) for name in answer["outputs"]]:
        if output.name not in available:
            message = f"{clip(model)} has no output {clip(output.name)}; {suggest(output.name, available)}"
            raise InvalidError(message, "outputs")
        outputs[output.name] = available[output.name], request.is_binary(output)
    reply = {"model_name": model, "model_version": str(answer.get("version", 1))}
    if request.id is not None:
        reply["id"] = request.id
    ignored = [name for name in _SCHEDULING_PARAMETERS if request.parameters.get(name)]
    warnings = answer["warnings"] + [{"code": "ignored", "message": f"{name} has no effect here"} for name in ignored]
    # The protocol's parameters are scalars, so the warnings go as JSON text.
    parameters = {"device": answer["device"], "warnings": json_form.encode(warnings).decode()}
    return {**reply, "parameters": parameters, "outputs": outputs}


def _version_number(model: str, version: str | None) -> int | None:
    if version is None:
        return None
    if version == "1" or (model.startswith(NETWORK_PREFIX) and re.fullmatch("[0-9]{1,17}", version)):
        return int(version)
    raise NotFoundError(f"{clip(model)} has no version {clip(version)}")


def _port(name: str, dtype: str | None, shape: list[int | str | None] | None, batch: list[int]) -> Document:
    """The protocol cannot say "any rank" or "any float type"; those are shown as [-1] and FP32."""
    sizes = [-1] if shape is None else batch + [size if isinstance(size, int) else -1 for size in shape]
    return {"name": name, "datatype": DATATYPES[dtype or "float32"], "shape": sizes}
