"""The one form that every network takes: named values and nodes, with the newest ONNX meaning of each operator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

from pydantic import TypeAdapter

from lossd.limits import Limits
from lossd.networks.operators import OPERATORS
from lossd_client.errors import InvalidError, LossdError, StorageError, clip
from lossd_client.wire.dtypes import DTYPES, Array

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Port:
    """A tensor as declared. An axis is a size, the name of a size that each call chooses, or None for any size."""

    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """One use of an operator. An empty string stands for an optional input or output that is left out."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    def __str__(self) -> str:
        return f"node {clip(self.name or next(filter(None, self.outputs), ''))} ({clip(self.op)})"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put this node's name on an error raised about it."""
        try:
            yield
        except LossdError as error:
            raise type(error)(f"{self}: {error}", error.field, error.code, error.index) from None


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes come in an order in which they can run. Weights are only declared here, since each version has its own.

    Parameters are trained; buffers (running statistics) change with training but have no gradient; constants are fixed.
    """

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    nodes: tuple[Node, ...]
    parameters: dict[str, Port] = field(default_factory=dict)
    buffers: dict[str, Port] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)

    def check(self, limits: Limits) -> None:
        """Refuse every fault that shows without knowing the inputs' shapes."""
        limits.check("max_nodes", len(self.nodes), "the number of operators")
        connections = sum(len(node.inputs) + len(node.outputs) for node in self.nodes)
        limits.check("max_nodes", connections / 8, "an eighth of the number of the operators' inputs and outputs")
        if not self.outputs:
            raise InvalidError("the network has no outputs", code="graph")
        for name, port in {**self.inputs, **self.outputs, **self.parameters, **self.buffers}.items():
            limits.check("max_rank", len(port.shape or ()), f"the rank of {clip(name)}")
        defined: set[str] = set()
        for name in (*self.inputs, *self.parameters, *self.buffers, *self.constants):
            _define(name, defined)
        if "__metadata__" in defined:
            raise InvalidError("the name __metadata__ is reserved by the safetensors format", code="graph")
        for node in self.nodes:
            with node.named_in_errors():
                if node.op not in OPERATORS:
                    raise InvalidError("this operator is not supported", code="unsupported")
                OPERATORS[node.op].check(node.inputs, node.outputs, node.attributes)
                for name in filter(None, node.inputs):
                    if name not in defined:
                        raise InvalidError(f"nothing before it gives its input {clip(name)}", code="graph")
                for name in filter(None, node.outputs):
                    _define(name, defined)
        for name in self.outputs:
            if name not in defined:
                raise InvalidError(f"nothing gives the output {clip(name)}", code="graph")

    def dump(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The stored form: a JSON object, and the constants."""
        described = _Described(self.inputs, self.outputs, self.nodes, self.parameters, self.buffers)
        return {"format": FORMAT, **_STORED.dump_python(described, mode="json")}, self.constants

    @classmethod
    def load(cls, document: Mapping[str, Any], constants: Mapping[str, Array]) -> "Graph":
        if document.get("format") != FORMAT:
            raise StorageError(f"the network is stored in graph format {clip(document.get('format'))}; upgrade lossd")
        return cls(**vars(_STORED.validate_python(document)), constants=dict(constants))


@dataclass
class _Described:
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    nodes: tuple[Node, ...]
    parameters: dict[str, Port]
    buffers: dict[str, Port]


_STORED = TypeAdapter(_Described)


def holds_floats(port: Port) -> bool:
    return port.dtype is None or "float" in port.dtype


def type_of(port: Port, float_type: str | None) -> str:
    """A port's type in a network whose floats, if `float_type` is given, are all of that type."""
    return (float_type if holds_floats(port) else None) or port.dtype or "float32"


def elements_of(weight: Port) -> int:
    return prod(int(size or 0) for size in weight.shape or ())


def bytes_of(weight: Port, float_type: str | None = None) -> int:
    return elements_of(weight) * DTYPES[type_of(weight, float_type)].itemsize


def _define(name: str, defined: set[str]) -> None:
    if not name or name in defined:
        raise InvalidError(f"two values are named {clip(name)}" if name else "a value has no name", code="graph")
    defined.add(name)
