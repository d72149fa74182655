"""The way of every request that does work: admit, read, prepare, run, encode, send."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lossd.engine.task import Task
from lossd.limits import Cost, Limits
from lossd.server.admission.reservations import Reservation
from lossd.server.admission.unused import unused_options
from lossd.server.service import Service
from lossd.server.transport.bodies import inflate, is_small, read_body
from lossd.server.transport.messages import SMALL_BYTES, Incoming, Outgoing, as_asked
from lossd_client.wire.json_form import Document

Handler: TypeAlias = Callable[[Service, Incoming], Task | Document]
Encoder: TypeAlias = Callable[[Document, Incoming], Outgoing]

_SMALL_WORK = 1e7  # about a millisecond at most, where a thread would cost more than it saves
_SMALL_REPLY = 4 * SMALL_BYTES  # the gradients of a small body, as JSON
_DECODING_FACTOR = 16  # JSON takes up to this many times its own size to decode
_TEXT_FACTOR = 5  # how many times larger a tensor is as JSON


@dataclass
class Job(Response):
    """What a route returns. `handler` gets the request on a compute thread, and gives a task or the reply itself.

    `inline` promises that the handler never blocks, which lets a tiny request stay on the event loop.
    `json_length` says how much of a body of a given length the handler will read as JSON.
    """

    handler: Handler
    encode: Encoder = as_asked
    inline: bool = False
    json_length: Callable[[Incoming, int], int] = Incoming.json_length

    background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = scope["lossd.service"]
        incoming, held = Incoming(scope["lossd.headers"]), Reservation()
        admit = partial(self._admit, service, incoming, held)
        result: Outgoing | Task | None = scope.pop("lossd.task", None)  # the transport may have prepared it
        try:
            if not (small := is_small(incoming.headers)):
                self.check_room(service, incoming)
            if result is None:
                incoming.body = await read_body(incoming, scope, receive, None if small else admit)
                result = self.start(service, incoming) if small else None
            if not isinstance(result, Outgoing):
                result = await service.scheduler.run(partial(self._finish, service, incoming, held, result), receive)
                # A reply may be a view of the body, and so keep all of it.
                service.in_flight.hold(held, min(held.body, len(incoming.body)), result.length)
            await result.send(send)
        finally:
            incoming.body = b""  # a compute thread may hold the request a while longer
            if held.body or held.reply:
                service.in_flight.hold(held, 0, 0)
                service.keep_memory()

    def check_room(self, service: Service, incoming: Incoming) -> None:
        """For a large body, before it is read."""
        self._check_size(service.settings, incoming, incoming.announced_length)
        service.scheduler.check_queue()

    def start(self, service: Service, incoming: Incoming) -> Outgoing | Task | None:
        """On the event loop, for a small body: the reply if the work is tiny too, else the task if it is prepared."""
        self._check_size(service.settings, incoming, len(incoming.body))
        if not self.inline:
            return None
        task = self._prepare(service, incoming)
        tiny = task.cost.work <= _SMALL_WORK and task.cost.reply <= _SMALL_REPLY
        return self.encode(task.run(), incoming) if tiny else task

    def _finish(self, service: Service, incoming: Incoming, held: Reservation, task: Task | None) -> Outgoing:
        if task is None:
            if not is_small(incoming.headers):
                inflate(incoming, partial(self._admit, service, incoming, held))
                self._admit(service, incoming, held, len(incoming.body))  # its first bytes may tell of more JSON
            task = self._prepare(service, incoming)
        if task.cost.reply > SMALL_BYTES:
            service.in_flight.admit_reply(held, int(task.cost.reply))
        with service.scheduler.memory(task.cost.memory):
            return self.encode(task.run(), incoming)

    def _prepare(self, service: Service, incoming: Incoming) -> Task:
        task = self.handler(service, incoming)
        if incoming.has_unread_options:
            raise unused_options()
        if not isinstance(task, Task):
            reply = task
            return Task(Cost(), lambda: reply)
        as_text = self.encode is as_asked and not incoming.wants_binary()
        return priced_as_json(task, service.settings) if as_text else task

    def _check_size(self, limits: Limits, incoming: Incoming, length: int) -> None:
        if length > limits.max_json or length > limits.max_body:
            limits.check("max_json" if self.json_length(incoming, length) == length else "max_body", length, "the body")

    def _admit(self, service: Service, incoming: Incoming, held: Reservation, length: int) -> None:
        self._check_size(service.settings, incoming, length)
        text = self.json_length(incoming, length)
        decoding = (_DECODING_FACTOR - 1) * text if text > SMALL_BYTES else 0
        service.in_flight.admit_body(held, max(length + decoding, held.body))


def priced_as_json(task: Task, limits: Limits) -> Task:
    """The text is the reply, and a second copy of it exists while it is made."""
    memory, work, text = task.cost.memory, task.cost.work, task.cost.reply * _TEXT_FACTOR
    if text > limits.max_reply:
        limits.check("max_reply", text, "the reply as JSON, not binary,")
    return Task(Cost(memory + text, work, text), task.run) if text > SMALL_BYTES else task
