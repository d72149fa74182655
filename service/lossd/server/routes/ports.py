"""The route that verifies a port of a network."""

from typing import Literal

from fastapi import APIRouter, Response
from pydantic import Field

from lossd.engine.task import Task
from lossd.server.job import Job
from lossd.server.routes.networks import Name, ReadQuery
from lossd.server.routes.openapi import schemas
from lossd.server.routes.verify import Cause, Check, VerifyReply
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming
from lossd.verify.networks.request import PortRequest

router = APIRouter(prefix="/v1/networks", tags=["networks"])


class LayerCheck(Check):
    dtype: str = Field(description="The type that the tensor is held to.")  # type: ignore[assignment]


class LayerCause(Cause):
    layer: str = Field(description="Where it is, which may be between two of the given values.")


class PortReply(VerifyReply):
    first: str | None = Field(description="The first layer that is wrong, given the candidate's own inputs to it.")
    checks: dict[str, LayerCheck] = Field(description="In the network's order.")  # type: ignore[assignment]
    causes: list[LayerCause]  # type: ignore[assignment]
    matched: dict[str, str] = Field(description="The value or parameter that each checked name was taken for.")
    unmatched: list[str] = Field(description="The candidate's names that stand for nothing in the network.")
    runtime: Literal["graph", "onnxruntime"]
    version: int


_EXAMPLE = {"inputs": {"x": [[0.5, -1.0]]}, "candidate": {"outputs": {"dense": [[0.25, -0.5, 1.0]]}}}


@router.post(
    "/{name}/verify",
    summary="Judge a port's numbers layer by layer, and name the first wrong layer and the cause",
    openapi_extra=schemas(PortRequest, PortReply, example=_EXAMPLE),
)
async def verify_network(name: Name, query: ReadQuery) -> Response:
    def prepare(service: Service, incoming: Incoming) -> Task:
        from lossd.verify.networks import diagnosis  # it imports onnx, which a server of losses never needs

        document = incoming.document()
        return service.networks.using(name, query.version, lambda network: diagnosis.prepare(network, document))

    return Job(prepare)
