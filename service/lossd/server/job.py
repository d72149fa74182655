"""The way of every request that does work: admit, read, prepare, run, encode, send."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lossd.engine.task import Task
from lossd.limits import Cost
from lossd.server.service import Service
from lossd.server.transport.messages import JSON_FACTOR, Incoming, Outgoing, as_asked
from lossd_client.errors import UnavailableError
from lossd_client.wire.buffers import allocate
from lossd_client.wire.dtypes import DTYPES
from lossd_client.wire.json_form import Document

Handler: TypeAlias = Callable[[Service, Incoming], Task | Document]
Encoder: TypeAlias = Callable[[Document, Incoming], Outgoing]

# Below both of these a call takes about a millisecond at most, and a thread would cost more than it saves.
_SMALL_BYTES = 1 << 15
_SMALL_WORK = 1e7
# JSON takes up to this many times its own size to decode.
_DECODING_FACTOR = 16


@dataclass
class Job(Response):
    """What a route returns. `handler` gets the request on a compute thread, and gives a task or the reply itself.

    `inline` promises that the handler never blocks, which lets a tiny request stay on the event loop.
    """

    handler: Handler
    encode: Encoder = as_asked
    inline: bool = False

    background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = scope["lossd.service"]
        incoming = Incoming(scope["lossd.headers"])
        if not is_small(incoming.headers):
            return await self._serve_large(service, incoming, scope, receive, send)
        message = await receive()
        incoming.body = message.get("body", b"")
        while message.get("more_body"):
            message = await receive()
            incoming.body = bytes(incoming.body) + message.get("body", b"")
        _check_connected(message["type"])
        result = self.at_once(service, incoming)
        if isinstance(result, Outgoing):
            return await result.send(send)
        return await self._serve_on_thread(
            service, incoming, lambda: result or self._prepare(service, incoming), receive, send
        )

    def at_once(self, service: Service, incoming: Incoming) -> Outgoing | Task | None:
        """For a small body: the reply if the work is tiny too, or else the task if it has been prepared."""
        if len(incoming.body) > service.smallest_size_limit:
            service.settings.check(incoming.size_limit, len(incoming.body), "the body")
        if not self.inline:
            return None
        task = self._prepare(service, incoming)
        return self.encode(task.run(), incoming) if task.cost.work <= _SMALL_WORK else task

    async def _serve_large(
        self, service: Service, incoming: Incoming, scope: Scope, receive: Receive, send: Send
    ) -> None:
        limit, length = incoming.size_limit, int(incoming.headers.get(b"content-length", 0))
        service.settings.check(limit, length, "the body")
        service.scheduler.check_queue()
        factor = _DECODING_FACTOR if limit == "max_json" else 1
        held = 0

        def admit(count: int) -> None:
            nonlocal held
            service.scheduler.admit(count * factor, held)
            held = count * factor

        def prepare() -> Task:
            incoming.inflate(service.settings, admit)
            return self._prepare(service, incoming)

        try:
            if length:
                admit(length)
                incoming.body = await _read_announced(length, scope, receive)
            else:
                body, more = bytearray(), True
                while more:
                    message = await receive()
                    _check_connected(message["type"])
                    service.settings.check(limit, len(body) + len(message["body"]), "the body")
                    admit(len(body) + len(message["body"]))
                    body += message["body"]
                    more = message.get("more_body", False)
                incoming.body = memoryview(body)
            await self._serve_on_thread(service, incoming, prepare, receive, send)
        finally:
            incoming.body = b""  # a compute thread or a traceback may hold the request a while longer
            service.scheduler.hold(-held)

    async def _serve_on_thread(
        self, service: Service, incoming: Incoming, prepare: Callable[[], Task], receive: Receive, send: Send
    ) -> None:
        def work() -> Outgoing:
            task = prepare()
            if task.cost.reply > _SMALL_BYTES:
                service.scheduler.check_unsent(task.cost.reply)
            with service.scheduler.memory(task.cost.memory):
                return self.encode(task.run(), incoming)

        outgoing = await service.scheduler.run(work, receive)
        with service.scheduler.sending(outgoing.length):
            await outgoing.send(send)

    def _prepare(self, service: Service, incoming: Incoming) -> Task:
        task = self.handler(service, incoming)
        if not isinstance(task, Task):
            reply = task
            return Task(Cost(), lambda: reply)
        text_bytes = task.cost.reply * JSON_FACTOR
        if text_bytes > service.settings.max_reply and self.encode is as_asked and not incoming.wants_binary():
            service.settings.check("max_reply", text_bytes, "the reply as JSON, not safetensors,")
        return task


def is_small(headers: dict[bytes, bytes]) -> bool:
    """Whether the body needs no admission."""
    plain = b"transfer-encoding" not in headers and b"content-encoding" not in headers
    return plain and int(headers.get(b"content-length", 0)) <= _SMALL_BYTES


async def _read_announced(length: int, scope: Scope, receive: Receive) -> memoryview:
    buffer, filled, more = allocate((length,), DTYPES["uint8"]).data, 0, True
    while more:
        message = await receive()
        _check_connected(message["type"])
        buffer[filled : (filled := filled + len(message["body"]))] = message["body"]
        more = message.get("more_body", False)
        if more and filled < length and "lossd.receive_into" in scope:
            scope["lossd.receive_into"](buffer[filled:])
            filled = length
    return buffer[:filled]


def _check_connected(message_type: str) -> None:
    if message_type == "http.disconnect":
        raise UnavailableError("the client has left", code="abandoned")
