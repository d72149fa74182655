"""Each layer type as nodes of the graph, with torch's parameter names, layouts and first values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lossd.networks.execution.planner import infer
from lossd.networks.graph import Node, Port
from lossd.networks.layers import options
from lossd.networks.operators.spec import Spec, require
from lossd_client.errors import DTypeError, clip
from lossd_client.wire.dtypes import DTYPES, Array

Shape: TypeAlias = tuple[int | None, ...]  # without the batch axis; None for any length
Fill: TypeAlias = Callable[[Tensor, torch.Generator], object]

_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "gelu": "Gelu",
    "silu": "Swish",
    "leaky_relu": "LeakyRelu",
    "elu": "Elu",
    "selu": "Selu",
    "softplus": "Softplus",
    "mish": "Mish",
    "hardswish": "HardSwish",
}
_ANY_LENGTH = 10**12  # stands for an open axis while a window is checked


@dataclass(frozen=True)
class LayerOutput:
    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{clip(self.name)} of shape [{', '.join(str(size or 'any') for size in self.shape)}]"

    def size(self, axis: int, meaning: str, declared: int | None = None) -> int:
        """The size of an axis that weights depend on."""
        size = self.shape[axis] if self.shape else None
        require(size, f"it needs a fixed number of {meaning}, which its source {self} lacks")
        require(declared in (None, size), f"it declares {declared} {meaning}, but its source {self} has {size}")
        return size or 0

    def axis(self, axis: int) -> int:
        """An axis as torch counts them, from 1 since 0 is the batch."""
        rank = len(self.shape) + 1
        require(-rank <= axis < rank, f"its source {self} has no axis {axis}", "param")
        require(axis % rank, f"axis {axis} is the batch axis; the axes of {self} count from 1", "param")
        return axis % rank


@dataclass
class GraphBuilder:
    """A graph under construction."""

    dtype: str
    values: dict[str, LayerOutput] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    parameters: dict[str, Port] = field(default_factory=dict)
    buffers: dict[str, Port] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)
    initializers: dict[str, tuple[Spec, Fill]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Part:
    """One layer's additions to a builder."""

    name: str
    builder: GraphBuilder

    def node(self, op: str, *inputs: str, **attributes: Any) -> Node:
        self.builder.nodes.append(Node(op, inputs, (self.name,), attributes, self.name))
        return self.builder.nodes[-1]

    def parameter(self, role: str, shape: tuple[int, ...], fill: Fill) -> str:
        return self._weight(self.builder.parameters, role, shape, fill, self.builder.dtype)

    def buffer(self, role: str, shape: tuple[int, ...], value: int, dtype: str | None = None) -> str:
        return self._weight(self.builder.buffers, role, shape, _all(value), dtype or self.builder.dtype)

    def constant(self, role: str, value: Array) -> str:
        self.builder.constants[f"{self.name}:{role}"] = value  # no layer's name has a colon
        return f"{self.name}:{role}"

    def _weight(self, among: dict[str, Port], role: str, shape: tuple[int, ...], fill: Fill, dtype: str) -> str:
        name = f"{self.name}.{role}"
        among[name] = Port(dtype, shape)
        self.builder.initializers[name] = Spec(shape, getattr(torch, dtype)), fill
        return name


def lower(layer: options.Layer, sources: Sequence[LayerOutput], builder: GraphBuilder) -> LayerOutput:
    """Add a layer to the builder, and give its output."""
    part, x = _Part(layer.name, builder), sources[0]
    if isinstance(layer, options.Merge | options.Concat):
        require(len(sources) > 1, 'it needs two or more sources in "from"', "graph")
    else:
        require(len(sources) == 1, f"it takes one source, not {len(sources)}; merge or concat them first", "graph")
    _check_types(layer, sources)
    shape = x.shape
    match layer:
        case options.Activation():
            _activation(layer, x, part)
        case options.Dense():
            inputs = _weight_and_bias(part, (layer.units, x.size(-1, "features", layer.in_features)), layer.bias)
            part.node("Gemm", x.name, *inputs, transB=1)
            shape = (*x.shape[:-1], layer.units)
        case options.Conv2d():
            shape = _conv(layer, x, part)
        case options.MaxPool2d() | options.AvgPool2d():
            shape = _pool(layer, x, part)
        case options.Flatten():
            shape = _flatten(layer, x, part)
        case options.Merge():
            shape = _common_shape(sources)
            part.node("Sum", *(source.name for source in sources))
        case options.Concat():
            shape = _common_shape(sources, along=x.axis(layer.axis) - 1)
            part.node("Concat", *(source.name for source in sources), axis=x.axis(layer.axis))
        case options.Split() | options.Identity():
            part.node("Identity", x.name)
        case options.BatchNorm():
            _batch_norm(layer, x, part)
        case options.LayerNorm():
            _layer_norm(layer, x, part)
        case options.Dropout():
            part.node("Dropout", x.name, part.constant("p", np.array(layer.p)))
        case options.Embedding():
            _embedding(layer, x, part)
            return LayerOutput(layer.name, (*x.shape, layer.embedding_dim), builder.dtype)
        case options.Softmax():
            part.node("Softmax" if layer.type == "softmax" else "LogSoftmax", x.name, axis=x.axis(layer.axis))
    return LayerOutput(layer.name, shape, x.dtype)


def _check_types(layer: options.Layer, sources: Sequence[LayerOutput]) -> None:
    takes_floats = not isinstance(layer, options.Embedding)
    if isinstance(layer, options.Split | options.Identity | options.Flatten | options.Concat):
        takes_floats = "float" in sources[0].dtype
    for source in sources:
        if ("float" in source.dtype) != takes_floats:
            wanted = "floats" if takes_floats else "whole numbers from an input"
            raise DTypeError(f"it takes {wanted}, but its source {clip(source.name)} is {source.dtype}")


def _activation(layer: options.Activation, x: LayerOutput, part: _Part) -> None:
    given = layer.model_dump(include={"alpha", "approximate"}, exclude_none=True)
    allowed = {"leaky_relu": "alpha", "elu": "alpha", "gelu": "approximate"}.get(layer.function)
    for option in given:
        require(option == allowed, f"{layer.function} has no option {option}", "param")
    part.node(_ACTIVATIONS[layer.function], x.name, **given)


def _conv(layer: options.Conv2d, x: LayerOutput, part: _Part) -> Shape:
    _require_image(x)
    channels, groups = x.size(0, "channels", layer.in_channels), layer.groups
    divisible = channels % groups == layer.filters % groups == 0
    require(divisible, f"its {channels} channels and {layer.filters} filters do not divide into {groups} groups")
    weight_shape = (layer.filters, channels // groups, *_pair(layer.kernel))
    inputs = _weight_and_bias(part, weight_shape, layer.bias)
    window = {"strides": _pair(layer.stride), "dilations": _pair(layer.dilation), **_padding(layer.padding)}
    node = part.node("Conv", x.name, *inputs, group=groups, **window)
    return layer.filters, *_slide(node, x, [part.builder.initializers[name][0] for name in inputs])


def _pool(layer: options.MaxPool2d | options.AvgPool2d, x: LayerOutput, part: _Part) -> Shape:
    _require_image(x)
    window = {"kernel_shape": _pair(layer.kernel), "strides": _pair(layer.stride or layer.kernel)}
    attributes: dict[str, Any] = {**window, "ceil_mode": int(layer.ceil_mode), **_padding(layer.padding)}
    if isinstance(layer, options.MaxPool2d):
        node = part.node("MaxPool", x.name, dilations=_pair(layer.dilation), **attributes)
    else:
        counted = layer.padding != "same" if layer.count_include_pad is None else layer.count_include_pad
        node = part.node("AveragePool", x.name, count_include_pad=int(counted), **attributes)
    return x.shape[0], *_slide(node, x, [])


def _require_image(x: LayerOutput) -> None:
    require(len(x.shape) == 3, f"it takes [channels, height, width], but its source is {x}")


def _pair(size: options.Pair) -> list[int]:
    return size if isinstance(size, list) else [size, size]


def _padding(padding: options.Padding) -> dict[str, Any]:
    if padding == "same":
        return {"auto_pad": "SAME_UPPER"}
    return {"pads": 2 * _pair(0 if isinstance(padding, str) else padding)}


def _slide(node: Node, x: LayerOutput, weights: list[Spec]) -> Shape:
    """The height and width of a window's output."""
    one_row = Spec((1, *(size or _ANY_LENGTH for size in x.shape)), getattr(torch, x.dtype))
    [output] = infer(node, [one_row, *weights])
    return tuple(given and size for given, size in zip(x.shape[1:], output.shape[2:], strict=True))


def _flatten(layer: options.Flatten, x: LayerOutput, part: _Part) -> Shape:
    axis = x.axis(layer.axis) if x.shape else 1
    if axis == 1:
        part.node("Flatten", x.name)
    kept, joined = x.shape[: axis - 1], x.shape[axis - 1 :]
    size = None if None in joined else math.prod(filter(None, joined))
    if axis > 1:
        require((size or 0) < 2**62, f"its source {x} is too large")
        part.node("Reshape", x.name, part.constant("shape", np.array([0] * axis + [size or -1], DTYPES["int64"])))
    return *kept, size


def _common_shape(sources: Sequence[LayerOutput], along: int | None = None) -> Shape:
    """The shape that the sources share, with their sizes added up `along` one axis."""
    first = sources[0]
    for other in sources:
        differing = {axis for axis, (a, b) in enumerate(zip(first.shape, other.shape, strict=False)) if a != b}
        alike = len(other.shape) == len(first.shape) and differing <= {along}
        require(alike, f"its sources {first} and {other} do not match")
    if along is None:
        return first.shape
    sizes = [source.shape[along] for source in sources]
    return *first.shape[:along], None if None in sizes else sum(filter(None, sizes)), *first.shape[along + 1 :]


def _batch_norm(layer: options.BatchNorm, x: LayerOutput, part: _Part) -> None:
    shape = (x.size(0, "channels", layer.num_features),)
    if layer.affine:
        scale, bias = part.parameter("weight", shape, _all(1)), part.parameter("bias", shape, _all(0))
    else:  # one number each, whatever the number of channels
        size, one, zero = np.array(shape), np.array(1, DTYPES[x.dtype]), np.array(0, DTYPES[x.dtype])
        scale, bias = f"{part.name}:ones", f"{part.name}:zeros"
        for name, role, value in ((scale, "one", one), (bias, "zero", zero)):
            part.builder.nodes.append(
                Node("Expand", (part.constant(role, value), part.constant("size", size)), (name,))
            )
    statistics = part.buffer("running_mean", shape, 0), part.buffer("running_var", shape, 1)
    batches = part.buffer("num_batches_tracked", (), 0, "int64")
    attributes = {"epsilon": layer.eps, "momentum": 1 - layer.momentum}
    part.node("BatchNormalization", x.name, scale, bias, *statistics, batches, **attributes)


def _layer_norm(layer: options.LayerNorm, x: LayerOutput, part: _Part) -> None:
    given = layer.normalized_shape or x.size(-1, "features")
    shape = tuple(given) if isinstance(given, list) else (given,)
    require(x.shape[-len(shape) :] == shape, f"its normalized_shape {clip(list(shape))} does not end its source {x}")
    weights = [part.parameter("weight", shape, _all(1))] if layer.affine else []
    if layer.affine and layer.bias:
        weights.append(part.parameter("bias", shape, _all(0)))
    part.node("LayerNormalization", x.name, *weights, axis=-len(shape), epsilon=layer.eps)


def _embedding(layer: options.Embedding, x: LayerOutput, part: _Part) -> None:
    rows, padding = layer.num_embeddings, layer.padding_idx
    require(padding is None or -rows <= padding < rows, f"its padding_idx is outside its {rows} entries", "param")

    def fill(table: Tensor, generator: torch.Generator) -> None:
        table.normal_(generator=generator)
        if padding is not None:
            table[padding] = 0

    frozen = {} if padding is None else {"frozen": padding % rows}
    part.node("Gather", part.parameter("weight", (rows, layer.embedding_dim), fill), x.name, wrap=0, **frozen)


def _weight_and_bias(part: _Part, shape: tuple[int, ...], bias: bool) -> list[str]:
    bound = 1 / math.sqrt(math.prod(shape[1:]))

    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        tensor.uniform_(-bound, bound, generator=generator)

    return [part.parameter("weight", shape, fill), *([part.parameter("bias", shape[:1], fill)] if bias else [])]


def _all(value: float) -> Fill:
    return lambda tensor, _generator: tensor.fill_(value)
