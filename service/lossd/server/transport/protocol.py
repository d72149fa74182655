"""Two short cuts past ASGI: a tiny request is answered as it is parsed, and a large body is read without copies."""

import asyncio
from time import monotonic
from typing import cast

import httptools

from lossd.server.gate import Gate
from lossd.server.job import is_small
from lossd.server.transport.guarded_protocol import GuardedProtocol


class Protocol(GuardedProtocol):
    """A request that may be tiny is held back from uvicorn until the bytes at hand have been parsed."""

    _held: bytes | None = None  # its body so far
    _may_hold = False

    def data_received(self, data: bytes) -> None:
        self._may_hold = True  # for one request only, or a pipeline of them could keep the event loop
        super().data_received(data)

    def on_headers_complete(self) -> None:
        free = self._may_hold and not self.flow.write_paused and (self.cycle is None or self.cycle.response_complete)
        self._may_hold = False
        if free and self.parser.get_method() == b"POST":
            self._held = b""
        else:
            self._hand_over()

    def on_body(self, body: bytes) -> None:
        if self._held is None:
            super().on_body(body)
        else:
            self._held += body

    def on_message_complete(self) -> None:
        if self._held is not None:
            if self._answer(self._held):
                return
            self._hand_over()
        super().on_message_complete()

    def _feed(self, data: bytes) -> bytes:
        rest = super()._feed(data)
        if self._held is not None and not self.transport.is_closing():
            try:
                self._hand_over()
            except httptools.HttpParserError:  # uvicorn reads the URL only now
                self._refuse_unreadable()
        return rest

    def _answer(self, body: bytes) -> bool:
        parser, headers = self.parser, dict(self.headers)
        ordinary = parser.should_keep_alive() and parser.get_http_version() == "1.1" and not parser.should_upgrade()
        path = self.url.decode("latin-1")
        reply = ordinary and is_small(headers) and cast(Gate, self.app).answer_at_once(path, headers, body)
        if reply:
            self._write(reply)
            self._held = self._request_due = None
            self._header_bytes, self._idle_due = 0, monotonic() + self.timeout_keep_alive
        return bool(reply)

    def _hand_over(self) -> None:
        body, self._held, self._idle_due = self._held, None, None
        self.scope["lossd.receive_into"] = self._receive_into  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
        if body:
            super().on_body(body)

    def _receive_into(self, rest: memoryview) -> None:
        """Read the rest of the body from the socket straight into `rest`. The next ASGI message marks its end."""
        self.transport.set_protocol(_DirectUpload(self, rest))


class _DirectUpload(asyncio.BufferedProtocol):
    """Stands in for a `Protocol` until a buffer is full, which saves the four copies of the usual way."""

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
            self._owner._restart_parser()
            self._owner.on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()
