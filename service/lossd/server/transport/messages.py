"""A request's body as a document, and a document as a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from starlette.types import Send

from lossd.server.transport import bulk_json
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.buffers import slices
from lossd_client.wire.json_form import Document

Headers: TypeAlias = dict[bytes, bytes]
HeaderList: TypeAlias = list[tuple[bytes, bytes]]

ONNX_MEDIA_TYPE = "application/x-onnx"
OPTIONS_HEADER = b"lossd-options"
SMALL_BYTES = 1 << 15  # a body or reply up to this size is not worth counting
_SLICE_BYTES = 1 << 20
_BINARY, _JSON = safetensors.MEDIA_TYPE.encode(), json_form.MEDIA_TYPE.encode()


def merge_headers(given: HeaderList) -> Headers:
    """The values of a repeated header are joined, as HTTP defines, so that none is dropped."""
    headers = dict(given)
    if len(headers) < len(given):
        values: dict[bytes, dict[bytes, None]] = {name: {} for name in headers}
        for name, value in given:
            values[name][value] = None
        return {name: b", ".join(each) for name, each in values.items()}
    return headers


@dataclass(slots=True, init=False)
class Incoming:
    headers: Headers
    body: bytes | memoryview
    media_type: str
    binary: bool
    has_unread_options: bool

    def __init__(self, headers: Headers, body: bytes | memoryview = b"") -> None:
        self.headers, self.body = headers, body
        self.media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower().decode("latin-1")
        self.binary = self.media_type == safetensors.MEDIA_TYPE
        self.has_unread_options = OPTIONS_HEADER in headers

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def announced_length(self) -> int:
        return int(self.headers.get(b"content-length", 0))

    def json_length(self, length: int) -> int:
        """Of a safetensors file that is its header, whose length is unknown until the body has been read."""
        if not self.binary:
            return length
        header = int.from_bytes(self.body[:8], "little")
        return header if header <= min(length - 8, safetensors.MAX_HEADER_BYTES) else 0

    def wants_binary(self, default: bool | None = None) -> bool:
        """The format that `Accept` names, else `default`, else the request's own."""
        accept = self.headers.get(b"accept", b"").lower()
        binary, text = _BINARY in accept, _JSON in accept
        return binary if binary != text else self.binary if default is None else default

    def options(self) -> Document:
        """The fields of `Lossd-Options`. A request that has them is refused unless its handler reads them."""
        self.has_unread_options = False
        options = self.headers.get(OPTIONS_HEADER)
        return {} if options is None else json_form.decode(options, "the Lossd-Options header")

    def document(self) -> Document:
        """The body, JSON or safetensors, with its tensors decoded or ready for `read_tensors`."""
        fields = self.options()
        return binary_form.decode(self.body, fields) if self.binary else bulk_json.decode(self.body) | fields


class Outgoing(NamedTuple):
    parts: safetensors.Parts
    media_type: str = json_form.MEDIA_TYPE
    status: int = 200
    headers: Sequence[tuple[bytes, bytes]] = ()
    error_code: str | None = None

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))

    async def send(self, send: Send) -> None:
        length = self.length
        headers = [(b"content-type", self.media_type.encode()), (b"content-length", b"%d" % length), *self.headers]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        if length <= SMALL_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(self.parts)})
        parts = self.parts if length > _SLICE_BYTES else [b"".join(self.parts)]
        for piece in slices(parts, _SLICE_BYTES):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        return await send({"type": "http.response.body"})  # returns once the last piece has gone


def as_asked(reply: Document, incoming: Incoming) -> Outgoing:
    if incoming.wants_binary():
        return Outgoing(binary_form.encode(reply), safetensors.MEDIA_TYPE)
    return as_json(reply)


def as_json(reply: Document, _: Incoming | None = None) -> Outgoing:
    return Outgoing([json_form.encode(reply)])
