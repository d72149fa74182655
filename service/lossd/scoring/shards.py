"""A data set is a list of shards. A shard is one file, or several whose rows line up."""

import glob
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lossd.files import Block, Column, check_empty_rows, is_file_spec, read_blocks, split_spec
from lossd_client.errors import InvalidError, clip


@dataclass(frozen=True)
class Shard:
    name: str  # what its rows are reported under
    files: Mapping[Path, Mapping[str, Column]]

    @property
    def columns(self) -> dict[str, Column]:
        return {name: column for columns in self.files.values() for name, column in columns.items()}

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files if path.is_file())

    def absolute(self) -> "Shard":
        return replace(self, files={path.absolute(): columns for path, columns in self.files.items()})

    def blocks(self, skip_bad: bool, least_rows: int) -> Generator[Block, None, None]:
        """Each block is read while the one before is being scored."""
        check_empty_rows(self.files.items())
        with ExitStack() as opened:
            streams = {
                path: opened.enter_context(
                    closing(read_blocks(path, columns, skip_bad=skip_bad, least_rows=least_rows))
                )
                for path, columns in self.files.items()
            }
            blocks = _line_up(streams)
            reader = opened.enter_context(ThreadPoolExecutor(1))
            ahead = reader.submit(next, blocks, None)
            while (block := ahead.result()) is not None:
                ahead = reader.submit(next, blocks, None)
                yield block


def expand(pattern: str) -> list[str]:
    """The files that a name stands for, in case no shell has expanded it."""
    return [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207


def find_shards(patterns: Sequence[str], columns: Mapping[str, Column]) -> list[Shard]:
    """In the order of their names. A column is one of every file in `patterns`, unless it names a file of its own."""
    paths = sorted(Path(name) for pattern in patterns for name in expand(pattern) or [pattern])
    _refuse_repeats(paths)
    common: dict[str, Column] = {}
    beside: dict[Path, dict[str, Column]] = {}
    for name, column in columns.items():
        if column.spec and is_file_spec(column.spec):
            path, spec = split_spec(column.spec)
            beside.setdefault(path, {})[name] = replace(column, spec=spec)
        else:
            common[name] = column
    if common and not paths:
        wanted = clip(next(iter(common.values())).spec)
        raise InvalidError(f"there is no file to take the column {wanted} from; name one after the loss")
    if paths and not common:
        raise InvalidError(f"no column of {paths[0]} is used; name one, as in target=COLUMN")
    if not paths:
        return [Shard(str(next(iter(beside))), beside)]
    if beside and len(paths) > 1:
        problem = f"the rows of {next(iter(beside))} can line up with one file, but not with {len(paths)}"
        raise InvalidError(f"{problem}; if it is the same for every row, give it with --constant")
    return [Shard(str(path), {path: {}} | beside | {path: common | beside.get(path, {})}) for path in paths]


def _refuse_repeats(paths: Sequence[Path]) -> None:
    seen = set()
    for path in paths:
        if path.resolve() in seen:
            raise InvalidError(f"{path} is given twice, so its rows would count twice")
        seen.add(path.resolve())


def _line_up(streams: Mapping[Path, Iterator[Block]]) -> Iterator[Block]:
    """Blocks with the columns of all the files, whose own blocks may end at different rows."""
    unread: dict[Path, Block] = {}
    rows = 0
    while True:
        for path, stream in streams.items():
            if not unread.get(path) and (block := next(filter(None, stream), None)):
                unread[path] = block
        longer = [path for path in streams if unread.get(path)]
        if not longer:
            return
        if shorter := next((path for path in streams if path not in longer), None):
            problem = f"{shorter} ends after {rows:,} rows, but {longer[0]} has more"
            hint = "empty rows do not count, and a tensor that is the same for every row goes in --constant"
            raise InvalidError(f"{problem}; {hint}", code="shape")
        count = min(map(len, unread.values()))
        parts = [block.cut(0, count) for block in unread.values()]
        unread = {path: block.cut(count, len(block)) for path, block in unread.items()}
        rows += count
        yield replace(
            parts[0],
            tensors={name: tensor for part in parts for name, tensor in part.tensors.items()},
            bad=np.logical_or.reduce([part.bad for part in parts]),
            groups=max((part.groups for part in parts), key=len),
        )
