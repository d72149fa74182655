"""Scoring one shard: the function that is mapped over a data set, on threads or on a Dask cluster."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from lossd.files import read_ahead
from lossd.files.arrow import from_numpy, to_numpy
from lossd.files.blocks import ArrowArray
from lossd.files.cells import distinct
from lossd.files.columns import check_same_columns, numbers_of
from lossd.scoring.batches import Batches, RowTotals
from lossd.scoring.class_columns import check_classes, class_count
from lossd.scoring.request import WEIGHT, ScoreRequest
from lossd.scoring.rows import Rows
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Scored, Tally
from lossd.scoring.totals import Group
from lossd_client.client import Methods
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import values

_NETWORK_BLOCK_ROWS = 256


def scan(
    engine: Methods, request: ScoreRequest, shard: Shard, part: Path | None, progress: Callable[[float], None]
) -> Tally:
    """Each row's loss is written to `part`, and `progress` is told the fraction done."""
    tally = Tally(request)
    least_rows = request.batch_size or (_NETWORK_BLOCK_ROWS if any(each.network for each in request.models) else 1)
    if warning := shard.check_alignment():
        tally.warnings["key_order"] = warning
    with ExitStack() as opened:
        batches = Batches(engine, request, shard)
        if part:
            from lossd.scoring.row_file import PartWriter  # DuckDB is slow to import

            writer = opened.enter_context(closing(PartWriter(part, request)))
        names = None
        for block in opened.enter_context(closing(read_ahead(shard.read(request.skip_bad, least_rows)))):
            if block.names != names and not block.bad.all():
                names = block.names
                _check_columns(request, shard, block[~block.bad][:1], tally)
            scored = _score(request, batches, shard, block)
            tally.add(scored, request)
            if part:
                writer.write(scored)
            progress(block.progress)
    tally.warnings |= batches.warnings()
    return tally


def _check_columns(request: ScoreRequest, shard: Shard, row: Rows, tally: Tally) -> None:
    columns = {name: column for source in shard.sources for name, column in source.columns.items()}
    [(_, row)] = row.by_shape()
    file = shard.locate(row, 0)[0]
    widths = {name: f"{len(names)} columns" for name, names in row.names.items()}
    try:
        for model, sources in zip(request.models, request.sources, strict=True):
            own = {name: source for name, source in sources.items() if not model.feeds_network(name)}
            listed = [name for name, source in own.items() if columns[source].is_listed]
            check_same_columns({name: row.names[source] for name, source in own.items()}, listed)
            prediction = own.get(model.loss.prediction)
            names = row.names[prediction] if prediction else ()
            count = class_count(model, model.predicted_shape({name: row.tensors[x] for name, x in own.items()}))
            check_classes(model, names, count)
            if prediction and count:
                widths[prediction] = f"{count} classes"
            are_places = model.loss.chooses_a_class and not model.classes and model.loss.prediction not in listed
            if are_places and len(names) > 1 and (numbers_of(names) or [0])[0] == 1:
                tally.first_class_column = names[0]
    except InvalidError as error:
        raise InvalidError(f"{file}: {error}", code=error.code) from None
    tally.check_widths({name: (width, file) for name, width in widths.items()})


def _score(request: ScoreRequest, batches: Batches, shard: Shard, block: Rows) -> Scored:
    skipped = block.bad.copy()
    rows = block[~skipped] if skipped.any() else block
    metrics, misfits = batches.score(rows)
    if misfits.any():
        skipped[~skipped] = misfits
        rows, metrics = rows[~misfits], {name: each[~misfits] for name, each in metrics.items()}
    if request.baseline:
        metrics["difference"] = _difference(shard, rows, metrics["loss"], metrics["against"])
    if WEIGHT in rows.tensors:
        metrics = _weighted(metrics, _sample_weights(shard, rows))
    groups, names = _groups([rows.texts[name] for name in request.groups]) if request.by else (None, [])
    return Scored(shard, block, skipped, rows, metrics, request.model.loss.summed, groups, names)


def _difference(shard: Shard, rows: Rows, first: RowTotals, second: RowTotals) -> RowTotals:
    if (unlike := first.weights != second.weights).any():
        place = int(unlike.argmax())
        problem = f"it counts {first.weights[place]:g} times in one model and {second.weights[place]:g} in the other"
        reason = "a paired comparison needs the same weights and ignored labels in both"
        raise InvalidError(f"{shard.where(rows, place)}: {problem}; {reason}")
    with np.errstate(all="ignore"):
        return RowTotals(first.sums - second.sums, first.weights)


def _sample_weights(shard: Shard, rows: Rows) -> Array:
    weights = values(rows.tensors[WEIGHT]).astype(np.float64)
    if weights.size != len(rows):
        raise InvalidError(f"{shard.name}: --weight is one number for each row, but a row has {weights[0].size}")
    weights = weights.reshape(len(rows))
    if (wrong := (weights < 0) | np.isinf(weights)).any():
        place = int(wrong.argmax())
        problem = f"the weight is {weights[place]:g}, but must be finite and 0 or more"
        raise InvalidError(f"{shard.where(rows, place, WEIGHT)}: {problem}", code="out_of_range")
    return weights


def _weighted(metrics: Mapping[str, RowTotals], weights: Array) -> dict[str, RowTotals]:
    """A row of weight 0 is left out, even if its loss is infinite."""
    with np.errstate(all="ignore"):
        return {
            name: RowTotals(np.where(weights == 0, 0, each.sums * weights), each.weights * weights)
            for name, each in metrics.items()
        }


def _groups(columns: Sequence[ArrowArray]) -> tuple[Array, list[Group]]:
    """Each row's place among the combinations of the columns' values."""
    codes, names = distinct(columns[0])
    groups: list[Group] = [(name,) for name in names]
    for column in columns[1:]:
        more, names = distinct(column)
        pairs = from_numpy(codes * len(names) + more).dictionary_encode()
        found = (divmod(pair, len(names)) for pair in pairs.dictionary.to_pylist())
        codes, groups = to_numpy(pairs.indices).astype(np.intp), [(*groups[old], names[new]) for old, new in found]
    return codes, groups
