"""The loss of every row, in a file. Each shard writes a part, and the parts are then joined in order."""

import glob
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from lossd.files import Block, sql
from lossd.scoring.tally import Scored
from lossd_client.errors import InvalidError, StorageError, clip
from lossd_client.wire.dtypes import Array

_FORMATS = {
    ".csv": "FORMAT csv",
    ".tsv": "FORMAT csv, DELIMITER '\t'",
    ".jsonl": "FORMAT json",
    ".parquet": "FORMAT parquet",
}
_PART = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "group": pa.string(), "loss": pa.float64(), "weight": pa.float64()}
)


class PartWriter:
    """A line for every row of a shard. A skipped row has no loss and no weight, and an ignored one no loss."""

    def __init__(self, path: Path, file: str) -> None:
        self._writer = pyarrow.parquet.ParquetWriter(path, _PART, use_dictionary=["file", "group"])
        self._file = file

    def write(self, block: Block, scored: Scored) -> None:
        good = np.flatnonzero(~block.bad)
        groups = pa.nulls(len(block), pa.string())
        if scored.groups is not None:
            groups = pa.array(scored.group_names, pa.string()).take(_spread(scored.groups, good, len(block)))
        columns = [
            pa.repeat(self._file, len(block)),
            pa.array(np.arange(block.first_row, block.first_row + len(block))),
            groups,
            _spread(scored.losses[scored.counted], good[scored.counted], len(block)),
            _spread(scored.weights, good, len(block)),
        ]
        self._writer.write_batch(pa.record_batch(columns, schema=_PART))

    def close(self) -> None:
        self._writer.close()


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InvalidError(f"the name of {path} must end in one of {', '.join(_FORMATS)}")


def join(parts: Sequence[Path], path: Path, *, grouped: bool) -> None:
    """`path` appears whole or not at all. The parts' folder is the scratch space."""
    ending, joined = path.suffix.lower(), parts[0].with_name("joined")
    file, group = (_inert(name) if ending in (".csv", ".tsv") else name for name in ("file", '"group"'))
    loss = _json_number("loss") if ending == ".jsonl" else "loss"
    columns = [f"{file} AS file", "row", *([f'{group} AS "group"'] if grouped else []), f"{loss} AS loss", "weight"]
    listed = ", ".join(sql.literal(glob.escape(str(part))) for part in parts)
    query = f"SELECT {', '.join(columns)} FROM read_parquet([{listed}], hive_partitioning = false)"
    try:
        with sql.connect() as database:
            database.execute(f"COPY ({query}) TO {sql.literal(str(joined))} ({_FORMATS[ending]})")
    except duckdb.IOException as error:
        raise StorageError(f"{path} cannot be written: {clip(error, 200)}") from None
    joined.replace(path)


def _spread(known: Array, places: Array, count: int) -> pa.Array:
    """`known` at `places`, and null elsewhere."""
    filled, missing = np.zeros(count, known.dtype), np.ones(count, np.bool_)
    filled[places], missing[places] = known, False
    return pa.array(filled, mask=missing)


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    formula = rf"regexp_matches({text}, '^[-+=@\t\r]') AND TRY_CAST({text} AS DOUBLE) IS NULL"
    return f"CASE WHEN {formula} THEN '''' || {text} ELSE {text} END"


def _json_number(number: str) -> str:
    spelt = f"CASE WHEN isnan({number}) THEN 'NaN' WHEN {number} > 0 THEN 'Infinity' ELSE '-Infinity' END"
    return f"CASE WHEN NOT isfinite({number}) THEN to_json({spelt}) ELSE to_json({number}) END"
