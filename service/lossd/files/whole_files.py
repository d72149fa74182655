"""Which columns are data in a file that is used whole. One that may be an index or a label is refused."""

import re
from collections import Counter

import numpy as np

from lossd.files.blocks import ReadRequest, Table
from lossd.files.columns import Header, tidy
from lossd_client.errors import UnreadableError, clip
from lossd_client.wire.dtypes import Array

NAME_THE_COLUMNS = "to read only some columns, name them as FILE:a,b"
_KEY_NAME = re.compile(r"(?i:unnamed: \d+|__index_level_\d+__|level_\d+|index|row|(.*[\W_])?idx?)|.*[a-z]I[dD]")
_TOO_MANY_FOR_CHANCE = 8  # rows; a matrix that somebody has typed has fewer


def is_key_name(name: str) -> bool:
    return bool(_KEY_NAME.fullmatch(tidy(name)))


def data_columns(table: Table, request: ReadRequest) -> list[int]:
    """All but the file's own index, and the columns that serve as groups or as a key."""
    header, path = Header(table.names), request.path
    texts = (header.find(column.spec, path) for column in request.columns.values() if column.as_text and column.spec)
    others = {*table.index, *table.partitions, *(place for places in texts for place in places)}
    if not (places := [place for place in range(len(table.names)) if place not in others]):
        raise UnreadableError(f"{path} has no columns of data")
    names = [table.names[place] for place in places]
    if len(names) > 1 and (key := next(filter(is_key_name, names), None)):
        raise UnreadableError(f"{path}: the column {clip(key)} looks like an index; {NAME_THE_COLUMNS}")
    stems = [re.sub(r"\d+", "*", tidy(name).casefold()) for name in names]
    [(stem, count)] = Counter(stems).most_common(1)
    odd = [name for name, each in zip(names, stems, strict=True) if "*" not in each]
    if "*" in stem and count > 1 and odd:
        raise UnreadableError(f"{path}: the column {clip(odd[0])} is not one of {clip(stem)}; {NAME_THE_COLUMNS}")
    return places


def refuse_row_names(first_rows: Array, request: ReadRequest) -> None:
    """A first column of whole numbers that all differ, where that is unlikely to be chance."""
    if first_rows.ndim != 2 or len(first_rows) < 3:
        return
    with np.errstate(invalid="ignore"):
        first, fractions = first_rows[:, 0].astype(float), first_rows % 1 > 0
        counts, is_long = (np.diff(first) == 1).all(), len(first) >= _TOO_MANY_FOR_CHANCE
    if fractions[:, 0].any() or len(np.unique(first)) < len(first):
        return
    if (counts and is_long) or (fractions.any() and (is_long or (counts and first[0] in (0, 1)))):
        problem = f"its first column {'counts the rows' if counts else 'numbers each row'}, as an index does"
        raise UnreadableError(f"{request.path}: {problem}; name the columns as FILE:a,b, in a header if it has none")
