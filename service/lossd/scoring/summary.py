"""The document that tells the result."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from lossd.scoring.request import ScoreRequest
from lossd.scoring.shards import Shard
from lossd.scoring.tally import Tally, group_name
from lossd.scoring.totals import Group, RunningTotals
from lossd.scoring.worst import rank
from lossd_client.errors import clip
from lossd_client.wire.json_form import Document


def summarize(request: ScoreRequest, shards: Sequence[Shard], tally: Tally) -> Document:
    model, baseline = request.model, request.baseline
    floor = -math.inf if model.loss.entry["signed"] or tally.has_negative_loss else 0
    [whole] = _estimates(request, tally.whole, floor).values()
    spellings = [_whole_numbers(set(column)) for column in zip(*tally.groups["loss"].groups, strict=True)]
    renamed = {
        metric: totals.renamed(lambda group: tuple(each.get(x, x) for each, x in zip(spellings, group, strict=True)))
        for metric, totals in tally.groups.items()
    }
    groups = _estimates(request, renamed if any(spellings) else tally.groups, floor)

    def order(group: Group) -> tuple[object, ...]:
        estimate = groups[group]
        return rank(estimate["against"]["difference"] if baseline else estimate["loss"]), [x or "" for x in group]

    if baseline:
        network = baseline.network and baseline.network.identity
        whole["against"] |= {"network": network, "inputs": request.baseline_specs, "worst": tally.worsened.rows}
    warnings = _warnings(tally, whole)
    for column in zip(*groups, strict=True):
        warnings |= _look_alikes(sorted({name for name in column if name}))
    return {
        "name": model.loss.name,
        "params": model.loss.params,
        "network": model.network and model.network.identity,
        **whole,
        "files": sum(len(shard.sources[0].paths) for shard in shards),
        "skipped": tally.skipped.count,
        "first_skipped": tally.skipped.first,
        "groups": [{"group": group_name(group), **groups[group]} for group in sorted(groups, key=order)],
        "worst": tally.worst.rows,
        "warnings": [{"code": code, "message": message} for code, message in sorted(warnings.items())],
    }


def _estimates(request: ScoreRequest, totals: Mapping[str, RunningTotals], floor: float) -> dict[Group, Document]:
    loss = request.model.loss
    estimates = totals["loss"].estimates(summed=loss.summed, floor=floor)
    has_perplexity = loss.has_perplexity([*request.sources[0], *request.model.constants])
    if request.baseline:
        against, differences = (totals[metric].estimates(summed=loss.summed) for metric in ("against", "difference"))
        means = {metric: totals[metric].estimates() for metric in ("kl", "agreement") if metric in totals}
        for group, estimate in estimates.items():
            difference = differences[group]
            estimate["against"] = {
                "loss": against[group]["loss"],
                "difference": difference["loss"],
                "standard_error": difference["standard_error"],
                "interval": difference["interval"],
                **{metric: each[group]["loss"] for metric, each in means.items()},
            }
    for estimate in estimates.values() if has_perplexity else ():
        for each in filter(None, (estimate, estimate.get("against"))):
            each["perplexity"] = math.inf if each["loss"] > 709 else math.exp(each["loss"])
    return estimates


def _whole_numbers(names: set[str | None]) -> dict[str | None, str]:
    """`7.0` as `7` where both occur, as they do when pandas writes one file with blanks and one without."""
    shortened = {name: re.sub(r"^(-?\d+)\.0+$", r"\1", name) for name in names if name}
    return {name: short for name, short in shortened.items() if short != name and short in names}


def _warnings(tally: Tally, summary: Document) -> dict[str, str]:
    warnings = dict(tally.warnings)
    if tally.not_finite.count:
        where = "{file}, row {row}".format_map(tally.not_finite.first[0])
        warnings["not_finite"] = f"the loss is not finite in {tally.not_finite.count:,} of the rows, first in {where}"
    if not summary["totals"]["weight"]:
        warnings["empty_mean"] = "the mean is over nothing: the rows are all ignored, or their weights add up to 0"
    return warnings


def _look_alikes(groups: Iterable[str]) -> dict[str, str]:
    seen: dict[str, str] = {}
    for name in groups:
        other = seen.setdefault(" ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()), name)
        if other != name:
            return {
                "similar_groups": f"{clip(other)!r} and {clip(name)!r} are spelt differently, so they are two groups"
            }
    return {}
