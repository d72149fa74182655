"""From a table of any format to blocks of tensors, and what to say of a row that cannot be read."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lossd.files import cells, lists
from lossd.files.arrays import wire_array
from lossd.files.arrow import from_strings, is_text, matches, may_contain, plain, select, to_numpy
from lossd.files.blocks import ArrowArray, Batch, Block, ReadRequest, Table, read_ahead
from lossd.files.columns import Column, Header, check_numbering, tidy
from lossd.files.formats import open_table
from lossd.files.total_rows import TotalRows
from lossd.files.whole_files import NAME_THE_COLUMNS, data_columns, refuse_row_names
from lossd_client.errors import DTypeError, InvalidError, UnreadableError, clip, suggest
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values


def table_blocks(request: ReadRequest) -> Generator[Block, None, None]:
    with open_table(request) as table:
        yield from _Decoder(request, table).blocks()


@dataclass
class _Selection:
    """The columns that make one tensor."""

    column: Column
    places: list[int]
    depth: int | None = None  # how deeply their printed lists are nested, once a cell has shown it
    shape: tuple[int, ...] = ()  # of their lists


class _Decoder:
    def __init__(self, request: ReadRequest, table: Table) -> None:
        self._request, self._table, self._header = request, table, Header(table.names)
        self._selections = {name: self._select(column) for name, column in request.columns.items()}
        self._names = {name: [table.names[p] for p in each.places] for name, each in self._selections.items()}
        self._numeric = [place for each in self._selections.values() if each.column.is_numeric for place in each.places]
        self._labels = sorted(set(table.labels) - set(self._numeric))
        self._decimal_mark = "." if table.separator is None else None
        self._total_rows = TotalRows()
        self._rows_read = 0

    def blocks(self) -> Iterator[Block]:
        places = sorted({*self._labels, *(place for each in self._selections.values() for place in each.places)})
        with closing(read_ahead(self._table.batches(places))) as batches:
            for batch, following in pairwise(chain((each for each in batches if each.rows), [None])):
                assert batch is not None
                yield self._block(batch, is_last=following is None)
                self._rows_read += batch.rows

    def _select(self, column: Column) -> _Selection:
        path, names = self._request.path, self._table.names
        places = self._header.find(column.spec, path) if column.spec else data_columns(self._table, self._request)
        if column.as_text and len(places) > 1:
            problem = f"a group or a key is one column, but {clip(column.spec)} names {len(places)}"
            raise InvalidError(f"{path}: {problem}; repeat the option for each")
        check_numbering([names[place] for place in places], column, path)
        return _Selection(column, places)

    def _block(self, batch: Batch, *, is_last: bool) -> Block:
        self._decimal_mark = self._decimal_mark or self._find_decimal_mark(batch)
        tensors, texts, unreadable = {}, {}, {}
        bad, flaws = np.zeros(batch.rows, np.bool_), dict(batch.flaws)
        bad[list(flaws)] = True
        for name, selection in self._selections.items():
            if selection.column.as_text:
                texts[name] = self._text(batch.columns[selection.places[0]])
                continue
            tensors[name], unreadable[name] = self._tensor(selection, batch)
            if unreadable[name].any():
                bad |= unreadable[name].any(axis=0)
            if not (self._rows_read or selection.column.spec) and len(selection.places) > 1:
                refuse_row_names(values(tensors[name])[~bad], self._request)
        for row in self._find_totals(batch, tensors, unreadable, is_last):
            bad[row], flaws[row] = True, "it looks like a row of totals; delete it"
        if bad.any():
            self._refuse_second_header(batch, bad)
            if not self._request.skip_bad:
                raise self._explain(batch, int(bad.argmax()), flaws, unreadable)
        return Block(self._rows_read + 1, tensors, texts, bad, self._names, batch.progress)

    def _find_decimal_mark(self, batch: Batch) -> str | None:
        """A file has one. If the columns in use do not show it, the others may, or else the separator."""
        if not self._numeric:
            return None
        used = pa.concat_arrays([batch.columns[place] for place in self._numeric])
        if not may_contain(used, b".,"):
            return None
        mark = cells.find_decimal_mark(used)
        if mark is None and self._table.separator != ",":
            mark = cells.find_decimal_mark(pa.concat_arrays(list(batch.columns.values())))
        return mark or ("," if self._table.separator == ";" and matches(used, r"^\D?\d+[.,]\d+\s*$").any() else None)

    def _text(self, column: ArrowArray | Array) -> ArrowArray:
        if isinstance(column, np.ndarray) and column.ndim == 1:
            codes, names = cells.distinct(column)
            return select(from_strings([name or "" for name in names]), codes)
        if isinstance(column, np.ndarray) or pa.types.is_nested((column := plain(column)).type):
            raise InvalidError(f"{self._request.path}: a group or a key is one value for each row", code="shape")
        return column

    def _tensor(self, selection: _Selection, batch: Batch) -> tuple[WireTensor, Array]:
        """The tensor, and for each of its columns the rows that cannot be read. Columns of one type go together."""

        def type_of(place: int) -> object:
            return getattr(batch.columns[place], "type", place)

        pieces, masks, is_written = [], [], False
        for _, run in groupby(selection.places, type_of):
            places = list(run)
            columns = [batch.columns[place] for place in places]
            joined = columns[0] if len(columns) == 1 else pa.concat_arrays(columns)
            decoded, bad, written = self._decode(joined, selection, self._table.names[places[0]])
            pieces.append(decoded.reshape(len(places), batch.rows, *decoded.shape[1:]))
            masks.append(bad.reshape(len(places), batch.rows))
            is_written |= written
        if len({piece.shape[2:] for piece in pieces}) > 1:
            problem = "columns that make one input must hold lists of one length, or none"
            raise InvalidError(f"{self._request.path}: {problem}", code="shape")
        stacked = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        tensor = stacked[0] if len(stacked) == 1 else np.ascontiguousarray(stacked.swapaxes(0, 1))
        return UntypedTensor(tensor) if is_written else tensor, masks[0] if len(masks) == 1 else np.concatenate(masks)

    def _decode(self, column: ArrowArray | Array, selection: _Selection, name: str) -> tuple[Array, Array, bool]:
        """The values by row, the unreadable rows, and whether the values are numbers read from text."""
        if isinstance(column, np.ndarray):
            decoded, bad = self._leaves(column, selection, name, ".")
            return decoded, _any_in_row(bad), False
        declared, column = column.type, plain(column)
        if is_text(column.type) and selection.depth is None:
            is_named = any(each.startswith("[") for each in selection.column.classes)
            selection.depth = 0 if is_named else lists.printed_depth(column)
        is_printed = is_text(column.type) and selection.depth
        nested = lists.unnest_printed(column, selection.depth or 0) if is_printed else lists.unnest(column)
        decoded, bad = self._leaves(nested.leaves, selection, name, "." if nested.lengths else self._decimal_mark)
        if nested.lengths:
            if len(selection.shape) != len(nested.lengths) or 0 in selection.shape:
                selection.shape = nested.commonest_shape()
            least = selection.column.ragged_from
            may_vary = len(selection.places) == 1 and not isinstance(declared, pa.FixedShapeTensorType)
            ragged = may_vary and least is not None and len(nested.lengths) >= least
            decoded, bad = nested.rows(decoded, bad, selection.shape, ragged=ragged)
        if isinstance(declared, pa.FixedShapeTensorType):
            decoded = self._shaped(decoded, declared, name)
        return decoded, bad, is_text(nested.leaves.type) and selection.column.is_numeric

    def _shaped(self, flat: Array, declared: pa.FixedShapeTensorType, name: str) -> Array:
        order = declared.permutation or list(range(len(declared.shape)))
        if order != np.argsort(order).tolist():  # pyarrow writes the inverse of what the format defines
            problem = f"the tensors of {clip(name)} have permuted axes, which programs read in different ways"
            raise UnreadableError(f"{self._request.path}: {problem}; save them from np.ascontiguousarray")
        return flat.reshape(len(flat), *declared.shape).transpose(0, *(axis + 1 for axis in order))

    def _leaves(self, leaves: ArrowArray, selection: _Selection, name: str, mark: str | None) -> tuple[Array, Array]:
        path = self._request.path
        if selection.column.classes:
            return cells.class_ids(leaves, selection.column)
        if isinstance(leaves, np.ndarray):
            numbers, bad = wire_array(leaves, name, path), None
        elif is_text(kind := leaves.type):
            numbers, bad = cells.parse_numbers(leaves, mark)
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            numbers = wire_array(to_numpy(leaves), name, path)
            bad = to_numpy(leaves.is_null()) if leaves.null_count else None
        else:
            fix = "; convert it to numbers, in one unit for all inputs" if pa.types.is_temporal(kind) else ""
            raise DTypeError(f"{path}: the column {clip(name)} holds {clip(kind)}, not numbers{fix}")
        if numbers.dtype in FLOATS and not self._request.allow_nan:
            return numbers, np.isnan(numbers) if bad is None else bad | np.isnan(numbers)
        return numbers, np.zeros(numbers.shape, np.bool_) if bad is None else bad

    def _find_totals(
        self, batch: Batch, tensors: dict[str, WireTensor], unreadable: dict[str, Array], is_last: bool
    ) -> list[int]:
        names = [name for name in tensors if self._selections[name].column.is_numeric]
        names = [name for name in names if values(tensors[name]).size == unreadable[name].size]
        if not self._labels or not names or any(each.shape for each in self._selections.values()):
            return []
        numbers = np.vstack([values(tensors[name]).reshape(batch.rows, -1).T for name in names], dtype=float)
        numbers[np.vstack([unreadable[name] for name in names])] = np.nan
        found = self._total_rows.find([batch.columns[place] for place in self._labels], numbers, is_last=is_last)
        if is_last and self._total_rows.first_is_total():
            raise self._request.refuse(1, None, "it looks like the totals of the rows below; delete it")
        return found

    def _refuse_second_header(self, batch: Batch, bad: Array) -> None:
        """Skipping a header whose columns are in another order would misread all the rows below it."""
        wanted = {tidy(self._table.names[place]).casefold(): place for place in self._numeric}
        if self._table.separator is None or not wanted:
            return
        rows, columns = np.flatnonzero(bad), list(batch.columns.values())
        texts = pc.utf8_trim(pa.concat_arrays([select(column, rows) for column in columns]), cells.SPACES)
        is_name = to_numpy(pc.is_in(pc.utf8_lower(texts), from_strings(list(wanted))))
        for row in rows[is_name.reshape(len(columns), -1).any(axis=0)].tolist():
            found = {tidy(column[row].as_py()).casefold(): place for place, column in enumerate(columns)}
            if wanted.keys() <= found.keys() and any(found[name] != place for name, place in wanted.items()):
                problem = "it is a second header, with the columns in another order; save each table as its own file"
                raise self._request.refuse(self._rows_read + row + 1, None, problem)

    def _explain(self, batch: Batch, row: int, flaws: dict[int, str], unreadable: dict[str, Array]) -> UnreadableError:
        number = self._rows_read + row + 1
        if row in flaws:
            return self._request.refuse(number, None, flaws[row])
        name = next(name for name, marked in unreadable.items() if marked[:, row].any())
        selection = self._selections[name]
        place = selection.places[int(unreadable[name][:, row].argmax())]
        column = batch.columns[place]
        if isinstance(column, np.ndarray):
            cell = column[row : row + 1][self._leaves(column[row : row + 1], selection, name, ".")[1]][0].item()
        else:
            cell = plain(column[row : row + 1])[0].as_py()
        text = "" if cell is None else tidy(cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell))
        is_unasked = selection.column.spec is None and len(selection.places) > 1 and text
        problem = _problem(text, selection, self._decimal_mark) + (f"; {NAME_THE_COLUMNS}" if is_unasked else "")
        return self._request.refuse(number, self._table.names[place], problem)


def _any_in_row(marked: Array) -> Array:
    if not marked.any():  # far quicker than reducing many short rows
        return np.zeros(len(marked), np.bool_)
    return np.asarray(marked.reshape(len(marked), -1).any(axis=1))


def _problem(text: str, selection: _Selection, decimal_mark: str | None) -> str:
    shown, classes = repr(clip(text, 40)), selection.column.classes
    if not text:
        return "the cell is empty"
    if text.startswith("[") and "..." in text:
        return f"{shown} was cut short when it was printed; save the arrays as lists, or as Parquet"
    if text.startswith("="):
        return f"{shown} is a formula that was never calculated; open the file in a spreadsheet, and save it"
    if selection.shape:
        size = " x ".join(map(str, selection.shape))
        return f"{shown} is not a list of {size} {'class names' if classes else 'numbers'} like the other rows"
    if classes:
        return f"{shown} is not one of the classes; {suggest(text, classes)}"
    if re.fullmatch(r"[-+]?\d+([.,'\s]\d+)+", text):
        mark = "comma" if decimal_mark == "," else "point"
        return f"{shown} cannot be read safely; write every number with a decimal {mark} and no thousands separator"
    return f"{shown} is not a number{selection.column.hint}"
