"""Health and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from lossd import devices
from lossd.server import metrics
from lossd_client.errors import UnavailableError

router = APIRouter(tags=["operations"])


@router.get("/healthz", summary="Whether the process can compute; restart it if not")
@router.get("/readyz", summary="Whether to send requests here")
@router.head("/healthz", include_in_schema=False)
@router.head("/readyz", include_in_schema=False)
async def health() -> dict[str, str]:
    if devices.spoiled():
        raise UnavailableError("CUDA has failed, and only a restart mends that", code="device_lost")
    return {"status": "ok"}


@router.get("/metrics", summary="Prometheus metrics", response_class=Response)
def prometheus_metrics() -> Response:
    return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)
