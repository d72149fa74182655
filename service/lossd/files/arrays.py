"""`.npy`, `.npz` and safetensors files, mapped or streamed so that only the rows in use are in memory."""

import math
import mmap
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy

from lossd.files.blocks import Block, Column, Header, Request, any_in_row, side_by_side, tidy
from lossd_client.errors import DTypeError, InvalidError, LossdError, UnreadableError, clip, suggest
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import FLOATS, NAMES, Array


class _Source(Protocol):
    """An array that is read only where it is sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice | tuple[()]) -> Array: ...


class _Mapped:
    def __init__(self, array: Array, pages: mmap.mmap) -> None:
        self.shape, self._array, self._pages = array.shape, array, pages

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        copied = np.array(self._array[rows], order="C")
        if hasattr(mmap, "MADV_DONTNEED"):  # or the pages read so far would all count as our memory
            self._pages.madvise(mmap.MADV_DONTNEED)
        return copied


class _Member:
    """An array in an archive, which may be compressed."""

    def __init__(self, file: IO[bytes], path: Path, opened: ExitStack) -> None:
        self.shape, self._column_major, self._dtype = _read_header(file)
        self._file, self._start, self._path, self._opened = file, file.tell(), path, opened

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        _refuse_objects(self._dtype, self._path)
        if self._column_major or not isinstance(rows, slice):
            return self._unpacked[rows]
        start, stop, _ = rows.indices(self.shape[0])
        row = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._file.seek(self._start + start * row)
        return np.frombuffer(self._file.read((stop - start) * row), self._dtype).reshape(stop - start, *self.shape[1:])

    @cached_property
    def _unpacked(self) -> _Source:
        copy = self._opened.enter_context(TemporaryFile())  # noqa: SIM115
        self._file.seek(0)
        shutil.copyfileobj(self._file, copy)
        copy.seek(0)
        return _Mapped(*_map_npy(copy, self._path))


def whole_array(path: Path, kind: str, spec: str | None) -> Array:
    with ExitStack() as opened:
        chosen = _choose(_open(path, kind, opened), spec, path)
        return side_by_side([_numbers(source[()], name, path) for name, source in chosen], path)


def array_blocks(request: Request, kind: str) -> Iterator[Block]:
    path = request.path
    with ExitStack() as opened:
        chosen = {name: _choose(_open(path, kind, opened), each.spec, path) for name, each in request.columns.items()}
        shapes = {key: source.shape for sources in chosen.values() for key, source in sources}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            listed = ", ".join(f"{clip(key or 'the array')} has shape {list(shape)}" for key, shape in shapes.items())
            raise InvalidError(f"{path}: every array needs one entry for each row, but {listed}", code="shape")
        [rows] = {shape[0] for shape in shapes.values()}
        step = request.block_rows(sum(math.prod(shape[1:]) for shape in shapes.values()))
        for start in range(0, rows, step):
            yield _block(request, chosen, start, min(start + step, rows), rows)


def _block(
    request: Request, chosen: Mapping[str, list[tuple[str, _Source]]], start: int, stop: int, rows: int
) -> Block:
    groups: list[str] = []
    tensors, bad = {}, np.zeros(stop - start, np.bool_)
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
                fold = str.lower if column.ignores_case else str
                places = {fold(each): place for place, each in enumerate(column.classes)}
                piece = np.array([places.get(fold(each), -1) for each in names])[codes]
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
    spelt = (np.strings.decode(distinct) if distinct.dtype.kind == "S" else distinct.astype(str)).tolist()
    names, places = np.unique([tidy(name) for name in spelt], return_inverse=True)
    return places[codes].reshape(cells.shape), names.tolist()


def _open(path: Path, kind: str, opened: ExitStack) -> Mapping[str, _Source]:
    if kind == "npz":
        archive = opened.enter_context(zipfile.ZipFile(path))
        members = {
            name: opened.enter_context(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")
        }
        return {name.removesuffix(".npy"): _Member(file, path, opened) for name, file in members.items()}
    file = opened.enter_context(path.open("rb"))
    if kind == "npy":
        array, pages = _map_npy(file, path)
        return {name: _Mapped(array[name] if name else array, pages) for name in array.dtype.names or [""]}
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return {name: _Mapped(array, pages) for name, array in safetensors.decode(memoryview(pages))[0].items()}
    except LossdError as error:
        raise UnreadableError(f"{path}: {error}") from None


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def _map_npy(file: IO[bytes], path: Path) -> tuple[Array, mmap.mmap]:
    shape, column_major, dtype = _read_header(file)
    _refuse_objects(dtype, path)
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    flat = np.frombuffer(pages, dtype, math.prod(shape), file.tell())
    return flat.reshape(shape, order="F" if column_major else "C"), pages


def _refuse_objects(dtype: np.dtype[Any], path: Path) -> None:
    if dtype.hasobject:
        raise DTypeError(f"{path} holds Python objects, which are never unpickled; save plain arrays")


def _choose(sources: Mapping[str, _Source], spec: str | None, path: Path) -> list[tuple[str, _Source]]:
    items = list(sources.items())
    if spec is not None and "" in sources:
        raise InvalidError(f"{path} is one array, with no column {clip(spec)}; give it as NAME={path}")
    if spec is not None:
        return [items[place] for place in Header(list(sources)).find(spec, path)]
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
