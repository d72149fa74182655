"""`lossd losses` and `lossd compute`."""

import json
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from lossd.cli import common
from lossd.cli.common import AsJson, Device, DType, Force, ParamList, Url
from lossd.files import read_arguments, split_spec
from lossd_client import InvalidError, Result
from lossd_client.output_files import is_standard_output, is_stream, output_file
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.json_form import Document

commands = typer.Typer()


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
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT=SOURCE", help="A FILE, FILE:COLUMN[,COLUMN...] or JSON.")
    ],
    param: ParamList = None,
    grad: Annotated[list[str] | None, typer.Option(metavar="INPUT", help="An input to differentiate by.")] = None,
    hessian: Annotated[
        list[str] | None, typer.Option(metavar="INPUT", help="An input whose second derivatives are wanted.")
    ] = None,
    dtype: DType = None,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Also save the whole reply, to a .safetensors file.")] = None,
    force: Force = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Compute a loss and its gradients.

    An input is typed in as JSON, or is a file: .npy, .npz, safetensors, CSV, TSV, Parquet, JSON or JSON Lines.

    \b
    Examples:
      lossd compute huber_loss input=pred.npy target=y.csv -p delta=2 --grad input
      lossd compute cross_entropy 'input=[[0, 50], [0, -150]]' 'target=[0, 1]'
    """
    if out and out.suffix.lower() != ".safetensors" and not is_stream(out):
        raise InvalidError(f"--out writes safetensors, so name the file {out.stem}.safetensors")
    sources = common.pairs(inputs)
    files = [split_spec(source)[0] for source in sources.values()]
    common.check_force(force, out)
    with output_file(out, is_ours=_is_saved_reply, inputs=files, force=force) if out else nullcontext() as draft:
        tensors = read_arguments(sources, lambda message: common.print_warnings([{"message": message}]))
        with common.connect(url) as client:
            result = client.compute(
                name,
                tensors,
                common.params(param),
                grad=_names(grad),
                hessian=_names(hessian),
                dtype=dtype,
                device=device,
            )
        reply = {field: value for field, value in vars(result).items() if value is not None}
        if not hessian:
            del reply["hessians"]
        if draft:
            with draft.open("wb") as file:
                file.writelines(binary_form.encode(reply))
    if out and is_standard_output(out):
        return  # text would spoil the file
    if as_json:
        common.print_json(reply)
    else:
        _print_result(result)


def _names(flags: list[str] | None) -> list[str]:
    return [each.strip() for listed in flags or () for each in listed.split(",")]


def _print_result(result: Result) -> None:
    for output, array in result.outputs.items():
        common.print_tensor(output, array)
    for role, array in result.grads.items():
        common.print_tensor(f"gradient of {role}", array)
    for role, array in result.hessians.items():
        common.print_tensor(f"second derivative by {role}", array)


def _is_saved_reply(path: Path) -> bool:
    fields = json_form.decode(safetensors.read_metadata(path).get("lossd", "{}"))
    return {"outputs", "warnings", "device"} <= fields.keys() and "inputs" not in fields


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
