"""Health and metrics."""

from fastapi import APIRouter, Request, Response

router = APIRouter(tags=["operations"])


@router.get("/healthz", summary="Whether the server can compute; restart it if not")
@router.get("/readyz", summary="Whether to send requests here")
@router.head("/healthz", include_in_schema=False)
@router.head("/readyz", include_in_schema=False)
async def health(request: Request) -> dict[str, str]:
    request.scope["lossd.service"].check_health()
    return {"status": "ok"}


@router.get("/metrics", summary="Prometheus metrics", response_class=Response)
def prometheus_metrics(request: Request) -> Response:
    from prometheus_client import CONTENT_TYPE_LATEST

    from lossd.server import metrics

    return Response(metrics.exposition(request.scope["lossd.service"].scoreboard.slots), media_type=CONTENT_TYPE_LATEST)
