"""The routes of the catalogue, and of compute."""

from functools import partial

from fastapi import APIRouter, Response

from lossd.engine import catalogue, compute
from lossd.engine.task import Task
from lossd.server.job import Job
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, as_json

COMPUTE_ROUTE = "/v1/losses/{name}"

router = APIRouter(tags=["losses"])


@router.get("/v1/losses", summary="List the losses")
async def list_losses() -> Response:
    return Job(lambda *_: catalogue.listing(), as_json, inline=True)


@router.get("/v1/losses/{name}", summary="Describe a loss: formula, inputs, parameters and an example")
async def describe_loss(name: str) -> Response:
    return Job(lambda *_: catalogue.describe(catalogue.find(name)), as_json, inline=True)


@router.post(COMPUTE_ROUTE, include_in_schema=False)
async def compute_loss(name: str) -> Response:
    """Reached only to refuse a name: the gate answers for the known ones, and `openapi` lists each."""
    return _compute_job(catalogue.find(name).name)


def compute_jobs() -> dict[str, Job]:
    return {COMPUTE_ROUTE.format(name=name): _compute_job(name) for name in catalogue.losses()}


def _compute_job(name: str) -> Job:
    return Job(partial(_prepare, name), inline=True)


def _prepare(name: str, service: Service, incoming: Incoming) -> Task:
    return compute.prepare(name, incoming.document(), service.settings, service.settings.device, overwrite=True)
