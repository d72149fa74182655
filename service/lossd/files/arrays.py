"""`.npy`, `.npz` and safetensors files, mapped or streamed so that only the rows in use are in memory."""

import math
import mmap
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from numpy.lib import format as npy

from lossd.files.blocks import Block, Column, Request, any_in_row, block_rows, find_columns, side_by_side, tidy
from lossd_client.errors import DTypeError, InvalidError, LossdError, UnreadableError, clip, suggest
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import FLOATS, NAMES, Array


class _Stream:
    """An array in the `.npy` format, inside an archive or not, that is read only where it is sliced."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._column_major, self.dtype = read_header(file)
        self._file, self._start, self._path = file, file.tell(), path
        self._whole: Array | None = None

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        if self.dtype.hasobject:
            raise DTypeError(f"{self._path} holds Python objects, which are never unpickled; save plain arrays")
        if isinstance(rows, slice) and not self._column_major:
            start, stop, _ = rows.indices(self.shape[0])
            row = math.prod(self.shape[1:])
            return self._read(start * row, (stop - start) * row).reshape(stop - start, *self.shape[1:])
        if self._whole is None:
            order = "F" if self._column_major else "C"
            self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order=order)  # type: ignore[call-overload]
        return np.asarray(self._whole[rows])

    def _read(self, first: int, count: int) -> Array:
        self._file.seek(self._start + first * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)


_Source: TypeAlias = Array | _Stream


def whole_array(path: Path, kind: str, spec: str | None) -> Array:
    with ExitStack() as opened:
        chosen = _choose(_open(path, kind, opened), spec, path)
        return side_by_side([_numbers(np.array(source[()]), name, path) for name, source in chosen], path)


def array_blocks(request: Request, kind: str) -> Iterator[Block]:
    path = request.path
    with ExitStack() as opened:
        chosen = {name: _choose(_open(path, kind, opened), each.spec, path) for name, each in request.columns.items()}
        shapes = {key: source.shape for sources in chosen.values() for key, source in sources}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            listed = ", ".join(f"{clip(key or 'the array')} has shape {list(shape)}" for key, shape in shapes.items())
            raise InvalidError(f"{path}: every array needs one entry for each row, but {listed}", code="shape")
        [rows] = {shape[0] for shape in shapes.values()}
        step = block_rows(sum(math.prod(shape[1:]) for shape in shapes.values()))
        for start in range(0, rows, step):
            yield _block(request, chosen, start, min(start + step, rows), rows)


def _block(
    request: Request, chosen: Mapping[str, list[tuple[str, _Source]]], start: int, stop: int, rows: int
) -> Block:
    tensors, groups, bad = {}, [], np.zeros(stop - start, np.bool_)
    for name, sources in chosen.items():
        column, pieces = request.columns[name], []
        for key, source in sources:
            cells = source[start:stop]
            if column.is_group:
                piece, groups = _encode(cells)
                if len(sources) > 1 or cells.ndim > 1:
                    raise InvalidError(f"{request.path}: grouping needs one value for each row", code="shape")
                unusable = np.array([not group for group in groups])[piece]
            elif column.classes:
                codes, names = _encode(cells)
                places = {each: place for place, each in enumerate(column.classes)}
                piece = np.array([places.get(each, -1) for each in names])[codes]
                unusable = piece < 0
            else:
                piece = _numbers(cells, key, request.path)
                unusable = np.isnan(piece) if piece.dtype in FLOATS else np.zeros(len(piece), np.bool_)
            if unusable.any() and not request.skip_bad:
                place = np.unravel_index(unusable.argmax(), unusable.shape)
                raise request.refuse(start + int(place[0]) + 1, key, _problem(str(cells[place]), column))
            bad |= any_in_row(unusable)
            pieces.append(piece)
        tensors[name] = side_by_side(pieces, request.path)
    return Block(start + 1, tensors, bad, groups, stop / rows)


def _problem(text: str, column: Column) -> str:
    if column.classes:
        return f"{clip(text)!r} is not one of the classes; {suggest(text, column.classes)}"
    return "the cell is empty" if column.is_group else f"{text!r} is not a number"


def _encode(cells: Array) -> tuple[Array, list[str]]:
    distinct, codes = np.unique(cells, return_inverse=True)
    return codes.reshape(cells.shape), [tidy(name) for name in distinct.astype(str).tolist()]


def _open(path: Path, kind: str, opened: ExitStack) -> Mapping[str, _Source]:
    if kind == "npz":
        archive = opened.enter_context(zipfile.ZipFile(path))
        members = (name for name in archive.namelist() if name.endswith(".npy"))
        return {name.removesuffix(".npy"): _Stream(opened.enter_context(archive.open(name)), path) for name in members}
    file = opened.enter_context(path.open("rb"))
    if kind == "safetensors":
        try:
            return safetensors.decode(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))[0]
        except LossdError as error:
            raise UnreadableError(f"{path}: {error}") from None
    stream = _Stream(file, path)
    if stream.dtype.names and not stream.dtype.hasobject:
        records = np.load(path, mmap_mode="r", allow_pickle=False)
        return {name: records[name] for name in stream.dtype.names}
    return {"": stream}


def _choose(sources: Mapping[str, _Source], spec: str | None, path: Path) -> list[tuple[str, _Source]]:
    items = list(sources.items())
    if spec is not None and "" in sources:
        raise InvalidError(f"{path} is one array, with no column {clip(spec)}; give it as NAME={path}")
    if spec is not None:
        return [items[place] for place in find_columns(spec, list(sources), path)]
    if len(items) != 1:
        raise InvalidError(f"{path} holds {len(items)} arrays, so name one as FILE:KEY; {suggest('', sources)}")
    return items


def _numbers(array: Array, key: str, path: Path) -> Array:
    if array.dtype in NAMES:
        return np.asarray(array)
    if array.dtype.kind == "u":
        return array.astype(np.int64 if array.max(initial=0) < 2**63 else np.float64)
    if (native := array.dtype.newbyteorder("=")) in NAMES:
        return array.astype(native)
    raise DTypeError(f"{path}: {clip(key or 'the array')} holds {clip(array.dtype)}, not numbers")
