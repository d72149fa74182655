"""What the commands share: where they run, `NAME=VALUE` arguments, and printing."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

from lossd import local
from lossd_client.client import Methods
from lossd_client.errors import InvalidError, clip
from lossd_client.output_files import is_standard_output
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import FLOATS, Array

Url = Annotated[str | None, typer.Option(envvar="LOSSD_URL", help="A server to ask, instead of running in process.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the reply as JSON, for programs.")]
ParamList = Annotated[list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="A loss parameter.")]
DType = Annotated[str | None, typer.Option(help="float64, float32, float16 or bfloat16.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a file that this command did not write.")]

# Markup is off, so that users' text stays text.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
# Not Python's None: a null means the default, so `reduction=None` would quietly give the mean.
_WORDS = {"True": True, "TRUE": True, "False": False, "FALSE": False}


def connect(url: str | None, store: str | None = None) -> AbstractContextManager[Methods]:
    return local.connect(url, store, on_warning=lambda warning: print_warnings([{"message": str(warning)}]))


def check_force(force: bool, *outputs: Path | None) -> None:
    if force and not any(outputs):
        raise InvalidError("--force has no effect, since no file is to be written")


def pairs(arguments: Iterable[str] | None) -> dict[str, str]:
    named: dict[str, str] = {}
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not (name and equals):
            raise InvalidError(f"{clip(argument)!r} should have the form NAME=VALUE")
        if name in named:
            raise InvalidError(f"{clip(name)} is given twice")
        named[name] = value
    return named


def params(arguments: Iterable[str] | None) -> dict[str, Any]:
    return {name: _value(text) for name, text in pairs(arguments).items()}


def _value(text: str) -> Any:
    for parse in (json.loads, float):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return _WORDS.get(text, text)


def print_written(path: Path, reply: Mapping[str, Any], sentence: str, as_json: bool) -> None:
    """Say that a file was written, but never in the middle of the stream that carries it."""
    print(
        json_form.encode(reply).decode() if as_json else sentence, file=sys.stderr if is_standard_output(path) else None
    )


def print_json(document: Mapping[str, Any]) -> None:
    print(json_form.encode(document).decode())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table, soft_wrap=False)


def print_tensor(name: str, array: Array) -> None:
    shown = array.astype(np.float32) if array.dtype in FLOATS and array.itemsize == 2 else array
    if array.ndim:
        print(f"{name}: {array.dtype} {list(array.shape)}\n{np.array2string(shown, threshold=200)}")
    else:
        print(f"{name}: {shown[()]!s}")


def print_warnings(warnings: Iterable[Mapping[str, str]]) -> None:
    for warning in warnings:
        print(f"warning: {warning['message']}", file=sys.stderr)
