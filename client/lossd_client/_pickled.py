"""Reading a pickled dict of numpy arrays, and nothing else.

A pickle names the functions that rebuild its objects. Here each of numpy's names maps to a substitute that only
reads bytes, so nothing that the file names is ever imported or called, numpy included.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from lossd_client.errors import DTypeError, LossdError, UnreadableError, clip
from lossd_client.wire.dtypes import DTYPES, Array

_BY_CODE = {"bfloat16" if name == "bfloat16" else dtype.str[1:]: dtype for name, dtype in DTYPES.items()}
_EXPECTED = "a weights pickle is a dict of numpy arrays, such as {name: tensor.numpy()}"


def read_arrays(content: bytes) -> dict[str, Array]:
    """The arrays by name. A plain integer, which is how SINGA notes its version, counts as a scalar array."""
    try:
        found = _Unpickler(io.BytesIO(content), encoding="latin1").load()
        if not isinstance(found, dict) or not all(isinstance(name, str) for name in found):
            raise UnreadableError(f"the pickle holds no dict of names; {_EXPECTED}")
        return {name: _finished(name, value) for name, value in found.items()}
    except LossdError:
        raise
    except Exception as error:  # damage can surface as almost any exception
        raise UnreadableError(f"the pickle is damaged: {clip(error)}") from None


class _DType:
    def __init__(self, code: str, *_flags: object) -> None:
        if code not in _BY_CODE:
            raise DTypeError(f"the pickle holds an array of dtype {clip(code)}; use one of {', '.join(DTYPES)}")
        self.dtype = _BY_CODE[code]
        self.big_endian = False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.big_endian = state[1] == ">"

    def read(self, raw: bytes | str) -> Array:
        array: Array = np.frombuffer(raw.encode("latin1") if isinstance(raw, str) else raw, self.dtype)
        return array.byteswap() if self.big_endian else array


class _Array:
    def __init__(self, array: Array | None = None) -> None:
        self.array = array

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, column_major, raw = state
        self.array = _from_buffer(raw, dtype, shape, "F" if column_major else "C").array


def _from_buffer(raw: bytes, dtype: _DType, shape: tuple[int, ...], order: Any, axes: Any = None) -> _Array:
    flat = dtype.read(raw)
    return _Array(flat.reshape(shape).transpose(axes) if order == "K" else flat.reshape(shape, order=order))


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.dtype": _DType,
    "numpy.core.multiarray._reconstruct": lambda _class, _shape, _code: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, raw: _from_buffer(raw, dtype, (), "C"),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _encoding: text.encode("latin1"),  # bytes, before protocol 3
    "__builtin__.bytes": lambda: b"",
}
_ONLY_NAMED = {"numpy.ndarray": "ndarray", "ml_dtypes.bfloat16": "bfloat16"}


class _Unpickler(pickle._Unpickler):
    """Python's unpickler, with bytearrays read as bytes: C's, or a bytearray, allocates whatever size a file claims."""

    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]}

    def find_class(self, module: str, name: str) -> Any:
        path = re.sub(r"^numpy\._core", "numpy.core", f"{module}.{name}")  # numpy 2 renamed it
        if path in _ONLY_NAMED:
            return _ONLY_NAMED[path]
        if path not in _STAND_INS:
            raise UnreadableError(f"the pickle asks for {clip(path)}, which is refused; {_EXPECTED}")
        # A pickle can set attributes on whatever it is handed, so it gets a new function each time.
        return lambda *arguments: _STAND_INS[path](*arguments)


def _finished(name: str, value: object) -> Array:
    if type(value) is int:
        return np.array(value, np.int64)
    if isinstance(value, _Array) and value.array is not None:
        return value.array
    raise UnreadableError(f"{clip(name)} in the pickle is not an array; {_EXPECTED}", name)
