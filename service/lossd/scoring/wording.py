"""A result in words and tables, for the terminal and the report alike."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from lossd_client.wire.json_form import Document

_JOINERS = "\u200c\u200d"  # invisible too, but part of many scripts and emoji


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    is_text: list[bool]  # for each column; the others hold numbers


def number(value: float) -> str:
    return f"{value:.6g}"


def title(summary: Document) -> str:
    params = ", ".join(f"{name}={value}" for name, value in summary["params"].items())
    network = f" of {_network(summary['network'])}" if summary["network"] else ""
    return printable(f"{summary['name']}{f' ({params})' if params else ''}{network}")


def facts(summary: Document) -> dict[str, str]:
    files = f" in {summary['files']:,} files" if summary["files"] > 1 else ""
    listed = {"loss": number(summary["loss"])}
    if summary["interval"]:
        listed["95% interval"] = _interval(summary)
    if "perplexity" in summary:
        listed["perplexity"] = number(summary["perplexity"])
    listed["rows"] = f"{summary['rows']:,}{files}"
    if summary["skipped"]:
        first = summary["first_skipped"][0]
        listed["skipped"] = f"{summary['skipped']:,}, first {printable(first['file'])}, row {first['row']}"
    return listed


def baseline(against: Document) -> str:
    network = [_network(against["network"])] if against["network"] else []
    inputs = [f"{name}={spec}" for name, spec in against["inputs"].items()]
    return printable(" with ".join(filter(None, [*network, " ".join(inputs)])) or "other constants")


def comparison(against: Document) -> dict[str, str]:
    listed = {"its loss": number(against["loss"])}
    if "perplexity" in against:
        listed["its perplexity"] = number(against["perplexity"])
    listed["difference"] = f"{against['difference']:+.6g}"
    if against["interval"]:
        listed["95% interval"] = _interval(against)
    if "kl" in against:
        listed |= {"KL divergence": number(against["kl"]), "same top class": f"{100 * against['agreement']:.6g}%"}
    return listed


def verdict(against: Document) -> str:
    """Whether the paired interval excludes 0."""
    if not against["interval"]:
        return "No interval, so no verdict"
    low, high = against["interval"]
    if low == high == 0:
        return "The same loss in every row"
    return (
        "Better: the loss is lower" if high < 0 else "Worse: the loss is higher" if low > 0 else "No clear difference"
    )


def group_table(groups: Sequence[Document], by: Sequence[str]) -> TextTable:
    def numbers(group: Document) -> dict[str, str]:
        listed = {"rows": f"{group['rows']:,}", "loss": number(group["loss"])}
        if against := group.get("against"):
            listed |= {"against": number(against["loss"]), "difference": f"{against['difference']:+.6g}"}
        listed["95% interval"] = _interval(against or group)
        return listed | ({"perplexity": number(group["perplexity"])} if "perplexity" in group else {})

    rows = [[*_group(each["group"]), *numbers(each).values()] for each in groups]
    headings = list(numbers(groups[0]))
    return TextTable([*map(printable, by), *headings], rows, [True] * len(by) + [False] * len(headings))


def row_table(worst: Sequence[Document], by: Sequence[str]) -> TextTable:
    """Of the inputs, those that are one value in every row."""
    first = worst[0]
    metrics = [key for key in ("loss", "against", "difference") if key in first]
    predicted = ["predicted"] if "predicted" in first else []
    inputs = [
        name for name in first["inputs"] if not any(isinstance(row["inputs"].get(name, []), list) for row in worst)
    ]
    rows = [
        [printable(row["file"]), str(row["row"]), *(number(row[key]) for key in metrics)]
        + (_group(row["group"]) if by else [])
        + [_cell(value) for value in (*(row[key] for key in predicted), *(row["inputs"][name] for name in inputs))]
        for row in worst
    ]
    values = [*(first[key] for key in predicted), *(first["inputs"][name] for name in inputs)]
    is_text = [True, False, *[False] * len(metrics), *[True] * len(by), *(isinstance(each, str) for each in values)]
    return TextTable(["file", "row", *metrics, *map(printable, [*by, *predicted, *inputs])], rows, is_text)


def printable(text: str) -> str:
    """Control characters are spelt out: a terminal would obey them, and U+202E turns the text after it around."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) in hidden and x not in _JOINERS else x for x in text)


def _network(network: Document) -> str:
    return "{name}, version {version}".format_map(network)


def _interval(estimate: Document) -> str:
    """With as many digits as tell its ends apart."""
    low, high = estimate["interval"] or (None, None)
    if low is None or high is None:
        return ""
    digits = next((digits for digits in range(6, 13) if f"{low:.{digits}g}" != f"{high:.{digits}g}"), 6)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _group(group: Any) -> list[str]:
    return ["(blank)" if name is None else printable(name) for name in (group if isinstance(group, list) else [group])]


def _cell(value: Any) -> str:
    """A number keeps all its digits, so that two different inputs never look equal."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else printable(str(value))
