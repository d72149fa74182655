"""`lossd network ...`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from lossd import local
from lossd.cli import common
from lossd.cli.common import AsJson, Force, Url
from lossd_client import LossdWarning
from lossd_client.errors import clip
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document

_ONNX_START = b"\x08"  # the tag of a model's first field

commands = typer.Typer(help="Store networks, and move their weights in and out.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The network's name.")]
Store = Annotated[str | None, typer.Option(help="A folder or s3://BUCKET/PREFIX, when running in process.")]
Version = Annotated[int | None, typer.Option(help="An older version; by default the newest.")]
BaseVersion = Annotated[int | None, typer.Option(help="Refuse unless this is the newest version.")]


@commands.command()
def put(
    name: Name,
    file: Annotated[Path, typer.Argument(help="A JSON definition, or an ONNX model.")],
    base_version: BaseVersion = None,
    url: Url = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Store a definition or an ONNX model as a new version.

    Weights that an ONNX model keeps in files beside it are taken in too.

    \b
    Examples:
      lossd network put digits digits.json
      lossd network put resnet model.onnx
    """
    definition: Document | bytes
    with file.open("rb") as opened:
        body = None if file.suffix.lower() == ".onnx" or opened.peek(1)[:1] == _ONNX_START else opened.read()
    if body is None:
        from lossd.networks.onnx_import import read_model_file

        definition = read_model_file(file)
    else:
        definition = json_form.decode(body, f"{file.name}, not being an ONNX model,")
    with common.connect(url, store) as client:
        reply = client.put_network(name, definition, base_version=base_version)
    stored = f"stored {name} as version {reply['version']}, with {reply['parameter_count']:,} parameters"
    _report(reply, "\n".join([stored, *_runtime(reply)]), as_json)


@commands.command("list")
def list_networks(url: Url = None, store: Store = None, as_json: AsJson = False) -> None:
    """List the networks.

    \b
    Example:
      lossd network list
    """
    with common.connect(url, store) as client:
        networks = client.networks()
    common.print_warnings({"message": each["error"]} for each in networks if "error" in each)
    if as_json or not networks:
        return _report({"networks": networks}, "there are no networks; `lossd network put` stores one", as_json)
    rows = [
        (each["name"], each["version"], each["source"], f"{each['parameter_count']:,}", each["created"])
        for each in networks
        if "error" not in each
    ]
    return common.print_table(("name", "version", "source", "parameters", "stored"), rows)


@commands.command()
def show(name: Name, version: Version = None, url: Url = None, store: Store = None, as_json: AsJson = False) -> None:
    """Show a network's layers, weights and versions.

    \b
    Example:
      lossd network show digits --version 1
    """
    with common.connect(url, store) as client:
        network = client.describe_network(name, version=version)
    if as_json:
        common.print_json(network)
    else:
        _print_network(network)


@commands.command()
def save(
    name: Name,
    file: Annotated[Path, typer.Argument(help="A pickle if it ends in .pickle or .pkl, else safetensors.")],
    version: Version = None,
    force: Force = False,
    url: Url = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Save a network's weights to a file.

    \b
    Example:
      lossd network save digits digits.safetensors
    """
    with common.connect(url, store) as client:
        saved = client.save_weights(name, file, version=version, force=force)
    common.print_written(file, {"version": saved}, f"saved version {saved} of {name} to {file}", as_json)


@commands.command()
def load(
    name: Name,
    file: Annotated[Path, typer.Argument(help="safetensors, or a pickled dict of numpy arrays, such as SINGA's.")],
    base_version: BaseVersion = None,
    url: Url = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Load weights from a file, as a new version of a network.

    \b
    Example:
      lossd network load digits digits.safetensors
    """
    raised: list[LossdWarning] = []
    with local.connect(url, store, on_warning=raised.append) as client:
        version = client.load_weights(name, file, base_version=base_version)
    warnings = [{"code": each.code or "", "message": str(each)} for each in raised]
    common.print_warnings(warnings)
    _report({"version": version, "warnings": warnings}, f"loaded {file} as version {version} of {name}", as_json)


@commands.command()
def prune(
    name: Name,
    keep: Annotated[int, typer.Option(help="How many of the newest versions stay.")],
    url: Url = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Remove a network's older versions, and free their space.

    \b
    Example:
      lossd network prune digits --keep 2
    """
    with common.connect(url, store) as client:
        removed = client.prune(name, keep)
    _report({"removed": removed}, f"removed {_versions(removed)} of {name}", as_json)


@commands.command()
def delete(name: Name, url: Url = None, store: Store = None, as_json: AsJson = False) -> None:
    """Remove a network with all its versions.

    \b
    Example:
      lossd network delete digits
    """
    with common.connect(url, store) as client:
        client.delete_network(name)
    _report({"deleted": name}, f"deleted {name}", as_json)


def _report(reply: Mapping[str, Any], sentence: str, as_json: bool) -> None:
    if as_json:
        common.print_json(reply)
    else:
        print(sentence)


def _versions(numbers: list[int]) -> str:
    if len(numbers) > 1:
        return f"{len(numbers)} versions ({numbers[0]} to {numbers[-1]})"
    return f"version {numbers[0]}" if numbers else "no version"


def _runtime(network: Document) -> list[str]:
    reason = network["runtime_reason"]
    return [f"onnxruntime runs it, forward only: {reason}"] if reason else []


def _loss(loss: Document | list[Document]) -> str:
    if isinstance(loss, list):
        return " + ".join(f"{each['weight']:g} * {_loss(each)}" for each in loss)
    outputs = loss["output"].values() if isinstance(loss["output"], dict) else filter(None, [loss["output"]])
    return " of ".join(filter(None, [loss["name"], ", ".join(outputs)]))


def _print_network(network: Document) -> None:
    def shown(shape: list[Any] | None, batched: bool) -> str:
        sizes = ["batch"] * batched + ["any" if size is None else str(size) for size in shape or ()]
        return "" if shape is None else f"[{', '.join(sizes)}]"

    def print_tensors(*kinds: str, batched: bool = False) -> None:
        rows = [
            (name, kind.removesuffix("s"), each["dtype"], shown(each["shape"], batched))
            for kind in kinds
            for name, each in network[kind].items()
        ]
        if rows:
            print()
            common.print_table(("name", "kind", "dtype", "shape"), rows)

    print(f"{network['name']}, version {network['version']}; the store has {_versions(network['versions'])}")
    print(f"parameters: {network['parameter_count']:,}")
    for line in _runtime(network):
        print(line)
    if network["loss"]:
        print(f"loss: {_loss(network['loss'])}")
    if network["optimizer"]:
        print(f"trained: {network['steps']:,} steps, lately with {network['optimizer']}")
    print_tensors("inputs", "outputs", batched=network["batched"])
    for name, output in network["outputs"].items():
        if classes := output.get("classes"):
            print(f"\nclasses of {name}: {clip(', '.join(map(str, classes)), 400)}")
    if network["source"] == "layers":
        print()
        rows = [
            (each["name"], each["type"], ", ".join(each["from"]), shown(each["shape"], True))
            for each in network["layers"]
        ]
        common.print_table(("layer", "type", "from", "shape"), rows)
    print_tensors("parameters", "buffers")
