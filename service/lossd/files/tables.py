"""Tables as blocks of arrays: what each cell means, and what to say when it means nothing."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from lossd.files import sources, sql
from lossd.files.blocks import Block, Column, Header, Request, any_in_row, side_by_side
from lossd.files.sources import Part
from lossd_client.errors import InvalidError, UnreadableError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import MAX_RANK, UntypedTensor

_PARTS: dict[str, Callable[[duckdb.DuckDBPyConnection, Request], Iterator[Part]]] = {
    "csv": sources.csv_parts,
    "jsonl": sources.json_lines_parts,
    "parquet": sources.parquet_parts,
}


@dataclass
class _Cell:
    """One column of the file, read for one tensor."""

    place: int
    column: Column
    depth: int = 0  # how deeply its lists are nested
    shape: tuple[int, ...] = ()  # their lengths, as in the first row that has any


def table_blocks(request: Request, kind: str) -> Iterator[Block]:
    try:
        with sql.connect() as database:
            table = _Table(database, request)
            for part in _PARTS[kind](database, request):
                yield from table.read(part)
    except (duckdb.Error, pa.ArrowException) as error:
        reason = clip(str(error).splitlines()[0], 150)
        raise UnreadableError(f"{request.path} cannot be read as {kind}: {reason}") from None


class _Table:
    def __init__(self, database: duckdb.DuckDBPyConnection, request: Request) -> None:
        self._database, self._request = database, request
        self._cells: dict[str, list[_Cell]] = {}
        self._decimal_mark: str | None = None
        self._rows_read = 0

    def read(self, part: Part) -> Iterator[Block]:
        self._cells = self._cells or {name: self._find(column, part) for name, column in self._request.columns.items()}
        cells = [cell for each in self._cells.values() for cell in each]
        self._decimal_mark = self._decimal_mark or self._find_decimal_mark(part, cells)
        self._find_shapes(part, cells)
        selected = ", ".join(f"{self._expression(cell, part)} AS v{index}" for index, cell in enumerate(cells))
        flawed = ", flaw IS NOT NULL" if part.is_text else ""
        query = self._database.sql(f"SELECT {selected}{flawed} FROM {part.relation}")
        offset, (before, after) = 0, part.progress
        with query.to_arrow_reader(self._request.block_rows(sum(math.prod(cell.shape) for cell in cells))) as batches:
            for batch in batches:
                block, faults = self._block(batch, part, before + (after - before) * (offset + len(batch)) / part.rows)
                if block.bad.any() and not self._request.skip_bad:
                    break
                yield block
                offset += len(block)
                self._rows_read += len(block)
            else:
                return
        index = int(block.bad.argmax())
        culprit = next((cell for cell, unusable in faults if unusable[index]), None)
        raise self._explain(part, offset + index, block.first_row + index, culprit)

    def _find(self, column: Column, part: Part) -> list[_Cell]:
        path = self._request.path
        places = range(len(part.names)) if column.spec is None else Header(part.names).find(column.spec, path)
        if column.is_group and len(places) > 1:
            raise InvalidError(f"rows are grouped by one column, but {clip(column.spec)} names {len(places)}")
        return [_Cell(place, column) for place in places]

    def _find_decimal_mark(self, part: Part, cells: list[_Cell]) -> str | None:
        """A file has one decimal mark. 12,5 proves which; 1,234 does not, as that could also be a thousand."""
        if part.separator is None:
            return "."

        def counts(places: Sequence[int]) -> tuple[int, int, int]:
            """How many cells prove a comma, how many prove a point, and how many could have a decimal comma."""
            listed = ", ".join(sql.trimmed(f"c{place}") for place in places)
            [found] = self._database.sql(rf"""
                SELECT count() FILTER (',' IN cell AND proof), count() FILTER ('.' IN cell AND proof),
                       count() FILTER (',' IN cell)
                FROM (SELECT cell, NOT regexp_full_match(cell, '\D?[1-9]\d?\d?[.,]\d\d\d') AS proof
                      FROM (SELECT unnest([{listed}]) AS cell FROM {part.relation})
                      WHERE regexp_full_match(cell, '[-+\x{{2212}}]?\d*[.,]\d+([eE][-+]?\d+)?') LIMIT 10000)
            """).fetchall()
            return found

        numbers = [cell.place for cell in cells if not cell.column.is_group and not cell.column.classes]
        commas, points, maybe_commas = counts(numbers) if numbers else (0, 0, 0)
        if not commas and not points and part.separator != ",":
            commas, points, _ = counts(range(len(part.names)))
        if commas or points:
            return "," if commas > points else "."
        return "," if maybe_commas and part.separator == ";" else None

    def _find_shapes(self, part: Part, cells: list[_Cell]) -> None:
        """A list column takes the commonest shape of its first rows, so that one odd row is the one reported."""
        unknown = [cell for cell in cells if not cell.column.is_group and not cell.shape]
        head = f"(FROM {part.relation} LIMIT 100)"
        if written := [cell for cell in unknown if part.types[cell.place] == "VARCHAR" and not self._rows_read]:
            brackets = ", ".join(rf"mode(regexp_extract(nullif(c{cell.place}, ''), '^[\s\[]*'))" for cell in written)
            [openings] = self._database.sql(f"SELECT {brackets} FROM {head}").fetchall()
            for cell, opening in zip(written, openings, strict=True):
                cell.depth = min((opening or "").count("["), MAX_RANK)
        for cell in unknown:
            cell.depth = cell.depth or len(re.findall(r"\[\d*\]", _split_type(part.types[cell.place])[1]))
            if cell.depth:
                lengths = ", ".join(f"len(cell{'[1]' * level})" for level in range(cell.depth))
                lists = f"(SELECT {self._lists(cell, part)} AS cell FROM {head} WHERE len(cell) > 0)"
                [(shape,)] = self._database.sql(f"SELECT mode([{lengths}]) FROM {lists}").fetchall()
                cell.shape = tuple(length or 1 for length in shape or [1] * cell.depth)

    def _lists(self, cell: _Cell, part: Part) -> str:
        if part.types[cell.place] == "VARCHAR":
            return f"TRY_CAST(c{cell.place} AS VARCHAR{'[]' * cell.depth})"
        return f"c{cell.place}::{_split_type(part.types[cell.place])[0]}{'[]' * cell.depth}"

    def _expression(self, cell: _Cell, part: Part) -> str:
        name, kind = f"c{cell.place}", _split_type(part.types[cell.place])[0]
        if cell.column.is_group:
            return sql.text(name)
        if not cell.depth:
            if cell.column.classes:
                return sql.class_index(name, cell.column)
            return sql.written_number(name, self._decimal_mark or ".") if part.is_text else sql.typed_number(name, kind)
        element = sql.class_index("x", cell.column) if cell.column.classes else sql.typed_number("x", kind)
        lists = self._lists(cell, part)
        return lists if element == "x" else sql.each_element(lists, cell.depth, element)

    def _block(self, batch: Any, part: Part, progress: float) -> tuple[Block, list[tuple[_Cell, Array]]]:
        """The block, and the rows in which each column is unusable."""
        arrays, groups = iter(batch.columns), []
        bad = _bits(batch.columns[-1], 1).copy() if part.is_text else np.zeros(batch.num_rows, np.bool_)
        faults: list[tuple[_Cell, Array]] = []
        tensors = {}
        for name, cells in self._cells.items():
            pieces = []
            for cell, array in zip(cells, arrays, strict=False):
                if cell.column.is_group:
                    encoded = array.dictionary_encode()
                    array, groups = encoded.indices, encoded.dictionary.to_pylist()
                piece, unusable = _to_numpy(array, cell.shape, self._request.allow_nan)
                pieces.append(piece)
                if unusable is not None:
                    faults.append((cell, unusable))
                    bad |= unusable
            tensor = side_by_side(pieces, self._request.path)
            tensors[name] = UntypedTensor(tensor) if part.is_text and tensor.dtype == np.float64 else tensor
        return Block(self._rows_read + 1, tensors, bad, groups, progress), faults

    def _explain(self, part: Part, offset: int, row: int, cell: _Cell | None) -> UnreadableError:
        shown = sql.text(f"c{cell.place if cell else 0}")
        [(flaw, text)] = self._database.sql(
            f"SELECT flaw, {shown} FROM {part.relation} LIMIT 1 OFFSET {offset}"
        ).fetchall()
        if flaw or cell is None:
            return self._request.refuse(row, None, flaw)
        unasked = cell.column.spec is None and len(part.names) > 1 and text is not None
        hint = "; to read only some columns, name them as FILE:a,b" if unasked else ""
        return self._request.refuse(row, part.names[cell.place], _problem(text, cell, self._decimal_mark) + hint)


def _split_type(kind: str) -> tuple[str, str]:
    """`FLOAT[3][]` as `FLOAT` and `[3][]`."""
    element = kind.rstrip("[]0123456789")
    return element, kind.removeprefix(element)


def _problem(text: str | None, cell: _Cell, decimal_mark: str | None) -> str:
    if text is None:
        return "the cell is empty"
    shown = repr(clip(text, 40))
    if cell.depth:
        what = "class names" if cell.column.classes else "numbers"
        return f"{shown} is not a list of {' x '.join(map(str, cell.shape))} {what} like the other rows"
    if cell.column.classes:
        return f"{shown} is not one of the classes; {suggest(text, cell.column.classes)}"
    if re.fullmatch(r"[-+]?\d+([.,'\s]\d+)+", text):
        mark = "comma" if decimal_mark == "," else "point"
        return f"{shown} cannot be read safely; write every number with a decimal {mark} and no thousands separator"
    return f"{shown} is not a number"


def _to_numpy(array: Any, shape: tuple[int, ...], allow_nan: bool) -> tuple[Array, Array | None]:
    """An Arrow array's values, and its unusable rows if it has any. Arrow's own conversion would import pandas."""
    unusable = ~_bits(array, 0) if array.null_count else None
    if shape:
        offsets = _buffer(array, np.dtype(np.int32), len(array) + 1)
        inner, inner_unusable = _to_numpy(array.values, shape[1:], allow_nan)
        misfit = np.diff(offsets) != shape[0]
        if inner_unusable is None and not misfit.any():
            return inner[offsets[0] : offsets[-1]].reshape(len(array), *shape), unusable
        if len(inner) < shape[0]:
            return np.zeros((len(array), *shape), inner.dtype), np.ones(len(array), np.bool_)
        places = np.where(misfit, 0, offsets[:-1])[:, None] + np.arange(shape[0])
        values, marked = (
            inner[places],
            misfit if inner_unusable is None else misfit | inner_unusable[places].any(axis=1),
        )
    elif pa.types.is_boolean(array.type):
        return _bits(array, 1), unusable
    else:
        values = _buffer(array, np.dtype({"float": "float32"}.get(str(array.type), str(array.type))), len(array))
        if allow_nan or values.dtype.kind != "f" or not (marked := any_in_row(np.isnan(values))).any():
            return values, unusable
    return values, marked if unusable is None else marked | unusable


def _buffer(array: Any, dtype: np.dtype[Any], count: int) -> Array:
    return np.frombuffer(array.buffers()[1] or b"", dtype, count, array.offset * dtype.itemsize)


def _bits(array: Any, buffer: int) -> Array:
    bits = np.unpackbits(np.frombuffer(array.buffers()[buffer] or b"", np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(np.bool_)
