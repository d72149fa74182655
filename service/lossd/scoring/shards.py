"""A data set is a list of shards. A shard is one file, or several whose rows are matched by position or by a key."""

import glob
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from lossd import files
from lossd.files import Column
from lossd.files.alignment import check_alignment
from lossd.files.columns import refuse_whole_and_part
from lossd.files.formats import has_columns
from lossd.scoring.rows import ROW_BITS, Rows
from lossd_client.errors import InvalidError, clip


@dataclass(frozen=True)
class Source:
    """Files with the same columns, read one after another."""

    name: str
    paths: Sequence[Path]
    names: Sequence[str]  # what the rows of each are reported under
    columns: Mapping[str, Column]

    @classmethod
    def of(cls, name: str, paths: Sequence[Path], columns: Mapping[str, Column]) -> "Source":
        refuse_whole_and_part(Path(name), columns.values())
        return cls(name, paths, [str(path) for path in paths], columns)

    def read(self, place: int, skip_bad: bool, least_rows: int) -> Generator[Rows, None, None]:
        """`place` is this source's in its shard."""
        for file, path in enumerate(self.paths):
            with closing(files.read_blocks(path, self.columns, skip_bad=skip_bad, least_rows=least_rows)) as blocks:
                for block in blocks:
                    first = (file << ROW_BITS) + block.first_row
                    origins, progress = np.arange(first, first + len(block)), (file + block.progress) / len(self.paths)
                    yield Rows(block.tensors, block.texts, block.bad, {place: origins}, block.names, progress)

    def locate(self, origin: int) -> tuple[str, int]:
        file, row = divmod(int(origin), 1 << ROW_BITS)
        return self.names[file], row


@dataclass(frozen=True)
class Shard:
    sources: Sequence[Source]  # rows are reported by their place in the first
    key: Sequence[str] = ()  # the columns that match their rows

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def paths(self) -> list[Path]:
        return [path for source in self.sources for path in source.paths]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths if path.is_file())

    def absolute(self) -> "Shard":
        return replace(self, sources=[replace(x, paths=[path.absolute() for path in x.paths]) for x in self.sources])

    def locate(self, rows: Rows, place: int) -> tuple[str, int]:
        return self.sources[0].locate(rows.origins[0][place])

    def where(self, rows: Rows, place: int, name: str | None = None) -> str:
        """The file and row, and the column if a tensor is named."""
        found = next((at for at, source in enumerate(self.sources) if name in source.columns), 0)
        file, row = self.sources[found].locate(rows.origins[found][place])
        spec = name and self.sources[found].columns[name].spec
        return f"{file}, row {row}" + (f", column {clip(spec)}" if spec else "")

    def check_alignment(self) -> str | None:
        """Of rows that are matched by position. The result is a warning, if any."""
        named = [(Path(each.paths[0] if len(each.paths) == 1 else each.name), each.columns) for each in self.sources]
        return None if self.key else check_alignment(named, row_count_is_known=False)

    def read(self, skip_bad: bool, least_rows: int) -> Generator[Rows, None, None]:
        with ExitStack() as opened:
            keyed = {f"--join {spec}": Column(spec, as_text=True) for spec in self.key}  # no input has such a name
            sources = [replace(source, columns={**source.columns, **keyed}) for source in self.sources]
            streams: Sequence[Iterator[Rows]] = [
                opened.enter_context(closing(source.read(place, skip_bad, least_rows)))
                for place, source in enumerate(sources)
            ]
            if keyed:
                from lossd.scoring.join import in_one_order  # which imports this module

                streams = opened.enter_context(in_one_order(sources, streams, list(keyed)))
            yield from self._line_up(streams)

    def _line_up(self, streams: Sequence[Iterator[Rows]]) -> Iterator[Rows]:
        """Rows with the columns of all the sources, whose own blocks may end at different rows."""
        if len(streams) == 1:
            yield from streams[0]
            return
        unread: list[Rows | None] = [None] * len(streams)
        done = 0
        while any(unread := [rows or next(stream, None) for rows, stream in zip(unread, streams, strict=True)]):
            parts = [rows for rows in unread if rows]
            if len(parts) < len(streams):
                longer, shorter = (self.sources[[bool(x) for x in unread].index(has)].name for has in (True, False))
                problem = f"{shorter} ends after {done:,} rows, but {longer} has more"
                hint = "empty rows do not count, a header of numbers is a row unless its column is named (FILE:0)"
                raise InvalidError(
                    f"{problem}; {hint}, and what is the same for every row goes in --constant", code="shape"
                )
            count = min(map(len, parts))
            yield reduce(Rows.beside, (rows[:count] for rows in parts))
            unread, done = [rows[count:] for rows in parts], done + count


def expand(pattern: str) -> list[str]:
    """The files that a name stands for, in case no shell has expanded it."""
    return [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207


def find_shards(patterns: Sequence[str], columns: Mapping[str, Column], key: Sequence[str]) -> list[Shard]:
    """In the order of their names. A column is one of every file in `patterns`, unless it names a file of its own."""
    paths = _files(patterns)
    common: dict[str, Column] = {}
    beside: dict[Path, dict[str, Column]] = {}
    for name, column in columns.items():
        if column.spec and files.is_file_spec(column.spec):
            path, spec = files.split_spec(column.spec)
            (common if [path] == paths else beside.setdefault(path, {}))[name] = replace(column, spec=spec)
        else:
            common[name] = column
    for name in () if paths else list(common):
        column = common.pop(name)
        beside[_file_with(column, list(beside))][name] = column
    if paths and not common:
        raise InvalidError(f"no column of {paths[0]} is used; name one, as in target=COLUMN")
    others = [
        Source.of(str(path), _files([str(path)]) if key else files.files_in(path), own) for path, own in beside.items()
    ]
    if key:
        sources = [Source.of(" ".join(patterns), paths, common), *others] if paths else others
        if len(sources) < 2:
            raise InvalidError(
                "--join matches the rows of several files; give an input a file of its own, as FILE:COLUMN"
            )
        return [Shard(sources, key)]
    if others and len(paths) > 1:
        problem = f"the rows of {others[0].name} can line up with one file, but not with {len(paths)}"
        raise InvalidError(f"{problem}; match them with --join, or use --constant if it is the same for every row")
    return [Shard([Source.of(str(path), [path], common), *others]) for path in paths] or [Shard(others)]


def _file_with(column: Column, paths: Sequence[Path]) -> Path:
    """Where no file follows the loss, a column is that of the one file that has it."""
    found, wanted = [path for path in paths if has_columns(_files([str(path)])[0], column)], clip(column.spec)
    if len(found) > 1:
        raise InvalidError(f"{found[0]} and {found[1]} both have the column {wanted}; name one, as FILE:{wanted}")
    if not found:
        problem = f"there is no file to take the column {wanted} from"
        raise InvalidError(f"{problem}; name one after the loss, or as FILE:{wanted}")
    return found[0]


def _files(patterns: Sequence[str]) -> list[Path]:
    named = (Path(name) for pattern in patterns for name in expand(pattern) or [pattern])
    paths = sorted(path for each in named for path in files.files_in(each))
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise InvalidError(f"{path} is given twice, so its rows would count twice")
        seen.add(path.resolve())
    return paths
