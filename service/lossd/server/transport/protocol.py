"""uvicorn's HTTP protocol, extended. This is the only file that depends on uvicorn's private parts.

It adds timeouts, bounds on connections and errors in our own shape, and two short cuts past ASGI: a tiny request is
answered as it is parsed, and a large body is read without copies.
"""

import asyncio
import select
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from lossd.server.admission.reservations import Reservation
from lossd.server.errors import as_error
from lossd.server.gate import Gate
from lossd.server.transport.messages import SMALL_BYTES, Outgoing
from lossd_client.errors import LimitError, LossdError, UnavailableError, UnreadableError

_MOST_HEADER_BYTES = 1 << 16
_MOST_HEADERS = 256  # however short, each takes over 100 bytes to hold
_PIPELINED_BYTES = 2000  # what a parsed request takes besides its body
_PARSED_AT_ONCE = 1 << 14  # a parsed request takes up to 30 times its bytes, so few are parsed ahead of their turn
# An upload earns a second for each of these, so that a trickle cannot hold its memory for ever.
_SLOWEST_BYTES_A_SECOND = 1 << 15


class _Flow(FlowControl):
    """uvicorn resumes reading whenever a request asks for its body, however many others wait behind it."""

    backlogged = False

    def resume_reading(self) -> None:
        if not self.backlogged:
            super().resume_reading()


class Protocol(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._gate = cast(Gate, self.app)
        self._timeout = self._gate.service.settings.upload_timeout
        self._request_due: float | None = monotonic() + self._timeout
        self._reply_due: float | None = None
        self._idle_due: float | None = None  # stands in for uvicorn's timer after a reply that it did not send
        self._heard = monotonic()
        self._unparsed = bytearray()
        self._backlog = Reservation()  # for the requests that have arrived ahead of their turn
        self._in_body = False
        self._header_bytes = 0  # or, within a body, the bytes since its last piece: trailers are headers too
        self._held: bytes | None = None  # the body so far of a request that uvicorn has not been told of
        self._may_hold = False
        self._running: RequestResponseCycle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        transport.set_write_buffer_limits(0)  # so that a reply counts as unsent until its last byte has gone
        self._watch()
        if len(self.connections) > self._gate.service.settings.max_connections:
            self._close_quietest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.pipeline.clear()
        self._unparsed.clear()
        self._count_backlog()
        self.cycle = self._running or self.cycle  # uvicorn would tell the newest request, not the one being served
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._heard = monotonic()
        self._idle_due, self._may_hold = None, True  # for one request only, or a pipeline could keep the event loop
        self._unparsed += data
        self._parse()

    def pause_writing(self) -> None:
        self._reply_due = monotonic() + self._timeout
        super().pause_writing()

    def resume_writing(self) -> None:
        self._reply_due = None
        super().resume_writing()

    def on_headers_complete(self) -> None:
        if len(self.headers) > _MOST_HEADERS:
            raise _too_many_headers()  # which stops the parser
        if self.parser.should_upgrade():
            return
        free = self._may_hold and not self.flow.write_paused and (self.cycle is None or self.cycle.response_complete)
        self._may_hold = False
        if free and self.parser.get_method() == b"POST":
            self._held = b""
        else:
            self._hand_over()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._held is not None:
            self._held += body
        elif not self.cycle.response_complete:
            self._credit(len(body))
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if self._held is None or not self._answer_at_once(self._held):
            super().on_message_complete()
            if self.cycle.response_complete:  # refused early; its arriving body has cancelled uvicorn's idle timer
                self._idle_due = monotonic() + self.timeout_keep_alive
        self._request_due, self._in_body, self._header_bytes = None, False, 0

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._unparsed or self._backlog.body:
            self._parse()
            self.flow.resume_reading()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _parse(self) -> None:
        while self._unparsed and not self.pipeline and not self.transport.is_closing():
            piece = self._unparsed[:_PARSED_AT_ONCE]
            del self._unparsed[:_PARSED_AT_ONCE]
            self._header_bytes += len(piece)
            self._request_due = self._request_due or monotonic() + self._timeout
            try:
                self.parser.feed_data(piece)
                if self._held is not None and not self._unparsed:
                    self._hand_over()
            except httptools.HttpParserError:
                unreadable = len(self.headers or ()) <= _MOST_HEADERS
                self._refuse(
                    UnreadableError("the request is not valid HTTP/1.1") if unreadable else _too_many_headers()
                )
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(piece[upgrade.args[0] :])
            if self._header_bytes > _MOST_HEADER_BYTES or len(self.headers or ()) > _MOST_HEADERS:
                self._refuse(_too_many_headers())
        if self._unparsed or self.pipeline or self._backlog.body:
            self._count_backlog()
        self.flow.backlogged = len(self._unparsed) > _MOST_HEADER_BYTES
        if self.flow.backlogged:
            self.flow.pause_reading()

    def _count_backlog(self) -> None:
        count = len(self._unparsed) + _PIPELINED_BYTES * len(self.pipeline)
        try:
            self._gate.service.in_flight.admit_backlog(self._backlog, count if count > SMALL_BYTES else 0)
        except UnavailableError:
            self.transport.abort()

    def _close_quietest(self) -> None:
        """Of the connections that wait for their client. So idle ones never keep out a new one, or a health check."""
        others = cast(set[Protocol], self.connections)
        waiting = (each for each in others if each._waits_for_client() and not each.transport.is_closing())
        message = "the server holds as many connections as it may (LOSSD_MAX_CONNECTIONS); try again shortly"
        min(waiting, key=lambda each: each._heard, default=self)._refuse(UnavailableError(message))

    def _waits_for_client(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or (self._in_body and not self.pipeline)

    def _decline_upgrade(self, rest: bytearray) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with every request, and the parser then skips the body."""
        headers = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):
            return self._refuse(UnreadableError("lossd is not a proxy"))
        line = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self._unparsed[:0], self._header_bytes = b"\r\n".join([line, *headers, b"", rest]), 0
        return self._restart_parser()

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn has it

    def _answer_at_once(self, body: bytes) -> bool:
        ordinary = self.parser.should_keep_alive() and self.parser.get_http_version() == "1.1"
        result = self._gate.answer_at_once(self.url.decode("latin-1"), self.headers, body) if ordinary else None
        if isinstance(result, Outgoing):
            self._write(result)
            self._held, self._idle_due = None, monotonic() + self.timeout_keep_alive
            return True
        self._note("lossd.task", result)
        self._hand_over()
        return False

    def _hand_over(self) -> None:
        body, self._held, self._idle_due = self._held, None, None
        self._note("lossd.receive_into", lambda rest: self.transport.set_protocol(_DirectUpload(self, rest)))
        super().on_headers_complete()  # raises if the URL is unreadable
        self._in_body, self._header_bytes = True, 0
        if body:
            super().on_body(body)

    def _note(self, key: str, value: object) -> None:
        cast(dict[str, object], self.scope)[key] = value

    def _credit(self, count: int) -> None:
        self._heard = monotonic()
        latest = self._heard + self._timeout
        self._request_due = min((self._request_due or latest) + count / _SLOWEST_BYTES_A_SECOND, latest)

    def _watch(self) -> None:
        """One timer for each connection looks at the clock now and then, which costs a request nothing."""
        self._timer = self.loop.call_later(min(self._timeout / 4, 1), self._watch)
        now = monotonic()
        if (self._reply_due and now > self._reply_due) or (self.flow.read_paused and _has_hung_up(self.transport)):
            self.transport.abort()
        elif self._idle_due and now > self._idle_due:
            self.transport.close()
        elif self._request_due and (self.flow.read_paused or self.pipeline):  # the wait is ours
            self._request_due = now + self._timeout
        elif self._request_due and now > self._request_due:
            message = f"the request stalled for {self._timeout:g} s (LOSSD_UPLOAD_TIMEOUT)"
            self._refuse(UnavailableError(message, code="stalled"))

    def _write(self, reply: Outgoing) -> None:
        head = b"content-type: %b\r\ncontent-length: %d\r\n" % (reply.media_type.encode(), reply.length)
        others = [b"%b: %b\r\n" % header for header in reply.headers]
        self.transport.write(b"".join([STATUS_LINE[reply.status], head, *others, b"\r\n", *reply.parts]))

    def _refuse(self, error: LossdError) -> None:
        """Closes the connection, after answering the request that is arriving if it is its turn."""
        if self._in_body:
            its_turn = not self.pipeline and not self.cycle.response_started
        else:
            begun = self._header_bytes > 0 or self._held is not None
            its_turn = begun and (self.cycle is None or self.cycle.response_complete)
        if its_turn and not self.transport.is_closing():
            reply = as_error(error)
            headers = self.scope.get("lossd.reply_headers") if self._in_body else None
            headers = headers or self._gate.reply_headers(dict(self.headers or ()))
            self._write(reply._replace(headers=[(b"connection", b"close"), *cast(list[tuple[bytes, bytes]], headers)]))
            if self._in_body:
                self._note("lossd.refusal", reply)
        self.transport.close()


class _DirectUpload(asyncio.BufferedProtocol):
    """Stands in for a `Protocol` until `rest` is full, which saves the four copies of the usual way."""

    def __init__(self, owner: Protocol, rest: memoryview) -> None:
        self._owner, self._rest = owner, rest

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        self._owner._credit(nbytes)
        if not self._rest:
            self._rest = memoryview(b"")  # uvloop keeps this object, and even an empty view keeps its buffer
            self._owner.transport.set_protocol(self._owner)
            self._owner.on_message_complete()
            self._owner._restart_parser()

    def connection_lost(self, exc: Exception | None) -> None:
        self._rest = memoryview(b"")
        self._owner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()


def _too_many_headers() -> LimitError:
    return LimitError(f"the headers are over {_MOST_HEADER_BYTES} bytes, or over {_MOST_HEADERS} in number")


def _has_hung_up(transport: asyncio.Transport) -> bool:
    """A transport that is not reading does not see the end of the stream. Only Linux can tell without reading."""
    if transport.is_closing() or not hasattr(select, "POLLRDHUP"):
        return False
    poll = select.poll()
    poll.register(transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
    return bool(poll.poll(0))
