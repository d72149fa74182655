"""A network defined as a list of named layers: reading it, wiring it and turning it into a graph."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from lossd.devices import to_numpy
from lossd.limits import Limits, checkpoint
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph, Port
from lossd.networks.layers.lowering import GraphBuilder, LayerOutput, lower
from lossd.networks.layers.options import Concat, Embedding, Flatten, Identity, Layer, Name, Size, Split, read_layer
from lossd.networks.loss_choice import Losses, read_losses
from lossd.networks.operators.spec import type_name
from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, LossdError, clip, suggest
from lossd_client.wire.dtypes import Array, FloatName
from lossd_client.wire.json_form import Document

Seed = Annotated[int, Field(ge=0, lt=2**64)]


class NetworkInput(Model):
    shape: list[Size | None] = Field(
        max_length=64, description="Without the batch axis; null for an axis of any length."
    )
    dtype: FloatName | Literal["int64", "int32", "int16", "int8", "uint8"] | None = Field(
        None, description="By default the network's float type, or int64 for the input of an embedding."
    )


class Definition(Model):
    inputs: dict[Name, NetworkInput] = Field(min_length=1)
    layers: list[Annotated[Layer, Field(discriminator="type")]] = Field(min_length=1)
    outputs: Annotated[list[Name], Field(fail_fast=True)] | None = Field(
        None, min_length=1, description="By default the layers that nothing reads."
    )
    loss: Losses | None = None
    dtype: FloatName | None = Field(None, description="The weights' type; float32 unless an input declares another.")
    seed: Seed = Field(0, description="For the first weights, and for dropout and shuffling in training.")


@dataclass(frozen=True)
class Lowered:
    definition: Definition
    graph: Graph
    layers: list[Document]  # each with all its options, its sources and the shape of its output
    _builder: GraphBuilder

    def initial_weights(self) -> dict[str, Array]:
        """What torch's modules start with, if they are made in the same order after `torch.manual_seed(seed)`."""
        generator = torch.Generator().manual_seed(self.definition.seed)
        weights = {}
        for name, (spec, fill) in self._builder.initializers.items():
            checkpoint()
            tensor = torch.empty(spec.shape, dtype=spec.dtype)
            fill(tensor, generator)
            weights[name] = to_numpy(tensor)
        return weights


def lower_definition(document: Mapping[str, Any], limits: Limits) -> Lowered:
    """Check a definition and make its graph. No weights are allocated."""
    definition = _read(document, limits)
    sources = _wire(definition)
    builder = GraphBuilder(_float_type(definition))
    ids = _holding_ids(definition, sources)
    for name, declared in definition.inputs.items():
        limits.check("max_rank", 1 + len(declared.shape), f"the rank of {clip(name)}", f"inputs.{name}")
        dtype = declared.dtype or ("int64" if name in ids else builder.dtype)
        builder.values[name] = LayerOutput(name, tuple(declared.shape), builder.dtype if "float" in dtype else dtype)
    described = []
    for index, layer in enumerate(definition.layers):
        checkpoint()
        try:
            value = lower(layer, [builder.values[name] for name in sources[layer.name]], builder)
            limits.check("max_rank", 1 + len(value.shape), "the rank of its output")
        except LossdError as error:
            cause = str(error).removeprefix(f"{builder.nodes[-1]}: ") if builder.nodes else error
            raise type(error)(f"layer {clip(layer.name)}: {cause}", f"layers.{index}", error.code) from None
        builder.values[layer.name] = value
        options = layer.model_dump(exclude={"sources"}, exclude_none=True)
        described.append(options | {"from": sources[layer.name], "shape": list(value.shape)})

    def ports(names: Iterable[str], batch: str | int) -> dict[str, Port]:
        return {name: Port(builder.values[name].dtype, (batch, *builder.values[name].shape)) for name in names}

    inputs, outputs = ports(definition.inputs, "batch"), ports(_outputs(definition, sources), "batch")
    graph = Graph(inputs, outputs, tuple(builder.nodes), builder.parameters, builder.buffers, builder.constants)
    graph.check(limits)
    Executor(replace(graph, inputs=ports(definition.inputs, 1)), limits).dry_run()
    return Lowered(definition, graph, described, builder)


def _read(document: Mapping[str, Any], limits: Limits) -> Definition:
    inputs, layers = document.get("inputs"), document.get("layers")
    if isinstance(inputs, Mapping):
        limits.check("max_nodes", len(inputs), "the number of inputs", "inputs")
        document = {**document, "inputs": {name: _read_input(name, given) for name, given in inputs.items()}}
    if isinstance(layers, list | tuple):
        limits.check("max_nodes", len(layers), "the number of layers", "layers")
        document = {**document, "layers": [read_layer(given, f"layers.{index}") for index, given in enumerate(layers)]}
    return parse(Definition, read_losses(document))


def _read_input(name: str, given: Any) -> NetworkInput:
    at = f"inputs.{clip(name)}"
    if not isinstance(given, Mapping):
        raise InvalidError(f'{at} should be an object such as {{"shape": [3, 32, 32]}}', at, "input")
    return parse(NetworkInput, given, at)


def _wire(definition: Definition) -> dict[str, list[str]]:
    """The sources of each layer. They come before it, so there can be no cycle."""
    sources: dict[str, list[str]] = {}
    known = dict.fromkeys(definition.inputs)
    for index, layer in enumerate(definition.layers):
        field, title = f"layers.{index}", f"layer {clip(layer.name)}"
        if layer.name in known:
            raise InvalidError(f"the name {clip(layer.name)} is used twice", f"{field}.name", "graph")
        if not (layer.sources or index or len(known) == 1):
            raise InvalidError(f'{title} needs "from", as the network has several inputs', f"{field}.from", "graph")
        sources[layer.name] = layer.sources or [next(reversed(known))]
        for name in sources[layer.name]:
            if name not in known:
                later = any(other.name == name for other in definition.layers)
                why = "does not come before it; order the layers, with no cycle" if later else "is unknown"
                hint = "" if later else f"; {suggest(name, known)}"
                raise InvalidError(f"{title} reads {clip(name)}, which {why}{hint}", f"{field}.from", "graph")
        known[layer.name] = None
    readers = Counter(name for names in sources.values() for name in names)
    for index, layer in enumerate(definition.layers):
        if isinstance(layer, Split) and layer.copies and readers[layer.name] > layer.copies:
            problem = f"layer {clip(layer.name)} makes {layer.copies} copies, but is read {readers[layer.name]} times"
            raise InvalidError(problem, f"layers.{index}.copies", "graph")
    return sources


def _outputs(definition: Definition, sources: Mapping[str, list[str]]) -> list[str]:
    for name in definition.outputs or ():
        if name not in sources:
            raise InvalidError(f"the output {clip(name)} is not a layer; {suggest(name, sources)}", "outputs", "graph")
    read = {name for names in sources.values() for name in names}
    return definition.outputs or [name for name in sources if name not in read]


def _float_type(definition: Definition) -> str:
    declared = {each.dtype for each in definition.inputs.values() if each.dtype and "float" in each.dtype}
    if definition.dtype and widest({*declared, definition.dtype}) != definition.dtype:
        problem = f"an input is declared {widest(declared)}, but would be rounded to the network's {definition.dtype}"
        raise InvalidError(f"{problem}; declare one type for both", "dtype", "dtype")
    return definition.dtype or widest(declared or {"float32"})


def widest(float_types: Iterable[str]) -> str:
    """The narrowest float type that holds all of these exactly."""
    return type_name(reduce(torch.promote_types, (getattr(torch, name) for name in float_types)))


def _holding_ids(definition: Definition, sources: Mapping[str, list[str]]) -> set[str]:
    """The values that reach an embedding unchanged."""
    ids: set[str] = set()
    for layer in reversed(definition.layers):
        if isinstance(layer, Embedding) or (
            layer.name in ids and isinstance(layer, Identity | Split | Flatten | Concat)
        ):
            ids.update(sources[layer.name])
    return ids
