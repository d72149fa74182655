"""Whether the rows of several files can be matched by their position."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import reduce
from itertools import chain, combinations
from pathlib import Path

import numpy as np
import pyarrow as pa

from lossd.files import cells
from lossd.files.arrow import plain
from lossd.files.blocks import ReadRequest, Table
from lossd.files.columns import Column
from lossd.files.formats import open_table
from lossd.files.paths import ARRAY_FORMATS, files_in, format_of, located
from lossd.files.whole_files import is_key_name
from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.wire.dtypes import Array

_FIRST_KEYS = 10_000  # files that agree this far are not read twice to check the rest


def check_alignment(files: Sequence[tuple[Path, Mapping[str, Column]]], *, row_count_is_known: bool) -> str | None:
    """Refuse files whose rows could line up in two ways. The result is a warning, if a column's name suggests so."""
    paths = {path for path, _ in files}
    if len(paths) < 2 and all(column.spec for _, columns in files for column in columns.values()):
        return None
    if len(paths) > 1 and (folder := next((path for path in paths if len(files_in(path)) > 1), None)):
        problem = f"the rows in the folder {folder} have no order, so they cannot line up with those of another file"
        raise InvalidError(f"{problem}; match them by a key, with `lossd score --join`")
    requests = [ReadRequest(files_in(path)[0], columns) for path, columns in files]
    with ExitStack() as opened:
        tables = [
            (each.path, opened.enter_context(open_table(each)))
            for each in requests
            if format_of(each.path) not in (*ARRAY_FORMATS, "json")  # these may hold a tensor that is no table
        ]
        if not row_count_is_known and sum(table.first_row_may_be_header for _, table in tables) == len(files):
            problem = f"{files[0][0]} starts with a row that counts from 0, which may be pandas' header"
            raise UnreadableError(f"{problem}; if so, name the columns (FILE:*), and if not, write 0.0 for 0")
        warning = None
        for (one, table), (other, other_table) in combinations(dict(tables).items(), 2):
            _check_empty_rows({one: table, other: other_table})
            warning = _check_keys({one: table, other: other_table}) or warning
    return warning


def _check_empty_rows(pair: Mapping[Path, Table]) -> None:
    """Empty rows may be passed over, or may be gaps."""
    readers = {path: table.lines_filled for path, table in pair.items() if table.lines_filled}
    filled = set()
    for path, lines_filled in readers.items() if len(readers) == 2 else ():
        with located(path):
            counts = Counter(lines_filled())
        if not counts[False]:
            return
        filled.add(counts[True])
    if len(filled) != 1:
        return
    for row, (here, there) in enumerate(zip(*(each() for each in readers.values()), strict=False), 1):
        if here != there:
            empty, full = reversed(readers) if here else readers
            problem = f"row {row} is empty in {empty} but not in {full}, whose empty rows lie elsewhere"
            fix = 'delete the empty rows, or write "" for a missing value'
            raise UnreadableError(f"{problem}, so they may not line up; {fix}", code="bad_row")


def _check_keys(pair: Mapping[Path, Table]) -> str | None:
    """The same keys in another order. Different keys say nothing, as when predictions are numbered afresh."""
    (one, table), (other, other_table) = pair.items()
    if table.index and other_table.index and _are_shuffled(pair, [table.index, other_table.index]):
        fix = "sort both by it, or give it a name and use `lossd score --join`; to match by position, save no index"
        raise InvalidError(f"{one} and {other} have the same index in another order; {fix}", code="key")
    for name in filter(is_key_name, table.names):
        if name in other_table.names and _are_shuffled(pair, [[each.names.index(name)] for each in pair.values()]):
            problem = f"{one} and {other} have the same values of {clip(name)} in another order"
            return f"{problem}, but their rows are matched by position; `lossd score --join` matches them by a key"
    return None


def _are_shuffled(pair: Mapping[Path, Table], places: Sequence[Sequence[int]]) -> bool:
    with ExitStack() as opened:
        streams = [
            opened.enter_context(closing(_hashed_keys(path, table, own)))
            for (path, table), own in zip(pair.items(), places, strict=True)
        ]
        heads = [_head(stream) for stream in streams]
        if len(heads[0]) >= _FIRST_KEYS and np.array_equal(heads[0][:_FIRST_KEYS], heads[1][:_FIRST_KEYS]):
            return False
        ours, theirs = (_digest(chain([head], stream)) for head, stream in zip(heads, streams, strict=True))
    return ours[0] == theirs[0] and ours[1] != theirs[1]


def _head(hashes: Iterator[Array]) -> Array:
    head: Array = np.zeros(0, np.uint64)
    while len(head) < _FIRST_KEYS and (more := next(hashes, None)) is not None:
        head = np.concatenate([head, more])
    return head


def _digest(hashes: Iterable[Array]) -> tuple[int, int]:
    """Two sums, of which only the second depends on the order."""
    rows = total = ordered = 0
    for each in hashes:
        total += int(each.sum())
        ordered += int(each @ np.arange(rows, rows := rows + len(each), dtype=np.uint64))
    return total % 2**64, ordered % 2**64


def _hashed_keys(path: Path, table: Table, places: Sequence[int]) -> Generator[Array, None, None]:
    with located(path), closing(table.batches(places)) as batches:
        for batch in batches:
            columns = [plain(batch.columns[place]) for place in places]
            if any(pa.types.is_nested(column.type) for column in columns):
                return
            yield reduce(lambda one, other: one * 31 ^ other, map(cells.hashes, map(cells.keys, columns)))
