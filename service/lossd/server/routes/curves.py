"""The route that gives a loss's curve."""

from fastapi import APIRouter, Response

from lossd.engine import catalogue, curves
from lossd.engine.task import Task
from lossd.server.job import Job
from lossd.server.routes.losses import Name
from lossd.server.routes.openapi import schemas
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, as_json

router = APIRouter(tags=["losses"])


@router.post(
    "/v1/losses/{name}/curve",
    summary="The loss and its derivatives against one number, such as the error or the logit",
    openapi_extra=schemas(curves.CurveRequest, curves.CurveReply, example={"start": -2, "stop": 2, "points": 5}),
)
async def loss_curve(name: Name) -> Response:
    loss = catalogue.find(name)

    def prepare(service: Service, incoming: Incoming) -> Task:
        return curves.prepare(loss, incoming.document(), service.settings, service.settings.device)

    return Job(prepare, as_json)
