"""The routes under /v2."""

from functools import partial
from importlib.metadata import version as installed

from fastapi import APIRouter, Depends, Request, Response

from lossd.engine.task import Task
from lossd.server.job import Job
from lossd.server.routes import openapi, operations
from lossd.server.routes.open_inference import codec, models
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, as_json

router = APIRouter(prefix="/v2", tags=["open inference"])
_INFER = openapi.schemas(codec.InferRequest, binary=False)


@router.get("", summary="Server metadata")
async def server_metadata() -> dict[str, str | list[str]]:
    return {"name": "lossd", "version": installed("lossd"), "extensions": ["binary_tensor_data"]}


@router.get("/health/live", summary="Liveness")
async def live(request: Request) -> dict[str, bool]:
    return {"live": bool(await operations.health(request))}


@router.get("/health/ready", summary="Readiness")
async def ready(request: Request) -> dict[str, bool]:
    return {"ready": bool(await operations.health(request))}


async def model_metadata(model: str, request: Request) -> Response:
    version = request.path_params.get("version")
    return Job(lambda service, _: models.metadata(service, model, version), as_json, inline=_is_loss(model))


async def model_ready(model: str, request: Request) -> Response:
    version = request.path_params.get("version")
    return Job(
        lambda service, _: {"name": models.metadata(service, model, version)["name"], "ready": True},
        as_json,
        inline=_is_loss(model),
    )


async def infer(model: str, request: Request) -> Response:
    version = request.path_params.get("version")

    def prepare(service: Service, incoming: Incoming) -> Task:
        return models.infer(service, model, version, *codec.decode(incoming, service.settings))

    return Job(prepare, codec.encode, inline=_is_loss(model), json_length=codec.json_length)


async def _declare_version(version: str) -> None:
    """Puts the path's parameter in the OpenAPI document."""


for _path, _declared in [("/models/{model}", []), ("/models/{model}/versions/{version}", [Depends(_declare_version)])]:
    _add = partial(router.add_api_route, dependencies=_declared)
    _add(_path, model_metadata, summary="A loss's or network's inputs and outputs")
    _add(f"{_path}/ready", model_ready, summary="Whether a loss or network exists")
    _add(f"{_path}/infer", infer, methods=["POST"], summary="Compute a loss, or run a network", openapi_extra=_INFER)


def _is_loss(model: str) -> bool:
    return not model.startswith(models.NETWORK_PREFIX)
