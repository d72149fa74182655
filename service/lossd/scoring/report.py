"""One HTML page with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from lossd.scoring import wording
from lossd.scoring.distribution import Distribution, Histogram
from lossd_client.wire.json_form import Document

_MOST_GROUPS = 500
_MARKS = (b"default-src 'none'; style-src 'unsafe-inline'", b"--mark: #2f66c4")  # in the reports of every release
_QUANTILES = {"median": 0.5, "90%": 0.9, "99%": 0.99, "99.9%": 0.999}


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(1 << 14)
    return head.startswith(b"<!doctype html>") and all(mark in head for mark in _MARKS)


def write_report(path: Path, summary: Document, distribution: Distribution, by: Sequence[str]) -> None:
    source = files("lossd.scoring").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    groups, against = summary["groups"][:_MOST_GROUPS], summary.get("against")
    estimates = [
        (each["against"]["difference"], each["against"]["interval"]) if against else (each["loss"], each["interval"])
        for each in groups
    ]
    page = template.render(
        summary=summary,
        against=against,
        wording=wording,
        chart=_chart(distribution) if distribution else None,
        groups=groups and wording.group_table(groups, by),
        spans=_spans(estimates, through_zero=bool(against)),
        worsened=against and against["worst"] and wording.row_table(against["worst"], by),
        worst=summary["worst"] and wording.row_table(summary["worst"], by),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _chart(distribution: Distribution) -> Document:
    """Positions and sizes are percentages of the chart."""
    histogram = distribution.histogram()
    edges, counts = histogram.edges.tolist(), histogram.counts.tolist()
    labels = _told_apart(edges)
    bars = [
        {
            "height": 100 * count / max(counts),
            "label": f"{count:,} with a loss {f'from {low} ' if place else 'up '}to {high}",
        }
        for place, (count, low, high) in enumerate(zip(counts, labels, labels[1:], strict=False))
    ]
    spelling = "{:.6g}" if distribution.is_exact else "about {:.3g}"
    return {
        "bars": bars,
        "tallest": f"{max(counts):,}",
        "ticks": _ticks(histogram),
        "logarithmic": histogram.logarithmic,
        "quantiles": {name: spelling.format(distribution.quantile(share)) for name, share in _QUANTILES.items()},
    }


def _ticks(histogram: Histogram) -> list[tuple[float, str]]:
    low, high = histogram.edges[[0, -1]].tolist()
    if low == high:
        return [(50, wording.number(low))]
    if not histogram.logarithmic:
        return list(zip(range(0, 101, 25), _told_apart(np.linspace(low, high, 5).tolist()), strict=True))
    low, high = math.log10(low), math.log10(high)
    powers = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 8))
    return [(100 * (power - low) / (high - low), f"{10.0**power:g}") for power in powers]


def _told_apart(numbers: Sequence[float]) -> list[str]:
    """With one digit more than they need to differ."""
    least = next((n for n in range(2, 16) if len({f"{each:.{n}g}" for each in numbers}) == len(set(numbers))), 15)
    return [f"{float(f'{each:.{least + 1}g}'):.{max(least + 1, 6)}g}" for each in numbers]


def _spans(
    estimates: Sequence[tuple[float, Sequence[float] | None]], *, through_zero: bool
) -> list[list[float] | None]:
    """Each group's mean, its interval and 0, as percentages of one scale, which a wide interval may overrun."""
    ends = np.array([(mean, *(interval or (mean, mean)), 0) for mean, interval in estimates]).reshape(-1, 4)
    if not (finite := ends[np.isfinite(ends[:, 0])]).size:
        return [None] * len(ends)
    means, reach = (np.append(each, [0] * through_zero) for each in (finite[:, 0], finite[:, :3]))
    margin = np.ptp(means) + np.median(finite[:, 2] - finite[:, 1])
    low, high = max(reach.min(), means.min() - margin), min(reach.max(), means.max() + margin)
    scaled = (100 * (ends - low) / (high - low or 1)).clip(0, 100).round(2)
    return [place.tolist() if math.isfinite(each[0]) else None for place, each in zip(scaled, ends, strict=True)]
