"""The routes under /v2."""

from importlib.metadata import version as installed

from fastapi import APIRouter, Request, Response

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


@router.get("/models/{model}", summary="A loss's or network's inputs and outputs")
@router.get("/models/{model}/versions/{version}", summary="The same, of one version")
async def model_metadata(model: str, version: str | None = None) -> Response:
    return Job(lambda service, _: models.metadata(service, model, version), as_json, inline=_is_loss(model))


@router.get("/models/{model}/ready", summary="Whether a loss or network exists")
@router.get("/models/{model}/versions/{version}/ready", summary="The same, of one version")
async def model_ready(model: str, version: str | None = None) -> Response:
    return Job(
        lambda service, _: {"name": models.metadata(service, model, version)["name"], "ready": True},
        as_json,
        inline=_is_loss(model),
    )


@router.post("/models/{model}/infer", summary="Compute a loss, or run a network", openapi_extra=_INFER)
@router.post("/models/{model}/versions/{version}/infer", summary="The same, with one version", openapi_extra=_INFER)
async def infer(model: str, version: str | None = None) -> Response:
    def prepare(service: Service, incoming: Incoming) -> Task:
        return models.infer(service, model, version, *codec.decode(incoming, service.settings))

    return Job(prepare, codec.encode, inline=_is_loss(model), json_length=codec.json_length)


def _is_loss(model: str) -> bool:
    return not model.startswith(models.NETWORK_PREFIX)
