"""Matching the rows of several files by a key, in bounded memory.

The rows wait on disk while DuckDB matches their keys. Those of the other files are then dealt into runs of the first
file's order, each small enough to be sorted in memory.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from lossd.files import cells, sql
from lossd.files.arrow import from_numpy, from_strings, to_numpy
from lossd.files.blocks import ArrowArray
from lossd.scoring.rows import Rows, concatenate
from lossd.scoring.shards import Source
from lossd_client.errors import InvalidError, StorageError, clip
from lossd_client.wire.dtypes import Array

_RUN_BYTES = 16 << 20
_BETWEEN_PARTS = "\x1f"
_KEYS = pa.schema({"key": pa.string(), "place": pa.int64(), "origin": pa.int64()})


@dataclass(frozen=True)
class _Saved:
    source: Source
    key: str  # its columns, for messages
    rows: Path
    keys: str  # a relation of `_KEYS`
    count: int


@contextmanager
def in_one_order(
    sources: Sequence[Source], streams: Sequence[Iterator[Rows]], key: Sequence[str]
) -> Iterator[list[Iterator[Rows]]]:
    """The streams again, each in the order of the first. `key` names the texts that match their rows."""
    with TemporaryDirectory(prefix="lossd-") as name:
        folder = Path(name)
        first, *others = (
            _save(source, stream, key, folder / str(place))
            for place, (source, stream) in enumerate(zip(sources, streams, strict=True))
        )
        try:
            with sql.connect(spill_to=folder / "spilt") as database:
                for saved in (first, *others):
                    _check_keys(database, saved)
                runs = [_deal(database, other, first) for other in others]
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise StorageError(f"--join ran out of room in {folder.parent}: {clip(error, 200)}") from None
        yield [_load(first.rows), *(map(_sorted, each) for each in runs)]


def _save(source: Source, stream: Iterator[Rows], key: Sequence[str], path: Path) -> _Saved:
    count, keys = 0, path.with_suffix(".parquet")
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(keys, _KEYS, use_dictionary=False) as writer:
        for rows in stream:
            texts = dict(rows.texts)
            [origins] = rows.origins.values()
            joined = _joined([cells.keys(texts.pop(name)) for name in key])
            columns = [joined, from_numpy(np.arange(count, count + len(rows))), from_numpy(origins)]
            writer.write_batch(pa.record_batch(columns, schema=_KEYS))
            pickle.dump(replace(rows, texts=texts), file)
            count += len(rows)
    named = ",".join(str(source.columns[name].spec) for name in key)
    return _Saved(source, named, path, f"read_parquet({sql.file_name(keys)}, hive_partitioning = false)", count)


def _joined(parts: Sequence[ArrowArray]) -> ArrowArray:
    """One text for each row, which is null if a part of it is blank."""
    if len(parts) == 1:
        return parts[0]
    blank, separator = from_strings(["", _BETWEEN_PARTS])
    filled = (pc.if_else(pc.equal(part, blank), pa.nulls(len(part), pa.string()), part) for part in parts)
    return pc.binary_join_element_wise(*filled, separator)


def _load(path: Path) -> Iterator[Any]:
    """Only ever of a file that this run has written, in a private folder."""
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _check_keys(database: duckdb.DuckDBPyConnection, saved: _Saved) -> None:
    if blank := database.sql(f"SELECT origin FROM {saved.keys} WHERE coalesce(key, '') = '' LIMIT 1").fetchall():
        raise _refuse(saved, blank[0][0], "the key is empty")
    repeats = (
        f"SELECT key, min(origin), max(origin) FROM {saved.keys} GROUP BY key HAVING count() > 1 ORDER BY 2 LIMIT 1"
    )
    if repeated := database.sql(repeats).fetchall():
        [(key, first, last)] = repeated
        file, row = saved.source.locate(first)
        raise _refuse(saved, last, f"the key {_shown(key)} is also that of {file}, row {row}")


def _refuse_unmatched(database: duckdb.DuckDBPyConnection, saved: _Saved, other: _Saved) -> None:
    query = f"SELECT a.key, a.origin FROM {saved.keys} a ANTI JOIN {other.keys} b ON a.key = b.key ORDER BY 2 LIMIT 1"
    if unmatched := database.sql(query).fetchall():
        [(key, origin)] = unmatched
        raise _refuse(saved, origin, f"the key {_shown(key)} is missing from {other.source.name}")


def _shown(key: str) -> str:
    return ", ".join(repr(clip(part)) for part in key.split(_BETWEEN_PARTS))


def _refuse(saved: _Saved, origin: int, problem: str) -> InvalidError:
    file, row = saved.source.locate(origin)
    return InvalidError(f"{file}, row {row}, column {clip(saved.key)}: {problem}", code="key")


def _deal(database: duckdb.DuckDBPyConnection, saved: _Saved, first: _Saved) -> list[Path]:
    """Write each row to the run that holds its place in the first source, and list the runs in order."""
    places = saved.rows.with_suffix(".places")
    query = f"SELECT b.place FROM {saved.keys} a JOIN {first.keys} b USING (key) ORDER BY a.place"
    with places.open("wb") as file, database.sql(query).to_arrow_reader(1 << 16) as batches:
        matched = sum(file.write(to_numpy(batch[0]).tobytes()) // 8 for batch in batches)
    if matched < max(saved.count, first.count):
        _refuse_unmatched(database, first, saved)
        _refuse_unmatched(database, saved, first)
    run_rows = max(1, saved.count * _RUN_BYTES // max(saved.rows.stat().st_size, 1))
    runs = [saved.rows.with_suffix(f".{run}") for run in range(-(-saved.count // run_rows))]
    with places.open("rb") as file:
        for rows in _load(saved.rows):
            own = np.frombuffer(file.read(8 * len(rows)), np.int64)
            order = np.argsort(own)
            for chosen in np.split(order, np.flatnonzero(np.diff(own[order] // run_rows)) + 1):
                with runs[own[chosen[0]] // run_rows].open("ab") as run:
                    pickle.dump((own[chosen], rows[chosen]), run)
    saved.rows.unlink()
    return runs


def _sorted(run: Path) -> Rows:
    places: Sequence[Array]
    places, parts = zip(*_load(run), strict=True)
    return concatenate(parts)[np.argsort(np.concatenate(places))]
