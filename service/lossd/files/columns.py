"""Naming the columns that make a tensor, and checking that none is missing, doubled or out of order."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise, takewhile
from pathlib import Path

from lossd_client.errors import InvalidError, clip, suggest


@dataclass(frozen=True)
class Column:
    """The part of a file that makes one tensor."""

    spec: str | None = None  # `name`, `a,b,c` or `logit_*`; None is everything in the file
    classes: tuple[str, ...] = ()  # the cells are names, to be read as their place in this list
    ignored: int | None = None  # a number that may stand among those names
    as_text: bool = False  # the cells are groups or keys, to be left as they are
    ragged_from: int | None = None  # lists nested at least this deep may differ in length from row to row
    allow_gaps: bool = False  # numbered columns need not count up in ones
    hint: str = ""  # what to do if a cell holds a word

    @property
    def is_numeric(self) -> bool:
        return not self.classes and not self.as_text

    @property
    def is_listed(self) -> bool:
        """Whether the user has spelt out each column, and so chosen their order."""
        return self.spec is not None and "*" not in self.spec


def tidy(text: str) -> str:
    """Without the differences that nobody can see."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def unnamed(count: int) -> list[str]:
    """What the columns of a file with no header are called."""
    return [str(place + 1) for place in range(count)]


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

    def matches(self, spec: str) -> list[list[int]]:
        """The places of each name in `spec` that is here."""
        return [found for wanted in self._split(spec) if (found := self._named(wanted) or self._numbered(wanted))]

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


def distinguishing_parts(names: Sequence[str]) -> list[str]:
    """`z_cat` and `z_cow` as `cat` and `cow`: the names without the words that all start or end with."""
    words = [re.findall(r"\d+|[^\W\d_]+|.", tidy(name).casefold(), re.DOTALL) for name in names]
    start = _shared(words)
    end = _shared([each[start:][::-1] for each in words])
    return ["".join(each[start : len(each) - end]) for each in words]


def _shared(words: Sequence[Sequence[str]]) -> int:
    """How many words all start with."""
    return sum(1 for _ in takewhile(lambda nth: len(set(nth)) == 1, zip(*words, strict=False)))


def numbers_of(names: Sequence[str]) -> list[int] | None:
    """Of several columns whose names differ only in a number."""
    parts = distinguishing_parts(names)
    return [int(part) for part in parts] if all(part.isdecimal() and len(part) < 10 for part in parts) else None


def check_numbering(names: Sequence[str], column: Column, path: Path) -> None:
    """A column that is missing, doubled or out of order would shift the classes after it."""
    if column.is_listed or len(names) < 2:
        return
    fix = "if that is meant, list the columns in their order, as in a,b,c"
    if column.spec and len(set(names)) < len(names):
        doubled = next(name for name in names if names.count(name) > 1)
        raise InvalidError(f"{path} has {names.count(doubled)} columns named {clip(doubled)}; rename all but one")
    if (numbers := numbers_of(names)) is None:
        return
    for (before, one), (after, other) in pairwise(zip(names, numbers, strict=True)):
        if other <= one:
            problem = "have the same number" if other == one else "are out of order"
            raise InvalidError(f"{path}: the columns {clip(before)} and {clip(after)} {problem}; {fix}", code="column")
    expected = range(min(numbers[0], 1), numbers[-1])
    missing = next((wanted for wanted, number in zip(expected, numbers, strict=False) if wanted != number), None)
    if missing is not None and not column.allow_gaps:
        name = f"{missing}".join(names[0].rsplit(str(numbers[0]), 1))
        raise InvalidError(f"{path}: the column {clip(name)} is missing among {_listed(names)}; {fix}", code="column")


def check_same_columns(names: Mapping[str, Sequence[str]], listed: Collection[str]) -> None:
    """Refuse two tensors whose columns stand for some of the same things, but not for the same in the same order.

    The user has spelt out the columns of those in `listed`, so two of them may differ.
    """
    headed = {tensor: columns for tensor, columns in names.items() if list(columns) != unnamed(len(columns))}
    parts = {tensor: _compared_parts(columns) for tensor, columns in headed.items() if len(columns) > 1}
    for (one, ours), (other, theirs) in combinations(parts.items(), 2):
        are_akin = len(ours) == len(theirs) and not set(ours).isdisjoint(theirs)
        if are_akin and ours != theirs and not (one in listed and other in listed):
            problem = f"{one} has the columns {_listed(names[one])}, but {other} has {_listed(names[other])}"
            raise InvalidError(f"{problem}; list those of both in one order, as in FILE:a,b,c", code="column")


def _compared_parts(names: Sequence[str]) -> Sequence[object]:
    """One program numbers its columns from 0, and another from 1."""
    if (numbers := numbers_of(names)) is None:
        return distinguishing_parts(names)
    least = min(numbers)
    return [number - least for number in numbers]


def refuse_whole_and_part(path: Path, columns: Collection[Column]) -> None:
    parts = [column.spec for column in columns if column.spec and not column.as_text]
    if parts and any(column.spec is None for column in columns):
        problem = f"{path} is used whole, so its column {clip(parts[0])} would count in two inputs"
        raise InvalidError(f"{problem}; name the columns of each, as in FILE:a,b", code="column")


def _listed(names: Sequence[str]) -> str:
    return clip(", ".join(names[:30]))
