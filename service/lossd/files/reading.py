"""The two ways to read a file: whole, as one tensor, or as a stream of blocks."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from lossd.files import arrays
from lossd.files.blocks import Block, Column, Request
from lossd_client.errors import InvalidError, LossdError, NotFoundError, UnreadableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.tensors import UntypedTensor, WireTensor, read_tensor, values

_TEXT = {".csv": "csv", ".tsv": "csv", ".txt": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_ARRAYS = {".npy": "npy", ".npz": "npz", ".safetensors": "safetensors"}
_KINDS = {
    **_TEXT,
    **_ARRAYS,
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    **{f"{ending}.gz": kind for ending, kind in _TEXT.items()},
}


def split_spec(spec: str) -> tuple[Path, str | None]:
    """`PATH` or `PATH:COLUMNS` as its two parts. Either may have colons of its own."""
    ends = [len(spec), *(place for place, character in enumerate(spec) if character == ":")]
    named = [end for end in ends if _kind(spec[:end])]
    end = next((end for end in named if _path(spec[:end]).exists()), named[0] if named else len(spec))
    return _path(spec[:end]), spec[end + 1 :] or None


def is_file_spec(spec: str) -> bool:
    return _kind(str(split_spec(spec)[0])) is not None


def read_array(spec: str) -> WireTensor:
    """One whole tensor from `PATH`, `PATH:COLUMN[,COLUMN...]` or `PATH:KEY`. Numbers from text are untyped."""
    path, columns = split_spec(spec)
    with _reading(path) as kind:
        if kind == "json":
            return _read_json(path, columns)
        if kind in _ARRAYS.values():
            return arrays.whole_array(path, kind, columns)
    parts = [block.tensors[""] for block in _blocks(Request(path, {"": Column(columns)}, allow_nan=True))]
    if not parts:
        raise UnreadableError(f"{path} has no rows")
    whole = np.concatenate([values(part) for part in parts])
    return UntypedTensor(whole) if isinstance(parts[0], UntypedTensor) else whole


def read_argument(name: str, source: str) -> WireTensor:
    """The tensor in a command's `NAME=SOURCE`, which is a file as for `read_array`, or JSON."""
    if is_file_spec(source) or os.path.lexists(source):
        return read_array(source)
    try:
        return read_tensor(_json_value(source, name), name)
    except UnreadableError:
        raise InvalidError(f"{clip(name)}={clip(source)} is neither a file nor JSON, such as [0.5, 2]") from None


def read_arguments(sources: Mapping[str, str]) -> dict[str, WireTensor]:
    """The tensors of one call, whose rows are to line up."""
    tensors = {name: read_argument(name, source) for name, source in sources.items()}
    files = (split_spec(source) for source in sources.values() if is_file_spec(source))
    check_empty_rows((path, {"": Column(columns)}) for path, columns in files)
    return tensors


def read_blocks(
    path: Path, columns: Mapping[str, Column], *, skip_bad: bool = False, least_rows: int = 1
) -> Generator[Block, None, None]:
    """A file's rows, in order. An empty, unreadable or NaN cell is an error or, with `skip_bad`, marks its row."""
    return _blocks(Request(path, columns, skip_bad, least_rows=least_rows))


def check_empty_rows(files: Iterable[tuple[Path, Mapping[str, Column]]]) -> None:
    """Refuse tables that line up in one way if their empty rows are passed over, and in another if those are gaps."""
    tables = [Request(path, columns) for path, columns in files if _kind(path.name) == "csv"]
    if len({table.path for table in tables}) < 2:
        return
    counted = [(table, counts[True]) for table in tables if (counts := Counter(_lines_filled(table)))[False]]
    for (one, rows), (other, other_rows) in combinations(counted, 2):
        if rows != other_rows or one.path == other.path:
            continue
        for row, (here, there) in enumerate(zip(_lines_filled(one), _lines_filled(other), strict=False), 1):
            if here != there:
                empty, filled = (other, one) if here else (one, other)
                problem = f"row {row} is empty in {empty.path} but not in {filled.path}, whose empty rows lie elsewhere"
                fix = 'delete the empty rows, or write "" for a missing value'
                raise UnreadableError(f"{problem}, so they may not line up; {fix}", code="bad_row")


def _lines_filled(request: Request) -> Iterator[bool]:
    from lossd.files import sources  # DuckDB and Arrow are slow to import

    with _reading(request.path):
        yield from sources.csv_lines_filled(request)


def _blocks(request: Request) -> Generator[Block, None, None]:
    with _reading(request.path) as kind:
        if kind in _ARRAYS.values():
            yield from arrays.array_blocks(request, kind)
        else:
            from lossd.files import tables  # DuckDB and Arrow are slow to import

            yield from tables.table_blocks(request, "jsonl" if kind == "json" else kind)


def _path(name: str) -> Path:
    """Not every shell expands the tilde in `input=~/a.npy`. `Path.expanduser` would raise for Excel's `~$a.csv`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _kind(name: str) -> str | None:
    return next((kind for ending, kind in _KINDS.items() if name.lower().endswith(ending)), None)


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Give the file's format, and turn each way in which reading can fail into a message."""
    try:
        if path.is_dir():
            raise InvalidError(f"{path} is a folder; name the files in it, as in {path / '*.parquet'}")
        if not path.exists():
            raise NotFoundError(f"there is no file {clip(path, 300)}")
        if (kind := _kind(path.name)) is None:
            endings = ".csv, .tsv, .jsonl, .parquet, .npy, .npz or .safetensors"
            raise InvalidError(f"{path} is in no format that lossd reads; save it as {endings}")
        if not path.stat().st_size:
            raise UnreadableError(f"{path} is empty")
        yield kind
    except LossdError:
        raise
    except UnicodeDecodeError:
        raise UnreadableError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({clip(error, 100)})"
        raise UnreadableError(f"{path} cannot be read: {reason}") from None


def _json_value(text: str, what: str) -> Any:
    return json_form.decode(f'{{"": {text}}}', what)[""]  # the wire's decoder takes only objects


def _read_json(path: Path, key: str | None) -> WireTensor:
    value = _json_value(path.read_text(encoding="utf-8-sig"), str(path))
    if key is not None:
        if not isinstance(value, dict) or key not in value:
            raise InvalidError(f"{path} has no key {clip(key)}")
        value = value[key]
    return read_tensor(value, path.name)
