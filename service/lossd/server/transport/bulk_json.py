"""JSON bodies through simdjson, whose arrays go straight into numpy.

This accepts only what it can prove regular. The rest, and every error, is left to the strict reader.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import simdjson

from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import MAX_RANK, REPLY_SECTIONS, REQUEST_SECTIONS, UntypedTensor

_TENSOR_SECTIONS = frozenset({*REQUEST_SECTIONS, *REPLY_SECTIONS})
_MOST_KEYS = 1024  # simdjson finds a key by linear search
_NUMPY_COUNTS_FASTER_FROM = 1 << 14


def decode(body: bytes | memoryview) -> Document:
    try:
        root = simdjson.Parser().parse(body)
        if type(root) is simdjson.Object:
            reader = _Reader()
            document = reader.read_object(root, holds_tensors=False)
            # simdjson flattens an array nested deeper than its neighbours, which leaves a bracket unaccounted for.
            if reader.arrays == _count_brackets(body):
                return document
    except (ValueError, TypeError, RuntimeError, LookupError):
        pass
    return json_form.decode(body)


class _Reader:
    arrays = 0

    def read_object(self, source: Any, *, holds_tensors: bool) -> Document:
        if len(source) > _MOST_KEYS:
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
        self.arrays += 1
        for depth in range(1, len(shape)):
            rows: Iterable[Any] = source
            for _ in range(depth - 1):
                rows = chain.from_iterable(rows)
            if set(map(len, rows)) != {shape[depth]}:
                raise ValueError
            self.arrays += math.prod(shape[:depth])
        flat = np.frombuffer(source.as_buffer(of_type="i" if exact else "d"), np.int64 if exact else np.float64)
        return UntypedTensor(flat.reshape(shape))


def _count_brackets(body: bytes | memoryview) -> int:
    if len(body) < _NUMPY_COUNTS_FASTER_FROM:
        return bytes(body).count(b"[")
    return int(np.count_nonzero(np.frombuffer(body, np.uint8) == ord("[")))
