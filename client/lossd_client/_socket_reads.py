"""Reading the rest of a large reply from its socket straight into a buffer.

httpx would copy it four times, 64 KB at a time. This relies on its holding nothing back once it has given a chunk,
and on its dropping the connection afterwards, since it never sees the reply end. Each function says whether it read.
"""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx


def read_rest(response: httpx.Response, rest: memoryview) -> bool:
    connection = (stream := _stream(response)) and stream.get_extra_info("socket")
    if type(connection) is not socket.socket:  # under TLS it is a subclass
        return False
    with _as_httpx_errors(response):
        while rest:
            rest = _after(connection.recv_into(rest), rest)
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
    loop, seconds = asyncio.get_running_loop(), response.request.extensions["timeout"]["read"]
    # A duplicate, since the loop will not read from a descriptor that a transport owns.
    descriptor = os.dup(transport.get_extra_info("socket").fileno())
    with _as_httpx_errors(response), socket.socket(fileno=descriptor) as connection:
        connection.setblocking(False)
        while rest:
            async with asyncio.timeout(seconds):
                rest = _after(await loop.sock_recv_into(connection, rest), rest)
            await asyncio.sleep(0)  # a read that need not wait gives other tasks no turn
    return True


def _stream(response: httpx.Response) -> Any:
    unframed = response.http_version == "HTTP/1.1" and "transfer-encoding" not in response.headers
    return response.extensions.get("network_stream") if unframed else None


def _after(count: int, rest: memoryview) -> memoryview:
    if not count:
        raise ConnectionError("the reply was cut short")
    return rest[count:]


@contextmanager
def _as_httpx_errors(response: httpx.Response) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
        raise kind(str(error), request=response.request) from error
