"""Documents as JSON text. A document is a dict of JSON values and tensors."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import orjson

from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.wire.dtypes import FLOATS, NAMES, Array, name_of
from lossd_client.wire.tensors import OverflowingLiteral, UntypedTensor

Document: TypeAlias = dict[str, Any]

MEDIA_TYPE = "application/json"


def decode(text: bytes | memoryview | str, what: str = "the body") -> Document:
    """Parse an object, refusing duplicate keys. Tensors stay as they were written, for `read_tensor`."""
    try:
        source = text if isinstance(text, str) else str(text, "utf-8-sig")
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
    if b"n" in text:  # orjson wrote null
        spelt = tuple(_spell(value).encode() for value in array[~np.isfinite(array)].tolist())
        text = text.replace(b"null", b'"%b"') % spelt
    return orjson.Fragment(text)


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
