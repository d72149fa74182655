"""A JSON document as a table: a list of rows, an object of columns, or any other layout that pandas writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lossd.files.blocks import ReadRequest, Table
from lossd.files.delimited import open_text, read_head
from lossd.files.json_lines import asked_for, leaves, open_json_lines
from lossd.files.paths import is_from_spark
from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.wire.tensors import read_tensor, values


@contextmanager
def open_json(request: ReadRequest, location: Path) -> Iterator[Table]:
    """A document is read whole, and then as JSON Lines. Spark gives JSON Lines themselves this ending."""
    with open_text(location) as file:
        head = read_head(file, request.path)
        has_lines = is_from_spark(location) or sum(map(_is_object, head[:8])) > 1
        rows = [] if has_lines else _rows(_load("".join(head) + file.read(), request.path), request)
    with TemporaryDirectory(prefix="lossd-") as folder:
        if not has_lines:
            location = Path(folder, "rows.jsonl")
            with location.open("w", encoding="ascii") as file:
                file.writelines(f"{json.dumps(row if isinstance(row, dict) else {'value': row})}\n" for row in rows)
        with open_json_lines(request, location) as table:
            yield table


def _load(text: str, path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            raise UnreadableError(f"{path} has an object with a key twice")
        return named

    try:
        # A number too large for a float stays text, so that it cannot pass for infinity.
        return json.loads(text, object_pairs_hook=without_repeats, parse_float=_finite_or_text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UnreadableError(f"{path} is not JSON: {clip(error, 100)}") from None


def _finite_or_text(text: str) -> float | str:
    return text if abs(number := float(text)) == float("inf") else number


def _rows(document: Any, request: ReadRequest) -> list[Any]:
    if _is_column(document):
        return _cells(document, request)
    if not isinstance(document, dict):
        raise UnreadableError(f"{request.path} holds no rows; write a list, or an object with a list for each column")
    if {"columns", "data"} <= document.keys() and all(map(_is_list, [document["columns"], document["data"]])):
        names = list(map(str, document["columns"]))
        if len(set(names)) < len(names) or any(not _is_list(row) or len(row) != len(names) for row in document["data"]):
            raise UnreadableError(f"{request.path}: each row of data needs one value for each of the distinct columns")
        return [dict(zip(names, row, strict=True)) for row in document["data"]]
    labelled = _labelled_columns(document)
    if labelled and (asked_for(list(document), request) or not request.specs):
        return [{name: column[label] for name, column in document.items()} for label in labelled]
    everything = {".".join(keys): value for keys, value in leaves(document, _is_column)}
    if not (asked := asked_for(list(everything), request)):
        tables = [each for each in document.values() if _is_list(each) and each and isinstance(each[0], dict)]
        if len(tables) == 1 or labelled:
            return list(tables[0] if tables else document.values())
    columns = {name: everything[name] for name in asked or everything}
    if not any(map(_is_column, columns.values())):
        return [document]
    columns = {name: _cells(column, request) for name, column in columns.items()}
    if len(set(map(len, columns.values()))) > 1:
        listed = ", ".join(f"{clip(name)} has {len(cells)}" for name, cells in list(columns.items())[:5])
        problem = f"{request.path}: every column needs one entry for each row, but {listed}"
        raise InvalidError(f"{problem}; if the file is one row, name it .jsonl", code="shape")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _labelled_columns(document: dict[str, Any]) -> list[str]:
    """The keys that all the document's values have, if they are objects with the same keys."""
    first = next(iter(document.values()), None)
    are_alike = isinstance(first, dict) and all(
        isinstance(each, dict) and each.keys() == first.keys() and not _is_column(each) for each in document.values()
    )
    return list(first or ()) if are_alike else []


def _cells(column: Any, request: ReadRequest) -> list[Any]:
    if isinstance(column, dict):
        column = values(read_tensor(column, request.path.name)).tolist()
    return column if isinstance(column, list) else []


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_column(value: Any) -> bool:
    """A list, or a tensor as a request holds it."""
    return _is_list(value) or (isinstance(value, dict) and value.keys() == {"dtype", "shape", "data"})


def _is_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith("{") and isinstance(json.loads(line), dict)
    return False
