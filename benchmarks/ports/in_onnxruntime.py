"""A port that onnxruntime runs, and the faults that can be planted in its graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.ports.models import Inputs, Model


class Layer(NamedTuple):
    """The nodes that came from one of torch's modules."""

    graph: GraphProto
    nodes: list[NodeProto]

    def has(self, op: str) -> bool:
        return any(node.op_type == op for node in self.nodes)

    def node(self, op: str) -> NodeProto:
        return next(node for node in self.nodes if node.op_type == op)

    def attribute(self, name: str) -> Any:
        return next(helper.get_attribute_value(each) for each in self.nodes[0].attribute if each.name == name)

    def weight(self, position: int = 1, node: int = 0) -> Any:
        return next(each for each in self.graph.initializer if each.name == self.nodes[node].input[position])

    def change_weight(self, function: Callable[[Any], Any], position: int = 1, node: int = 0) -> None:
        tensor = self.weight(position, node)
        array = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(function(array).astype(array.dtype), tensor.name))

    def set(self, **attributes: Any) -> None:
        kept = [each for each in self.nodes[0].attribute if each.name not in attributes]
        del self.nodes[0].attribute[:]
        self.nodes[0].attribute.extend([*kept, *(helper.make_attribute(*each) for each in attributes.items())])

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """onnxruntime sorts the nodes itself."""
        dtype = np.float16 if any(each.data_type == 10 for each in self.graph.initializer) else np.float32
        names = [
            each
            if isinstance(each, str)
            else self.add("Constant", value=numpy_helper.from_array(np.array(each, dtype)))
            for each in inputs
        ]
        self.graph.node.append(helper.make_node(op, names, [name := f"planted {len(self.graph.node)}"], **attributes))
        return name

    def give(self, value: str) -> None:
        self.nodes[-1].CopyFrom(helper.make_node("Identity", [value], self.nodes[-1].output))

    @property
    def x(self) -> str:
        return str(self.nodes[0].input[0])


class Fault(NamedTuple):
    name: str
    slug: str
    fits: Callable[[Layer], bool]
    plant: Callable[[Layer], object]


def _tanh_gelu(layer: Layer) -> None:
    x, add = layer.x, layer.add
    inner = add("Mul", add("Add", x, add("Mul", add("Mul", add("Mul", x, x), x), 0.044715)), (2 / np.pi) ** 0.5)
    layer.give(add("Mul", add("Mul", x, 0.5), add("Add", add("Tanh", inner), 1)))


def _other_epsilon(layer: Layer) -> None:
    layer.node("Add").input[1] = layer.add("Identity", 1e-5)


def _batch_statistics(layer: Layer) -> None:
    """For a batch of one, that is an instance norm."""
    layer.give(layer.add("InstanceNormalization", *layer.nodes[0].input[:3], epsilon=1e-5))


def _channels_last(layer: Layer) -> None:
    moved = layer.add("Transpose", layer.x, perm=[0, 2, 3, 1])
    layer.nodes[0].input[0] = layer.add("Reshape", moved, layer.add("Shape", layer.x))


def _spoilt(weight: Any) -> Any:
    return weight * np.random.default_rng(0).normal(1, 0.3, weight.shape)


def _is(*ops: str) -> Callable[[Layer], bool]:
    return lambda layer: tuple(node.op_type for node in layer.nodes) == ops


def _pad_as_tensorflow(layer: Layer) -> None:
    pad = layer.attribute("pads")[0]
    layer.set(pads=[pad - 1, pad - 1, pad, pad])


def _is_square(layer: Layer) -> bool:
    return _DENSE(layer) and len(set(layer.weight().dims)) == 1


def _keeps_shape(layer: Layer) -> bool:
    return _NORM(layer) or _RELU(layer) or layer.has("Pow") or layer.has("Erf")


def _is_wide(layer: Layer) -> bool:
    return _CONV(layer) and layer.attribute("kernel_shape")[0] > 1


_CONV, _NORM, _RELU, _DENSE = _is("Conv"), _is("BatchNormalization"), _is("Relu"), _is("MatMul", "Add")
FAULTS = (
    Fault("epsilon", "other-option", _NORM, lambda it: it.set(epsilon=1e-3)),
    Fault("epsilon", "other-option", lambda it: it.has("Pow"), _other_epsilon),
    Fault("padding", "other-option", lambda it: _is_wide(it) and it.attribute("strides")[0] == 2, _pad_as_tensorflow),
    Fault("activation", "other-option", lambda it: it.has("Erf"), _tanh_gelu),
    Fault("activation", "other-option", _RELU, lambda it: it.give(it.add("LeakyRelu", it.x))),
    Fault("transposed", "layout", _is_wide, lambda it: it.change_weight(lambda w: w.swapaxes(2, 3))),
    Fault("transposed", "layout", _is_square, lambda it: it.change_weight(np.transpose)),
    Fault("channels last", "layout", _CONV, _channels_last),
    Fault("training mode", "training-mode", _NORM, _batch_statistics),
    Fault("skipped", "layer-skipped", _keeps_shape, lambda it: it.give(it.x)),
    Fault("bias", "one-edit", _DENSE, lambda it: it.change_weight(np.zeros_like, 0, 1)),
    Fault("other weights", "unexplained", lambda it: _CONV(it) or _DENSE(it), lambda it: it.change_weight(_spoilt)),
)


class OnnxPort:
    """It gives the last value of each module, under the file's own name for that."""

    def __init__(self, model: Model, dtype: str, inputs: Inputs) -> None:
        self.model, self.dtype = ModelProto.FromString(model.onnx), dtype
        layers = _layers(self.model.graph)
        self.names = [name for name, layer in layers.items() if layer.nodes[-1].name.count("/") > 1]
        self.sites = [(fault, [name for name in self.names if fault.fits(layers[name])]) for fault in FAULTS]
        if dtype == "float16":
            self.model = convert_float_to_float16(self.model)
        self._running = self.model

    def values(self, inputs: Inputs) -> dict[str, Any]:
        declared = {each.name for each in self._running.graph.output}
        outputs = GraphProto(output=[ValueInfoProto(name=name) for name in self.names if name not in declared])
        contents = self._running.SerializeToString() + ModelProto(graph=outputs).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        cast = {name: each.astype(self.dtype) if each.dtype.kind == "f" else each for name, each in inputs.items()}
        return dict(zip(self.names, onnxruntime.InferenceSession(contents, options).run(self.names, cast), strict=True))

    @contextmanager
    def planted(self, fault: Fault, layer: str, random: np.random.Generator) -> Iterator[None]:
        self._running = ModelProto()
        self._running.CopyFrom(self.model)
        fault.plant(_layers(self._running.graph)[layer])
        try:
            yield
        finally:
            self._running = self.model


def _layers(graph: GraphProto) -> dict[str, Layer]:
    """By the name of their last value."""
    scopes: dict[str, list[NodeProto]] = {}
    for node in graph.node:
        if node.op_type not in ("Constant", "Cast", "Identity"):
            scopes.setdefault(node.name.rpartition("/")[0], []).append(node)
    return {nodes[-1].output[0]: Layer(graph, nodes) for nodes in scopes.values()}
