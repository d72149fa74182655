"""Documents as JSON text. A document is a dict of JSON values and tensors."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import orjson

from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.wire.dtypes import FLOATS, NAMES, Array, name_of
from lossd_client.wire.tensors import OverflowingLiteral, UntypedTensor

Document: TypeAlias = dict[str, Any]

MEDIA_TYPE = "application/json"

# A list takes two characters to write and about 100 bytes to hold, so beyond this many each must have some content.
_FREE_CONTAINERS = 1 << 19
_CHARACTERS_PER_CONTAINER = 10
_SPELLINGS = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
_SPELT_AT_ONCE_BYTES = 1 << 18


def decode(text: bytes | memoryview | str, what: str = "the body", *, limit_nesting: bool = True) -> Document:
    """Parse an object, refusing duplicate keys. Tensors stay as they were written, for `read_tensor`."""
    try:
        source = text if isinstance(text, str) else str(text, "utf-8-sig")
        if limit_nesting:
            _check_nesting(source, what)
        document = json.loads(source, object_pairs_hook=_without_duplicates, parse_float=_read_float)
    except InvalidError:
        raise
    except RecursionError:
        raise InvalidError(f"{what} is nested too deeply", code="shape") from None
    except UnicodeDecodeError:
        raise UnreadableError(f"{what} is not UTF-8 JSON; binary needs its own Content-Type") from None
    except ValueError as error:
        raise UnreadableError(f"{what} is not JSON: {clip(error, 100)}") from None
    if not isinstance(document, dict):
        raise UnreadableError(f"{what} must be a JSON object")
    return document


def encode(document: Mapping[str, Any] | list[Any]) -> bytes:
    try:
        return orjson.dumps(_prepare(document), _dtype_name, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise InvalidError(f"an option cannot be written as JSON: {error}", code="param") from None


def numbers(array: Array) -> orjson.Fragment:
    """The elements as nested JSON lists, with the non-finite ones spelt as strings."""
    if array.itemsize == 2 and array.dtype in FLOATS:
        array = array.astype(np.float32)
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" not in text:
        return orjson.Fragment(text)
    pieces = list(_spell_nulls(text, array))
    del text
    return orjson.Fragment(b"".join(pieces))


def _spell_nulls(text: bytes, array: Array) -> Iterator[bytes]:
    """orjson writes null for every non-finite number. A piece at a time, so that they need no memory of their own."""
    kinds = ((array == np.inf) + np.uint8(2) * (array == -np.inf))[~np.isfinite(array)]
    start = 0
    while start < len(text):
        end = text.find(b",", start + _SPELT_AT_ONCE_BYTES) + 1 or len(text)
        count = text.count(b"n", start, end)
        yield text[start:end].replace(b"null", b"%b") % tuple(_SPELLINGS[kinds[:count]].tolist())
        start, kinds = end, kinds[count:]


def _check_nesting(source: str, what: str) -> None:
    containers = source.count("[") + source.count("{") + 2 * source.count(":")  # a key takes twice a list's memory
    if containers > _FREE_CONTAINERS + len(source) // _CHARACTERS_PER_CONTAINER:
        problem = f"{what} is nested too deeply for its size, with {containers:,} lists, objects and keys"
        raise InvalidError(f"{problem}; send tensors with a shape and flat data, or as safetensors", code="shape")


def _prepare(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _prepare(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        if value.dtype not in NAMES:
            raise TypeError(f"it is an array of {clip(value.dtype)}")
        return {"dtype": NAMES[value.dtype], "shape": value.shape, "data": numbers(value.ravel())}
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else _spell(float(value))
    if isinstance(value, list | tuple):
        return [_prepare(item) for item in value]
    if isinstance(value, UntypedTensor):
        return numbers(value.array) if value.array.ndim else _prepare(value.array.item())
    return value


def _dtype_name(value: object) -> str:
    if name := name_of(value):
        return name
    raise TypeError


def _spell(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _read_float(text: str) -> float | OverflowingLiteral:
    value = float(text)
    return OverflowingLiteral(text) if math.isinf(value) else value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Document:
    document = dict(pairs)
    if len(document) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UnreadableError(f"the key {clip(key)!r} appears twice", clip(key))
    return document
