"""The routes of the catalogue, and of compute."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Response
from pydantic import Field

from lossd.engine import catalogue, compute
from lossd.engine.requests import ComputeRequest
from lossd.engine.task import Task
from lossd.server.job import Job
from lossd.server.routes.openapi import ComputeReply, schemas
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, as_json
from lossd.validation import TensorField

COMPUTE_ROUTE = "/v1/losses/{name}"

_EXAMPLE = {"inputs": {"input": [[0, 50], [0, -150]], "target": [0, 1]}, "grad": ["input"]}

Name = Annotated[str, Path(openapi_examples={"cross_entropy": {"value": "cross_entropy"}})]
Search = Annotated[
    str | None, Query(description="Only the losses that this finds, best first.", examples=["nn.HuberLoss"])
]

router = APIRouter(tags=["losses"])


class LossRequest(ComputeRequest):
    inputs: dict[str, TensorField] = Field(description="As in the loss's own request.")
    params: dict[str, Any] = Field({}, description="As in the loss's own request.")


@router.get("/v1/losses", summary="List the losses")
async def list_losses(search: Search = None) -> Response:
    return Job(lambda *_: catalogue.listing(search), as_json, inline=True)


@router.get("/v1/losses/{name}", summary="Describe a loss: formula, inputs, parameters and an example")
async def describe_loss(name: Name) -> Response:
    return Job(lambda *_: catalogue.describe(catalogue.find(name)), as_json, inline=True)


@router.post(
    COMPUTE_ROUTE,
    operation_id="compute",
    summary="Compute a loss and its gradients; each loss also has a typed entry of its own",
    openapi_extra=schemas(LossRequest, ComputeReply, example=_EXAMPLE),
)
async def compute_loss(name: Name) -> Response:
    # Reached only to refuse a name or a query: the gate answers the rest itself.
    return _compute_job(catalogue.find(name).name)


def compute_jobs() -> dict[str, Job]:
    return {COMPUTE_ROUTE.format(name=name): _compute_job(name) for name in catalogue.losses()}


def _compute_job(name: str) -> Job:
    return Job(partial(_prepare, name), inline=True)


def _prepare(name: str, service: Service, incoming: Incoming) -> Task:
    return compute.prepare(name, incoming.document(), service.settings, service.settings.device, overwrite=True)
