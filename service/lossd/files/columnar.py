"""Parquet, Feather and Arrow files, which declare their columns' types."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from lossd.files.arrow import from_numpy, is_text
from lossd.files.blocks import ArrowArray, Batch, ReadRequest, Table
from lossd.files.columns import Header

# Text that no input uses is slow to read, so it is searched for totals only in a file that could be a summary.
_MOST_SUMMARY_ROWS = 100_000


@contextmanager
def open_parquet(request: ReadRequest, location: Path) -> Iterator[Table]:
    def batches(places: Sequence[int]) -> Generator[Batch, None, None]:
        names = list(dict.fromkeys(file.schema_arrow[fields[place][0][0]].name for place in places))
        first, wanted = next((group for group in groups if group.num_rows), None), set(names)
        if first is None:
            return
        chunks = map(first.column, range(first.num_columns))
        elements = sum(chunk.num_values for chunk in chunks if {chunk.path_in_schema, *_parents(chunk)} & wanted)
        done = 0
        for batch in file.iter_batches(request.block_rows(elements / first.num_rows), columns=names, use_threads=False):
            done += len(batch)
            yield Batch(_pick(batch, schema, fields, places), len(batch), done / rows)

    with pa.OSFile(str(location)) as raw:
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False)
        schema, groups = file.schema_arrow, [file.metadata.row_group(n) for n in range(file.num_row_groups)]
        fields, rows = _fields(schema), sum(group.num_rows for group in groups)  # the footer's own count may be wrong
        yield _with_range_index(_table(schema, fields, batches, is_small=rows <= _MOST_SUMMARY_ROWS), schema, rows)


@contextmanager
def open_arrow(request: ReadRequest, location: Path) -> Iterator[Table]:
    def batches(places: Sequence[int]) -> Generator[Batch, None, None]:
        for stored in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            columns = _pick(stored, reader.schema, fields, places)
            step = request.block_rows(sum(column.nbytes for column in columns.values()) / 8 / max(len(stored), 1))
            progress = next(shares, 1.0) if not is_stream else raw.tell() / raw.size()
            for start in range(0, len(stored), step):
                part = {place: column[start : start + step] for place, column in columns.items()}
                yield Batch(part, min(step, len(stored) - start), progress)

    with pa.OSFile(str(location)) as raw:
        is_stream = raw.read_at(6, 0) != b"ARROW1"
        raw.seek(0)
        reader = pa.ipc.open_stream(raw) if is_stream else pa.ipc.open_file(raw)
        count = 0 if is_stream else reader.num_record_batches
        fields, shares = _fields(reader.schema), (done / count for done in range(1, count + 1))
        yield _table(reader.schema, fields, batches, is_small=count <= 1)


def _fields(parent: Iterable[Any], path: tuple[int, ...] = (), prefix: str = "") -> list[tuple[tuple[int, ...], Any]]:
    """Each column and the way to it. The fields of a struct are columns too, named as in `out.pred`."""
    found = []
    for place, field in enumerate(parent):
        if pa.types.is_struct(field.type):
            found += _fields(field.type, (*path, place), f"{prefix}{field.name}.")
        else:
            found.append(((*path, place), field.with_name(prefix + field.name)))
    return found


def _table(schema: Any, fields: list[tuple[tuple[int, ...], Any]], batches: Any, *, is_small: bool) -> Table:
    names = [field.name for _, field in fields]
    declared = (schema.pandas_metadata or {}).get("index_columns", ())
    index = [place for place, name in enumerate(names) if name in declared]
    labels = [place for place, (_, field) in enumerate(fields) if is_small and is_text(field.type)]
    return Table(names, batches, index, labels=labels)


def _with_range_index(table: Table, schema: Any, rows: int) -> Table:
    """pandas declares an index that counts in even steps, and stores no column for it."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"start": int(start), "stop": int(stop), "step": int(step), "name": name}] if step:
            name = "__index_level_0__" if name is None else str(name)
            if len(range(start, stop, step)) == rows and not Header(table.names).matches(name):
                counted = {name: lambda first, count: from_numpy(start + step * np.arange(first, first + count))}
                return replace(table.with_columns(counted), index=[len(table.names)])
    return table


def _parents(chunk: Any) -> list[str]:
    path: str = chunk.path_in_schema
    return [path[:place] for place, character in enumerate(path) if character == "."]


def _pick(
    batch: Any, schema: Any, fields: list[tuple[tuple[int, ...], Any]], places: Sequence[int]
) -> dict[int, ArrowArray]:
    """`batch` may hold only some of the schema's columns."""
    picked = {}
    for place in places:
        top, *inner = fields[place][0]
        name = schema[top].name
        column = batch.column(batch.schema.get_all_field_indices(name)[schema.get_all_field_indices(name).index(top)])
        for step in inner:
            column = column.flatten()[step]
        picked[place] = column
    return picked
