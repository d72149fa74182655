"""A result in words and tables, for the terminal and the report alike."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lossd_client.wire.json_form import Document


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def number(value: float) -> str:
    return f"{value:.6g}"


def title(summary: Document) -> str:
    params = ", ".join(f"{name}={value}" for name, value in summary["params"].items())
    network = " of {name}, version {version}".format_map(summary["network"]) if summary["network"] else ""
    return f"{summary['name']}{f' ({params})' if params else ''}{network}"


def facts(summary: Document) -> dict[str, str]:
    files = f" in {summary['files']:,} files" if summary["files"] > 1 else ""
    listed = {"loss": number(summary["loss"])}
    if summary["interval"]:
        listed["95% interval"] = _interval(summary)
    if "perplexity" in summary:
        listed["perplexity"] = number(summary["perplexity"])
    listed["rows"] = f"{summary['rows']:,}{files}"
    if summary["skipped"]:
        listed["skipped"] = "{:,}, first {file}, row {row}".format(summary["skipped"], **summary["first_skipped"][0])
    return listed


def group_table(groups: Sequence[Document], by: str) -> Table:
    extra = ["perplexity"] if "perplexity" in groups[0] else []
    rows = [
        [
            _cell(each["group"]),
            f"{each['rows']:,}",
            number(each["loss"]),
            _interval(each),
            *(number(each[x]) for x in extra),
        ]
        for each in groups
    ]
    return Table([by, "rows", "loss", "95% interval", *extra], rows)


def worst_table(worst: Sequence[Document], by: str) -> Table:
    """Of the inputs, those that are one value in every row."""
    first = worst[0]
    extra = {key: heading for key, heading in (("group", by), ("predicted", "predicted")) if key in first}
    inputs = [
        name for name in first["inputs"] if not any(isinstance(row["inputs"].get(name, []), list) for row in worst)
    ]
    rows = [
        [_cell(row["file"]), str(row["row"]), number(row["loss"])]
        + [_cell(value) for value in (*(row.get(key, "") for key in extra), *(row["inputs"][name] for name in inputs))]
        for row in worst
    ]
    return Table(["file", "row", "loss", *extra.values(), *inputs], rows)


def _interval(estimate: Document) -> str:
    return " to ".join(map(number, estimate["interval"] or ()))


def _cell(value: Any) -> str:
    """Control characters are spelt out, since a terminal would obey them."""
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
