"""Scoring a whole data set, and the document that tells the result."""

import math
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from lossd.scoring.executors import on_dask, on_threads
from lossd.scoring.job import GROUP, Job
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Tally
from lossd.scoring.worst import rank
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.json_form import Document


def run(
    job: Job, shards: Sequence[Shard], *, out: Path | None, dask: str | None, advance: Callable[[float], None]
) -> Tally:
    """`advance` is told of each further fraction of the data set that is done."""
    sizes, done = [shard.size for shard in shards], [0.0] * len(shards)
    whole = sum(sizes) or 1

    def progress(place: int, fraction: float) -> None:
        advance((fraction - done[place]) * sizes[place] / whole)
        done[place] = fraction

    tally = Tally(job)
    with ExitStack() as opened:
        parts: list[Path] = []
        if out:
            from lossd.scoring import row_file  # DuckDB and Arrow are slow to import

            row_file.check_format(out)
            folder = opened.enter_context(
                TemporaryDirectory(prefix=".lossd-", dir=out.absolute().parent, ignore_cleanup_errors=True)
            )
            parts = [Path(folder, f"{place}.parquet") for place in range(len(shards))]
        tasks = [(shard, parts[place] if out else None) for place, shard in enumerate(shards)]
        tallies = on_dask(dask, job, tasks, progress) if dask else on_threads(job, tasks, progress)
        for each in opened.enter_context(closing(tallies)):
            tally.merge(each)
        if not tally.whole.estimates():
            skipped = f": all {tally.skipped.count:,} are bad; run without --skip-bad to see why"
            where = shards[0].name if len(shards) == 1 else f"the {len(shards):,} files"
            raise InvalidError(f"no rows to score in {where}{skipped if tally.skipped.count else ''}", code="empty")
        if out:
            row_file.join(parts, out, grouped=GROUP in shards[0].columns)
    return tally


def summarize(job: Job, shards: Sequence[Shard], tally: Tally) -> Document:
    formula = job.formula
    [summary] = tally.whole.estimates(summed=formula.summed).values()
    groups = [{"group": name, **each} for name, each in tally.groups.estimates(summed=formula.summed).items()]
    if formula.has_perplexity([*shards[0].columns, *formula.constants]):
        for each in (summary, *groups):
            each["perplexity"] = math.inf if each["loss"] > 709 else math.exp(each["loss"])
    warnings = _warnings(tally, summary) | _look_alikes(sorted(group["group"] for group in groups))
    return {
        "name": formula.name,
        "params": formula.all_params,
        "network": formula.network and {key: formula.network[key] for key in ("name", "version")},
        **summary,
        "files": len(shards),
        "skipped": tally.skipped.count,
        "first_skipped": tally.skipped.first,
        "groups": sorted(groups, key=lambda group: (rank(group["loss"]), group["group"])),
        "worst": tally.worst.rows,
        "warnings": [{"code": code, "message": message} for code, message in sorted(warnings.items())],
    }


def _warnings(tally: Tally, summary: Document) -> dict[str, str]:
    warnings = dict(tally.warnings)
    if tally.not_finite.count:
        where = "{file}, row {row}".format_map(tally.not_finite.first[0])
        warnings["not_finite"] = f"the loss is not finite in {tally.not_finite.count:,} of the rows, first in {where}"
    if not summary["totals"]["weight"]:
        warnings["empty_mean"] = "the mean is over nothing: the rows are all ignored, or their weights add up to 0"
    return warnings


def _look_alikes(groups: Sequence[str]) -> dict[str, str]:
    seen: dict[str, str] = {}
    for name in groups:
        other = seen.setdefault(" ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()), name)
        if other != name:
            return {
                "similar_groups": f"{clip(other)!r} and {clip(name)!r} are spelt differently, so they are two groups"
            }
    return {}
