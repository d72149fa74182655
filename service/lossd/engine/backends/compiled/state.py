"""What a plug-in reads besides its arguments. A kernel holds that as it was, so it is good only until that changes."""

import hashlib
import pickle
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from lossd.spec.declaration import Loss

# Their code reads no setting of a plug-in's.
_LIBRARIES = sys.stdlib_module_names | {"lossd", "lossd_client", "numpy", "pydantic", "torch"}
_MOST_BYTES = 1 << 22  # more would take longer to read than a kernel saves


def state_of(loss: Loss) -> bytes | None:
    """A digest of the globals and closures that the function reaches, or None if they cannot all be looked into."""
    if loss.built_in:
        return b""
    try:
        _StatePickler(digest := _Digest()).dump(loss.function)
    except Exception:
        return None
    return digest.hash.digest()


class _Digest:
    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise OverflowError
        self.hash.update(data)


class _StatePickler(pickle.Pickler):
    """pickle records only the name of a function or a class. This records what is in them, never to be loaded."""

    def reducer_override(self, value: Any) -> Any:
        contents = _contents(value)
        return NotImplemented if contents is None else (list, (), contents)


def _contents(value: object) -> tuple[Any, ...] | None:
    match value:
        case Tensor():
            return value.shape, value.dtype, value.detach().contiguous().view(-1).view(torch.uint8).numpy()
        case FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            if _is_library(value.__globals__["__name__"]):  # it may be a decorator's wrapper
                return id(value.__code__), [each for each in cells if isinstance(each, FunctionType)]
            names = _names_in(value.__code__)
            found = [space[name] for name in names for space in (value.__globals__, sys.modules) if name in space]
            read = [*_with_attributes([*cells, *found], names, set())]
            return id(value.__code__), read, value.__defaults__, value.__kwdefaults__, _members(value)
        case type() if not _is_library(value.__module__):
            return value.__bases__, _members(value)
        case Loss():
            return (value.function,)
        case MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget,)
    return None


def _with_attributes(values: list[Any], names: tuple[str, ...], seen: set[ModuleType]) -> Iterator[Any]:
    """A module stands for those of its attributes that the code names."""
    for value in values:
        if not isinstance(value, ModuleType):
            yield value
        elif value not in seen and value.__name__.partition(".")[0] != "torch":
            seen.add(value)
            yield from _with_attributes([vars(value)[name] for name in names if name in vars(value)], names, seen)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*code.co_names, *inner)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _members(owner: type | FunctionType) -> list[Any]:
    """Its attributes and methods, without Python's own records."""
    members = vars(owner).items()
    return [each for name, each in members if isinstance(each, FunctionType) or not name.startswith(("__", "_abc_"))]
