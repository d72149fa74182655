"""Finding a CSV file's separator and header, which DuckDB's own guess gets silently wrong."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lossd.files.blocks import Header, Request, tidy
from lossd_client.errors import UnreadableError

# The earlier one wins a tie. Commas come last, because they also stand inside numbers.
_SEPARATORS = "\t;|,"
_HEAD_ROWS = 100
_NUMBER = r"[-+\u2212]?([.,]?\d[\d.,]*(e[-+]?\d+)?|inf(inity)?)"
_VALUE = re.compile(rf"{_NUMBER}|nan|true|false|#?n/?a|#[\w/]+[!?]|null|\[.*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    lines_above: int  # lines of the file before its first row of data


@dataclass(frozen=True)
class _Record:
    cells: list[str]  # without the empty ones at the end
    fields: int  # with them
    start: int
    end: int


def find_layout(head: str, request: Request) -> Layout:
    """The header is the first line with the columns asked for. With none named, there need be no header."""
    path, specs = request.path, request.specs
    separators = _SEPARATORS + (" " if path.suffix.lower() == ".txt" else "")  # as numpy.savetxt writes
    readings = {separator: _records(head, separator) for separator in separators}
    if not any(readings.values()):
        raise UnreadableError(f"{path} is empty")
    if not specs:
        separator = max(readings, key=lambda each: sum(record.fields > 1 for record in readings[each]))
        classes = {name.lower() for column in request.columns.values() for name in column.classes}
        return _layout_of_values(readings[separator], separator, classes, path)

    def fit(candidate: tuple[str, _Record]) -> tuple[int, int, int]:
        cells = candidate[1].cells
        found = sum(map(Header(cells).count, specs))
        return (found, -candidate[1].start, candidate[1].fields) if found else (0, len(cells), -candidate[1].start)

    separator, header = max(((each, record) for each, records in readings.items() for record in records), key=fit)
    return Layout(separator, header.cells, header.end)


def _records(head: str, separator: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
    records, start = [], 0
    try:
        for row in islice(reader, _HEAD_ROWS):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                records.append(_Record(cells, len(row), start, reader.line_num))
            start = reader.line_num
    except csv.Error:
        pass  # a cell too long for `csv`: the header is above it, or this is the wrong separator
    return records


def _layout_of_values(records: list[_Record], separator: str, classes: set[str], path: Path) -> Layout:
    def has_values(record: _Record) -> bool:
        return any(_VALUE.fullmatch(cell) or tidy(cell).lower() in classes for cell in record.cells)

    width = max(len(record.cells) for record in records)
    while len(records) > 1 and not has_values(records[0]) and _is_title(records[0], records[1], width):
        records = records[1:]
    first, *rest = records
    if not first.cells[0]:
        raise UnreadableError(f"{path} starts with an empty cell, as a row index does; name the columns: FILE:a,b")
    if not has_values(first):
        return Layout(separator, first.cells, first.end)
    counts_up = first.cells == [str(place) for place in range(width)]
    if counts_up and len(rest) > 1 and all("." in cell for record in rest for cell in record.cells):
        raise UnreadableError(
            f"{path} starts with a row that counts from 0, which may be pandas' header; "
            f"if so, name the columns (FILE:*), and if not, write 0.0 for 0"
        )
    return Layout(separator, [str(place + 1) for place in range(len(first.cells))], first.start)


def _is_title(record: _Record, following: _Record, width: int) -> bool:
    stands_apart = width > 1 or following.start > record.end or record.cells[0].startswith(("sep=", "# "))
    return len(record.cells) == 1 and stands_apart
