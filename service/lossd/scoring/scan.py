"""Scoring one shard: the function that is mapped over a data set, on threads or on a Dask cluster."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from lossd.files import Block
from lossd.scoring.batches import Batches, Rows
from lossd.scoring.job import GROUP, Job
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Scored, Tally
from lossd_client.errors import InvalidError
from lossd_client.wire.tensors import values

_NETWORK_BATCH = 256


def scan(job: Job, shard: Shard, part: Path | None, progress: Callable[[float], None] | None = None) -> Tally:
    """Each row's loss is written to `part`, and `progress` is told the fraction done."""
    tally = Tally(job)
    with ExitStack() as opened:
        batch_size = job.batch_size or _default_batch_size(job)
        batches = Batches(opened.enter_context(job.backend.open()), job.formula, shard, batch_size)
        if part:
            from lossd.scoring.row_file import PartWriter  # Arrow is slow to import

            writer = opened.enter_context(closing(PartWriter(part, shard.name)))
        for block in opened.enter_context(closing(shard.blocks(job.skip_bad, batch_size or 1))):
            rows = Rows(np.arange(block.first_row, block.first_row + len(block)), block.tensors)
            if block.bad.any():
                tally.skipped.add(shard.name, rows.numbers[block.bad])
                rows = rows[~block.bad]
            scored = _score(job, batches, shard, block, rows)
            tally.add(scored, job)
            if part:
                writer.write(block, scored)
            if progress:
                progress(block.progress)
    tally.warnings = batches.warnings()
    return tally


def _default_batch_size(job: Job) -> int | None:
    """A loss takes whole blocks. A network's activations may be far larger than its inputs."""
    if not job.formula.network:
        return None
    one_by_one = not job.formula.network["batched"] and any(
        port["shape"] and port["shape"][0] == 1 for port in job.formula.network_inputs.values()
    )
    return 1 if one_by_one else _NETWORK_BATCH


def _score(job: Job, batches: Batches, shard: Shard, block: Block, rows: Rows) -> Scored:
    tensors = dict(rows.tensors)
    groups = values(tensors.pop(GROUP)) if GROUP in tensors else None
    rows = Rows(rows.numbers, tensors)
    _check_class_count(job, shard, rows)
    sums, weights = batches.score(rows) if rows else (np.zeros(0), np.zeros(0))
    return Scored(shard.name, rows, sums, weights, job.formula.summed, groups, block.groups)


def _check_class_count(job: Job, shard: Shard, rows: Rows) -> None:
    """A name left out of the list would shift all those after it."""
    if job.classes and job.formula.chooses_a_class:
        shape = job.formula.predicted_shape(rows.tensors)
        if shape and len(shape) == 1 and shape[0] != len(job.classes):
            problem = f"--classes names {len(job.classes)} classes, but the prediction has {shape[0]}"
            raise InvalidError(f"{shard.name}: {problem}; list them all, in its order", code="shape")
