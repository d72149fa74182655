"""What every request passes through: its id, the access checks, errors, metrics and the log."""

import asyncio
import itertools
import logging
import re
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lossd.engine.task import Task
from lossd.server.admission import unused
from lossd.server.admission.access import Access
from lossd.server.errors import as_error
from lossd.server.routes import losses
from lossd.server.service import Service
from lossd.server.transport.bodies import is_small
from lossd.server.transport.messages import HeaderList, Incoming, Outgoing, merge_headers
from lossd_client.errors import UnavailableError

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"})
_SHUTTING_DOWN = "the server is shutting down; try again shortly"
_log = logging.getLogger("lossd.access")


class Gate:
    """Pure ASGI, since Starlette's `BaseHTTPMiddleware` alone would cost more than a small request does."""

    def __init__(self, routes: ASGIApp, service: Service) -> None:
        self.service = service
        self._routes = routes
        self._access = Access(service.settings)
        self._logs_every_request = service.settings.access_log or service.settings.log_level == "debug"
        self._compute_jobs = losses.compute_jobs()  # these skip FastAPI's router, which would double their cost
        self._new_ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())

    def answer_at_once(self, url: str, given: HeaderList, body: bytes) -> Outgoing | Task | None:
        """The reply to a compute request that is tiny, or is turned away, which under overload must cost little.

        Any other POST must come by ASGI, with its task if it gets one here.
        """
        started, headers = perf_counter(), merge_headers(given)
        if not (job := self._compute_jobs.get(url)):
            return None
        ours = self.reply_headers(headers)
        try:
            self._access.check(url, headers)
            unused.check_headers("POST", headers)
            if not is_small(headers):
                job.check_room(self.service, Incoming(headers))
                return None
            reply = job.start(self.service, Incoming(headers, body))
        except Exception as error:
            reply = as_error(error, ours[0][1].decode())
        if not isinstance(reply, Outgoing):
            return reply
        self._record("POST", url, None, reply.status, reply.error_code, started, ours)
        return Outgoing(reply.parts, reply.media_type, reply.status, [*reply.headers, *ours])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)
        started, method, path = perf_counter(), scope["method"], scope["path"]
        scope["lossd.service"] = self.service
        scope["lossd.headers"] = headers = merge_headers(scope["headers"])
        scope["lossd.reply_headers"] = ours = self.reply_headers(headers)
        status, code = 0, None

        async def send_with_ours(message: Message) -> None:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], *ours]
            await send(message)

        job = self._compute_jobs.get(path) if method == "POST" and not scope["query_string"] else None
        try:
            if method == "OPTIONS" and (preflight := self._access.answer_preflight(headers)):
                await preflight.send(send_with_ours)
            else:
                self._access.check(path, headers)
                unused.check_headers(method, headers)
                await (job or self._routes)(scope, receive, send_with_ours)
        except (Exception, asyncio.CancelledError) as error:  # uvicorn cancels what outlasts the shutdown timeout
            refusal = as_error(
                error if isinstance(error, Exception) else UnavailableError(_SHUTTING_DOWN, code="shutting_down"),
                ours[0][1].decode(),
            )
            refusal = scope.get("lossd.refusal", refusal)  # the transport has sent its own, and hung up
            code = refusal.error_code
            if not status:
                await refusal.send(send_with_ours)
        route = None if job else getattr(scope.get("route"), "path", "other")
        return self._record(method, path, route, status, code, started, ours)

    def reply_headers(self, headers: dict[bytes, bytes]) -> HeaderList:
        """Those that every reply to this request carries. The first is its id."""
        given = headers.get(b"x-request-id")
        ours = [(b"x-request-id", given if given and _REQUEST_ID.fullmatch(given) else next(self._new_ids))]
        if b"traceparent" in headers and _TRACEPARENT.fullmatch(headers[b"traceparent"]):
            ours.append((b"traceparent", headers[b"traceparent"]))
        if b"origin" in headers:
            ours += self._access.cors_headers(headers[b"origin"])
        return ours

    def _record(
        self, method: str, path: str, route: str | None, status: int, code: str | None, started: float, ours: HeaderList
    ) -> None:
        """`route` is a template, or None for a compute request, so a caller cannot invent labels."""
        seconds, loss = perf_counter() - started, "" if route else path.rpartition("/")[2]
        labels = method if method in _METHODS else "other", route or losses.COMPUTE_ROUTE, loss, status
        self.service.scoreboard.record(labels, seconds)
        failed = status >= 500 and status != 503
        if failed or self._logs_every_request:
            facts = {"request_id": ours[0][1].decode(), "method": method, "path": path[:200], "status": status}
            facts |= {"code": code, "seconds": round(seconds, 6)}
            facts |= {"traceparent": dict(ours).get(b"traceparent", b"").decode() or None}
            _log.log(logging.ERROR if failed else logging.INFO, "request", extra=facts)
