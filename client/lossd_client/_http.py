"""Calls as httpx requests, replies as values or errors, and when to try again."""

import random
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from lossd_client import errors
from lossd_client._calls import Call, Reply
from lossd_client.errors import LossdError, UnavailableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.buffers import allocate, slices
from lossd_client.wire.dtypes import DTYPES
from lossd_client.wire.safetensors import Parts

# httpcore copies what is left of a chunk after every partial send, so one large chunk costs quadratic time.
_CHUNK_BYTES = 1 << 19
_DIRECT_FROM_BYTES = 1 << 23
_LONGEST_WAIT = 30.0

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


@dataclass
class _Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    parts: Parts

    def __iter__(self) -> Iterator[Any]:
        return slices(self.parts, _CHUNK_BYTES)

    async def __aiter__(self) -> AsyncIterator[Any]:
        for chunk in self:
            yield chunk


def request(http: httpx.Client | httpx.AsyncClient, call: Call[Any]) -> httpx.Request:
    headers = {"accept": call.accept, "accept-encoding": "identity"}
    query = {name: value for name, value in call.query.items() if value is not None} or None
    if call.body is None:
        return http.build_request(call.method, call.path, params=query, headers=headers)
    length = sum(map(len, call.body.parts))
    headers |= {"content-type": call.body.media_type, "content-length": str(length)}
    whole = b"".join(call.body.parts) if length <= _CHUNK_BYTES else None
    built = http.build_request(call.method, call.path, params=query, headers=headers, content=whole)
    if whole is None:
        built = httpx.Request(
            call.method, built.url, headers=built.headers, stream=_Upload(call.body.parts), extensions=built.extensions
        )
    return built


class Download:
    """Collects a reply in one buffer, which its tensors then share."""

    def __init__(self, response: httpx.Response) -> None:
        self._response = response
        length = 0 if "content-encoding" in response.headers else int(response.headers.get("content-length", 0))
        self._buffer = allocate((length,), DTYPES["uint8"]).data if length else memoryview(b"")
        self._filled = 0
        self._unannounced = bytearray()

    def write(self, chunk: bytes) -> None:
        if self._buffer:
            self._buffer[self._filled : (end := self._filled + len(chunk))] = chunk
            self._filled = end
        else:
            self._unannounced += chunk

    def finish_from_socket(self) -> bool:
        """Read the rest of a large reply straight into the buffer, and say whether that was done.

        httpx would copy it four times, 64 KB at a time. It holds nothing back once it has given a chunk, and drops
        the connection afterwards, since it never sees the reply end.
        """
        response, stream = self._response, self._response.extensions.get("network_stream")
        if len(self._buffer) - self._filled < _DIRECT_FROM_BYTES or "transfer-encoding" in response.headers:
            return False
        connection = stream and response.http_version == "HTTP/1.1" and stream.get_extra_info("socket")
        if type(connection) is not socket.socket:  # not under TLS
            return False
        try:
            while self._filled < len(self._buffer):
                if not (count := connection.recv_into(self._buffer[self._filled :])):
                    raise ConnectionError("the reply was cut short")
                self._filled += count
        except OSError as error:
            kind = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
            raise kind(str(error), request=response.request) from error
        return True

    def reply(self) -> Reply:
        """Raises the error that the server sent, if it sent one."""
        media_type = self._response.headers.get("content-type", "").partition(";")[0]
        reply = Reply(media_type, self._buffer[: self._filled] or memoryview(self._unannounced))
        if self._response.is_success:
            return reply
        raise _error(self._response, reply)


def _error(response: httpx.Response, reply: Reply) -> LossdError:
    kind = _ERRORS.get(response.status_code, LossdError)
    try:
        document = json_form.decode(reply.content)
        error = _ERRORS_BY_CODE.get(document["code"], kind)(
            document["error"], document.get("field"), document["code"], document.get("index")
        )
    except (LossdError, KeyError):  # from a proxy, or some other program
        return kind(f"the server answered {response.status_code} {clip(response.reason_phrase)}", code="http")
    if isinstance(error, UnavailableError) and (seconds := response.headers.get("retry-after", "")).isdigit():
        error.retry_after = float(seconds)
    return error


def pause_before_retry(call: Call[Any], error: Exception, attempt: int, retries: int) -> float:
    """Seconds to wait. Raises instead if the server may have acted on a call that cannot be repeated."""
    turned_away = isinstance(error, UnavailableError) and error.code == "overloaded"
    never_sent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    broke_off = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError | UnavailableError)
    if attempt < retries and (turned_away or never_sent or (broke_off and call.repeatable)):
        asked = error.retry_after if isinstance(error, UnavailableError) else None
        return min(asked or 0.1 * 2.0**attempt, _LONGEST_WAIT) * random.uniform(1, 1.5)
    if not isinstance(error, httpx.RequestError):
        raise error
    server = f"{error.request.url.scheme}://{error.request.url.netloc.decode()}"
    if isinstance(error, httpx.TimeoutException) and not never_sent:
        raise UnavailableError(f"{server} did not answer in time", code="timeout") from error
    raise UnavailableError(f"no answer from {server}: {error or type(error).__name__}", code="unreachable") from error
