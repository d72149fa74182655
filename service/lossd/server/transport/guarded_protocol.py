"""uvicorn's HTTP protocol, with the deadlines that it lacks and errors in our own shape."""

import asyncio
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from lossd.server.gate import Gate
from lossd.server.transport.messages import Outgoing, as_error
from lossd.settings import Settings
from lossd_client.errors import LimitError, LossdError, UnavailableError, UnreadableError

_MOST_HEADER_BYTES = 1 << 16
# An upload earns a second for each of these, so that a trickle cannot hold its memory for ever.
_SLOWEST_BYTES_A_SECOND = 1 << 15


class GuardedProtocol(HttpToolsProtocol):
    """One timer a connection looks at the clock now and then, which costs a request nothing."""

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = settings.upload_timeout
        self._request_due: float | None = monotonic() + self._patience
        self._reply_due: float | None = None
        self._idle_due: float | None = None  # stands in for uvicorn's timer after a reply that it did not send
        self._header_bytes: int | None = 0  # None while a body arrives
        self._trailer_bytes = 0  # what has come since the last byte of a chunked body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._request_due is None:
            self._request_due = monotonic() + self._patience
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        else:
            self._trailer_bytes += len(data)
        self._unset_keepalive_if_required()
        self._idle_due = None
        while data:
            data = self._feed(data)
        if (self._trailer_bytes if self._header_bytes is None else self._header_bytes) > _MOST_HEADER_BYTES:
            self._refuse(LimitError(f"the headers are over {_MOST_HEADER_BYTES} bytes"))

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()  # raises if the URL is unreadable
            self._header_bytes, self._trailer_bytes = None, 0

    def on_body(self, body: bytes) -> None:
        self._trailer_bytes = 0
        if not self.cycle.response_complete:
            self._credit(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._request_due, self._header_bytes = None, 0
        super().on_message_complete()
        if self.cycle.response_complete:  # refused early; its arriving body has cancelled uvicorn's idle timer
            self._request_due = monotonic() + self._patience

    def pause_writing(self) -> None:
        self._reply_due = monotonic() + self._patience
        super().pause_writing()

    def resume_writing(self) -> None:
        self._reply_due = None
        super().resume_writing()

    def _feed(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse_unreadable()
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client and `curl --http2` offer HTTP/2 with every request, and the parser then skips the body.
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
            lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            if len(lines) <= len(self.headers):
                self._restart_parser()
                return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
            self._refuse(UnreadableError("lossd is not a proxy"))
        return b""

    def _restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn has it

    def _credit(self, count: int) -> None:
        latest = monotonic() + self._patience
        self._request_due = min((self._request_due or latest) + count / _SLOWEST_BYTES_A_SECOND, latest)

    def _watch(self) -> None:
        self._timer = self.loop.call_later(min(self._patience / 4, 1), self._watch)
        now = monotonic()
        if self._reply_due and now > self._reply_due:
            self.transport.abort()
        elif self._idle_due and now > self._idle_due:
            self.transport.close()
        elif self._request_due and self.flow.read_paused:  # the wait is ours
            self._request_due = now + self._patience
        elif self._request_due and now > self._request_due:
            message = f"the request stalled for {self._patience:g} s (LOSSD_UPLOAD_TIMEOUT)"
            self._refuse(UnavailableError(message, code="stalled"))

    def _write(self, reply: Outgoing) -> None:
        """A whole reply, past ASGI."""
        head = b"content-type: %b\r\ncontent-length: %d\r\n" % (reply.media_type.encode(), reply.length)
        others = [b"%b: %b\r\n" % header for header in reply.headers]
        self.transport.write(b"".join([STATUS_LINE[reply.status], head, *others, b"\r\n", *reply.parts]))

    def _refuse_unreadable(self) -> None:
        self._refuse(UnreadableError("the request is not valid HTTP/1.1"))

    def _refuse(self, error: LossdError) -> None:
        if self.transport.is_closing():
            return
        in_body = self._header_bytes is None
        unanswered = not self.cycle.response_started if in_body else bool(self._header_bytes)
        if unanswered and (in_body or self.cycle is None or self.cycle.response_complete):
            reply = as_error(error)
            logged = self.scope.get("lossd.request_id") if in_body else None
            request_id = cast(bytes, logged or cast(Gate, self.app).request_id(dict(self.headers or ())))
            self._write(reply._replace(headers=[(b"connection", b"close"), (b"x-request-id", request_id)]))
            if in_body:
                self.cycle.scope["lossd.status"] = reply.status  # type: ignore[typeddict-unknown-key]
        self.transport.close()
