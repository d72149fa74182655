"""`lossd network verify`."""

import io
import zipfile
from collections.abc import Collection
from dataclasses import asdict
from typing import Annotated

import numpy as np
import typer

from lossd.cli import common
from lossd.cli.common import AsJson, DType, Url
from lossd.cli.network import Name, Store, Version
from lossd_client.errors import InvalidError, UnreadableError, clip, suggest
from lossd_client.wire import binary_form, json_form, safetensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values

commands = typer.Typer()

_FIELDS = (
    "inputs",
    "candidate",
    "grad",
    "grad_outputs",
    "training",
    "seed",
    "dtype",
    "device",
    "decimals",
    "input_decimals",
)
_ZIP_START = b"PK\x03\x04"


@commands.command()
def verify(
    name: Name,
    case: Annotated[typer.FileBinaryRead, typer.Argument(help="JSON, .safetensors or .npz; - reads stdin.")],
    dtype: DType = None,
    training: Annotated[bool, typer.Option("--training", help="The port ran in training mode.")] = False,
    version: Version = None,
    url: Url = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Judge a port's numbers layer by layer, and name the first wrong layer and the cause.

    The case is a request with `inputs` and a `candidate`. Or it holds tensors named after the network's inputs,
    layers and outputs, with gradients as grads.NAME.

    \b
    Example:
      lossd network verify resnet values.npz
    """
    source = str(getattr(case, "name", "the case"))
    document = _decoded(case.read(), source)
    with common.connect(url, store) as client:
        if "candidate" not in document:
            document = _sorted(document, client.describe_network(name, version=version)["inputs"])
        for field in document:
            if field not in _FIELDS:
                raise InvalidError(f"{source} has the unknown field {clip(field)}; {suggest(field, _FIELDS)}")
        flags = {field: value for field, value in (("dtype", dtype), ("training", training)) if value}
        request: Document = {"inputs": {}} | document | flags
        verdict = client.verify_network(name, **request, version=version)
    common.print_json(asdict(verdict)) if as_json else print(verdict)
    raise typer.Exit(0 if verdict else 1)


def _decoded(content: bytes, source: str) -> Document:
    if content.startswith(_ZIP_START):
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as file:
                arrays = {key: values(read_tensor(array, key)) for key, array in file.items()}
        except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise UnreadableError(f"{source} is not an .npz file of arrays: {clip(error, 200)}") from None
        return binary_form.decode(b"".join(safetensors.encode(arrays)))
    if source.lower().endswith(".safetensors") or content[7:9] == b"\0{":
        return binary_form.decode(content)
    return json_form.decode(content, source)


def _sorted(document: Document, inputs: Collection[str]) -> Document:
    """Tensors with no section are inputs where the network has such an input, and else the candidate's outputs."""
    sections = {field: document[field] for field in ("inputs", "outputs", "grads") if field in document}
    if not all(isinstance(each, dict) for each in sections.values()):
        raise InvalidError("inputs, outputs and grads must be objects")
    options = {field: value for field, value in document.items() if field in _FIELDS}
    loose = {key: value for key, value in document.items() if key not in options and key not in sections}
    loose |= sections.get("inputs", {})
    outputs = {key: value for key, value in loose.items() if key not in inputs} | sections.get("outputs", {})
    candidate = {"outputs": outputs, "grads": sections.get("grads", {})}
    return options | {"inputs": {key: value for key, value in loose.items() if key in inputs}, "candidate": candidate}
