"""JSON bodies through simdjson, whose arrays go straight into numpy.

This accepts only what it can prove regular. The rest, and every error, is left to the strict reader.
"""

import operator
from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import numpy as np
import simdjson

from lossd.validation import MAX_OPTION_VALUES
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import MAX_RANK, REPLY_SECTIONS, REQUEST_SECTIONS, UntypedTensor

_TENSOR_SECTIONS = frozenset({*REQUEST_SECTIONS, *REPLY_SECTIONS})
_MOST_KEYS = 1024  # simdjson finds a key by linear search
_FREE_ROWS = 1 << 20
_BYTES_PER_ROW = 2
_NUMPY_COUNTS_FASTER_FROM = 1 << 14


def decode(body: bytes | memoryview) -> Document:
    try:
        return _decode_regular(body)
    except (ValueError, TypeError, RuntimeError, LookupError):
        pass  # leaving the handler frees the parser, which takes many times the body's size
    return json_form.decode(body)


def _decode_regular(body: bytes | memoryview) -> Document:
    root, reader = simdjson.Parser().parse(body), _Reader(len(body))
    if type(root) is not simdjson.Object:
        raise ValueError
    document = reader.read_object(root, holds_tensors=False)
    # simdjson flattens an array nested deeper than its neighbours, which leaves a bracket unaccounted for.
    if reader.arrays != _count_brackets(body):
        raise ValueError
    return document


class _Reader:
    """Gives up where its work would grow faster than the body, since the strict reader refuses such a body at once."""

    def __init__(self, length: int) -> None:
        self.arrays = 0
        self._values_left = MAX_OPTION_VALUES
        self._rows_left = _FREE_ROWS + length // _BYTES_PER_ROW

    def read_object(self, source: Any, *, holds_tensors: bool) -> Document:
        self._values_left -= (keys := len(source))
        if keys > _MOST_KEYS or self._values_left < 0:
            raise ValueError
        document: Document = {}
        for key in source:
            if key in document or "\0" in key:
                raise ValueError
            value = source[key]
            if type(value) is simdjson.Object:
                value = self.read_object(value, holds_tensors=key in _TENSOR_SECTIONS and not holds_tensors)
            elif type(value) is simdjson.Array:
                if holds_tensors:
                    value = self._read_tensor(value, exact=False)
                elif key == "data":
                    declared = source.get("dtype", source.get("datatype"))
                    if type(declared) is not str:
                        raise ValueError
                    value = self._read_tensor(value, exact=declared in ("int64", "INT64", "UINT64"))
                else:
                    value = self._read_list(value, of_sections=key == "targets")
            document[key] = value
        return document

    def _read_list(self, source: Any, *, of_sections: bool) -> list[Any]:
        self.arrays += 1
        self._values_left -= len(source)
        if self._values_left < 0:
            raise ValueError
        return [
            self.read_object(item, holds_tensors=of_sections) if type(item) is simdjson.Object else item
            for item in source
        ]

    def _read_tensor(self, source: Any, *, exact: bool) -> UntypedTensor:
        shape: list[int] = []
        row = source
        while type(row) is simdjson.Array and len(shape) <= MAX_RANK:
            shape.append(length := len(row))
            row = row[0] if length else None
        if len(shape) > MAX_RANK or not shape[-1]:
            raise ValueError
        counts = list(accumulate(shape[:-1], operator.mul))  # of the arrays at each depth
        self.arrays += 1 + sum(counts)
        self._rows_left -= sum(accumulate(counts))  # each depth is reached through all those above it
        if self._rows_left < 0:
            raise ValueError
        for depth in range(1, len(shape)):
            rows: Iterable[Any] = source
            for _ in range(depth - 1):
                rows = chain.from_iterable(rows)
            if set(map(len, rows)) != {shape[depth]}:
                raise ValueError
        flat = np.frombuffer(source.as_buffer(of_type="i" if exact else "d"), np.int64 if exact else np.float64)
        return UntypedTensor(flat.reshape(shape))


def _count_brackets(body: bytes | memoryview) -> int:
    if len(body) < _NUMPY_COUNTS_FASTER_FROM:
        return bytes(body).count(b"[")
    return int(np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")))
