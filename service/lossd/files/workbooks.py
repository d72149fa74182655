"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openpyxl

from lossd.files.blocks import ReadRequest, Table
from lossd.files.columns import Header
from lossd.files.delimited import DelimitedFile
from lossd_client.errors import InvalidError, LimitError, UnreadableError, clip

_MAX_UNPACKED_BYTES = 1 << 30


@contextmanager
def open_workbook(request: ReadRequest, location: Path) -> Iterator[Table]:
    """The one sheet that has the columns asked for."""
    with TemporaryDirectory(prefix="lossd-") as folder:
        saved = _save_sheets(request.path, location, Path(folder))
        tables = {name: DelimitedFile.at(request, copy, ",").table() for name, copy in saved.items()}
        if not tables:
            raise UnreadableError(f"{request.path} is empty")
        found = {
            name: sum(len(Header(table.names).matches(spec)) for spec in request.specs)
            for name, table in tables.items()
        }
        best = [name for name in tables if found[name] == max(found.values())]
        if len(best) > 1 and (found[best[0]] or not request.specs):
            problem = f"the sheets {clip(best[0])} and {clip(best[1])} of {request.path} could both be meant"
            raise InvalidError(f"{problem}; save the one to read as a file of its own")
        yield tables[best[0]]


def _save_sheets(path: Path, location: Path, scratch: Path) -> dict[str, Path]:
    try:
        # openpyxl warns of the styles and extensions that it does not keep.
        with warnings.catch_warnings(action="ignore"), closing(_load(path, location)) as workbook:
            copies = ((sheet, scratch / f"{place}.csv") for place, sheet in enumerate(workbook.worksheets))
            return {sheet.title: copy for sheet, copy in copies if _save(_rows(sheet), copy)}
    except (KeyError, SyntaxError, TypeError, IndexError) as error:
        raise UnreadableError(f"{path} cannot be read as a workbook ({clip(error, 100)})") from None


def _load(path: Path, location: Path) -> Any:
    with zipfile.ZipFile(location) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise LimitError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV")
        # A program that cannot calculate saves 0 or nothing for each formula, and asks Excel to do the work.
        is_calculated = b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml")
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        has_merged_cells = any(b"mergeCell " in archive.read(name) for name in sheets)
    # The streaming mode needs far less memory, but does not see which cells are merged.
    return openpyxl.load_workbook(location, read_only=not has_merged_cells, data_only=is_calculated)


def _rows(sheet: Any) -> Iterator[Sequence[object]]:
    """A cell that spans several rows, as a group's name does when pandas writes it, counts in each."""
    if sheet.parent.read_only:
        sheet.reset_dimensions()  # some programs declare a wrong size, and openpyxl would stop there
    else:
        for merged in list(sheet.merged_cells.ranges):
            sheet.unmerge_cells(merged.coord)
            for row, column in merged.left:
                sheet.cell(row, column, sheet.cell(merged.min_row, column).value)
    yield from sheet.iter_rows(values_only=True)


def _save(rows: Iterator[Sequence[object]], copy: Path) -> bool:
    """Whether there was anything to save. Rows are padded to the widest, which is known only at the end."""
    width = 0
    with copy.with_suffix(".ragged").open("w+", encoding="utf-8", newline="") as ragged:
        writer = csv.writer(ragged)
        for row in rows:
            filled = max((place for place, cell in enumerate(row, 1) if cell is not None), default=0)
            writer.writerow(row[:filled])
            width = max(width, filled)
        ragged.seek(0)
        with copy.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(row and row + [""] * (width - len(row)) for row in csv.reader(ragged))
    return width > 0
