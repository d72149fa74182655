"""Matching the rows of several files by a key, in bounded memory: a partitioned hash join.

Rows are dealt into files by a hash of their key, so that each file can be matched in memory. They are then dealt again,
by their place in the first source, into runs that can be sorted in memory. DuckDB's own join, which also spills, runs
out of a limit of 128 MiB at eight million keys.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.compute as pc

from lossd.files import cells
from lossd.files.arrow import from_strings, to_numpy
from lossd.scoring.rows import Rows, concatenate
from lossd.scoring.shards import Source
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import values

_RUN_BYTES = 16 << 20
_KEY, _PLACE = "--join", "--place"  # a text and a tensor that the rows carry meanwhile; no input has such a name
_BETWEEN_PARTS = "\x1f"


@dataclass
class _Saved:
    """A source's rows, on disk."""

    source: Source
    key: Sequence[str]
    path: Path
    count: int = 0

    def write(self, stream: Iterable[Rows]) -> None:
        with self.path.open("wb") as file:
            for rows in stream:
                texts = dict(rows.texts)
                parts = [cells.keys(texts.pop(name)) for name in self.key]
                for part in parts:
                    if not (lengths := to_numpy(pc.binary_length(part))).all():
                        raise self.refuse(rows, int(lengths.argmin()), "the key is empty")
                texts[_KEY] = pc.binary_join_element_wise(*parts, from_strings([_BETWEEN_PARTS])[0])
                places = np.arange(self.count, self.count + len(rows))
                pickle.dump(replace(rows, tensors={**rows.tensors, _PLACE: places}, texts=texts), file)
                self.count += len(rows)

    def locate(self, rows: Rows, place: int) -> str:
        [origins] = rows.origins.values()
        return "{}, row {}".format(*self.source.locate(origins[place]))

    def refuse(self, rows: Rows, place: int, problem: str) -> InvalidError:
        columns = ",".join(str(self.source.columns[name].spec) for name in self.key)
        return InvalidError(f"{self.locate(rows, place)}, column {clip(columns)}: {problem}", code="key")


@contextmanager
def in_one_order(
    sources: Sequence[Source], streams: Sequence[Iterator[Rows]], key: Sequence[str]
) -> Iterator[list[Iterator[Rows]]]:
    """The streams again, each in the order of the first. `key` names the texts that match their rows."""
    with TemporaryDirectory(prefix="lossd-") as folder:
        saved = [_Saved(source, key, Path(folder, str(place))) for place, source in enumerate(sources)]
        for each, stream in zip(saved, streams, strict=True):
            each.write(stream)
        first, *others = saved
        ordered = [_load(first.path), *(map(_sorted, _runs(other, first)) for other in others)]
        yield [map(_without_key, stream) for stream in ordered]


def _runs(saved: _Saved, first: _Saved) -> list[Path]:
    """Files that each hold the rows for consecutive places in the first source."""
    run_rows = max(1, (saved.count or 1) * _RUN_BYTES // max(saved.path.stat().st_size, 1))
    runs = [saved.path.with_suffix(f".run{run}") for run in range(-(-first.count // run_rows))]
    _deal(_matched(saved, first), lambda rows: values(rows.tensors[_PLACE]) // run_rows, runs)
    return runs


def _matched(saved: _Saved, first: _Saved) -> Iterator[Rows]:
    """The rows of `saved` in any order, each with the place of its key in `first`."""
    count = 1 + (saved.path.stat().st_size + first.path.stat().st_size) // _RUN_BYTES
    own, theirs = ([saved.path.with_suffix(f".{side}{n}") for n in range(count)] for side in ("own", "first"))
    keys = (replace(rows, tensors={_PLACE: rows.tensors[_PLACE]}) for rows in _load(first.path))
    for stream, buckets in ((_load(saved.path), own), (keys, theirs)):
        _deal(stream, lambda rows: cells.hashes(rows.texts[_KEY]) % count, buckets)
    saved.path.unlink()
    for paths in zip(own, theirs, strict=True):
        rows, wanted = map(_take_all, paths)
        if rows and wanted and len(rows) == len(wanted):
            found = pc.index_in(rows.texts[_KEY], wanted.texts[_KEY])
            if not found.null_count and np.bincount(to_numpy(found), minlength=len(rows)).all():
                yield replace(rows, tensors={**rows.tensors, _PLACE: values(wanted.tensors[_PLACE])[to_numpy(found)]})
                continue
        _refuse_unmatched(first, wanted, saved, rows)
        _refuse_unmatched(saved, rows, first, wanted)


def _refuse_unmatched(saved: _Saved, rows: Rows | None, other: _Saved, others: Rows | None) -> None:
    known, seen = set(others.texts[_KEY].to_pylist() if others else ()), dict[str, int]()
    for place, key in enumerate(rows.texts[_KEY].to_pylist() if rows else ()):
        if rows and (seen.setdefault(key, place) != place or key not in known):
            shown = ", ".join(repr(clip(part)) for part in key.split(_BETWEEN_PARTS))
            repeated, missing = f"also that of {saved.locate(rows, seen[key])}", f"missing from {other.source.name}"
            raise saved.refuse(rows, place, f"the key {shown} is {repeated if key in known else missing}")


def _deal(stream: Iterable[Rows], choose: Callable[[Rows], Array], paths: Sequence[Path]) -> None:
    """Add each row to the file that is chosen for it."""
    for rows in stream:
        chosen = choose(rows).astype(np.min_scalar_type(len(paths)))  # numpy sorts small integers in linear time
        order = np.argsort(chosen, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(chosen[order])) + 1):
            with paths[chosen[places[0]]].open("ab") as file:
                pickle.dump(rows[places], file)


def _load(path: Path) -> Iterator[Rows]:
    """Only ever of a file that this run has written, in a private folder."""
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _take_all(path: Path) -> Rows | None:
    if not path.exists():
        return None
    rows = concatenate(list(_load(path)))
    path.unlink()
    return rows


def _sorted(run: Path) -> Rows:
    rows = concatenate(list(_load(run)))
    return rows[np.argsort(values(rows.tensors[_PLACE]))]


def _without_key(rows: Rows) -> Rows:
    tensors = {name: each for name, each in rows.tensors.items() if name != _PLACE}
    return replace(rows, tensors=tensors, texts={name: each for name, each in rows.texts.items() if name != _KEY})
