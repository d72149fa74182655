"""The routes of networks."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.networks import requests
from lossd.networks.layers import Definition
from lossd.server.job import Job, priced_as_json
from lossd.server.routes import network_replies as replies
from lossd.server.routes.openapi import BINARY, schemas
from lossd.server.service import Service
from lossd.server.transport import bulk_json
from lossd.server.transport.messages import ONNX_MEDIA_TYPE, Incoming, Outgoing, as_json
from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, UnreadableError
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.json_form import Document

router = APIRouter(prefix="/v1/networks", tags=["networks"])

_ONNX_START = b"\x08"  # the tag of a model's first field
_BaseVersion = Annotated[int | None, Field(description="Refuse with 409 unless this is the newest; 0 for a new name.")]


class _ReadQuery(BaseModel):
    version: int | None = Field(None, description="By default the newest.")


class _WriteQuery(BaseModel):
    base_version: _BaseVersion = None


class _WriteOptions(Model):
    base_version: _BaseVersion = None


Name = Annotated[str, Path(examples=["digits"])]
ReadQuery = Annotated[_ReadQuery, Query()]
WriteQuery = Annotated[_WriteQuery, Query()]

_EXAMPLE = {
    "inputs": {"x": {"shape": [2]}},
    "layers": [{"name": "dense", "type": "dense", "units": 3}],
    "loss": {"name": "cross_entropy"},
}
_INPUTS = {"inputs": {"x": [[0.5, -1.0], [2.0, 0.0]]}}
_BATCH = _INPUTS | {"targets": {"target": [0, 2]}}
_PUT_SCHEMAS = schemas(Definition, replies.NetworkStored, binary=False, example=_EXAMPLE)
_PUT_SCHEMAS["requestBody"]["content"][ONNX_MEDIA_TYPE] = BINARY


@router.get("", summary="List the networks", openapi_extra=schemas(reply=replies.NetworkList, binary=False))
@router.get("/", include_in_schema=False)
async def list_networks() -> Response:
    return Job(lambda service, _: service.networks.listing(), as_json)


@router.put("/{name}", summary="Store layers, or an ONNX model, as a new version", openapi_extra=_PUT_SCHEMAS)
async def put_network(name: Name, query: WriteQuery) -> Response:
    def prepare(service: Service, incoming: Incoming) -> Task:
        base_version = _base_version(query, incoming.options())
        if incoming.media_type == ONNX_MEDIA_TYPE:
            return service.networks.put_onnx(name, bytes(incoming.body), base_version)
        if incoming.binary:
            raise UnreadableError("a network is defined by JSON layers or an ONNX model; weights go to its /weights")
        if incoming.body[:1] == _ONNX_START:
            raise UnreadableError(f"the body looks like an ONNX model; send it with Content-Type: {ONNX_MEDIA_TYPE}")
        return service.networks.put(name, json_form.decode(incoming.body), base_version)

    return Job(prepare, as_json, json_length=lambda sent, length: 0 if sent.media_type == ONNX_MEDIA_TYPE else length)


@router.get(
    "/{name}",
    summary="Describe a network: its definition, shapes and versions",
    openapi_extra=schemas(reply=replies.NetworkWithHistory, binary=False),
)
async def describe_network(name: Name, query: ReadQuery) -> Response:
    return Job(
        lambda service, _: service.networks.describe(name, query.version) | service.networks.history(name), as_json
    )


@router.delete("/{name}", summary="Remove every version", openapi_extra=schemas(reply=replies.Deleted, binary=False))
async def delete_network(name: Name) -> Response:
    return Job(lambda service, _: service.networks.delete(name), as_json)


@router.post(
    "/{name}/forward",
    summary="Run a network, and perhaps a backward pass",
    openapi_extra=schemas(requests.ForwardRequest, replies.ForwardReply, example=_INPUTS),
)
async def forward(name: Name, query: ReadQuery) -> Response:
    return Job(lambda service, incoming: service.networks.forward(name, incoming.document(), query.version))


@router.post(
    "/{name}/evaluate",
    summary="A network's loss, accuracy and gradients on a batch",
    openapi_extra=schemas(requests.EvaluateRequest, replies.EvaluateReply, example=_BATCH | {"grad": True}),
)
async def evaluate(name: Name, query: ReadQuery) -> Response:
    return Job(lambda service, incoming: service.networks.evaluate(name, incoming.document(), query.version))


@router.post(
    "/{name}/train",
    summary="Take optimizer steps, and store the result as a new version",
    openapi_extra=schemas(
        requests.TrainRequest, replies.TrainReply, example=_BATCH | {"optimizer": {"name": "adam", "lr": 0.01}}
    ),
)
async def train(name: Name) -> Response:
    return Job(lambda service, incoming: service.networks.train(name, incoming.document()))


@router.get(
    "/{name}/weights",
    summary="The weights, as safetensors keyed by name unless Accept asks for JSON",
    openapi_extra=schemas(reply=replies.WeightsReply),
)
async def get_weights(name: Name, query: ReadQuery) -> Response:
    def read(service: Service, incoming: Incoming) -> Task:
        reply = service.networks.weights(name, query.version)
        task = Task(Cost(reply=sum(array.nbytes for array in reply["weights"].values())), lambda: reply)
        return task if incoming.wants_binary(default=True) else priced_as_json(task, service.settings)

    return Job(read, _encode_weights)


@router.put(
    "/{name}/weights",
    summary="Store new weights, all of them or none, as a new version",
    openapi_extra=schemas(requests.WeightsRequest, replies.WeightsStored),
)
async def put_weights(name: Name, query: WriteQuery) -> Response:
    def prepare(service: Service, incoming: Incoming) -> Task:
        if incoming.binary:
            weights, metadata = safetensors.decode(incoming.body)
            document, options = (
                {"weights": weights},
                json_form.decode(metadata.get("lossd", "{}"), "the lossd metadata"),
            )
            options.pop("version", None)  # a file that was fetched says which version it was
        else:
            document, options = bulk_json.decode(incoming.body), {}
        return service.networks.put_weights(name, document, _base_version(query, options | incoming.options()))

    return Job(prepare, as_json)


@router.post(
    "/{name}/prune",
    summary="Remove all but the newest versions",
    openapi_extra=schemas(requests.PruneRequest, replies.Pruned, binary=False, example={"keep": 1}),
)
async def prune(name: Name) -> Response:
    return Job(lambda service, incoming: service.networks.prune(name, incoming.document()), as_json)


def _base_version(query: _WriteQuery, options: Document) -> int | None:
    given = {query.base_version, parse(_WriteOptions, options).base_version} - {None}
    if len(given) > 1:
        raise InvalidError("the query and the options name different values of base_version", "base_version", "param")
    return next(iter(given), None)


def _encode_weights(reply: Document, incoming: Incoming) -> Outgoing:
    if not incoming.wants_binary(default=True):
        return as_json(reply)
    metadata = {"lossd": json_form.encode({"version": reply["version"]}).decode()}
    return Outgoing(safetensors.encode(reply["weights"], metadata), safetensors.MEDIA_TYPE)
