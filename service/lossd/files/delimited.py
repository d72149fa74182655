"""CSV and its kin, split into cells by Arrow."""

import csv
import io
import mmap
import re
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lossd.files.arrays import release
from lossd.files.arrow import from_strings, matches, may_contain, select
from lossd.files.blocks import ArrowArray, Batch, ReadRequest, Table
from lossd.files.columns import Header
from lossd.files.layout import VALUE, TextLayout, find_layout
from lossd.files.paths import COMPRESSIONS
from lossd_client.errors import LimitError

MAX_LINE_BYTES = 32 << 20
_SEPARATORS = "\t;|,"  # commas come last, because they also stand inside numbers
_HEAD_CHARACTERS = 1 << 18
_SPACE_AFTER_FRACTION = re.compile(r"-?\d+\.\d+(e[-+]\d+)? +-?\d")
_BLANK = "^[ \t\u00a0\u202f]*$"


def open_text(location: Path, encoding: str = "utf-8-sig") -> TextIO:
    return io.TextIOWrapper(pa.input_stream(location, COMPRESSIONS.get(location.suffix.lower())), encoding, newline="")


def read_head(file: TextIO, path: Path) -> list[str]:
    lines: list[str] = []
    size = 0
    while (size < _HEAD_CHARACTERS or len(lines) < 8) and len(lines) < 1000 and (line := file.readline(MAX_LINE_BYTES)):
        if len(line) == MAX_LINE_BYTES:
            raise LimitError(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB; use Parquet or .npy")
        lines.append(line)
        size += len(line)
    return lines


@dataclass(frozen=True)
class DelimitedFile:
    request: ReadRequest
    location: Path
    layout: TextLayout
    head: list[str]

    @classmethod
    def at(cls, request: ReadRequest, location: Path, separators: str | None = None) -> "DelimitedFile":
        with open_text(location, "utf-8") as file:
            head = read_head(file, request.path)
        unmarked = [line.removeprefix("\ufeff") for line in head]
        return cls(
            request, location, find_layout(unmarked, request, separators or _separators(request, location, head)), head
        )

    def table(self) -> Table:
        names = self.layout.names
        return Table(
            names,
            self._batches,
            index=range(next((place for place, name in enumerate(names) if name), 0)),
            labels=range(len(names)),
            separator=self.layout.separator,
            first_row_may_be_header=self.layout.first_row_may_be_header,
            lines_filled=self._lines_filled,
        )

    def _lines_filled(self) -> Iterator[bool]:
        """For each line below the header, whether it has anything in it."""
        titled = "".join(self.head[: self.layout.lines_above]).strip()
        nothing = self.layout.separator + " \t\r\n\u00a0\u202f"
        with open_text(self.location) as file:
            for line in islice(file, self.layout.lines_above if titled else 0, None):
                yield bool(line.strip(nothing))

    def _batches(self, _: Sequence[int]) -> Generator[Batch, None, None]:
        """Arrow needs a block to hold a whole row, so after a longer one the file is read on in the largest blocks."""
        usual = max(1 << 20, min(4096 * self.layout.fields, 8 << 20), 4 * max(map(len, self.head)))
        done = 0
        for block_size in (usual, MAX_LINE_BYTES):
            seen = 0
            try:
                for columns, flaws, progress in self._parse(block_size):
                    rows, start = len(columns[0]), max(done - seen, 0)
                    self._refuse_swallowed_rows(columns, seen)
                    seen += rows
                    if start < rows:
                        cells = {place: column[start:] if start else column for place, column in enumerate(columns)}
                        done = seen
                        kept = {row - start: flaw for row, flaw in flaws.items() if row >= start}
                        yield Batch(cells, rows - start, progress, kept)
                return
            except pa.ArrowInvalid as error:
                if "UTF8" in str(error):
                    raise UnicodeError from None
                if "straddl" not in str(error):
                    raise
        problem = f"a row of over {MAX_LINE_BYTES >> 20} MiB follows, or a quote is never closed"
        raise self.request.refuse(done, None, problem)

    def _parse(self, block_size: int) -> Iterator[tuple[list[ArrowArray], dict[int, str], float]]:
        """Arrow hands over the rows with another number of fields than most, to be put back in their places."""
        irregular: deque[Any] = deque()
        names = [str(place) for place in range(self.layout.fields)]
        reading = pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False)
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.layout.separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: irregular.append(row) or "skip",  # type: ignore[func-returns-value]
        )
        conversion = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        if not "".join(self.head[self.layout.lines_above :]).strip() and len(self.head) < 1000:
            return
        # Arrow reads dozens of blocks ahead, which costs no memory if the file is mapped.
        with self.location.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with pa.BufferReader(pa.py_buffer(pages)) as raw:
            stream = pa.input_stream(raw, COMPRESSIONS.get(self.location.suffix.lower()))
            stream.read(len("".join(self.head[: self.layout.lines_above]).encode()))
            parsed = 0
            with pyarrow.csv.open_csv(stream, reading, parsing, conversion) as reader:
                for blocks, batch in enumerate(reader, 1):
                    release(pages)
                    texts: dict[int, str] = {}
                    while irregular and irregular[0].number <= parsed + len(batch) + len(texts) + 1:
                        row = irregular.popleft()
                        texts[row.number - parsed - 1] = row.text
                    parsed += len(batch) + len(texts)
                    yield *self._rows(batch.columns, texts), min(blocks * block_size, raw.tell()) / len(pages)
            while irregular:
                last = [irregular.popleft().text for _ in range(min(len(irregular), 1 << 16))]
                yield *self._rows([from_strings([])] * len(names), dict(enumerate(last))), 1

    def _rows(self, columns: list[ArrowArray], irregular: dict[int, str]) -> tuple[list[ArrowArray], dict[int, str]]:
        """All the rows that are not empty, as wide as the header, and the flaws of those that were not."""
        width, flaws = len(self.layout.names), {}
        too_wide = f"it has more fields than the table's {width}; quote any value with a separator in it"
        if self.layout.fields == width + 1:
            too_wide += ", and add a heading for any row names"
        if irregular:
            rows = {place: self._split(text) for place, text in irregular.items()}
            for place, row in rows.items():
                if len(row) < width or "".join(row[width:]).strip():
                    flaws[place] = too_wide if len(row) > width else f"it has fewer fields than the table's {width}"
            is_irregular = np.zeros(len(columns[0]) + len(rows), np.bool_)
            is_irregular[list(rows)] = True
            order = np.argsort(np.argsort(is_irregular, kind="stable"))
            fitted = zip(*(self._fitted(row) for row in rows.values()), strict=True)
            columns = [
                select(pa.concat_arrays([column, from_strings(cells)]), order)
                for column, cells in zip(columns, fitted, strict=True)
            ]
        for column in () if self.layout.has_margin else columns[width:]:
            flaws |= dict.fromkeys(np.flatnonzero(~matches(column, _BLANK)).tolist(), too_wide)
        # Alone on its line, "" is an empty cell. Arrow has dropped the lines with nothing on them.
        empty = np.flatnonzero(matches(columns[0], _BLANK if len(columns) > 1 else _BLANK.replace("*", "+")))
        for column in columns[1:]:
            if not len(empty):
                break
            empty = empty[matches(select(column, empty), _BLANK)]
        if not len(empty):
            return columns[:width], flaws
        kept = np.delete(np.arange(len(columns[0])), empty)
        flawed = np.flatnonzero(np.isin(kept, list(flaws))).tolist()
        return [select(column, kept) for column in columns[:width]], {row: flaws[kept[row]] for row in flawed}

    def _split(self, text: str) -> list[str]:
        try:
            return next(csv.reader(io.StringIO(text), delimiter=self.layout.separator, skipinitialspace=True), [])
        except csv.Error:  # a cell too long for `csv`
            return [text]

    def _fitted(self, row: list[str]) -> list[str]:
        """As many cells as most rows have. What is beyond them joins the last, so that the row does not seem empty."""
        fields, separator = self.layout.fields, self.layout.separator
        last = separator.join([*row[fields - 1 : fields], *filter(str.strip, row[fields:])])
        return [*row[: fields - 1], *[""] * (fields - 1 - len(row)), last or " "]

    def _refuse_swallowed_rows(self, columns: list[ArrowArray], rows_before: int) -> None:
        """A stray quote, as in a TSV file written without quoting, makes one cell of all the lines up to the next."""
        separator, width, numbers = self.layout.separator, len(columns), self._numbers
        stops = set() if self.request.skip_bad else set(numbers)  # there such a cell is an error anyway
        searched = [column for place, column in enumerate(columns) if place not in stops]
        if not searched or not may_contain(texts := pa.concat_arrays(searched), b"\n\r"):
            return
        for row in np.flatnonzero(matches(texts, "[\n\r]").reshape(len(searched), -1).any(axis=0)).tolist():
            lines = (line.split(separator) for line in separator.join(c[row].as_py() for c in columns).splitlines())
            like_rows = sum(
                len(cells) >= width and all(VALUE.fullmatch(cells[place].strip(' "')) for place in numbers)
                for cells in lines
            )
            if like_rows > 1 and not any(columns[place][row].as_py().lstrip().startswith("[") for place in numbers):
                problem = 'a quote opens a cell that swallows the rows after it; close it, or write a lone " as """"'
                raise self.request.refuse(rows_before + row + 1, None, problem)

    @cached_property
    def _numbers(self) -> list[int]:
        """The places of the columns that are read as numbers."""
        header, everything = Header(self.layout.names), [[place for place, x in enumerate(self.layout.names) if x]]
        numeric = (column.spec for column in self.request.columns.values() if column.is_numeric)
        return [
            place for spec in numeric for found in (header.matches(spec) if spec else everything) for place in found
        ]


@contextmanager
def open_delimited(request: ReadRequest, location: Path) -> Iterator[Table]:
    yield DelimitedFile.at(request, location).table()


def _separators(request: ReadRequest, location: Path, head: Sequence[str]) -> str:
    """Spaces too, as numpy and R write them, unless nothing shows that they are not part of a value, as in 1 250."""
    is_plain_text = not {".txt", ".dat"}.isdisjoint(map(str.lower, location.suffixes))
    has_names = any(column.classes for column in request.columns.values())
    is_spaced = request.specs or (is_plain_text and not has_names) or any(map(_SPACE_AFTER_FRACTION.match, head))
    return _SEPARATORS + " " * bool(is_spaced)
