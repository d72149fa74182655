"""Storing, running and training networks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from lossd_client._calls import Body, Call, Reply, awaitable, blocking, body, options, segment, tensors
from lossd_client.builder import NetworkBuilder
from lossd_client.errors import InvalidError
from lossd_client.losses import Result, compute_request
from lossd_client.output_files import FilePath
from lossd_client.weight_files import from_singa, is_singa, read_weights, write_weights
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

T = TypeVar("T")

_ONNX_MEDIA_TYPE = "application/x-onnx"


@dataclass(frozen=True)
class NetworkResult(Result):
    version: int
    metrics: dict[str, float]  # `accuracy`, from `evaluate` with class labels


@dataclass(frozen=True)
class Trained:
    version: int
    losses: Array  # one for each step, before its update
    warnings: list[dict[str, str]]
    device: str


def networks() -> Call[list[Document]]:
    """The name and newest version of every network."""
    return Call("GET", "/v1/networks", lambda reply: reply.document()["networks"])


def put_network(
    name: str, definition: NetworkBuilder | Mapping[str, Any] | bytes, *, base_version: int | None = None
) -> Call[Document]:
    """Store layers, or the bytes of an ONNX model, as a new version. Answers with its description.

    With `base_version`, here and in the other writes, a `ConflictError` is raised unless that is the newest version.
    """
    if isinstance(definition, bytes):
        content = Body([definition], _ONNX_MEDIA_TYPE)
    elif isinstance(definition, NetworkBuilder):
        content = _json(definition.definition())
    elif isinstance(definition, Mapping):
        content = _json(definition)
    else:
        raise InvalidError("a definition is a NetworkBuilder, a dict, or the bytes of an ONNX file", "definition")
    return _put(_path(name), Reply.document, content, base_version)


def describe_network(name: str, *, version: int | None = None) -> Call[Document]:
    """A network's definition, its inputs, layers, outputs and parameters with their shapes, and its versions."""
    return Call("GET", _path(name), Reply.document, query={"version": version})


def delete_network(name: str) -> Call[None]:
    """Remove every version."""
    return Call("DELETE", _path(name), lambda _: None, repeatable=False)


def prune(name: str, keep: int) -> Call[list[int]]:
    """Remove all but the newest `keep` versions. Answers with the numbers removed."""
    request = _json({"keep": keep})
    return Call("POST", _path(name, "/prune"), lambda reply: reply.document()["removed"], request, repeatable=False)


def forward(
    name: str,
    inputs: Mapping[str, Any],
    *,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    training: bool = False,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
    version: int | None = None,
) -> Call[NetworkResult]:
    """Run a network. `grad` names parameters or inputs, and True means all parameters."""
    request = compute_request(inputs, None, grad, grad_outputs, dtype, device)
    return _run(_path(name, "/forward"), request | {"outputs": outputs, "training": training, "seed": seed}, version)


def evaluate(
    name: str,
    inputs: Mapping[str, Any],
    targets: Mapping[str, Any] | None = None,
    *,
    loss: str | Mapping[str, Any] | None = None,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    training: bool = False,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
    version: int | None = None,
) -> Call[NetworkResult]:
    """A network's loss on a batch. `targets` are the loss's other inputs; `loss` replaces the network's own."""
    request = compute_request(inputs, None, grad, grad_outputs, dtype, device, row_totals)
    request |= {"targets": tensors("targets", targets), "loss": loss, "training": training, "seed": seed}
    return _run(_path(name, "/evaluate"), request, version)


def train(
    name: str,
    inputs: Mapping[str, Any],
    targets: Mapping[str, Any] | None = None,
    *,
    optimizer: Mapping[str, Any],
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = False,
    base_version: int | None = None,
    loss: str | Mapping[str, Any] | None = None,
    grad: Sequence[str] | bool = True,
    training: bool = True,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
) -> Call[Trained]:
    """Train the parameters named in `grad` and store a new version. `optimizer` is `{"name": "adam", "lr": ...}`."""

    def read(reply: Reply) -> Trained:
        document = reply.document()
        return Trained(document["version"], np.array(document["losses"]), document["warnings"], document["device"])

    request = compute_request(inputs, dtype=dtype, device=device)
    request |= {"targets": tensors("targets", targets), "loss": loss, "grad": grad, "training": training, "seed": seed}
    request |= {"epochs": epochs, "batch_size": batch_size, "shuffle": shuffle}
    request["optimizer"] = options("optimizer", optimizer)
    content = body(request | {"base_version": base_version})
    return Call("POST", _path(name, "/train"), read, content, repeatable=base_version is not None)


def weights(name: str, *, version: int | None = None) -> Call[dict[str, Array]]:
    """The parameters and buffers, by name."""
    path, query = _path(name, "/weights"), {"version": version}
    return Call("GET", path, lambda reply: safetensors.decode(reply.content)[0], None, query, safetensors.MEDIA_TYPE)


def set_weights(name: str, weights: Mapping[str, Any], *, base_version: int | None = None) -> Call[int]:
    """Store all the weights, such as a torch `state_dict`, as a new version. Answers with its number."""
    given = tensors("weights", weights) or {}
    arrays = {key: tensor for key, tensor in given.items() if isinstance(tensor, np.ndarray)}
    declared = len(arrays) == len(given)  # only JSON can leave the type of a list to the network
    content = Body(safetensors.encode(arrays), safetensors.MEDIA_TYPE) if declared else _json({"weights": given})
    return _put(_path(name, "/weights"), lambda reply: reply.document()["version"], content, base_version)


def save_weights(name: str, path: FilePath, *, version: int | None = None, force: bool = False) -> Call[int]:
    """Write a pickle if `path` ends in .pickle or .pkl, else safetensors. Answers with the version saved.

    Without `force`, the only file that it replaces is one that it wrote.
    """

    def write(reply: Reply) -> int:
        arrays, metadata = safetensors.decode(reply.content)
        write_weights(arrays, path, force)
        return int(json_form.decode(metadata["lossd"])["version"])

    fetch: Call[Any] = weights(name, version=version)
    return replace(fetch, read=write)


def _path(name: str, rest: str = "") -> str:
    return f"/v1/networks/{segment(name)}{rest}"


def _json(document: Mapping[str, Any]) -> Body:
    return Body([json_form.encode(dict(document))], json_form.MEDIA_TYPE)


def _put(path: str, read: Callable[[Reply], T], content: Body, base_version: int | None) -> Call[T]:
    return Call("PUT", path, read, content, {"base_version": base_version}, repeatable=base_version is not None)


def _run(path: str, request: Document, version: int | None) -> Call[NetworkResult]:
    def read(reply: Reply) -> NetworkResult:
        document = reply.document()
        return NetworkResult._of(document, version=document["version"], metrics=document.get("metrics", {}))

    return Call("POST", path, read, body(request), {"version": version}, safetensors.MEDIA_TYPE)


class NetworkMethods:
    networks = blocking(networks)
    put_network = blocking(put_network)
    describe_network = blocking(describe_network)
    delete_network = blocking(delete_network)
    prune = blocking(prune)
    forward = blocking(forward)
    evaluate = blocking(evaluate)
    train = blocking(train)
    weights = blocking(weights)
    set_weights = blocking(set_weights)
    save_weights = blocking(save_weights)

    def load_weights(self, name: str, path: FilePath, *, base_version: int | None = None) -> int:
        """`set_weights` from a safetensors file or a pickled dict of numpy arrays, which may be Apache SINGA's."""
        found = read_weights(path)
        found = from_singa(found, self.describe_network(name)) if is_singa(found) else found
        return self.set_weights(name, found, base_version=base_version)


class AsyncNetworkMethods:
    networks = awaitable(networks)
    put_network = awaitable(put_network)
    describe_network = awaitable(describe_network)
    delete_network = awaitable(delete_network)
    prune = awaitable(prune)
    forward = awaitable(forward)
    evaluate = awaitable(evaluate)
    train = awaitable(train)
    weights = awaitable(weights)
    set_weights = awaitable(set_weights)
    save_weights = awaitable(save_weights)

    async def load_weights(self, name: str, path: FilePath, *, base_version: int | None = None) -> int:
        """As `Client.load_weights`."""
        found = read_weights(path)
        found = from_singa(found, await self.describe_network(name)) if is_singa(found) else found
        return await self.set_weights(name, found, base_version=base_version)
