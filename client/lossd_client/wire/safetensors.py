"""The safetensors format, read and written without copying the tensors."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import orjson

from lossd_client.errors import DTypeError, LimitError, UnreadableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import SAFETENSORS_CODES, SAFETENSORS_DTYPES, Array
from lossd_client.wire.tensors import read_shape

Parts: TypeAlias = list[bytes | memoryview]

MEDIA_TYPE = "application/x-safetensors"
MAX_HEADER_BYTES = 16 << 20
_ALIGNMENT = 64


def read_metadata(path: Path) -> dict[str, str]:
    """A file's metadata, without reading its tensors."""
    with path.open("rb") as file:
        length = file.read(8)
        return _header(memoryview(length + file.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES))))[1]


def decode(buffer: bytes | memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors, as views of `buffer`, and the metadata."""
    header, metadata, data = _header(memoryview(buffer))
    tensors, position = {}, 0
    for (start, end), name in sorted((_offsets(name, entry), name) for name, entry in header.items()):
        if start != position or end > len(data):
            raise UnreadableError(f"the bytes of {clip(name)} overlap others, leave a hole or are cut short", name)
        tensors[name], position = _read(name, header[name], data[start:end]), end
    if position != len(data):
        raise UnreadableError(f"the safetensors file has {len(data) - position} bytes after its last tensor")
    return {name: tensors[name] for name in header}, metadata


def encode(tensors: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> Parts:
    """The file, in parts that share memory with every tensor that is already row-major."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    parts: Parts = []
    position = 0
    for name, array in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # widest first keeps all aligned
        offsets = [position, position := position + array.nbytes]
        header[name] = {"dtype": SAFETENSORS_CODES[array.dtype], "shape": array.shape, "data_offsets": offsets}
        parts.append(array.ravel().view(np.uint8).data)
    text = orjson.dumps(header)
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return [len(text).to_bytes(8, "little") + text, *parts]


def _header(view: memoryview) -> tuple[dict[str, Any], dict[str, str], memoryview]:
    """The tensors' entries, the metadata, and the bytes after them."""
    header_bytes = int.from_bytes(view[:8], "little")
    if len(view) < 8 + header_bytes:
        raise UnreadableError("not a safetensors file: its header runs past the end")
    if header_bytes > MAX_HEADER_BYTES:
        raise LimitError(f"the safetensors header is over {MAX_HEADER_BYTES} bytes")
    header = json_form.decode(view[8 : 8 + header_bytes], "the safetensors header")
    if (metadata := header.pop("__metadata__", None)) is None:
        metadata = {}
    if not isinstance(metadata, dict) or not all(isinstance(text, str) for text in metadata.values()):
        raise UnreadableError("safetensors metadata must map strings to strings")
    return header, metadata, view[8 + header_bytes :]


def _offsets(name: str, entry: object) -> tuple[int, int]:
    match entry:
        case {"dtype": str(), "shape": list(), "data_offsets": [start, end]}:
            if type(start) is type(end) is int and 0 <= start <= end:
                return start, end
    raise UnreadableError(f"the safetensors entry {clip(name)} needs a dtype, a shape and two data_offsets", name)


def _read(name: str, entry: dict[str, Any], data: memoryview) -> Array:
    dtype = SAFETENSORS_DTYPES.get(entry["dtype"])
    if dtype is None:
        known = ", ".join(SAFETENSORS_DTYPES)
        raise DTypeError(f"{clip(name)} has dtype {clip(entry['dtype'])}; use one of {known}", name)
    if not all(type(size) is int and 0 <= size < 2**62 for size in entry["shape"]):
        raise UnreadableError(f"the shape of {clip(name)} holds something that is not a size", name)
    shape = read_shape(entry["shape"], name)
    if math.prod(shape) * dtype.itemsize != len(data):
        raise UnreadableError(f"{clip(name)} has {len(data)} bytes, which does not match its shape and dtype", name)
    return view_of(data, dtype, shape, name)


def view_of(data: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...], name: str) -> Array:
    """Raw bytes as an array, copied only if they are misaligned."""
    array: Array = np.frombuffer(data, dtype).reshape(shape)
    if dtype == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
        raise UnreadableError(f"{clip(name)} is BOOL, but holds a byte other than 0 and 1", name)
    return array if array.flags.aligned else array.copy()
