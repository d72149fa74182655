"""One HTML page with no script and nothing to fetch."""

import math
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from lossd.scoring import wording
from lossd.scoring.distribution import Distribution, Histogram
from lossd_client.wire.json_form import Document

_MOST_GROUPS = 500
_QUANTILES = {"median": 0.5, "90%": 0.9, "99%": 0.99, "99.9%": 0.999}


def write_report(path: Path, summary: Document, distribution: Distribution, by: str) -> None:
    source = files("lossd.scoring").joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    groups = summary["groups"][:_MOST_GROUPS]
    page = template.render(
        summary=summary,
        title=wording.title(summary),
        facts=wording.facts(summary),
        chart=_chart(distribution) if distribution else None,
        groups=groups and wording.group_table(groups, by),
        spans=_spans(groups),
        worst=summary["worst"] and wording.worst_table(summary["worst"], by),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _chart(distribution: Distribution) -> Document:
    """Positions and sizes are percentages of the chart."""
    histogram = distribution.histogram()
    edges, counts = histogram.edges.tolist(), histogram.counts.tolist()
    bars = [
        {
            "height": 100 * count / max(counts),
            "label": f"{count:,} with a loss {f'from {low:.3g} ' if place else 'up '}to {high:.3g}",
        }
        for place, (count, low, high) in enumerate(zip(counts, edges, edges[1:], strict=False))
    ]
    return {
        "bars": bars,
        "tallest": f"{max(counts):,}",
        "ticks": _ticks(histogram),
        "logarithmic": histogram.logarithmic,
        "quantiles": {
            name: wording.number(float(f"{distribution.quantile(share):.3g}")) for name, share in _QUANTILES.items()
        },
    }


def _ticks(histogram: Histogram) -> list[tuple[float, str]]:
    low, high = histogram.edges[[0, -1]].tolist()
    if low == high:
        return [(50, f"{low:.3g}")]
    if not histogram.logarithmic:
        return [(percent, f"{low + (high - low) * percent / 100:.3g}") for percent in range(0, 101, 25)]
    low, high = math.log10(low), math.log10(high)
    powers = range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 8))
    return [(100 * (power - low) / (high - low), f"{10.0**power:g}") for power in powers]


def _spans(groups: list[Document]) -> list[list[float] | None]:
    """Each group's interval and loss as percentages of one scale, which a small group's wide interval may overrun."""
    ends = [(group["loss"], *(group["interval"] or [group["loss"]] * 2)) for group in groups]
    if not (finite := np.array([each for each in ends if math.isfinite(each[0])])).size:
        return [None] * len(groups)
    margin = np.ptp(finite[:, 0]) + np.median(finite[:, 2] - finite[:, 1])
    low, high = max(finite.min(), finite[:, 0].min() - margin), min(finite.max(), finite[:, 0].max() + margin)
    scaled = (100 * (np.array(ends) - low) / (high - low or 1)).clip(0, 100).round(2)
    return [place.tolist() if math.isfinite(each[0]) else None for place, each in zip(scaled, ends, strict=True)]
