"""The loss of every row, in a file. Each shard writes a part, and the parts are then combined in order."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from lossd.files import sql
from lossd.files.blocks import ArrowArray
from lossd.scoring.request import ScoreRequest
from lossd.scoring.rows import ROW_BITS
from lossd.scoring.tally import Scored, group_name
from lossd_client.errors import InvalidError, StorageError, clip
from lossd_client.output_files import is_stream
from lossd_client.wire.dtypes import Array

_FORMATS = {
    ".csv": "FORMAT csv",
    ".tsv": "FORMAT csv, DELIMITER '\t'",
    ".jsonl": "FORMAT json",
    ".parquet": "FORMAT parquet",
}
_HEADER = re.compile(r"file,row,(group,)?loss,(against,difference,)?weight")


class PartWriter:
    """A line for every row of a shard. A skipped row has no loss and no weight, and an ignored one no loss."""

    def __init__(self, path: Path, request: ScoreRequest) -> None:
        self._metrics = _metrics(request)
        group = pa.list_(pa.string()) if len(request.by) > 1 else pa.string()
        numbers = dict.fromkeys([*self._metrics, "weight"], pa.float64())
        self._schema = pa.schema({"file": pa.string(), "row": pa.int64(), "group": group, **numbers})
        self._writer = pyarrow.parquet.ParquetWriter(path, self._schema, use_dictionary=["file", "group"])

    def write(self, scored: Scored) -> None:
        good, count, counted = np.flatnonzero(~scored.skipped), len(scored.block), scored.counted
        groups = pa.nulls(count, self._schema.field("group").type)
        if scored.groups is not None:
            names = pa.array([group_name(group) for group in scored.group_names], groups.type)
            groups = names.take(_spread(scored.groups, good, count))
        columns = [
            pa.repeat(scored.shard.locate(scored.block, 0)[0], count),
            pa.array(scored.block.origins[0] % (1 << ROW_BITS)),
            groups,
            *(_spread(scored.by_row(metric, counted), good[counted], count) for metric in self._metrics),
            _spread(scored.metrics["loss"].weights, good, count),
        ]
        self._writer.write_batch(pa.record_batch(columns, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS and not is_stream(path):
        raise InvalidError(f"the name of {path} must end in one of {', '.join(_FORMATS)}")


def is_row_file(path: Path) -> bool:
    """Whether it has the very columns that `combine` writes."""
    if path.suffix.lower() == ".parquet":
        names = pyarrow.parquet.read_schema(path).names
    else:
        with path.open(encoding="utf-8") as file:
            line = file.readline(1 << 16).strip()
        names = json.loads(line) if line.startswith("{") else re.split("[,\t]", line)
    return bool(_HEADER.fullmatch(",".join(names)))


def combine(parts: Sequence[Path], path: Path, request: ScoreRequest) -> None:
    ending = path.suffix.lower() if path.suffix.lower() in _FORMATS else ".csv"
    texts = {"file": "file"} | ({"group": '"group"'} if request.by else {})
    if ending in (".csv", ".tsv"):
        lists = {"group": 'to_json("group")::VARCHAR'} if len(request.by) > 1 else {}
        texts = {name: _inert(text) for name, text in (texts | lists).items()}
    numbers = {metric: _json_number(metric) if ending == ".jsonl" else metric for metric in _metrics(request)}
    columns = {"file": "", "row": "row"} | texts | numbers | {"weight": "weight"}
    selected = ", ".join(f'{expression} AS "{name}"' for name, expression in columns.items())
    query = f"SELECT {selected} FROM read_parquet([{', '.join(map(sql.file_name, parts))}], hive_partitioning = false)"
    try:
        with sql.connect() as database:
            database.execute(f"COPY ({query}) TO {sql.literal(str(path.absolute()))} ({_FORMATS[ending]})")
    except duckdb.IOException as error:
        raise StorageError(f"{path.name} cannot be written: {clip(error, 200)}") from None


def _metrics(request: ScoreRequest) -> list[str]:
    return ["loss", "against", "difference"] if request.baseline else ["loss"]


def _spread(known: Array, places: Array, count: int) -> ArrowArray:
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
