"""Storing, running and training networks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from lossd_client._arguments import option, request_of
from lossd_client._calls import ApiCall, Body, Timeout, awaitable, blocking, whole_reply
from lossd_client.builder import LossChoice, NetworkBuilder
from lossd_client.errors import InvalidError
from lossd_client.output_files import FilePath
from lossd_client.results import NetworkResult, Trained
from lossd_client.weight_files import from_singa, is_singa, read_weights, write_weights
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

# The loss's inputs besides the network's output; for a list of losses, a list of them.
Targets: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_ONNX_MEDIA_TYPE = "application/x-onnx"


def networks(*, timeout: Timeout = ...) -> ApiCall[list[Document]]:
    """The name and newest version of every network."""
    return ApiCall("GET /v1/networks", itemgetter("networks"), timeout)


def put_network(
    name: str,
    definition: NetworkBuilder | Mapping[str, Any] | bytes,
    *,
    base_version: int | None = None,
    timeout: Timeout = ...,
) -> ApiCall[Document]:
    """Store layers, or the bytes of an ONNX model, as a new version. Answers with its description.

    With `base_version`, here and in the other writes, a `ConflictError` is raised unless that is the newest version.
    """
    if isinstance(definition, NetworkBuilder):
        definition = definition.definition()
    if not isinstance(definition, Mapping | bytes):
        raise InvalidError("a definition is a NetworkBuilder, a dict, or the bytes of an ONNX file", "definition")
    call = ApiCall("PUT /v1/networks/{name}", whole_reply, timeout, name, option(definition), encode=_encode_definition)
    return replace(call, query={"base_version": base_version}, repeatable=base_version is not None)


def describe_network(name: str, *, version: int | None = None, timeout: Timeout = ...) -> ApiCall[Document]:
    """A network's definition, its inputs, layers, outputs and parameters with their shapes, and its versions."""
    return ApiCall("GET /v1/networks/{name}", whole_reply, timeout, name, query={"version": version})


def delete_network(name: str, *, timeout: Timeout = ...) -> ApiCall[None]:
    """Remove every version."""
    return ApiCall("DELETE /v1/networks/{name}", lambda _: None, timeout, name, repeatable=False)


def prune(name: str, keep: int, *, timeout: Timeout = ...) -> ApiCall[list[int]]:
    """Remove all but the newest `keep` versions. Answers with the numbers removed."""
    request = request_of(keep=keep)
    return ApiCall("POST /v1/networks/{name}/prune", itemgetter("removed"), timeout, name, request, repeatable=False)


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
    timeout: Timeout = ...,
) -> ApiCall[NetworkResult]:
    """Run a network. `grad` names parameters or inputs, and True means all parameters."""
    request = request_of(
        inputs=inputs,
        grad=grad,
        grad_outputs=grad_outputs,
        outputs=outputs,
        training=training,
        seed=seed,
        dtype=dtype,
        device=device,
    )
    return _run("POST /v1/networks/{name}/forward", timeout, name, request, version)


def evaluate(
    name: str,
    inputs: Mapping[str, Any],
    targets: Targets | None = None,
    *,
    loss: LossChoice | None = None,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    training: bool = False,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
    version: int | None = None,
    timeout: Timeout = ...,
) -> ApiCall[NetworkResult]:
    """A network's loss on a batch. `targets` are the loss's other inputs; `loss` replaces the network's own."""
    request = request_of(
        inputs=inputs,
        targets=targets,
        loss=loss,
        grad=grad,
        grad_outputs=grad_outputs,
        training=training,
        seed=seed,
        dtype=dtype,
        device=device,
        row_totals=row_totals,
    )
    return _run("POST /v1/networks/{name}/evaluate", timeout, name, request, version)


def train(
    name: str,
    inputs: Mapping[str, Any],
    targets: Targets | None = None,
    *,
    optimizer: Mapping[str, Any],
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = False,
    base_version: int | None = None,
    loss: LossChoice | None = None,
    grad: Sequence[str] | bool = True,
    training: bool = True,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
    timeout: Timeout = ...,
) -> ApiCall[Trained]:
    """Train the parameters named in `grad` and store a new version. `optimizer` is `{"name": "adam", "lr": ...}`."""

    def read(reply: Document) -> Trained:
        return Trained(reply["version"], np.array(reply["losses"], np.float64), reply["warnings"], reply["device"])

    request = request_of(
        inputs=inputs,
        targets=targets,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        shuffle=shuffle,
        base_version=base_version,
        loss=loss,
        training=training,
        seed=seed,
        dtype=dtype,
        device=device,
    )
    request["grad"] = option(grad)  # even if it is empty, since this route's default is every parameter
    return ApiCall("POST /v1/networks/{name}/train", read, timeout, name, request, repeatable=base_version is not None)


def weights(name: str, *, version: int | None = None, timeout: Timeout = ...) -> ApiCall[dict[str, Array]]:
    """The parameters and buffers, by name."""
    call = ApiCall("GET /v1/networks/{name}/weights", itemgetter("weights"), timeout, name, query={"version": version})
    return replace(call, accept=safetensors.MEDIA_TYPE, decode=_decode_weights)


def set_weights(
    name: str, weights: Mapping[str, Any], *, base_version: int | None = None, timeout: Timeout = ...
) -> ApiCall[int]:
    """Store all the weights, such as a torch `state_dict`, as a new version. Answers with its number."""
    call = ApiCall("PUT /v1/networks/{name}/weights", itemgetter("version"), timeout, name, request_of(weights=weights))
    query = {"base_version": base_version}
    return replace(call, encode=_encode_weights, query=query, repeatable=base_version is not None)


def save_weights(
    name: str, path: FilePath, *, version: int | None = None, force: bool = False, timeout: Timeout = ...
) -> ApiCall[int]:
    """Write a pickle if `path` ends in .pickle or .pkl, else safetensors. Answers with the version saved.

    Without `force`, the only file that it replaces is one that it wrote.
    """

    def write(reply: Document) -> int:
        write_weights(reply["weights"], path, force)
        return int(reply["version"])

    fetch: ApiCall[Any] = weights(name, version=version, timeout=timeout)
    return replace(fetch, read=write)


def _run(route: str, timeout: Timeout, name: str, request: Document, version: int | None) -> ApiCall[NetworkResult]:
    query = {"version": version}
    return ApiCall(route, NetworkResult._of, timeout, name, request, query=query, accept=safetensors.MEDIA_TYPE)


def _encode_definition(definition: Document | bytes) -> Body:
    if isinstance(definition, bytes):
        return Body([definition], _ONNX_MEDIA_TYPE)
    return Body([json_form.encode(definition)], json_form.MEDIA_TYPE)


def _encode_weights(request: Document) -> Body:
    arrays = request.get("weights", {})
    if all(isinstance(each, np.ndarray) for each in arrays.values()):
        return Body(safetensors.encode(arrays), safetensors.MEDIA_TYPE)
    return Body([json_form.encode(request)], json_form.MEDIA_TYPE)  # which leaves the type of a list to the network


def _decode_weights(content: memoryview, _media_type: str) -> Document:
    arrays, metadata = safetensors.decode(content)
    return json_form.decode(metadata["lossd"]) | {"weights": arrays}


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

    def load_weights(
        self, name: str, path: FilePath, *, base_version: int | None = None, timeout: Timeout = ...
    ) -> int:
        """`set_weights` from a safetensors file or a pickled dict of numpy arrays, which may be Apache SINGA's."""
        found = read_weights(path)
        found = from_singa(found, self.describe_network(name, timeout=timeout)) if is_singa(found) else found
        return self.set_weights(name, found, base_version=base_version, timeout=timeout)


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

    async def load_weights(
        self, name: str, path: FilePath, *, base_version: int | None = None, timeout: Timeout = ...
    ) -> int:
        """As `Client.load_weights`."""
        found = read_weights(path)
        found = from_singa(found, await self.describe_network(name, timeout=timeout)) if is_singa(found) else found
        return await self.set_weights(name, found, base_version=base_version, timeout=timeout)
