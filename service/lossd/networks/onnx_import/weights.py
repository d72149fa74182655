"""Which of a model's tensors are parameters, buffers and constants. ONNX itself does not tell them apart."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from onnx import ModelProto

from lossd.networks.graph import Node
from lossd.networks.operators import OPERATORS
from lossd.networks.operators.shapes import ELEMENT_TYPES, SHAPE_READERS
from lossd_client.wire.dtypes import FLOATS, Array

Kind = Literal["parameter", "buffer", "constant"]

# torch's newer exporter notes what each tensor was in the module.
_NOTE = "pkg.torch.export.graph_signature.InputSpec.kind"
_NOTED_KINDS: dict[str, Kind] = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant"}
# What a float in one of these inputs is, by operator and position, when the file does not say.
_SETTINGS: dict[str, dict[int, Kind]] = {
    "BatchNormalization": {3: "buffer", 4: "buffer"},
    "CastLike": {1: "constant"},
    "Clip": {1: "constant", 2: "constant"},
    "NegativeLogLikelihoodLoss": {2: "constant"},
    "OneHot": {2: "constant"},
    "Pad": {2: "constant"},
    "Pow": {1: "constant"},
    "Resize": {1: "constant"},
    "SoftmaxCrossEntropyLoss": {2: "constant"},
}
_GENERATED_NAME = re.compile(r"\d+|/.*|val_\d+")
_GENERATED_CONSTANT_NAME = re.compile(r"\d+|/.*|val_\d+|onnx::.*|.*(const|auto_|helper).*", re.IGNORECASE)
_MOST_SIZES = 32  # a float tensor with more elements is no list of sizes or scales
_MASKING = 1e30
_DISCRETE = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ArgMax", "ArgMin", *SHAPE_READERS}
_DISCRETE_TYPES = [code for code, name in ELEMENT_TYPES.items() if "float" not in name]


def untie_copies(model: ModelProto, nodes: Sequence[Node], tensors: dict[str, Array]) -> list[Node]:
    """Make tensors of the nodes by which torch's older exporter stores weights only once if they happen to be equal.

    Left as they are, the biases of a fresh model would be one parameter, with the sum of their gradients.
    """
    if model.producer_name != "pytorch":
        return list(nodes)
    kept = []
    for node in nodes:
        copy = node.op == "Identity" and re.fullmatch(r"Identity_\d+", node.name) and len(node.inputs) == 1
        if (
            copy
            and node.inputs[0] in tensors
            and not re.fullmatch(r"/.*|\d+", name := node.outputs[0])
            and name not in tensors
        ):
            tensors[name] = tensors[node.inputs[0]]
        else:
            kept.append(node)
    return kept


def sort_tensors(
    model: ModelProto, nodes: Sequence[Node], tensors: Mapping[str, Array], in_nodes: Collection[str]
) -> dict[str, Kind]:
    """`in_nodes` names the tensors that were Constant nodes; the others were initializers."""
    notes = {
        value.name: _NOTED_KINDS[note.value]
        for value in (*model.graph.value_info, *model.graph.input)
        for note in value.metadata_props
        if note.key == _NOTE and note.value in _NOTED_KINDS
    }
    uses: dict[str, set[Kind]] = defaultdict(set)
    for node in nodes:
        for position, name in enumerate(node.inputs):
            uses[name].add(_SETTINGS.get(node.op, {}).get(position, "parameter"))
    shaping, differentiable = _shaping(nodes), _differentiable(nodes, [each.name for each in model.graph.output])

    def is_literal(name: str, array: Array) -> bool:
        """Whether a Constant node holds numbers from the model's code. Paddle keeps its weights there too."""
        if notes or name in shaping or not array.ndim:
            return True
        return bool(_GENERATED_CONSTANT_NAME.fullmatch(name)) and (array.size <= 1 or model.producer_name == "pytorch")

    def kind(name: str, array: Array) -> Kind:
        is_float = array.dtype in FLOATS
        if name in in_nodes and is_literal(name, array):
            return "constant"
        if name in shaping and (not is_float or array.size <= _MOST_SIZES):
            return "constant"
        if name in notes:
            return notes[name] if is_float or notes[name] != "parameter" else "buffer"
        if not is_float or uses[name] == {"constant"}:
            return "constant"
        if "buffer" in uses[name]:
            return "buffer"
        # Exporters store attention masks, and numbers from the model's code, beside the weights.
        is_mask = name not in differentiable or float(np.min(array, initial=0)) <= -_MASKING
        generated = "." not in name if notes else _GENERATED_NAME.fullmatch(name)
        if generated and (is_mask or array.size <= 1):
            return "constant"
        return "buffer" if is_mask else "parameter"

    return {name: kind(name, array) for name, array in tensors.items()}


def _differentiable(nodes: Sequence[Node], outputs: Sequence[str]) -> set[str]:
    """The values that some node's gradient can reach. Any value may be asked for, so unread ones count as outputs."""
    read = {name for node in nodes for name in node.inputs}
    reached = {*outputs, *(node.outputs[0] for node in nodes if node.outputs[0] not in read)}
    for node in reversed(nodes):
        to_integer = node.op == "Cast" and node.attributes.get("to") in _DISCRETE_TYPES
        if not (to_integer or node.op in _DISCRETE or reached.isdisjoint(node.outputs)):
            reached.update(filter(None, node.inputs))
    return reached


def _shaping(nodes: Sequence[Node]) -> set[str]:
    """The values that some shape is computed from."""
    shaping: set[str] = set()
    for node in reversed(nodes):
        slots = OPERATORS[node.op].slots(len(node.inputs))
        shaping.update(name for name, (_, rule) in zip(node.inputs, slots, strict=False) if rule.read)
        if node.op not in SHAPE_READERS and not shaping.isdisjoint(filter(None, node.outputs)):
            shaping.update(node.inputs[:1] if node.op == "CastLike" else node.inputs)
    return shaping
