"""The protocol's requests and replies, to and from arrays."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field

from lossd.limits import MIB, Limits, checkpoint
from lossd.server.transport import bulk_json
from lossd.server.transport.messages import Incoming, Outgoing
from lossd.spec import refuse_where
from lossd.validation import Model, parse
from lossd_client.errors import DTypeError, InvalidError, UnreadableError, clip, suggest
from lossd_client.wire import json_form
from lossd_client.wire.buffers import slices
from lossd_client.wire.dtypes import DTYPES, NAMES, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.safetensors import Parts, view_of
from lossd_client.wire.tensors import convert, read_shape, read_tensor, values

DATATYPES = {name: name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP") for name in DTYPES}
_DTYPES = {datatype: DTYPES[name] for name, datatype in DATATYPES.items()}
_WIDENED = {f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)}  # read as int64
_HEADER_LENGTH = b"inference-header-content-length"
_BAD_LENGTH = "Inference-Header-Content-Length is not a length within the body"


class InputParameters(Model):
    binary_data_size: int | None = Field(None, ge=0)
    content_type: str | None = Field(None, description="How MLServer's clients hold the tensor on their side.")


class InferInput(Model):
    name: str
    shape: list[int]
    datatype: str
    data: Any = None
    parameters: InputParameters | None = None


class OutputParameters(Model):
    binary_data: bool | None = None


class InferOutput(Model):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(Model):
    id: str | None = Field(None, max_length=1024)
    model_name: str | None = Field(None, description="KServe's client repeats the model that the path names.")
    parameters: dict[str, Any] = Field(default_factory=dict)
    inputs: list[InferInput]
    outputs: list[InferOutput] = Field(default_factory=list)

    def is_binary(self, output: InferOutput | None = None) -> bool:
        own = output and output.parameters and output.parameters.binary_data
        return self.parameters.get("binary_data_output") is True if own is None else bool(own)


def json_length(incoming: Incoming, length: int) -> int:
    return min(_announced_json(incoming, length), length)


def decode(incoming: Incoming, limits: Limits) -> tuple[InferRequest, dict[str, Array]]:
    body = memoryview(incoming.body)
    if (position := _announced_json(incoming, len(body))) > len(body):
        raise UnreadableError(_BAD_LENGTH)
    limits.check("max_json", position, "the request's JSON")
    request = parse(InferRequest, _with_data_hidden(bulk_json.decode(body[:position])))
    if type(request.parameters.get("binary_data_output", False)) is not bool:
        raise InvalidError("binary_data_output should be true or false", "parameters.binary_data_output", "param")
    tensors: dict[str, Array] = {}
    for given in request.inputs:
        if given.name in tensors:
            raise InvalidError(f"the input {clip(given.name)} is given twice", f"inputs.{given.name}", "input")
        size = given.parameters.binary_data_size if given.parameters else None
        tensors[given.name] = _read(given, None if size is None else body[position : (position := position + size)])
    if position != len(body):
        raise UnreadableError(f"the JSON and the binary_data_size add up to {position} bytes, not {len(body)}")
    if len({output.name for output in request.outputs}) < len(request.outputs):
        raise InvalidError("an output is asked for twice", "outputs")
    return request, tensors


def encode(reply: Document, incoming: Incoming) -> Outgoing:
    """`reply["outputs"]` maps each name to its array, and to whether that goes as binary."""
    entries, tail = [], Parts()
    for name, (array, binary) in reply["outputs"].items():
        entry = {"name": name, "datatype": DATATYPES[NAMES[array.dtype]], "shape": array.shape}
        if binary:
            entries.append(entry | {"parameters": {"binary_data_size": array.nbytes}})
            tail.append(array.ravel().view(np.uint8).data)
        else:
            entries.append(entry | {"data": json_form.numbers(array.ravel())})
    head = json_form.encode(reply | {"outputs": entries})
    parts, headers = [head, *tail], [(_HEADER_LENGTH, b"%d" % len(head))] if tail else []
    # Browsers and requests list several codings unasked; one alone is a choice, and worth the time.
    if (coding := incoming.headers.get(b"accept-encoding")) in (b"gzip", b"deflate"):
        parts = list(_compressed(parts, coding))
        headers.append((b"content-encoding", coding))
    return Outgoing(parts, "application/octet-stream" if tail else json_form.MEDIA_TYPE, headers=headers)


def _compressed(parts: Parts, coding: bytes) -> Iterator[bytes]:
    packer = zlib.compressobj(1, wbits=zlib.MAX_WBITS | (16 if coding == b"gzip" else 0))
    for piece in slices(parts, MIB):
        checkpoint()
        yield packer.compress(piece)
    yield packer.flush()


def _announced_json(incoming: Incoming, length: int) -> int:
    announced = incoming.headers.get(_HEADER_LENGTH, b"%d" % length).strip()
    if not announced.isdigit() or len(announced) > 18:
        raise UnreadableError(_BAD_LENGTH)
    return int(announced)


def _with_data_hidden(document: Document) -> Document:
    """As tuples, the elements do not count among the request's options."""
    for given in document["inputs"] if isinstance(document.get("inputs"), list) else ():
        if isinstance(given, dict) and isinstance(given.get("data"), list):
            given["data"] = tuple(given["data"])
    return document


def _read(given: InferInput, binary: memoryview | None) -> Array:
    field = f"inputs.{given.name}"
    dtype = (_DTYPES | _WIDENED).get(given.datatype)
    if dtype is None:
        raise DTypeError(f"{clip(given.name)} is {clip(given.datatype)}; {suggest(given.datatype, _DTYPES)}", field)
    if (binary is None) == (given.data is None):
        raise InvalidError(f"{clip(given.name)} needs either data or binary_data_size", field, "input")
    if binary is None:
        tensor = {"dtype": NAMES.get(dtype, "int64"), "shape": given.shape, "data": given.data}
        array = values(read_tensor(tensor, field))
        if dtype not in NAMES:
            refuse_where(array.astype(dtype) != array, array, given.name, f"a {given.datatype}")
        return array
    shape = read_shape(given.shape, field)
    if math.prod(shape) * dtype.itemsize != len(binary):
        raise UnreadableError(f"the {len(binary)} bytes of {clip(given.name)} do not fit its shape and type", field)
    array = view_of(binary, dtype, shape, field)
    return array if dtype in NAMES else convert(array, DTYPES["int64"], field)
