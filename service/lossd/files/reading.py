"""The two ways to read a file: whole, as one tensor, or as a stream of blocks."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lossd.files import arrays
from lossd.files.blocks import Block, ReadRequest
from lossd.files.columns import Column, check_same_columns, refuse_whole_and_part
from lossd.files.paths import ARRAY_FORMATS, files_in, format_of, is_file_spec, located, split_spec
from lossd_client.errors import InvalidError, UnreadableError, clip
from lossd_client.wire import json_form
from lossd_client.wire.tensors import UntypedTensor, WireTensor, read_tensor, values


def read_argument(name: str, source: str) -> WireTensor:
    """The tensor in a command's `NAME=SOURCE`: JSON, `PATH` or `PATH:COLUMNS`. That from text is untyped."""
    return _read_argument(name, source)[0]


def read_arguments(sources: Mapping[str, str], warn: Callable[[str], object] = lambda _: None) -> dict[str, WireTensor]:
    """The tensors of one call, whose rows are to line up."""
    read = {name: _read_argument(name, source) for name, source in sources.items()}
    specs = {name: split_spec(source) for name, source in sources.items() if is_file_spec(source)}
    files = {name: (path, Column(spec)) for name, (path, spec) in specs.items()}
    listed = [name for name, (_, column) in files.items() if column.is_listed]
    check_same_columns({name: columns for name, (_, columns) in read.items()}, listed)
    for path, _ in files.values():
        refuse_whole_and_part(path, [column for each, column in files.values() if each == path])
    if any(format_of(path) not in ARRAY_FORMATS for path, _ in files.values()):
        from lossd.files.alignment import check_alignment  # Arrow is slow to import

        lengths = {name: values(tensor).shape[:1] for name, (tensor, _) in read.items()}
        for length in dict.fromkeys(lengths.values()):
            alike = [name for name in lengths if lengths[name] == length]
            tables = [(path, {"": column}) for name, (path, column) in files.items() if name in alike]
            if warning := check_alignment(tables, row_count_is_known=len(tables) < len(alike)):
                warn(warning)
    return {name: tensor for name, (tensor, _) in read.items()}


def read_blocks(
    path: Path, columns: Mapping[str, Column], *, skip_bad: bool = False, least_rows: int = 1
) -> Generator[Block, None, None]:
    """A file's rows, in order. An empty, unreadable or NaN cell is an error or, with `skip_bad`, marks its row."""
    return _blocks(ReadRequest(path, columns, skip_bad, least_rows=least_rows))


def _read_argument(name: str, source: str) -> tuple[WireTensor, Sequence[str]]:
    if is_file_spec(source) or os.path.lexists(source):
        return _read_whole(source)
    try:
        return read_tensor(_json_value(source, name), name), ()
    except UnreadableError:
        raise InvalidError(f"{clip(name)}={clip(source)} is neither a file nor JSON, such as [0.5, 2]") from None


def _read_whole(spec: str) -> tuple[WireTensor, Sequence[str]]:
    """The tensor, and the names of its columns."""
    path, columns = split_spec(spec)
    column = Column(columns)
    if not path.is_dir():
        with located(path) as (location, kind):
            if kind in ARRAY_FORMATS:
                return arrays.whole_array(path, location, kind, columns), ()
            if kind == "json" and (tensor := _json_tensor(path, location, columns)) is not None:
                return tensor, ()
    blocks = [block for file in files_in(path) for block in _blocks(ReadRequest(file, {"": column}, allow_nan=True))]
    if not blocks:
        raise UnreadableError(f"{path} has no rows")
    parts = [block.tensors[""] for block in blocks]
    if len({(values(block.tensors[""]).shape[1:], *block.names[""]) for block in blocks}) > 1:
        raise InvalidError(f"the files in {path} differ in their columns or in the length of their lists", code="shape")
    whole = np.concatenate([values(part) for part in parts])
    return UntypedTensor(whole) if isinstance(parts[0], UntypedTensor) else whole, blocks[0].names[""]


def _blocks(request: ReadRequest) -> Generator[Block, None, None]:
    from lossd.files.tables import table_blocks  # Arrow is slow to import

    return table_blocks(request)


def _json_value(text: str, what: str) -> Any:
    return json_form.decode(f'{{"": {text}}}', what, limit_nesting=False)[""]  # the wire's decoder takes only objects


def _json_tensor(path: Path, location: Path, key: str | None) -> WireTensor | None:
    """A tensor as a request would hold it, with its declared type. None if the file has to be read as a table."""
    try:
        value = _json_value(location.read_text(encoding="utf-8-sig"), str(path))
    except (UnreadableError, UnicodeError):  # several lines, or compressed
        return None
    if key is not None:
        value = value.get(key) if isinstance(value, dict) else None
    is_table = isinstance(value, dict) and "dtype" not in value and "shape" not in value
    has_records = isinstance(value, list) and any(isinstance(row, dict) for row in value[:1])
    return None if value is None or is_table or has_records else read_tensor(value, path.name)
