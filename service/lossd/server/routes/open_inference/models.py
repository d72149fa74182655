"""Losses and networks as the protocol's models."""

import re

import numpy as np

from lossd.engine import catalogue, compute
from lossd.engine.task import Task
from lossd.server.routes.open_inference.codec import DATATYPES, InferOutput, InferRequest
from lossd.server.service import Service
from lossd.server.transport.messages import JSON_FACTOR
from lossd_client.errors import InvalidError, NotFoundError, clip, suggest
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

NETWORK_PREFIX = "network."
_TRANSPORT_PARAMETERS = ("binary_data_output", "priority", "timeout", "content_type")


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
    grad = [output.name.removeprefix("grads.") for output in request.outputs if output.name.startswith("grads.")]
    document: Document = {"inputs": {}, "grad": grad}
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
        service.settings.check("max_reply", JSON_FACTOR * task.cost.reply, "the reply as JSON, not binary,")
    return Task(task.cost, lambda: _reply(model, request, task.run()))


def _run_network(service: Service, name: str, version: int | None, document: Document, params: Document) -> Task:
    """Targets, or the name of a loss, ask for an evaluation; the parameters left over are then the loss's."""
    document |= {key: params.pop(key) for key in ("dtype", "device", "training", "seed") if key in params}
    if "targets" not in document and "loss" not in params:
        return service.networks.forward(name, params | document, version)
    if params:
        document["loss"] = {"name": params.pop("loss", None), "params": params}
    return service.networks.evaluate(name, document, version)


def _reply(model: str, request: InferRequest, answer: Document) -> Document:
    available = answer["outputs"] | {f"grads.{name}": grad for name, grad in answer["grads"].items()}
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
    # The protocol's parameters are scalars, so the warnings go as JSON text.
    parameters = {"device": answer["device"], "warnings": json_form.encode(answer["warnings"]).decode()}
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
