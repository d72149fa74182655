"""Reading a request's body. `admit` is told its size before the memory is taken, and may refuse it."""

import zlib
from collections.abc import Callable

from starlette.types import Message, Receive, Scope

from lossd.limits import checkpoint
from lossd.server.transport.messages import SMALL_BYTES, Headers, Incoming
from lossd_client.errors import UnavailableError, UnreadableError, clip
from lossd_client.wire.buffers import allocate, slices
from lossd_client.wire.dtypes import DTYPES

_SLICE_BYTES = 1 << 20


def is_small(headers: Headers) -> bool:
    """Whether the body needs no admission."""
    plain = b"transfer-encoding" not in headers and b"content-encoding" not in headers
    return plain and int(headers.get(b"content-length", 0)) <= SMALL_BYTES


async def read_body(
    incoming: Incoming, scope: Scope, receive: Receive, admit: Callable[[int], None] | None
) -> bytes | memoryview:
    length = incoming.announced_length
    if admit and length:
        admit(length)
        return await _read_announced(length, scope, receive)
    body, more = bytearray(), bool(length) or b"transfer-encoding" in incoming.headers
    while more:
        message = _connected(await receive())
        if admit:
            admit(len(body) + len(message["body"]))
        body += message["body"]
        more = message.get("more_body", False)
    return memoryview(body)


def inflate(incoming: Incoming, admit: Callable[[int], None]) -> None:
    encoding = incoming.header(b"content-encoding").strip().lower()
    if encoding in ("", "identity"):
        return
    if encoding not in ("gzip", "deflate"):
        raise UnreadableError(f"the Content-Encoding {clip(encoding)} is unknown; use gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
    pieces, incoming.body = slices([incoming.body], _SLICE_BYTES), b""  # zlib copies whatever it leaves unread
    body = bytearray()
    rest: bytes | memoryview
    for rest in pieces:
        while rest and not inflater.unused_data:
            try:
                body += inflater.decompress(rest, 4 * _SLICE_BYTES)
            except zlib.error:
                raise UnreadableError(f"the body is not valid {encoding}") from None
            checkpoint()
            admit(len(body))
            rest = inflater.unconsumed_tail
    if not inflater.eof or inflater.unused_data:
        raise UnreadableError(f"the {encoding} body is cut short, or has bytes after its end")
    incoming.body = memoryview(body)


async def _read_announced(length: int, scope: Scope, receive: Receive) -> memoryview:
    buffer, filled, more = allocate((length,), DTYPES["uint8"]).data, 0, True
    while more:
        message = _connected(await receive())
        buffer[filled : (filled := filled + len(message["body"]))] = message["body"]
        more = message.get("more_body", False)
        if more and filled < length and "lossd.receive_into" in scope:
            scope["lossd.receive_into"](buffer[filled:])  # the next message then marks the end of the body
            filled = length
    return buffer[:filled]


def _connected(message: Message) -> Message:
    if message["type"] == "http.disconnect":
        raise UnavailableError("the client has left", code="abandoned")
    return message
