"""What is asked of a file, and the runs of rows that come back."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lossd_client.errors import InvalidError, UnreadableError, clip, suggest
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor

_BLOCK_ROWS = 1 << 16
_BLOCK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Column:
    """The part of a file that makes one tensor."""

    spec: str | None = None  # `name`, `a,b,c` or `logit_*`; None is everything in the file
    classes: tuple[str, ...] = ()  # the cells are names, to be read as their place in this list
    is_group: bool = False  # the cells are any text, to be read as their place in `Block.groups`

    @property
    def ignores_case(self) -> bool:
        """Case matters only where it tells two classes apart."""
        return len({name.lower() for name in self.classes}) == len(self.classes)


@dataclass(frozen=True)
class Request:
    path: Path
    columns: Mapping[str, Column]
    skip_bad: bool = False
    allow_nan: bool = False
    least_rows: int = 1  # in a block, where the file allows

    @property
    def specs(self) -> list[str]:
        return [column.spec for column in self.columns.values() if column.spec is not None]

    def block_rows(self, row_elements: int) -> int:
        """Enough rows to make Python's overhead vanish, and few enough to stay in the processor's cache."""
        return max(self.least_rows, min(_BLOCK_ROWS, _BLOCK_ELEMENTS // max(1, row_elements)))

    def refuse(self, row: int, column: str | None, problem: str) -> UnreadableError:
        where = f", column {clip(column)}" if column else ""
        return UnreadableError(f"{self.path}, row {row}{where}: {problem}", code="bad_row")


@dataclass(frozen=True)
class Block:
    """Consecutive rows. They count from 1, leaving out titles, the header and empty rows."""

    first_row: int
    tensors: Mapping[str, WireTensor]
    bad: Array  # marks the rows that could not be read, whose values mean nothing
    groups: Sequence[str]
    progress: float  # the fraction of the file read so far

    def __len__(self) -> int:
        return len(self.bad)

    def cut(self, start: int, stop: int) -> "Block":
        part = slice(start, stop)
        return replace(self, first_row=self.first_row + start, tensors=take(self.tensors, part), bad=self.bad[part])


def take(tensors: Mapping[str, WireTensor], rows: slice | Array) -> dict[str, WireTensor]:
    return {
        name: UntypedTensor(each.array[rows]) if isinstance(each, UntypedTensor) else each[rows]
        for name, each in tensors.items()
    }


def any_in_row(marked: Array) -> Array:
    if marked.ndim > 1 and not marked.any():  # far quicker than reducing many short rows
        return np.zeros(len(marked), np.bool_)
    return np.asarray(marked.any(axis=tuple(range(1, marked.ndim)))) if marked.ndim > 1 else marked


def side_by_side(arrays: Sequence[Array], path: Path) -> Array:
    """One column as it is; several as the columns of a matrix."""
    if len(arrays) == 1:
        return arrays[0]
    if any(array.shape[1:] != arrays[0].shape[1:] for array in arrays):
        raise InvalidError(f"{path}: columns that make one input must hold lists of one length, or none", code="shape")
    return np.stack(arrays, axis=1)


def tidy(text: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


class Header:
    """Finds columns by name. Case matters only where it tells two columns apart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [tidy(name) for name in names]
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self._names):
            self._places.setdefault(name.casefold(), []).append(place)

    def find(self, spec: str, path: Path) -> list[int]:
        """The places of the columns that `spec` names."""
        places = []
        for wanted in self._split(spec):
            found = self._named(wanted)
            if len(found) > 1:
                raise InvalidError(f"{path} has {len(found)} columns named {clip(wanted)}; rename all but one")
            if not (found := found or self._numbered(wanted)):
                hint = suggest(wanted, (clip(name) for name in self._names if name))
                star = "* stands for a number; " if "*" in wanted else ""
                raise InvalidError(f"{path} has no column {clip(wanted)}; {star}{hint}", code="column")
            places += found
        return places

    def count(self, spec: str) -> int:
        """How many of the names in `spec` are here."""
        return sum(bool(self._named(wanted) or self._numbered(wanted)) for wanted in self._split(spec))

    def _split(self, spec: str) -> list[str]:
        return [tidy(wanted) for wanted in ([spec] if self._named(tidy(spec)) else spec.split(","))]

    def _named(self, wanted: str) -> list[int]:
        loose = self._places.get(wanted.casefold(), [])
        return [place for place in loose if self._names[place] == wanted] or loose

    def _numbered(self, wanted: str) -> list[int]:
        """The columns that match `logit_*`, in the order of their numbers, so that the file's order cannot matter."""
        before, star, after = wanted.partition("*")
        if not star:
            return []
        pattern = re.compile(rf"{re.escape(before)}(\d{{1,9}}){re.escape(after)}", re.IGNORECASE)
        matches = ((pattern.fullmatch(name), place) for place, name in enumerate(self._names))
        return [place for _, place in sorted((int(match[1]), place) for match, place in matches if match)]
