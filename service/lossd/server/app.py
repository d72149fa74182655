"""The application: FastAPI's routes, behind the gate."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from urllib.parse import quote

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.routing import Match

from lossd.server.admission import unused
from lossd.server.gate import Gate
from lossd.server.routes import curves, docs, losses, networks, open_inference, openapi, operations, page, ports, verify
from lossd.server.scoreboard import Scoreboard
from lossd.server.service import Service
from lossd.settings import Settings
from lossd_client.errors import InvalidError, NotFoundError, clip


def create_app(settings: Settings, scoreboard: Scoreboard | None = None) -> Gate:
    routes = FastAPI(
        title="lossd",
        version=version("lossd"),
        description="Loss functions and network evaluation, on CPU or CUDA.",
        lifespan=_lifespan,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for module in (operations, losses, curves, verify, networks, ports, open_inference, openapi):
        routes.include_router(module.router, dependencies=[Depends(unused.check_query_and_body)])
    for module in (page, docs):  # for browsers, whose addresses pick up queries on the way
        routes.include_router(module.router)
    # Errors must reach the gate unanswered, so the stack starts below Starlette's own handler of last resort.
    routes.middleware_stack = routes.build_middleware_stack().app  # type: ignore[attr-defined]
    return Gate(routes, Service(settings, scoreboard or Scoreboard()))


@asynccontextmanager
async def _lifespan(_: object) -> AsyncIterator[None]:
    yield
    await asyncio.sleep(0.1)  # uvicorn has just cancelled the requests that outlasted the shutdown; let them say so


async def _refuse(request: Request, error: Exception) -> Response:
    """Turns FastAPI's own refusals into ours."""
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        raise InvalidError(f"{problem['loc'][-1]}: {problem['msg']}", str(problem["loc"][-1]), "param")
    path: str = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 405:
        request.scope["lossd.reply_headers"].append((b"allow", (error.headers or {}).get("Allow", "GET").encode()))
        raise InvalidError(f"{clip(path)} does not take {clip(request.method)}", code="method")
    unslashed = {**request.scope, "path": path.removesuffix("/")}
    if path.endswith("/") and any(route.matches(unslashed)[0] != Match.NONE for route in request.app.routes):
        # Relative, where Starlette's own redirect would lose a proxy's prefix.
        query = request.scope["query_string"].decode("latin-1")
        return RedirectResponse(f"../{quote(path.split('/')[-2])}{'?' if query else ''}{query}")
    raise NotFoundError(f"nothing is at {clip(path)}; /docs lists the routes")
