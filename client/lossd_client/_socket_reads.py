"""Reading the rest of a large reply from its socket straight into a buffer.

httpx would copy it four times, 64 KB at a time. This relies on its holding nothing back once it has given a chunk,
and on its dropping the connection afterwards, since it never sees the reply end. Each function says whether it read.
"""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any

import httpx

_FOR_EVER = 1e6  # seconds


def read_rest(response: httpx.Response, rest: memoryview) -> bool:
    connection = (stream := _stream(response)) and stream.get_extra_info("socket")
    if type(connection) is not socket.socket:  # under TLS it is a subclass
        return False
    _fill(rest, connection, response)
    return True


async def read_rest_async(response: httpx.Response, rest: memoryview) -> bool:
    stream = getattr(_stream(response), "_stream", None)  # anyio's, which under TLS has no `_protocol`
    queue = getattr(getattr(stream, "_protocol", None), "read_queue", None)
    transport = getattr(stream, "_transport", None)
    if queue is None or transport is None or transport.is_closing() or os.name != "posix":
        return False
    transport.pause_reading()
    for chunk in queue:
        rest[: len(chunk)] = chunk[: len(rest)]
        rest = rest[len(chunk) :]
    # On a thread, since the loop's own reads cost more than the copying does. It owns a duplicate of the socket.
    connection = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
    # With no timeout at all, the descriptor that both share would become a blocking one.
    connection.settimeout(response.request.extensions["timeout"]["read"] or _FOR_EVER)

    def fill() -> None:
        with connection:
            _fill(rest, connection, response)

    try:
        await asyncio.to_thread(fill)
    except asyncio.CancelledError:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # which ends the thread's read
        raise
    return True


def _stream(response: httpx.Response) -> Any:
    unframed = response.http_version == "HTTP/1.1" and "transfer-encoding" not in response.headers
    return response.extensions.get("network_stream") if unframed else None


def _fill(rest: memoryview, connection: socket.socket, response: httpx.Response) -> None:
    try:
        while rest:
            if not (count := connection.recv_into(rest)):
                raise ConnectionError("the reply was cut short")
            rest = rest[count:]
    except OSError as error:
        kind = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
        raise kind(str(error), request=response.request) from error
