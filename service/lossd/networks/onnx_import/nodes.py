"""ONNX's nodes, of any supported opset, as nodes with the one meaning that the graph knows."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs

from lossd.limits import Limits, checkpoint
from lossd.networks.graph import Node
from lossd.networks.onnx_import.protos import read_attribute, read_name
from lossd.networks.operators import OPERATORS
from lossd.networks.operators.spec import require
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import Array

OLDEST_OPSET, NEWEST_OPSET = 7, 29
SUPPORTED = frozenset({*OPERATORS, "Constant", "SplitToSequence"})

_STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_LISTED = 20
_SEQUENCES = "the only use of a sequence that is supported is SequenceAt on the output of SplitToSequence"
_CONSTANT_TYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
# Attributes that are the inputs after the first in the graph, as most of them are in later opsets.
_NOW_INPUTS = {
    "Clip": ["min", "max"],
    "ConstantOfShape": ["value"],
    "Dropout": ["ratio"],
    "Pad": ["pads", "value"],
    "Slice": ["starts", "ends", "axes"],
    "Split": ["split"],
    "Squeeze": ["axes"],
    "TopK": ["k"],
    "Unsqueeze": ["axes"],
    **{op: ["axes"] for op in OPERATORS if op.startswith("Reduce")},
}
_REDEFINED_IN = {"OneHot": 11, "Resize": 11}  # before these opsets they meant something else


def read_nodes(model: ModelProto, limits: Limits) -> tuple[list[Node], dict[str, Array]]:
    """The nodes of a model, and the constants that they held."""
    _refuse_unsupported(model.graph.node)
    opset = _opset(model)
    used = {name for proto in model.graph.node for name in proto.input} | {each.name for each in model.graph.output}
    nodes: list[Node] = []
    constants: dict[str, Array] = {}
    sequences: dict[str, Node] = {}
    for proto in model.graph.node:
        checkpoint()
        inputs, outputs = (tuple(map(read_name, names)) for names in (proto.input, proto.output))
        node = Node(proto.op_type, _trimmed(inputs), _trimmed(outputs), {}, read_name(proto.name))
        with node.named_in_errors():
            node.attributes.update((read_name(each.name), read_attribute(each, limits)) for each in proto.attribute)
            require(node.outputs, "it has no output", "graph")
            require(
                not any(name in sequences for name in node.inputs[node.op == "SequenceAt" :]), _SEQUENCES, "unsupported"
            )
            if node.op == "Constant":
                _keep(constants, node.outputs[0], _constant(node.attributes))
            elif node.op == "SplitToSequence":
                sequences[node.outputs[0]] = node
            else:
                node = _piece(node, sequences) if node.op == "SequenceAt" else _modernised(node, opset, constants)
                # Exporters name outputs that nothing reads, and that may be beyond what the operator computes.
                rest = (name if name in used or node.op == "Split" else "" for name in node.outputs[1:])
                nodes.append(replace(node, outputs=_trimmed((node.outputs[0], *rest)) or node.outputs))
    return nodes, constants


def _refuse_unsupported(protos: Iterable[NodeProto]) -> None:
    found = set()
    for proto in protos:
        op = clip(read_name(proto.op_type), 40)
        if proto.domain not in _STANDARD_DOMAINS:
            found.add(f"{clip(proto.domain, 40)}.{op}")
        elif op not in SUPPORTED:
            found.add(op)
    listed = ", ".join(sorted(found)[:_MOST_LISTED]) + ", ..." * (len(found) > _MOST_LISTED)
    require(not found, f"the model has operators that lossd's graph lacks ({listed})", "unsupported")


def _opset(model: ModelProto) -> int:
    """An older opset will do for an operator that still had the same definition in the oldest one."""
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), 0)
    for op in sorted({proto.op_type for proto in model.graph.node}):
        oldest = defs.get_schema(op, OLDEST_OPSET).since_version if defs.has(op, OLDEST_OPSET) else OLDEST_OPSET
        oldest = _REDEFINED_IN.get(op, oldest)
        needed = f"for {op} lossd's graph needs an opset_version from {oldest} to {NEWEST_OPSET}"
        require(oldest <= opset <= NEWEST_OPSET, f"the model has opset {opset}, and {needed}", "unsupported")
    return opset


def _trimmed(names: tuple[str, ...]) -> tuple[str, ...]:
    return names[: max((place + 1 for place, name in enumerate(names) if name), default=0)]


def _keep(constants: dict[str, Array], name: str, value: Array) -> None:
    require(name not in constants, f"two values are named {clip(name)}", "graph")
    constants[name] = value


def _array(value: Any, dtype: type[np.generic] | None = None) -> Array:
    require(np.asarray(value).dtype.kind != "U", "text stands where numbers belong", "param")
    no_axes = isinstance(value, list) and not value
    with np.errstate(all="ignore"):
        array = np.asarray(value)
        return array.astype(dtype or (np.int64 if no_axes else array.dtype), copy=False)


def _constant(attributes: dict[str, Any]) -> Array:
    kinds = attributes.keys() & _CONSTANT_TYPES.keys()
    require(len(kinds) == len(attributes) == 1, "it must have one value, made of numbers", "unsupported")
    (kind,) = kinds
    return _array(attributes[kind], _CONSTANT_TYPES[kind])


def _piece(node: Node, sequences: dict[str, Node]) -> Node:
    split = sequences.get(node.inputs[0]) if len(node.inputs) == 2 else None
    if split is None or not split.inputs:
        raise InvalidError(_SEQUENCES, code="unsupported")
    return replace(node, inputs=(split.inputs[0], node.inputs[1], *split.inputs[1:]), attributes=split.attributes)


def _modernised(node: Node, opset: int, constants: dict[str, Array]) -> Node:
    inputs, attributes = node.inputs, dict(node.attributes)
    for moved in _NOW_INPUTS.get(node.op, ()) if len(inputs) == 1 else ():
        inputs = (*inputs, f"{node.outputs[0]}::{moved}" if moved in attributes else "")
        if moved in attributes:
            value = attributes.pop(moved)
            _keep(constants, inputs[-1], _array(value, np.float32 if isinstance(value, float) else None))
    if node.op == "BatchNormalization" and attributes.get("spatial") == 1:
        del attributes["spatial"]  # since opset 9 there is no other kind
    if node.op in ("Softmax", "LogSoftmax") and opset < 13:
        attributes = {"axis": 1, **attributes, "flatten": 1}
    if node.op == "GroupNormalization" and opset < 21:
        attributes["by_group"] = 1
    if node.op == "BatchNormalization" and len(node.outputs) > 1:
        attributes["training_mode"] = 1  # before opset 14, the further outputs were the only sign of it
    for name, value in attributes.items():
        require(not isinstance(value, np.ndarray), f"its attribute {clip(name)} cannot be a tensor", "param")
    return replace(node, inputs=_trimmed(inputs), attributes=attributes)
