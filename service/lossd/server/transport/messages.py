"""A request's body as a document, and a document or an error as a reply."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from starlette.types import Send

from lossd.limits import Limits
from lossd.server.transport import bulk_json
from lossd_client import errors
from lossd_client.errors import LossdError, UnavailableError, UnreadableError, clip
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.buffers import slices
from lossd_client.wire.json_form import Document

ONNX_MEDIA_TYPE = "application/x-onnx"
JSON_FACTOR = 5  # how many times larger a tensor is as text
_SLICE_BYTES = 1 << 20
_log = logging.getLogger("lossd")


@dataclass(slots=True)
class Incoming:
    headers: dict[bytes, bytes]
    body: bytes | memoryview = b""

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def media_type(self) -> str:
        return self.header(b"content-type").partition(";")[0].strip().lower()

    @property
    def binary(self) -> bool:
        return self.media_type == safetensors.MEDIA_TYPE

    @property
    def size_limit(self) -> str:
        """The setting that bounds this body."""
        packed = self.media_type in (safetensors.MEDIA_TYPE, ONNX_MEDIA_TYPE)
        return "max_body" if packed or b"inference-header-content-length" in self.headers else "max_json"

    def wants_binary(self, default: bool | None = None) -> bool:
        """The format that `Accept` names, else `default`, else the request's own."""
        accept = self.header(b"accept").lower()
        binary, text = safetensors.MEDIA_TYPE in accept, json_form.MEDIA_TYPE in accept
        return binary if binary != text else self.binary if default is None else default

    def document(self) -> Document:
        """The body, JSON or safetensors, with its tensors decoded or ready for `read_tensors`."""
        options = self.headers.get(b"lossd-options")
        fields = json_form.decode(options, "the Lossd-Options header") if options else {}
        return binary_form.decode(self.body, fields) if self.binary else bulk_json.decode(self.body) | fields

    def inflate(self, limits: Limits, admit: Callable[[int], None]) -> None:
        """`admit` is told the size as it grows, and may refuse it."""
        encoding = self.header(b"content-encoding").strip().lower()
        if encoding in ("", "identity"):
            return
        if encoding not in ("gzip", "deflate"):
            raise UnreadableError(f"the Content-Encoding {clip(encoding)} is unknown; use gzip or deflate")
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either header
        body = bytearray()
        rest: bytes | memoryview
        for rest in slices([self.body], _SLICE_BYTES):  # zlib copies whatever it leaves unread
            while rest and not inflater.unused_data:
                try:
                    body += inflater.decompress(rest, 4 * _SLICE_BYTES)
                except zlib.error:
                    raise UnreadableError(f"the body is not valid {encoding}") from None
                limits.check(self.size_limit, len(body), "the inflated body")
                admit(max(len(body), len(self.body)))
                rest = inflater.unconsumed_tail
        self.body = memoryview(body)
        if not inflater.eof or inflater.unused_data:
            raise UnreadableError(f"the {encoding} body is cut short, or has bytes after its end")


class Outgoing(NamedTuple):
    parts: safetensors.Parts
    media_type: str = json_form.MEDIA_TYPE
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ()

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))

    async def send(self, send: Send) -> None:
        length = self.length
        headers = [(b"content-type", self.media_type.encode()), (b"content-length", b"%d" % length), *self.headers]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        if length <= _SLICE_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(self.parts)})
        for piece in slices(self.parts, _SLICE_BYTES):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        return await send({"type": "http.response.body"})


def as_asked(reply: Document, incoming: Incoming) -> Outgoing:
    if incoming.wants_binary():
        return Outgoing(binary_form.encode(reply), safetensors.MEDIA_TYPE)
    return as_json(reply, incoming)


def as_json(reply: Document, _: Incoming | None = None) -> Outgoing:
    return Outgoing([json_form.encode(reply)])


_STATUS_BY_CODE = {"forbidden": 403, "method": 405, "stalled": 408, "abandoned": 499, "storage_full": 507}
_STATUS: dict[type, int] = {
    errors.UnreadableError: 400,
    errors.AccessError: 401,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.LimitError: 413,
    errors.InvalidError: 422,
    errors.DTypeError: 422,
    UnavailableError: 503,
    LossdError: 500,
}
_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


def as_error(error: Exception, request_id: str = "") -> Outgoing:
    """The one place where an error gets its status."""
    cpu_is_full = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if cpu_is_full or isinstance(error, MemoryError | torch.OutOfMemoryError):
        error = UnavailableError(
            "the device ran out of memory; try again, or send a smaller batch", code="out_of_memory"
        )
    if not isinstance(error, LossdError):
        _log.error("a request failed", exc_info=error, extra={"request_id": request_id})
        error = LossdError(f"lossd failed on this request; its log has the details under {request_id}")
    status = _STATUS_BY_CODE.get(error.code) or next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
    return Outgoing([json_form.encode(error.document())], status=status, headers=_HEADERS.get(status, ()))
