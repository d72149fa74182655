"""An uploaded model, made ready for the store: as a graph if that can hold it, and in any case for onnxruntime."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from lossd.limits import Limits
from lossd.networks.graph import Graph, Port, elements_of
from lossd.networks.onnx_import.model import import_model
from lossd.networks.onnx_import.protos import parse_model, read_name, read_port, read_shape
from lossd.networks.onnx_import.shapes import Axes, inner_shapes
from lossd.networks.onnx_runtime import may_help
from lossd.networks.operators.spec import require
from lossd_client.errors import DTypeError, InvalidError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

# The attributes in which classifiers, ZipMap and encoders list their labels.
_TEXT_LABELS = ("classlabels_strings", "values_strings", "cats_strings")
_INTEGER_LABELS = ("classlabels_int64s", "classlabels_ints")
_AS_INT64 = (TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64)


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph
    weights: dict[str, Array]
    model: bytes  # without those weights; see `additions`
    parameter_count: int
    obstacle: str | None = None  # why the graph has no nodes
    layers: list[Document] | None = None
    classes: dict[str, list[Any]] = field(default_factory=dict)
    shapes: dict[str, Axes] = field(default_factory=dict)


def read_upload(body: bytes | memoryview, limits: Limits) -> ImportedModel:
    model = parse_model(body, limits)
    model.DiscardUnknownFields()  # onnxruntime may know a field that was not checked here
    try:
        graph, weights = import_model(model, limits)
    except (InvalidError, DTypeError) as error:
        if not (may_help(error) or error.code == "graph"):
            raise
        obstacle = str(error)
    else:
        _remove_weights(model.graph, weights)
        count = sum(map(elements_of, graph.parameters.values()))
        return ImportedModel(graph, weights, model.SerializeToString(), count, shapes=inner_shapes(graph, limits))
    return _for_onnxruntime(model, obstacle)


def additions(weights: Mapping[str, Array], outputs: Sequence[str]) -> bytes:
    """Bytes that add initializers and outputs to the model that they follow, since protobuf merges such messages."""
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = GraphProto(initializer=initializers, output=[ValueInfoProto(name=name) for name in outputs])
    return bytes(ModelProto(graph=graph).SerializeToString())


def _remove_weights(graph: GraphProto, weights: Mapping[str, Array]) -> None:
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name in weights:
            del graph.initializer[place]
    for place in reversed(range(len(graph.node))):
        if graph.node[place].output[0] in weights:
            del graph.node[place]


def _for_onnxruntime(model: ModelProto, obstacle: str) -> ImportedModel:
    graph = model.graph
    require(graph.output, "the network has no outputs", "graph")
    stored = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {read_name(each.name): _input_port(each) for each in graph.input if each.name not in stored}
    producers = {name: node for node in graph.node for name in node.output}
    texts = {each.name: each.string_data for each in graph.initializer if each.string_data}
    classes = {}
    for output in graph.output:
        if output.type.sequence_type.elem_type.HasField("map_type"):
            classes[output.name] = _bypass_zip_map(graph, output, producers)
        elif output.type.tensor_type.elem_type == TensorProto.STRING:
            classes[output.name] = _text_labels(output.name, producers, texts)
        elif labels := _column_labels(output, producers):
            classes[output.name] = labels
    outputs = {read_name(each.name): _output_port(each) for each in graph.output}
    for name, port in (inputs | outputs).items():
        problem = f"{obstacle}, and onnxruntime cannot pass {clip(name)} as bfloat16"
        require(port.dtype != "bfloat16", problem, "unsupported")
    require(
        "__metadata__" not in inputs | outputs, "the name __metadata__ is reserved by the safetensors format", "graph"
    )
    declared = {each.name: read_shape(each) for each in (*graph.value_info, *graph.output)}
    layers = [
        {
            "name": read_name(name),
            "type": read_name(node.op_type),
            "from": list(map(read_name, filter(None, node.input))),
            "shape": declared.get(name),
        }
        for node in graph.node
        if (name := next(filter(None, node.output), "")) and node.op_type != "Constant"
    ]
    count = sum(abs(math.prod(tensor.dims[:64])) for tensor in _tensors(graph))
    return ImportedModel(
        Graph(inputs, outputs, ()), {}, model.SerializeToString(), min(count, 2**62), obstacle, layers, classes
    )


def _upstream_nodes(name: str, producers: Mapping[str, NodeProto]) -> Iterator[NodeProto]:
    """The chain of nodes that gives a value, following first inputs."""
    for _ in range(len(producers)):  # the nodes may form a cycle
        if (node := producers.get(name)) is None:
            return
        yield node
        name = next(iter(node.input), "")


def _labels(node: NodeProto) -> list[Any]:
    for attribute in node.attribute:
        if attribute.name in _TEXT_LABELS and attribute.strings:
            return [text.decode(errors="replace") for text in attribute.strings]
        if attribute.name in _INTEGER_LABELS and attribute.ints:
            return list(attribute.ints)
    return []


def _bypass_zip_map(graph: GraphProto, output: ValueInfoProto, producers: Mapping[str, NodeProto]) -> list[Any]:
    """Make an output that is a map for each row into the matrix that the maps were made of. Returns their keys."""
    source = next((node for node in _upstream_nodes(output.name, producers) if node.op_type != "Identity"), None)
    if source is None or source.op_type != "ZipMap" or len(source.input) != 1:
        raise InvalidError(f"the output {clip(output.name)} holds maps that no ZipMap makes", code="unsupported")
    labels = _labels(source)
    producers[output.name].CopyFrom(helper.make_node("Cast", source.input, [output.name], to=TensorProto.FLOAT))
    for declared in (output, *(each for each in graph.value_info if each.name == output.name)):
        declared.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(labels)]))
    return labels


def _column_labels(output: ValueInfoProto, producers: Mapping[str, NodeProto]) -> list[Any]:
    """The classes of a classifier's scores, where it was exported without ZipMap."""
    classifiers = (node for node in _upstream_nodes(output.name, producers) if node.op_type.endswith("Classifier"))
    labels = next(map(_labels, classifiers), [])
    return labels if (read_shape(output) or ())[1:] == (len(labels),) else []


def _text_labels(name: str, producers: Mapping[str, NodeProto], texts: Mapping[str, Sequence[bytes]]) -> list[Any]:
    for node in _upstream_nodes(name, producers):
        listed = [text.decode(errors="replace") for text in texts.get(next(iter(node.input), ""), ())]
        if labels := _labels(node) or listed:
            return labels
    raise InvalidError(f"the output {clip(name)} is text, and the model has no list of its labels", code="unsupported")


def _input_port(value: ValueInfoProto) -> Port:
    port = _port(value, _AS_INT64)
    require(port.dtype, f"the input {clip(value.name)} has no element type", "graph")
    return port


def _output_port(value: ValueInfoProto) -> Port:
    """A sequence of tensors comes back stacked."""
    if value.type.HasField("sequence_type"):
        return Port(_output_port(ValueInfoProto(name=value.name, type=value.type.sequence_type.elem_type)).dtype)
    return _port(value, (*_AS_INT64, TensorProto.STRING))


def _port(value: ValueInfoProto, as_int64: Sequence[int]) -> Port:
    if value.type.tensor_type.elem_type in as_int64:
        value = ValueInfoProto(name=value.name, type=value.type)
        value.type.tensor_type.elem_type = TensorProto.INT64
    return read_port(value)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.type == AttributeProto.TENSOR and attribute.t.data_type != TensorProto.INT64:
            yield attribute.t
        elif attribute.type == AttributeProto.GRAPH:
            yield from _tensors(attribute.g)
