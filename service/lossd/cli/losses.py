"""`lossd losses` and `lossd compute`."""

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lossd.cli import common
from lossd.cli.common import AsJson, Device, DType, ParamList, Url
from lossd_client.wire import binary_form, json_form
from lossd_client.wire.json_form import Document

commands = typer.Typer()

_LITERAL = re.compile(r"\s*(\[.*\]|\{.*\}|-?\d+(\.\d+)?([eE][-+]?\d+)?)\s*", re.DOTALL)


@commands.command()
def losses(
    name: Annotated[str | None, typer.Argument(help="A loss to describe.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the losses, or describe one.

    \b
    Example:
      lossd losses huber_loss
    """
    with common.connect(url) as client:
        reply = client.describe(name) if name else {"losses": client.losses()}
    if as_json:
        common.print_json(reply)
    elif name:
        _print_entry(reply)
    else:
        width = max(len(entry["name"]) for entry in reply["losses"])
        for entry in reply["losses"]:
            print(f"{entry['name']:{width}}  {entry['summary']}")


@commands.command()
def compute(
    name: Annotated[str, typer.Argument(help="The loss.")],
    inputs: Annotated[list[str], typer.Argument(help="NAME=FILE, NAME=FILE:COLUMN[,COLUMN...] or NAME=JSON.")],
    param: ParamList = None,
    grad: Annotated[list[str] | None, typer.Option(metavar="INPUT", help="An input to differentiate by.")] = None,
    dtype: DType = None,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Also save the whole reply, as safetensors.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Compute a loss and its gradients, on files or on numbers typed in.

    Files may be .npy, .npz, safetensors, CSV, TSV, Parquet, JSON or JSON Lines.

    \b
    Examples:
      lossd compute huber_loss input=pred.npy target=y.csv -p delta=2 --grad input
      lossd compute cross_entropy 'input=[[0, 50], [0, -150]]' 'target=[0, 1]'
    """
    tensors = {role: _read(source) for role, source in common.pairs(inputs).items()}
    by = [each for listed in grad or () for each in listed.split(",")]
    with common.connect(url) as client:
        result = client.compute(name, tensors, common.params(param), grad=by, dtype=dtype, device=device)
    reply = {field: value for field, value in asdict(result).items() if value is not None}
    if out:
        with out.open("wb") as file:
            file.writelines(binary_form.encode(reply))
    if as_json:
        return common.print_json(reply)
    for output, array in result.outputs.items():
        common.print_tensor(output, array)
    for role, array in result.grads.items():
        common.print_tensor(f"gradient of {role}", array)
    return common.print_warnings(result.warnings)


def _read(source: str) -> Any:
    if _LITERAL.fullmatch(source):
        return json_form.decode(f'{{"": {source}}}', "the value typed in")[""]
    from lossd.files import read_array

    return read_array(source)


def _print_entry(entry: Document) -> None:
    print(f"{entry['name']}\n\n{entry['description']}\n\n    {entry['formula']}\n")
    rows = [
        (name, "required" if each["required"] else "optional", each["description"])
        for name, each in entry["inputs"].items()
    ]
    common.print_table(("input", "", ""), rows)
    if entry["params"]:
        print()
        defaults = {name: json.dumps(value) for name, value in entry["defaults"].items()}
        rows = [
            (name, defaults.get(name, "required"), each.get("description", ""))
            for name, each in entry["params"].items()
        ]
        common.print_table(("parameter", "default", ""), rows)
    for quirk in entry["quirks"]:
        print(f"\nQuirk: {quirk}")
    words = ["lossd", "compute", entry["name"]]
    words += [f"{name}={json.dumps(value)}" for name, value in entry["example"]["inputs"].items()]
    words += [
        word for name, value in entry["example"]["params"].items() for word in ("-p", f"{name}={json.dumps(value)}")
    ]
    print(f"\nExample:\n    {shlex.join(words)}")
