"""A call is a request and the way to read its reply. It does no I/O, so one definition serves both clients."""

from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import update_wrapper
from inspect import Parameter, signature
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, get_args
from urllib.parse import quote

import numpy as np

from lossd_client.errors import InvalidError, clip
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, WireTensor, read_tensor, values

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=Callable[..., Any])

_BINARY_FROM_ELEMENTS = 256


@dataclass(frozen=True)
class Body:
    parts: safetensors.Parts
    media_type: str


@dataclass(frozen=True)
class Reply:
    media_type: str
    content: bytes | memoryview

    def document(self) -> Document:
        """With the tensors of `outputs` and `grads` as numpy arrays."""
        if self.media_type == safetensors.MEDIA_TYPE:
            return binary_form.decode(self.content)
        return json_form.decode(self.content, "the reply")


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    read: Callable[[Reply], T]
    body: Body | None = None
    query: Mapping[str, Any] = field(default_factory=dict)  # None values are left out
    accept: str = json_form.MEDIA_TYPE
    repeatable: bool = True  # false if sending it twice could write twice


def segment(name: str) -> str:
    """A name as one step of a path. Servers and proxies unescape a slash, which would then reach another route."""
    if not isinstance(name, str) or not name.strip(".") or "/" in name or not name.isprintable():
        raise InvalidError(f"{clip(repr(name))} is not a name", "name")
    return quote(name, safe="")


def tensors(section: str, given: Mapping[str, object] | None) -> dict[str, WireTensor | None] | None:
    """The caller's values for one section of a request, such as `inputs`."""
    if given is None:
        return None
    if not _is_named(given):
        raise InvalidError(f"{section} must map names to tensors", section, "input")
    return {name: None if value is None else read_tensor(value, f"{section}.{name}") for name, value in given.items()}


def options(section: str, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The caller's parameters, with numpy's and torch's numbers as Python's."""
    if given is None:
        return None
    if not _is_named(given):
        raise InvalidError(f"{section} must map names to values", section, "param")
    return {name: value.tolist() if hasattr(type(value), "tolist") else value for name, value in given.items()}


def _is_named(given: object) -> bool:
    return isinstance(given, Mapping) and all(isinstance(name, str) for name in given)


def body(document: Mapping[str, Any]) -> Body:
    """Binary if the document's tensors are large. Fields that are None are left out."""
    document = {name: value for name, value in document.items() if value is not None}
    if _elements(document) >= _BINARY_FROM_ELEMENTS:
        return Body(binary_form.encode(document), safetensors.MEDIA_TYPE)
    return Body([json_form.encode(document)], json_form.MEDIA_TYPE)


def _elements(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_elements, value.values()))
    return values(value).size if isinstance(value, np.ndarray | UntypedTensor) else 0


class _Sender(Protocol):
    def _send(self, call: Call[T]) -> T: ...


class _AsyncSender(Protocol):
    async def _send(self, call: Call[T]) -> T: ...


def blocking(describe: Callable[P, Call[T]]) -> Callable[Concatenate[Any, P], T]:
    """The method of `Client` that makes the call."""

    def method(client: _Sender, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._send(describe(*args, **kwargs))

    return _documented_as(describe, method)


def awaitable(describe: Callable[P, Call[T]]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The method of `AsyncClient` that makes the call."""

    async def method(client: _AsyncSender, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await client._send(describe(*args, **kwargs))

    return _documented_as(describe, method)


def _documented_as(describe: Callable[..., Any], method: M) -> M:
    """For `help` and editors, which would take the call's first argument for `self`, and show a `Call` coming back."""
    call = signature(describe)
    update_wrapper(method, describe)
    method.__signature__ = call.replace(  # type: ignore[attr-defined]
        parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *call.parameters.values()],
        return_annotation=get_args(call.return_annotation)[0],
    )
    return method
