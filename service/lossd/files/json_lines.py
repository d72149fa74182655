"""JSON Lines as a table. Its cells come as text, which is then read as that of a CSV file is."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
import numpy as np

from lossd.files import sql
from lossd.files.arrow import to_numpy
from lossd.files.blocks import Batch, ReadRequest, Table
from lossd.files.columns import Header
from lossd.files.delimited import MAX_LINE_BYTES, open_text, read_head
from lossd_client.errors import InvalidError, UnreadableError, clip

_Keys: TypeAlias = tuple[str, ...]  # the way to a value in nested objects

_HEAD_CHARACTERS = 4 << 20  # a column must appear this early
_FLAW = """CASE WHEN coalesce(len(keys), 0) = 0 THEN 'it is not a JSON object with values in it'
                WHEN len(keys) > list_unique(keys) THEN 'it has a key twice' END"""
_database = cache(sql.connect)  # connecting takes longer than reading a small file


@contextmanager
def open_json_lines(request: ReadRequest, location: Path) -> Iterator[Table]:
    def batches(places: Sequence[int]) -> Generator[Batch, None, None]:
        # json_transform finds many keys in one pass, but only if they differ in more than their case.
        passes: dict[tuple[_Keys, int], list[int]] = defaultdict(list)
        spellings: Counter[tuple[_Keys, str]] = Counter()
        for place in places:
            parent, key = paths[place][:-1], paths[place][-1].lower()
            spellings[parent, key] += 1
            passes[parent, spellings[parent, key]].append(place)
        selected = ", ".join(_transform(parent, [paths[p][-1] for p in each]) for (parent, _), each in passes.items())
        query = f"""SELECT {selected}, {_FLAW}, strlen(json) FROM (
            SELECT json, json_keys(json) AS keys FROM read_ndjson_objects({sql.file_name(location)},
                ignore_errors = true, hive_partitioning = false, maximum_object_size = {MAX_LINE_BYTES}))"""
        done, size = 0, location.stat().st_size
        try:
            with _database().cursor() as cursor, cursor.sql(query).to_arrow_reader(block_rows) as reader:
                for batch in reader:
                    *structs, flaws, sizes = batch.columns
                    columns = {
                        place: column
                        for each, struct in zip(passes.values(), structs, strict=True)
                        for place, column in zip(each, struct.flatten(), strict=True)
                    }
                    flawed = np.flatnonzero(to_numpy(flaws.is_valid())).tolist()
                    done += int(to_numpy(sizes).sum())
                    reasons = dict(zip(flawed, flaws.drop_null().to_pylist(), strict=True))
                    yield Batch(columns, len(batch), min(done / size, 1), reasons)
        except duckdb.Error as error:
            reason = clip(str(error).splitlines()[0], 150)
            raise UnreadableError(f"{request.path} cannot be read as JSON Lines: {reason}") from None

    found: dict[_Keys, Any] = {}
    with open_text(location) as file:
        lines = read_head(file, request.path)
        block_rows = request.block_rows(sum(map(len, lines)) / max(len(lines), 1) / 10)
        _find_keys(lines, found)
        if not asked_for([".".join(keys) for keys in found], request):
            _find_keys(file.readlines(_HEAD_CHARACTERS), found)
    if not found:
        raise UnreadableError(f"{request.path} is not JSON Lines; write one JSON object on each line")
    paths = list(found)
    labels = [place for place, first in enumerate(found.values()) if isinstance(first, str)][:2]
    yield Table([".".join(keys) for keys in paths], batches, labels=labels)


def leaves(
    record: dict[str, Any], is_leaf: Callable[[Any], bool] = lambda _: False, parent: _Keys = ()
) -> Iterator[tuple[_Keys, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and not is_leaf(value):
            yield from leaves(value, is_leaf, (*parent, key))
        else:
            yield (*parent, key), value


def _find_keys(lines: Sequence[str], found: dict[_Keys, Any]) -> None:
    for line in lines:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict):
                for keys, value in leaves(record):
                    found.setdefault(keys, value)


def asked_for(names: list[str], request: ReadRequest) -> list[str]:
    """The names of the columns asked for, or none unless all are there."""
    try:
        return [names[place] for spec in request.specs for place in Header(names).find(spec, request.path)]
    except InvalidError:
        return []


def _transform(parent: _Keys, keys: Sequence[str]) -> str:
    pointer = "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in parent)
    source = f"json -> {sql.literal(pointer)}" if parent else "json"
    return f"json_transform({source}, {sql.literal(json.dumps(dict.fromkeys(keys, 'VARCHAR')))})"
