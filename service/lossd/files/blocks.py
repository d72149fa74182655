"""What is asked of a file, what each format offers, and the runs of rows that come back."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from lossd.files.columns import Column
from lossd_client.errors import UnreadableError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor

ArrowArray: TypeAlias = Any  # pyarrow has no type annotations
Item = TypeVar("Item")

_BLOCK_ROWS = 1 << 17
_BLOCK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class ReadRequest:
    path: Path
    columns: Mapping[str, Column]
    skip_bad: bool = False
    allow_nan: bool = False
    least_rows: int = 1  # in a block, where the file allows

    @property
    def specs(self) -> list[str]:
        return [column.spec for column in self.columns.values() if column.spec is not None]

    def block_rows(self, row_elements: float) -> int:
        """Enough rows to make Python's overhead vanish, and few enough to stay in the processor's cache."""
        return max(self.least_rows, min(_BLOCK_ROWS, int(_BLOCK_ELEMENTS / max(1, row_elements))))

    def refuse(self, row: int, column: str | None, problem: str) -> UnreadableError:
        where = f", column {clip(column)}" if column else ""
        return UnreadableError(f"{self.path}, row {row}{where}: {problem}", code="bad_row")


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, with their cells as the file has them."""

    columns: Mapping[int, ArrowArray | Array]  # by their place; at least those asked for
    rows: int
    progress: float  # the fraction of the file read so far
    flaws: Mapping[int, str] = field(default_factory=dict)  # why a row is unusable whatever its cells hold


@dataclass(frozen=True)
class Table:
    """An open file of any format."""

    names: Sequence[str]
    batches: Callable[[Sequence[int]], Generator[Batch, None, None]]  # takes the places of the columns to read
    index: Sequence[int] = ()  # the columns that the file declares to be its row names
    partitions: Sequence[int] = ()  # those that stand in its folders' names
    labels: Sequence[int] = ()  # the columns in which a row of totals would say so
    separator: str | None = None  # of delimited text, whose numbers may have a decimal comma
    first_row_may_be_header: bool = False
    lines_filled: Callable[[], Iterator[bool]] | None = None  # of text, whose empty lines are no rows

    def with_columns(self, makers: Mapping[str, Callable[[int, int], ArrowArray]]) -> "Table":
        """With columns that the file implies but does not store. Each is made from a first row and a count."""
        width = len(self.names)
        by_place = dict(enumerate(makers.values(), width))

        def batches(places: Sequence[int]) -> Generator[Batch, None, None]:
            start = 0
            with closing(self.batches([place for place in places if place < width] or [0])) as stored:
                for batch in stored:
                    made = {place: by_place[place](start, batch.rows) for place in places if place >= width}
                    yield replace(batch, columns={**batch.columns, **made}) if made else batch
                    start += batch.rows

        return replace(self, names=[*self.names, *makers], batches=batches)


@dataclass(frozen=True)
class Block:
    """Consecutive rows, decoded. They count from 1, leaving out titles, the header and empty rows."""

    first_row: int
    tensors: Mapping[str, WireTensor]  # lists of different lengths are an array of objects, each one row's array
    texts: Mapping[str, ArrowArray]  # the columns read `as_text`
    bad: Array  # marks the rows that could not be read, whose values mean nothing
    names: Mapping[str, Sequence[str]]  # of the columns that each tensor was read from
    progress: float

    def __len__(self) -> int:
        return len(self.bad)


def take(tensors: Mapping[str, WireTensor], rows: slice | Array) -> dict[str, WireTensor]:
    return {
        name: UntypedTensor(each.array[rows]) if isinstance(each, UntypedTensor) else each[rows]
        for name, each in tensors.items()
    }


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Each item is made on another thread while the one before is in use."""
    with closing(items), ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(next, items, None)
        while (item := ahead.result()) is not None:
            ahead = thread.submit(next, items, None)
            yield item
