"""A call is a request and the way to read its reply. It does no I/O, so one definition serves every client."""

import math
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import update_wrapper
from inspect import Parameter, signature
from types import EllipsisType
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar, get_args

import numpy as np

from lossd_client.errors import InvalidError, LossdWarning
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, values

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=Callable[..., Any])

Timeout: TypeAlias = float | EllipsisType | None  # seconds; `...` for the client's own, and None for no limit
WarningHandler: TypeAlias = Callable[[LossdWarning], object]

_BINARY_FROM_ELEMENTS = 256


class Body(NamedTuple):
    parts: safetensors.Parts
    media_type: str


def encode_request(document: Document) -> Body:
    """Binary if the document's tensors are large."""
    if _elements(document) >= _BINARY_FROM_ELEMENTS:
        return Body(binary_form.encode(document), safetensors.MEDIA_TYPE)
    return Body([json_form.encode(document)], json_form.MEDIA_TYPE)


def _elements(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_elements, value.values() if isinstance(value, dict) else value))
    return values(value).size if isinstance(value, np.ndarray | UntypedTensor) else 0


def decode_reply(content: memoryview, media_type: str) -> Document:
    if media_type == safetensors.MEDIA_TYPE:
        return binary_form.decode(content)
    return json_form.decode(content, "the reply")


@dataclass(slots=True)
class ApiCall(Generic[T]):
    route: str  # such as "POST /v1/losses/{name}"
    read: Callable[[Document], T]
    timeout: Timeout
    name: str = ""
    request: Any = None  # a document with arrays for tensors, or the bytes of a file
    _: KW_ONLY
    query: Mapping[str, Any] = field(default_factory=dict)  # None values are left out
    encode: Callable[[Any], Body] = encode_request
    decode: Callable[[memoryview, str], Document] = decode_reply
    accept: str = json_form.MEDIA_TYPE
    repeatable: bool = True  # false if sending it twice could write twice
    waits_for_server: bool = False  # whether it is sent again and again, until its timeout

    def finish(self, reply: Document, on_warning: WarningHandler) -> T:
        for warning in reply.get("warnings", ()):
            on_warning(LossdWarning(warning["message"], warning["code"]))
        return self.read(reply)


def checked_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not seconds > 0:
        raise InvalidError(f"timeout is {seconds}, but must be above 0, or None to wait for ever", "timeout")
    return None if seconds == math.inf else seconds


def whole_reply(reply: Document) -> Document:
    return reply


class Sender(Protocol):
    def _send(self, call: ApiCall[T]) -> T: ...


class AsyncSender(Protocol):
    async def _send(self, call: ApiCall[T]) -> T: ...


def blocking(describe: Callable[P, ApiCall[T]]) -> Callable[Concatenate[Any, P], T]:
    """The method of `Client` that makes the call."""

    def method(client: Sender, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._send(describe(*args, **kwargs))

    return _documented_as(describe, method)


def awaitable(describe: Callable[P, ApiCall[T]]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The method of `AsyncClient` that makes the call."""

    async def method(client: AsyncSender, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await client._send(describe(*args, **kwargs))

    return _documented_as(describe, method)


def _documented_as(describe: Callable[..., Any], method: M) -> M:
    """For `help` and editors, which would take the call's first argument for `self`, and show the wrong result."""
    call = signature(describe)
    update_wrapper(method, describe)
    method.__signature__ = call.replace(  # type: ignore[attr-defined]
        parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *call.parameters.values()],
        return_annotation=get_args(call.return_annotation)[0],
    )
    return method
