"""Calls as httpx requests, and replies as documents or errors."""

import math
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

import httpx

from lossd_client import errors
from lossd_client._calls import ApiCall
from lossd_client.errors import InvalidError, LossdError, UnavailableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.buffers import allocate, slices
from lossd_client.wire.dtypes import DTYPES
from lossd_client.wire.json_form import Document

# httpcore copies what is left of a chunk after every partial send, so one large chunk costs quadratic time.
_CHUNK_BYTES = 1 << 19
_FROM_SOCKET_BYTES = 1 << 23
_CONNECT_SECONDS = 10

_ERRORS: dict[int, type[LossdError]] = {
    400: errors.UnreadableError,
    401: errors.AccessError,
    403: errors.AccessError,
    404: errors.NotFoundError,
    408: UnavailableError,
    409: errors.ConflictError,
    413: errors.LimitError,
    422: errors.InvalidError,
    502: UnavailableError,
    503: UnavailableError,
    504: UnavailableError,
    507: errors.StorageError,
}
_ERRORS_BY_CODE: dict[str, type[LossdError]] = {"dtype": errors.DTypeError} | dict.fromkeys(
    ("storage", "damaged", "newer_format"), errors.StorageError
)


class Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A call, encoded once for all its attempts."""

    def __init__(self, call: ApiCall[Any], timeout: float | None) -> None:
        self._method, path = call.route.split()
        self._path = path.format(name=_path_segment(call.name)) if "{name}" in path else path
        self._query = {name: value for name, value in call.query.items() if value is not None} or None
        self._timeout = httpx.Timeout(timeout, connect=min(timeout or math.inf, _CONNECT_SECONDS))
        self._headers = {"accept": call.accept, "accept-encoding": "identity"}
        self._parts: list[bytes | memoryview] = []
        if call.request is not None:
            self._parts, self._headers["content-type"] = call.encode(call.request)
            self._headers["content-length"] = str(sum(map(len, self._parts)))

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        whole = b"".join(self._parts) if sum(map(len, self._parts)) <= _CHUNK_BYTES else None
        built = http.build_request(
            self._method, self._path, params=self._query, headers=self._headers, content=whole, timeout=self._timeout
        )
        if whole is not None:
            return built
        return httpx.Request(self._method, built.url, headers=built.headers, stream=self, extensions=built.extensions)

    def __iter__(self) -> Iterator[Any]:
        return slices(self._parts, _CHUNK_BYTES)

    async def __aiter__(self) -> AsyncIterator[Any]:
        for chunk in self:
            yield chunk


def _path_segment(name: str) -> str:
    """Servers and proxies unescape a slash, so a name with one would reach another route."""
    if not isinstance(name, str) or not name.strip(".") or "/" in name or not name.isprintable():
        raise InvalidError(f"{clip(repr(name))} is not a name", "name")
    return quote(name, safe="")


class Download:
    """Collects a reply in one buffer, which its tensors then share."""

    def __init__(self, response: httpx.Response, *, from_socket: bool) -> None:
        self._response, self._from_socket = response, from_socket
        length = 0 if "content-encoding" in response.headers else int(response.headers.get("content-length", 0))
        self._buffer = allocate((length,), DTYPES["uint8"]).data if length else bytearray()
        self._filled = 0

    def write(self, chunk: bytes) -> memoryview | None:
        """Returns the rest of the buffer, where that is large enough to be worth filling from the socket."""
        self._buffer[self._filled : (end := self._filled + len(chunk))] = chunk
        self._filled = end
        large = self._from_socket and len(self._buffer) - end >= _FROM_SOCKET_BYTES
        return memoryview(self._buffer)[end:] if large else None

    def mark_full(self) -> None:
        self._filled = len(self._buffer)

    def reply(self, call: ApiCall[Any]) -> Document:
        """Raises the error that the server sent, if it sent one."""
        content, headers = memoryview(self._buffer)[: self._filled], self._response.headers
        if self._response.is_success:
            return call.decode(content, headers.get("content-type", "").partition(";")[0])
        error = _error(self._response, content)
        error.request_id = headers.get("x-request-id")
        if isinstance(error, UnavailableError) and (seconds := headers.get("retry-after", "")).isdecimal():
            error.retry_after = float(seconds)
        raise error


def _error(response: httpx.Response, content: memoryview) -> LossdError:
    kind = _ERRORS.get(response.status_code, LossdError)
    try:
        sent = json_form.decode(content)
        return _ERRORS_BY_CODE.get(sent["code"], kind)(
            sent["error"], sent.get("field"), sent["code"], sent.get("index")
        )
    except (LossdError, KeyError, TypeError):  # from a proxy, or some other program
        return kind(f"the server answered {response.status_code} {clip(response.reason_phrase)}", code="http")
