"""The application: FastAPI's routes, behind the gate."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route

from lossd.server.gate import Gate
from lossd.server.routes import losses, networks, open_inference, openapi, operations, page, verify
from lossd.server.service import Service
from lossd.server.transport.messages import as_error
from lossd.settings import Settings
from lossd_client.errors import InvalidError, LossdError, NotFoundError, clip
from lossd_client.wire import json_form


def create_app(settings: Settings) -> Gate:
    routes = FastAPIOffline(
        title="lossd",
        version=version("lossd"),
        description="Loss functions and network evaluation, on CPU or CUDA.",
        lifespan=_lifespan,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={
            "docExpansion": "none",
            "filter": True,
            "validatorUrl": None,
            "defaultModelsExpandDepth": -1,
        },
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for module in (operations, losses, verify, networks, open_inference, page):
        routes.include_router(module.router)
    # FastAPI's own route would build the document, which takes a second or two, on the event loop.
    document = cache(lambda: json.dumps(openapi.document(routes)))
    routes.router.routes.insert(
        0, Route("/openapi.json", lambda _: Response(document(), media_type=json_form.MEDIA_TYPE))
    )
    # Errors must reach the gate unanswered, so the stack starts below Starlette's own handler of last resort.
    routes.middleware_stack = routes.build_middleware_stack().app  # type: ignore[attr-defined]
    return Gate(routes, Service(settings))


@asynccontextmanager
async def _lifespan(_: object) -> AsyncIterator[None]:
    yield
    await asyncio.sleep(0.1)  # uvicorn has just cancelled the requests that outlasted the shutdown; let them say so


async def _refuse(request: Request, error: Exception) -> Response:
    """FastAPI's own refusals, in the shape of ours."""
    path = clip(request.scope["path"])
    ours: LossdError = NotFoundError(f"nothing is at {path}; /docs lists the routes")
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        ours = InvalidError(f"{problem['loc'][-1]}: {problem['msg']}", str(problem["loc"][-1]), "param")
    elif isinstance(error, HTTPException) and error.status_code == 405:
        ours = InvalidError(f"{path} does not take {clip(request.method)}", code="method")
    reply = as_error(ours)
    return Response(reply.parts[0], reply.status, getattr(error, "headers", None), reply.media_type)
