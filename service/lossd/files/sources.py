"""CSV, JSON Lines and Parquet, each as a series of DuckDB relations with the same columns."""

import glob
import gzip
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import pyarrow.parquet

from lossd.files import sql
from lossd.files.blocks import Request
from lossd.files.layout import Layout, find_layout
from lossd_client.errors import LimitError, UnreadableError

_CHUNK_CHARACTERS = 4 << 20
_MAX_ROW_CHARACTERS = 32 << 20
_SPARE_COLUMNS = 4  # they catch the fields of a row that has too many
_END = "\x1fend"  # a last row of our own: if DuckDB does not reach it, a quote is still open
_TOTALS = r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|average):?"


@dataclass(frozen=True)
class Part:
    """A stretch of a table. Its relation has the columns c0, c1, ... and `flaw`, which says why a row is unusable."""

    relation: str
    names: Sequence[str]
    types: Sequence[str]
    rows: int
    progress: tuple[float, float]  # the fraction of the file before this part, and after it
    separator: str | None = None  # None where numbers are never written with a decimal comma
    is_text: bool = True


def parquet_parts(database: duckdb.DuckDBPyConnection, request: Request) -> Iterator[Part]:
    path = request.path
    # DuckDB renames columns that differ only in case, so the names come from the file itself.
    with path.open("rb") as file:
        metadata = pyarrow.parquet.read_metadata(file)
    names = metadata.schema.to_arrow_schema().names
    pattern = sql.literal(glob.escape(str(path.absolute())))
    scan = f"read_parquet({pattern}, hive_partitioning = false) AS file({', '.join(_cells(len(names)))})"
    types = [str(kind) for kind in database.sql(f"FROM {scan}").types]
    yield Part(f"(SELECT *, NULL::BOOLEAN AS flaw FROM {scan})", names, types, metadata.num_rows, (0, 1), is_text=False)


def json_lines_parts(database: duckdb.DuckDBPyConnection, request: Request) -> Iterator[Part]:
    path = request.path
    names: list[str] = []
    with _open_text(path) as file:
        while chunk := file.next_chunk():
            lines = f"""read_ndjson_objects({file.stage(chunk)}, ignore_errors = true, hive_partitioning = false,
                                            maximum_object_size = {_MAX_ROW_CHARACTERS})"""
            rows = _store(database, f"SELECT json, json_keys(json) AS keys FROM {lines}")
            for (keys,) in database.sql("SELECT keys FROM chunk GROUP BY keys ORDER BY min(rowid)").fetchall():
                names = list(dict.fromkeys([*names, *(keys or ())]))
            if rows and not names:
                raise UnreadableError(f"{path} is not JSON Lines; write one JSON object on each line")
            pointers = (sql.literal("/" + name.replace("~", "~0").replace("/", "~1")) for name in names)
            cells = "".join(f"json ->> {pointer} AS c{place}, " for place, pointer in enumerate(pointers))
            flaw = """CASE WHEN coalesce(len(keys), 0) = 0 THEN 'it is not a JSON object with values in it'
                           WHEN len(keys) > list_unique(keys) THEN 'it has a key twice' END"""
            if rows:
                yield Part(
                    f"(SELECT {cells} {flaw} AS flaw FROM chunk)", names, ["VARCHAR"] * len(names), rows, file.span
                )


def csv_parts(database: duckdb.DuckDBPyConnection, request: Request) -> Iterator[Part]:
    path = request.path
    with _open_text(path) as file:
        head = file.next_chunk()
        layout = find_layout(head, request)
        chunk, line = "".join(head.split("\n", layout.lines_above)[layout.lines_above :]), layout.lines_above
        while True:
            following = file.next_chunk()
            rows = _store_csv(database, file, chunk, layout, line)
            if rows is not None:
                relation = f"(SELECT *, {_csv_flaw(len(layout.names), rows, not following)} AS flaw FROM chunk)"
                yield Part(relation, layout.names, ["VARCHAR"] * len(layout.names), rows, file.span, layout.separator)
                chunk, line = "", line + chunk.count("\n")
            elif not following or len(chunk) > _MAX_ROW_CHARACTERS:
                opened = line + chunk.count("\n", 0, chunk.rfind('"')) + 1
                raise UnreadableError(f"{path}, line {opened} or before: a quote is never closed")
            if not following:
                return
            chunk += following


def csv_lines_filled(request: Request) -> Iterator[bool]:
    """For each line below the header, whether it has anything in it."""
    with _open_text(request.path) as file:
        head = file.next_chunk()
        layout = find_layout(head, request)
        titled = "".join(head.split("\n", layout.lines_above)[: layout.lines_above]).strip()
        lines = chain.from_iterable(map(io.StringIO, chain([head], iter(file.next_chunk, ""))))
        nothing = layout.separator + " \t\n\u00a0\u202f"
        for line in islice(lines, layout.lines_above if titled else 0, None):
            yield bool(line.strip(nothing))


class _TextFile:
    """Text in chunks of whole lines. DuckDB parses a copy of each, in which all line ends are alike."""

    def __init__(self, path: Path, raw: io.BufferedReader, scratch: Path) -> None:
        self.path, self.span = path, (0.0, 0.0)
        self._raw, self._scratch = raw, scratch
        zipped = path.suffix.lower() == ".gz"
        self._text = io.TextIOWrapper(gzip.GzipFile(fileobj=raw) if zipped else raw, encoding="utf-8-sig")

    def next_chunk(self) -> str:
        chunk = self._text.read(_CHUNK_CHARACTERS)
        rest_of_line = self._text.readline(_MAX_ROW_CHARACTERS)
        if len(rest_of_line) == _MAX_ROW_CHARACTERS:
            raise LimitError(f"{self.path} has a line of over {_MAX_ROW_CHARACTERS >> 20} MiB; use Parquet or .npy")
        self.span = (self.span[1], self._raw.tell() / max(1, self.path.stat().st_size))
        return chunk + rest_of_line

    def stage(self, chunk: str) -> str:
        self._scratch.write_text(chunk, encoding="utf-8", newline="")
        return sql.literal(glob.escape(str(self._scratch)))


@contextmanager
def _open_text(path: Path) -> Iterator[_TextFile]:
    with path.open("rb") as raw, TemporaryDirectory(prefix="lossd-") as folder:
        yield _TextFile(path, raw, Path(folder, "chunk"))


def _cells(count: int) -> list[str]:
    return [f"c{place}" for place in range(count)]


def _store(database: duckdb.DuckDBPyConnection, query: str) -> int:
    [(rows,)] = database.execute(f"CREATE OR REPLACE TEMP TABLE chunk AS {query}").fetchall()
    return int(rows)


def _store_csv(
    database: duckdb.DuckDBPyConnection, file: _TextFile, chunk: str, layout: Layout, line: int
) -> int | None:
    """Store the rows that are not empty, and count them. None means that the chunk ends inside quotes."""
    width = len(layout.names)
    cells = _cells(width + _SPARE_COLUMNS)
    staged = file.stage(f"{chunk}\n{_END}\n")
    # An empty field is '' and an absent one NULL. A table of one column writes an empty cell as "".
    filled = _any_filled(cells) + (" OR c0 = '' AND c1 IS NULL" if width == 1 else "")
    size = len(chunk) * 4 + 100
    query = f"""FROM read_csv({staged}, auto_detect = false, header = false, hive_partitioning = false,
        delim = {sql.literal(layout.separator)}, quote = '"', escape = '"', comment = '', new_line = '\\n',
        nullstr = '\x1f', null_padding = true, parallel = false, max_line_size = {size}, buffer_size = {size},
        columns = {{{", ".join(f"{cell}: 'VARCHAR'" for cell in cells)}}}) WHERE {filled}"""
    try:
        rows = _store(database, query) - 1
    except duckdb.InvalidInputException as error:
        found = re.search(r"CSV Error on Line: (\d+)", str(error))
        where = f", line {line + int(found[1])}" if found else ""
        wide = "Expected Number of Columns" in str(error)
        problem = (
            f"it has far more fields than the table's {width}" if wide else "a quoted field goes on after its quote"
        )
        raise UnreadableError(f"{file.path}{where}: {problem}") from None
    ended = database.execute(f"DELETE FROM chunk WHERE rowid = {rows} AND c0 = '{_END}'").fetchall() == [(1,)]
    return rows if ended else None


def _csv_flaw(width: int, rows: int, is_last: bool) -> str:
    cells = _cells(width + _SPARE_COLUMNS)
    # A word that other rows have too, such as a rating of "average", is data.
    says_total = " OR ".join(
        f"""(SELECT count() = 1 AND max(rowid) = {rows - 1} FROM chunk
             WHERE regexp_full_match({sql.trimmed(cell)}, '{_TOTALS}'))"""
        for cell in cells[: min(width, 3) if is_last else 0]
    )
    return f"""CASE
        WHEN c{width - 1} IS NULL THEN 'it has fewer fields than the table''s {width}'
        WHEN c{width} IS NOT NULL AND {_any_filled(cells[width:])}
            THEN 'it has more fields than the table''s {width}; quote any value with a separator in it'
        WHEN rowid = {rows - 1} AND ({says_total or False}) THEN 'it looks like a row of totals; delete it'
    END"""


def _any_filled(cells: Sequence[str]) -> str:
    return sql.trimmed(f"concat({', '.join(cells)})") + " != ''"
