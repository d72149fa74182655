"""Finding a CSV file's separator and header, which the libraries' own guesses get silently wrong."""

import csv
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from lossd.files.blocks import ReadRequest
from lossd.files.columns import Header, tidy, unnamed
from lossd_client.errors import UnreadableError, clip

_HEAD_ROWS = 100
_NUMBER = r"[-+\u2212]?([.,]?\d[\d.,]*(e[-+]?\d+)?|inf(inity)?)"
VALUE = re.compile(rf"{_NUMBER}|nan|true|false|#?n/?a|#[\w/]+[!?]|null|\[.*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class TextLayout:
    separator: str
    names: list[str]  # a first one that is empty is that of the row names
    lines_above: int  # lines of the file before its first row of data
    fields: int  # in most rows, with the empty ones at the end
    first_row_may_be_header: bool = False
    has_margin: bool = False  # the header has those empty fields too, so notes may stand in them


@dataclass(frozen=True)
class _Record:
    cells: list[str]  # without the empty ones at the end
    fields: int  # with them
    start: int
    end: int


def find_layout(lines: Sequence[str], request: ReadRequest, separators: str) -> TextLayout:
    """The header is the first line with the columns asked for. With none named, there need be no header.

    Of `separators`, the earlier one wins a tie.
    """
    specs = request.specs
    readings = {separator: _records(lines, separator) for separator in separators}
    if not any(readings.values()):
        raise UnreadableError(f"{request.path} is empty")
    if not specs:
        separator = max(readings, key=lambda each: sum(record.fields > 1 for record in readings[each]))
        classes = {name.lower() for column in request.columns.values() for name in column.classes}
        return _layout_of_values(lines, readings[separator], separator, classes, request.path)

    separator, place = _find_header(readings, specs)
    above, header, below = readings[separator][:place], readings[separator][place], readings[separator][place + 1 :]
    _refuse_data_above(above, header, specs, request.path)
    names, uncommented = header.cells, _uncommented(header.cells)
    is_sign_alone = len(uncommented) < len(names) and bool(below) and len(below[0].cells) < len(names)
    if is_sign_alone or _count(uncommented, specs) > _count(names, specs):
        names = uncommented
    layout = _layout(lines, separator, replace(header, cells=names), below)
    return replace(layout, has_margin=header.fields == layout.fields)


def _find_header(readings: Mapping[str, Sequence[_Record]], specs: Sequence[str]) -> tuple[str, int]:
    """The separator and the record with the most names asked for. With none, the widest, whose names are suggested."""
    wanted = sum(spec.count(",") + 1 for spec in specs)
    fits: dict[tuple[str, int], tuple[int, ...]] = {}
    complete_at = math.inf
    candidates = ((each, place, record) for each, records in readings.items() for place, record in enumerate(records))
    for separator, place, record in sorted(candidates, key=lambda candidate: candidate[2].start):
        if record.start > complete_at:
            break
        found = max(_count(record.cells, specs), _count(_uncommented(record.cells), specs))
        # Spaces also part the words of a title, so any other separator is likelier.
        is_likely = separator != " "
        fits[separator, place] = (
            (found, is_likely, -record.start, record.fields) if found else (0, is_likely, len(record.cells))
        )
        if found >= wanted and separator != " ":
            complete_at = record.start
    return max(fits, key=fits.__getitem__)


def _records(lines: Sequence[str], separator: str) -> list[_Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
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


def _count(cells: Sequence[str], specs: Sequence[str]) -> int:
    header = Header(cells)
    return sum(len(header.matches(spec)) for spec in specs)


def _uncommented(cells: list[str]) -> list[str]:
    """numpy writes `# ` before a header."""
    return cells[1:] if cells[0] == "#" else [cells[0].removeprefix("#").strip(), *cells[1:]]


def _layout(lines: Sequence[str], separator: str, header: _Record, rows: Sequence[_Record]) -> TextLayout:
    names = ["", *header.cells] if _has_row_names(lines, separator, header, rows) else header.cells
    fields = Counter(row.fields for row in rows).most_common(1)[0][0] if rows and separator != " " else 0
    return TextLayout(separator, names, header.end, max(len(names), fields))


def _has_row_names(lines: Sequence[str], separator: str, header: _Record, rows: Sequence[_Record]) -> bool:
    """R gives its row names no heading. It quotes them and no number, or else they count the rows."""
    width = len(header.cells) + 1
    if not any(len(row.cells) == width for row in rows) or any(row.fields < width for row in rows):
        return False
    if all(lines[row.start].startswith('"') and lines[row.start].count('"') < 2 * width for row in rows):
        return lines[header.start].startswith('"')
    counts = any([row.cells[0] for row in rows] == [str(n + first) for n in range(len(rows))] for first in (0, 1))
    return counts and len(rows) > 1 and separator in " \t" and header.fields < width


def _refuse_data_above(above: Sequence[_Record], header: _Record, specs: Sequence[str], path: Path) -> None:
    places = [place for spec in specs for found in Header(header.cells).matches(spec) for place in found]
    for record in above if places else ():
        if len(record.cells) > max(places) and all(VALUE.fullmatch(record.cells[place]) for place in places):
            problem = f"line {header.start + 1} has the columns asked for, but line {record.start + 1} holds numbers"
            raise UnreadableError(f"{path}: {problem}; put a header that names the columns above the first row")


def _layout_of_values(
    lines: Sequence[str], records: list[_Record], separator: str, classes: set[str], path: Path
) -> TextLayout:
    def has_values(record: _Record) -> bool:
        return any(VALUE.fullmatch(cell) or tidy(cell).lower() in classes for cell in record.cells)

    def is_title(record: _Record, rest: Sequence[_Record]) -> bool:
        if lines[record.start].startswith(("sep=", "# ")):
            return True
        stands_apart = max(len(each.cells) for each in rest) > 1 or rest[0].start > record.end
        is_heading = has_values(record) or _has_row_names(lines, separator, record, rest)
        return len(record.cells) == 1 and stands_apart and not is_heading

    while len(records) > 1 and is_title(records[0], records[1:]):
        title, *records = records
        is_heading = records[0].start == title.end and not lines[title.start].startswith(("sep=", "# "))
        if is_heading and all(re.fullmatch(r"-?\d+(,\d+)?\s*", lines[each.start]) for each in records):
            problem = f"{clip(title.cells[0])} may head one column with decimal commas, or be the title of two columns"
            raise UnreadableError(f"{path}: {problem}; name the column as FILE:NAME, or delete the title")
    first, *rest = records
    names = unnamed(len(first.cells))
    from_zero = ["0", *names[:-1]]  # as pandas heads columns that have no names
    if not has_values(first) or first.cells == ["", *from_zero[:-1]]:
        return _layout(lines, separator, first, rest)
    if not first.cells[0]:
        raise UnreadableError(f"{path} starts with an empty cell, as a row index does; name the columns: FILE:a,b")
    counts_up = first.cells == from_zero and bool(rest) and not classes & {"0"}
    layout = _layout(lines, separator, replace(first, cells=names, end=first.start), records)
    return replace(layout, names=names, first_row_may_be_header=counts_up)
