"""`.npy`, `.npz` and safetensors files, mapped or streamed so that only the rows in use are in memory."""

import math
import mmap
import shutil
import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy

from lossd.files.blocks import Batch, ReadRequest, Table
from lossd.files.columns import Column, Header, check_numbering
from lossd_client.errors import DTypeError, InvalidError, LossdError, UnreadableError, clip, suggest
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import NAMES, Array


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
        release(self._pages)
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


def release(pages: mmap.mmap) -> None:
    """Otherwise the pages read so far would all count as our memory."""
    if hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED)


def whole_array(path: Path, location: Path, kind: str, spec: str | None) -> Array:
    with ExitStack() as opened:
        sources = _open(location, kind, opened)
        names = list(sources)
        _check_spec(names, spec, path)
        chosen = names if spec is None else [names[place] for place in Header(names).find(spec, path)]
        check_numbering(chosen, Column(spec), path)
        arrays = [wire_array(sources[name][()], name, path) for name in chosen]
    if len({array.shape for array in arrays}) > 1:
        raise InvalidError(f"{path}: arrays that make one input must have one shape", code="shape")
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=min(1, arrays[0].ndim))


@contextmanager
def open_arrays(request: ReadRequest, location: Path, kind: str) -> Iterator[Table]:
    def batches(places: Sequence[int]) -> Generator[Batch, None, None]:
        shapes = {names[place]: sources[names[place]].shape for place in places}
        if len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            listed = ", ".join(f"{clip(key or 'the array')} has shape {list(shape)}" for key, shape in shapes.items())
            raise InvalidError(f"{request.path}: every array needs one entry for each row, but {listed}", code="shape")
        [rows] = {shape[0] for shape in shapes.values()}
        step = request.block_rows(sum(math.prod(shape[1:]) for shape in shapes.values()))
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield Batch({place: sources[names[place]][start:stop] for place in places}, stop - start, stop / rows)

    with ExitStack() as opened:
        sources = _open(location, kind, opened)
        names = list(sources)
        for column in request.columns.values():
            _check_spec(names, column.spec, request.path)
        yield Table(names, batches)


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


def _check_spec(names: Sequence[str], spec: str | None, path: Path) -> None:
    if spec is not None and "" in names:
        raise InvalidError(f"{path} is one array, with no column {clip(spec)}; give it as NAME={path}")
    if spec is None and len(names) != 1:
        raise InvalidError(f"{path} holds {len(names)} arrays, so name one as FILE:KEY; {suggest('', names)}")


def wire_array(array: Array, key: str, path: Path) -> Array:
    """In a type that the wire format has."""
    if array.dtype in NAMES:
        return np.asarray(array)
    if array.dtype.kind == "u":
        return array.astype(np.int64 if array.max(initial=0) < 2**63 else np.float64)
    if (native := array.dtype.newbyteorder("=")) in NAMES:
        return array.astype(native)
    raise DTypeError(f"{path}: {clip(key or 'the array')} holds {clip(array.dtype)}, not numbers")
