"""Between Arrow, numpy and Python. Arrow's own `array` and `to_numpy` import pandas, which is slow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.files.blocks import ArrowArray
from lossd_client.wire.dtypes import Array


def to_numpy(array: ArrowArray) -> Array:
    """Of numbers or booleans. A null becomes 0."""
    if array.null_count:
        known = to_numpy(array.drop_null())
        filled = np.zeros(len(array), known.dtype)
        filled[to_numpy(array.is_valid())] = known
        return filled
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(np.bool_)
    return np.from_dlpack(array)


def from_numpy(values: Array) -> ArrowArray:
    """Of a vector of numbers."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_strings(texts: Sequence[str]) -> ArrowArray:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def select(array: ArrowArray, rows: Array) -> ArrowArray:
    """By a mask or by indices."""
    return array.take(from_numpy(np.flatnonzero(rows) if rows.dtype == np.bool_ else rows))


def matches(texts: ArrowArray, pattern: str) -> Array:
    return to_numpy(pc.match_substring_regex(texts, pattern))


def may_contain(texts: ArrowArray, characters: bytes) -> bool:
    """A search of the raw bytes, which is many times quicker than one cell by cell."""
    raw = bytes(texts.buffers()[2] or b"")
    return any(character in raw for character in characters)


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.null())


def plain(array: ArrowArray) -> ArrowArray:
    """With no dictionary or extension around its values, and with one type for all text."""
    if isinstance(array, pa.ExtensionArray):
        return plain(array.cast(pa.bool_()) if array.type == pa.bool8() else array.storage)
    if pa.types.is_dictionary(array.type):
        return plain(array.dictionary).take(array.indices)  # Arrow cannot decode polars' string views
    is_other_text = array.type != pa.string() and (is_text(array.type) or pa.types.is_decimal(array.type))
    return array.cast(pa.string()) if is_other_text else array
