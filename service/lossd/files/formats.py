"""Opening a file of any format as a table."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from lossd.files.arrays import open_arrays
from lossd.files.arrow import from_strings, select
from lossd.files.blocks import ArrowArray, ReadRequest, Table
from lossd.files.columnar import open_arrow, open_parquet
from lossd.files.columns import Column, Header
from lossd.files.delimited import open_delimited
from lossd.files.paths import ARRAY_FORMATS, format_of, located, partition_values
from lossd_client.errors import UnreadableError, clip


@contextmanager
def open_table(request: ReadRequest) -> Iterator[Table]:
    with located(request.path) as (location, kind):
        try:
            with _open(request, location, kind) as table:
                yield _with_partitions(table, request.path)
        except pa.ArrowException as error:
            reason = clip(str(error).partition("\n")[0], 150)
            raise UnreadableError(f"{request.path} cannot be read as {kind}: {reason}") from None


def has_columns(path: Path, column: Column) -> bool:
    if format_of(path) == "npy":
        return False
    with open_table(ReadRequest(path, {"": column})) as table:
        return bool(Header(table.names).matches(column.spec or ""))


def _open(request: ReadRequest, location: Path, kind: str) -> AbstractContextManager[Table]:
    if kind in ARRAY_FORMATS:
        return open_arrays(request, location, kind)
    if kind in ("json", "jsonl"):
        from lossd.files import json_documents, json_lines  # DuckDB is slow to import

        return (json_documents.open_json if kind == "json" else json_lines.open_json_lines)(request, location)
    if kind == "xlsx":
        from lossd.files.workbooks import open_workbook  # and so is openpyxl

        return open_workbook(request, location)
    return {"csv": open_delimited, "parquet": open_parquet, "arrow": open_arrow}[kind](request, location)


def _with_partitions(table: Table, path: Path) -> Table:
    """With the columns that stand in the folders' names."""
    own = Header(table.names)
    added = {name: partial(_repeated, value) for name, value in partition_values(path).items() if not own.matches(name)}
    places = range(len(table.names), len(table.names) + len(added))
    return replace(table.with_columns(added), partitions=places) if added else table


def _repeated(text: str, _: int, count: int) -> ArrowArray:
    return select(from_strings([text]), np.zeros(count, np.int32))
