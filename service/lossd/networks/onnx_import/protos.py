"""Untrusted protocol buffers into plain values."""

import math
import re
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from lossd.limits import Limits, checkpoint
from lossd.networks.graph import Port
from lossd.networks.operators.shapes import ELEMENT_TYPES
from lossd_client.errors import InvalidError, LimitError, UnreadableError, clip
from lossd_client.wire.dtypes import Array

_UNREADABLE = "the body is not an ONNX model, or is cut short"
_FIELDS_PER_NODE = 64  # torch's exporter writes about 45, most of them notes on where the node came from
_LONGEST_NAME = 1024
_PACKED_INTEGERS = (FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_INT64, FieldDescriptor.TYPE_UINT64)
_VARINT, _LENGTH_PREFIXED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_ATTRIBUTE_FIELDS = AttributeProto.DESCRIPTOR.fields_by_number
_EXTERNAL_DATA = TensorProto.DESCRIPTOR.fields_by_name["external_data"]
# A run of an attribute's floats, integers or short strings, each under its own tag. A forest has millions.
_SHORT_STRINGS = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(16))
_LIST_ENTRIES = re.compile(rb"(?:\x3d.{4}|\x40[\x80-\xff]{0,9}[\x00-\x7f]|\x4a(?:%s))++" % _SHORT_STRINGS, re.DOTALL)
_RUN_BYTES = 1 << 20  # a longer match would hold the GIL too long


def parse_model(body: bytes | memoryview, limits: Limits) -> ModelProto:
    try:
        _check_before_parsing(memoryview(body), limits)
        model: ModelProto = ModelProto.FromString(body)
    except (DecodeError, IndexError, KeyError):
        raise UnreadableError(_UNREADABLE) from None
    if not model.HasField("graph"):
        raise UnreadableError(_UNREADABLE)
    return model


def _check_before_parsing(body: memoryview, limits: Limits) -> None:
    """Refuse a tensor that names a file, wherever it stands, and count the fields: two bytes can parse to a hundred."""
    pending: list[tuple[Any, int, int]] = [(ModelProto.DESCRIPTOR.fields_by_number, 0, len(body))]
    memory, nodes, fields_left = 2 * len(body), 0, _FIELDS_PER_NODE * max(limits.max_nodes, 1000)
    while pending:
        checkpoint()
        known, at, end = pending.pop()
        while at < end:
            if (fields_left := fields_left - 1) < 0:
                raise LimitError("the model holds more entries than its operators could need (LOSSD_MAX_NODES)")
            if known is _ATTRIBUTE_FIELDS and (run := _LIST_ENTRIES.match(body, at, min(end, at + _RUN_BYTES))):
                memory, at = memory + 16 * (run.end() - at), run.end()
                checkpoint()
                continue
            tag, at = _varint(body, at)
            if tag & 7 not in (_VARINT, _LENGTH_PREFIXED):
                at += _FIXED_BYTES[tag & 7]
                continue
            length, at = _varint(body, at)
            if tag & 7 == _VARINT:
                continue
            if (field := known.get(tag >> 3)) is _EXTERNAL_DATA:
                raise _external_data("a tensor of the model")
            if field and field.message_type:
                inner = field.message_type
                pending.append(
                    (
                        _ATTRIBUTE_FIELDS if inner is AttributeProto.DESCRIPTOR else inner.fields_by_number,
                        at,
                        at + length,
                    )
                )
                nodes += field.message_type is NodeProto.DESCRIPTOR
                limits.check("max_nodes", nodes, "the count of operators so far")
            elif field and field.type in _PACKED_INTEGERS:
                memory += 32 * length
            at += length
        if at > end:
            raise DecodeError
    limits.check("max_memory", memory, "the memory to read this model")


def _varint(body: memoryview, at: int) -> tuple[int, int]:
    if body[at] < 0x80:
        return body[at], at + 1
    value = 0
    for place in range(10):
        value |= (body[at + place] & 0x7F) << 7 * place
        if body[at + place] < 0x80:
            return value, at + place + 1
    raise DecodeError


def read_name(name: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    if isinstance(name, bytes) or len(name) > _LONGEST_NAME:
        raise UnreadableError(f"a name in the model is not text of at most {_LONGEST_NAME} characters")
    return name


def _element_type(code: int, name: str) -> str:
    if code not in ELEMENT_TYPES:
        kind = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise InvalidError(
            f"{clip(name)} has the element type {kind}, which lossd does not support", code="unsupported"
        )
    return ELEMENT_TYPES[code]


def read_port(value: ValueInfoProto) -> Port:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise InvalidError(f"{clip(value.name)} is not a tensor, and only tensors are supported", code="unsupported")
    code = value.type.tensor_type.elem_type
    return Port(_element_type(code, value.name) if code else None, read_shape(value))


def read_shape(value: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    declared = value.type.tensor_type
    shape = tuple(
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else read_name(axis.dim_param).strip("?") or None
        for axis in declared.shape.dim
    )
    return shape if declared.HasField("shape") else None


def _external_data(subject: str) -> InvalidError:
    fix = "upload with `lossd network put`, which inlines it, or export with external_data=False"
    return InvalidError(f"{subject} is external data, kept in another file; {fix}", code="unsupported")


def read_tensor(tensor: TensorProto, name: str, limits: Limits) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise _external_data(clip(name))
    dtype = _element_type(tensor.data_type, name)
    limits.check("max_rank", len(tensor.dims), f"the rank of {clip(name)}")
    limits.check("max_memory", math.prod(max(size, 1) for size in tensor.dims), f"the tensor {clip(name)}")
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        array = None
    if array is None or array.shape != tuple(tensor.dims):
        raise UnreadableError(f"the data of {clip(name)} does not fill its shape")
    # torch's kernels take for granted that a bool is the byte 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype == "bool" else array


def read_attribute(attribute: AttributeProto, limits: Limits) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            # The shortest decimal that gives this float32 is what the author wrote, and is right in float64 too.
            return float(str(np.float32(attribute.f)))
        case AttributeProto.STRING:
            return attribute.s[:_LONGEST_NAME].decode(errors="replace")
        case AttributeProto.STRINGS:
            return [each[:_LONGEST_NAME].decode(errors="replace") for each in attribute.strings]
        case AttributeProto.INTS | AttributeProto.FLOATS:
            values = attribute.ints if attribute.type == AttributeProto.INTS else attribute.floats
            limits.check("max_nodes", len(values), f"the length of its attribute {clip(attribute.name)}")
            return list(values)
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t, attribute.t.name or attribute.name, limits)
    raise InvalidError(f"its attribute {clip(attribute.name)} is of an unsupported kind", code="unsupported")
