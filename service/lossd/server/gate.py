"""What every request passes through: its id, the access checks, errors, metrics and the log."""

import asyncio
import itertools
import logging
import re
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lossd.server import metrics
from lossd.server.admission.access import Access
from lossd.server.routes import losses
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, Outgoing, as_error
from lossd_client.errors import UnavailableError

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_SHUTTING_DOWN = "the server is shutting down; try again shortly"
_log = logging.getLogger("lossd")


class Gate:
    """Pure ASGI, since Starlette's `BaseHTTPMiddleware` alone would cost more than a small request does."""

    def __init__(self, routes: ASGIApp, service: Service) -> None:
        self._routes = routes
        self._service = service
        self._access = Access(service.settings)
        self._access_log = service.settings.access_log
        self._compute_jobs = losses.compute_jobs()
        self._new_ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())

    def answer_at_once(self, path: str, headers: dict[bytes, bytes], body: bytes) -> Outgoing | None:
        """The reply to a POST that is a tiny compute request. Any other has to come by ASGI."""
        if not (job := self._compute_jobs.get(path)):
            return None
        started, request_id = perf_counter(), self.request_id(headers)
        try:
            self._access.check(path, headers)
            reply = job.at_once(self._service, Incoming(headers, body))
        except Exception as error:
            reply = as_error(error, request_id.decode())
        if not isinstance(reply, Outgoing):
            return None
        self._record("POST", path, None, reply.status, started, request_id)
        return Outgoing(reply.parts, reply.media_type, reply.status, (*reply.headers, (b"x-request-id", request_id)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)
        started, status, path = perf_counter(), 0, scope["path"]
        scope["lossd.service"] = self._service
        scope["lossd.headers"] = headers = dict(scope["headers"])
        scope["lossd.request_id"] = request_id = self.request_id(headers)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        # A compute request skips FastAPI's router, which would double its cost.
        job = self._compute_jobs.get(path) if scope["method"] == "POST" else None
        try:
            self._access.check(path, headers)
            await (job or self._routes)(scope, receive, send_with_id)
        except (Exception, asyncio.CancelledError) as error:  # uvicorn cancels what outlasts the shutdown timeout
            failure = error if isinstance(error, Exception) else UnavailableError(_SHUTTING_DOWN, code="shutting_down")
            reply = as_error(failure, request_id.decode())
            if not status:
                await reply.send(send_with_id)

        route = None if job else getattr(scope.get("route"), "path", "other")
        return self._record(scope["method"], path, route, scope.get("lossd.status", status), started, request_id)

    def request_id(self, headers: dict[bytes, bytes]) -> bytes:
        given = headers.get(b"x-request-id")
        return given if given and _REQUEST_ID.fullmatch(given) else next(self._new_ids)

    def _record(
        self, method: str, path: str, route: str | None, status: int, started: float, request_id: bytes
    ) -> None:
        """`route` is None for a compute request."""
        seconds = perf_counter() - started
        metrics.record(route or losses.COMPUTE_ROUTE, "" if route else path.rpartition("/")[2], status, seconds)
        if self._access_log or (status >= 500 and status != 503):
            facts = {"request_id": request_id.decode(), "method": method, "path": path[:200], "status": status}
            _log.info("request", extra=facts | {"seconds": round(seconds, 6)})
