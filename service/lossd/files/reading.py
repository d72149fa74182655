"""The two ways to read a file: whole, as one tensor, or as a stream of blocks."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lossd.files import arrays
from lossd.files.blocks import Block, ReadRequest
from lossd.files.columns import Column, check_same_order
from lossd.files.paths import ARRAY_FORMATS, files_in, is_file_spec, locate, split_spec
from lossd_client.errors import InvalidError, LossdError, UnreadableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.tensors import UntypedTensor, WireTensor, read_tensor, values

if TYPE_CHECKING:
    from lossd.files.delimited import DelimitedFile


def read_array(spec: str) -> WireTensor:
    """One whole tensor from `PATH`, `PATH:COLUMN[,COLUMN...]` or `PATH:KEY`. That from text is untyped."""
    return _read_whole(spec)[0]


def read_argument(name: str, source: str) -> WireTensor:
    """The tensor in a command's `NAME=SOURCE`, which is a file as for `read_array`, or JSON."""
    return _read_argument(name, source)[0]


def read_arguments(sources: Mapping[str, str]) -> dict[str, WireTensor]:
    """The tensors of one call, whose rows are to line up."""
    read = {name: _read_argument(name, source) for name, source in sources.items()}
    check_same_order({name: columns for name, (_, columns) in read.items()})
    lengths = {sources[name]: values(tensor).shape[:1] for name, (tensor, _) in read.items()}
    for length in dict.fromkeys(lengths.values()):
        alike = [source for source in lengths if lengths[source] == length]
        files = [(path, {"": Column(spec)}) for path, spec in map(split_spec, filter(is_file_spec, alike))]
        check_alignment(files, row_count_is_known=len(files) < len(alike))
    return {name: tensor for name, (tensor, _) in read.items()}


def read_blocks(
    path: Path, columns: Mapping[str, Column], *, skip_bad: bool = False, least_rows: int = 1
) -> Generator[Block, None, None]:
    """A file's rows, in order. An empty, unreadable or NaN cell is an error or, with `skip_bad`, marks its row."""
    return _blocks(ReadRequest(path, columns, skip_bad, least_rows=least_rows))


def check_alignment(files: Sequence[tuple[Path, Mapping[str, Column]]], *, row_count_is_known: bool = False) -> None:
    """Refuse files whose rows could line up in two ways."""
    paths = {path for path, _ in files}
    if len(paths) < 2 and all(column.spec for _, columns in files for column in columns.values()):
        return
    if len(paths) > 1 and (folder := next((path for path in paths if len(files_in(path)) > 1), None)):
        problem = f"the rows in the folder {folder} have no order, so they cannot line up with those of another file"
        raise InvalidError(f"{problem}; match them by a key, with `lossd score --join`")
    with ExitStack() as opened:
        tables = []
        for path, columns in ((files_in(path)[0], columns) for path, columns in files):
            location, kind = opened.enter_context(_reading(path))
            if kind in ("csv", "xlsx"):
                from lossd.files.delimited import open_delimited  # Arrow is slow to import

                tables.append(opened.enter_context(open_delimited(ReadRequest(path, columns), location, kind)))
        if not row_count_is_known and sum(table.layout.first_row_may_be_header for table in tables) == len(files):
            problem = f"{files[0][0]} starts with a row that counts from 0, which may be pandas' header"
            raise UnreadableError(f"{problem}; if so, name the columns (FILE:*), and if not, write 0.0 for 0")
        if len({table.request.path for table in tables}) > 1:
            _check_empty_rows(tables)


def _check_empty_rows(tables: Sequence["DelimitedFile"]) -> None:
    """Empty rows may be passed over, or may be gaps."""
    counted = []
    for table in tables:
        with _reading(table.request.path):
            if (counts := Counter(table.lines_filled()))[False]:
                counted.append((table, counts[True]))
    for (one, rows), (other, other_rows) in combinations(counted, 2):
        if rows != other_rows or one.request.path == other.request.path:
            continue
        for row, (here, there) in enumerate(zip(one.lines_filled(), other.lines_filled(), strict=False), 1):
            if here != there:
                empty, filled = (each.request.path for each in ((other, one) if here else (one, other)))
                problem = f"row {row} is empty in {empty} but not in {filled}, whose empty rows lie elsewhere"
                fix = 'delete the empty rows, or write "" for a missing value'
                raise UnreadableError(f"{problem}, so they may not line up; {fix}", code="bad_row")


def _read_argument(name: str, source: str) -> tuple[WireTensor, Sequence[str]]:
    if is_file_spec(source) or os.path.lexists(source):
        return _read_whole(source)
    try:
        return read_tensor(_json_value(source, name), name), ()
    except UnreadableError:
        raise InvalidError(f"{clip(name)}={clip(source)} is neither a file nor JSON, such as [0.5, 2]") from None


def _read_whole(spec: str) -> tuple[WireTensor, Sequence[str]]:
    """The tensor, and the names of its columns unless `spec` lists them."""
    path, columns = split_spec(spec)
    column = Column(columns)
    if not path.is_dir():
        with _reading(path) as (location, kind):
            if kind in ARRAY_FORMATS:
                return arrays.whole_array(path, location, kind, columns), ()
            if kind == "json" and (tensor := _json_tensor(path, location, columns)) is not None:
                return tensor, ()
    blocks = [block for file in files_in(path) for block in _blocks(ReadRequest(file, {"": column}, allow_nan=True))]
    if not blocks:
        raise UnreadableError(f"{path} has no rows")
    parts = [block.tensors[""] for block in blocks]
    if len({(values(block.tensors[""]).shape[1:], *block.names[""]) for block in blocks}) > 1:
        raise InvalidError(f"the files in {path} differ in their columns or in the length of their lists", code="shape")
    whole = np.concatenate([values(part) for part in parts])
    return UntypedTensor(whole) if isinstance(parts[0], UntypedTensor) else whole, () if column.is_listed else blocks[
        0
    ].names[""]


def _blocks(request: ReadRequest) -> Generator[Block, None, None]:
    from lossd.files.tables import table_blocks  # Arrow is slow to import

    with _reading(request.path) as (location, kind):
        yield from table_blocks(request, location, kind)


@contextmanager
def _reading(path: Path) -> Iterator[tuple[Path, str]]:
    """Locate the file, and turn each way in which reading can fail into a message."""
    try:
        yield locate(path)
    except LossdError:
        raise
    except UnicodeError:
        raise UnreadableError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({clip(error, 100)})"
        raise UnreadableError(f"{path} cannot be read: {reason}") from None


def _json_value(text: str, what: str) -> Any:
    return json_form.decode(f'{{"": {text}}}', what, limit_nesting=False)[""]  # the wire's decoder takes only objects


def _json_tensor(path: Path, location: Path, key: str | None) -> WireTensor | None:
    """A tensor as a request would hold it, with its declared type. None if the file has to be read as a table."""
    try:
        value = _json_value(location.read_text(encoding="utf-8-sig"), str(path))
    except UnreadableError:
        return None
    if key is None:
        return read_tensor(value, path.name)
    found = value.get(key) if isinstance(value, dict) else None
    return None if found is None or (isinstance(found, dict) and "0" in found) else read_tensor(found, path.name)
