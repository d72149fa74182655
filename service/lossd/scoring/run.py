"""Scoring a whole data set."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from lossd.files import STANDARD_INPUT
from lossd.scoring.executors import on_dask, on_threads
from lossd.scoring.request import ScoreRequest
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Tally
from lossd_client.client import Methods
from lossd_client.errors import InvalidError, clip


def run(
    engine: Methods,
    request: ScoreRequest,
    shards: Sequence[Shard],
    *,
    out: Path | None,
    dask: str | None,
    advance: Callable[[float], None],
) -> Tally:
    """`out` gets each row's loss, and `advance` is told of each further fraction of the data set that is done."""
    if dask and any(STANDARD_INPUT in shard.paths for shard in shards):
        raise InvalidError("Dask's workers cannot read this command's standard input; save it to a file that they see")
    sizes, done = [shard.size for shard in shards], [0.0] * len(shards)
    whole = sum(sizes) or 1

    def progress(place: int, fraction: float) -> None:
        advance((fraction - done[place]) * sizes[place] / whole)
        done[place] = fraction

    tally = Tally(request)
    with ExitStack() as opened:
        parts: list[Path] = []
        if out:
            folder = opened.enter_context(TemporaryDirectory(dir=out.absolute().parent, ignore_cleanup_errors=True))
            parts = [Path(folder, f"{place}.parquet") for place in range(len(shards))]
        tasks = [(shard, parts[place] if out else None) for place, shard in enumerate(shards)]
        tallies = on_dask(dask, request, tasks, progress) if dask else on_threads(engine, request, tasks, progress)
        for each in opened.enter_context(closing(tallies)):
            tally.merge(each)
        _check(tally, shards[0].name if len(shards) == 1 else f"the {len(shards):,} files")
        if out:
            from lossd.scoring import row_file  # DuckDB is slow to import

            row_file.combine(parts, out, request)
    return tally


def _check(tally: Tally, where: str) -> None:
    """What only the whole data set shows."""
    if not tally.whole["loss"].estimates():
        skipped = f": all {tally.skipped.count:,} are bad; run without --skip-bad to see why"
        raise InvalidError(f"no rows to score in {where}{skipped if tally.skipped.count else ''}", code="empty")
    if tally.first_class_column and not tally.has_class_zero:
        problem = f"{where}: the columns start at {clip(tally.first_class_column)} and no label is 0"
        fix = "name each column's label, as in --classes 1,2,3 or --classes 0,1,2"
        raise InvalidError(f"{problem}, so class 0 may be missing or the labels may count from 1; {fix}", code="column")
