"""Arithmetic on single numbers, as a graph in which equal expressions are one node."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

# The compiler simplifies around these. Any other number is an argument, so that its value makes no new kernel.
_LITERALS = (0, 1, -1, 2, -2, 0.5, -0.5, math.inf, -math.inf)
_MOST_NODES = 20_000  # more would take many seconds to compile


class UnsupportedError(Exception):
    """The formula does something that a kernel cannot, so it runs on autograd."""


class Type(IntEnum):
    """In the order of promotion. Integers and floats have 64 bits."""

    BOOL = 0
    INT = 1
    FLOAT = 2


@dataclass(eq=False)
class Axis:
    """A loop."""

    position: int  # loops nest in this order
    size: int
    per_row: int = 0  # if not 0, the size at run time is this times the block's rows
    merged: bool = False  # the next axis runs through this one as well


@dataclass(eq=False)
class Buffer:
    """A contiguous array in memory."""

    element: str  # numpy's name for the type
    shape: tuple[int, ...]


Operand: TypeAlias = "Node | float"


@dataclass(eq=False, repr=False)
class Node:
    """`<`, `&` and the like build nodes. `==` stays identity; `equals` builds the comparison."""

    graph: "Graph"
    op: str
    type: Type
    args: tuple["Node", ...]
    detail: Any  # a number's value, an index's axis, a load's (buffer, index), a reduction's (kind, axes)
    axes: frozenset[Axis]  # those that the value varies with

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its kernel runs")

    def __add__(self, other: Operand) -> "Node":
        return self.apply("add", other)

    def __radd__(self, other: float) -> "Node":
        return self + other

    def __sub__(self, other: Operand) -> "Node":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.literal(other) - self

    def __mul__(self, other: Operand) -> "Node":
        left, right = self.graph.promoted(self, other, at_least=Type.INT)
        return left if right.is_literal(1) else right if left.is_literal(1) else left.apply("mul", right)

    def __rmul__(self, other: float) -> "Node":
        return self * other

    def __truediv__(self, other: Operand) -> "Node":
        return self.to(Type.FLOAT).apply("div", other)

    def __rtruediv__(self, other: float) -> "Node":
        return self.graph.literal(other) / self

    def __neg__(self) -> "Node":
        if self.type is not Type.FLOAT:
            return 0 - self
        return self.args[0] if self.op == "neg" else self.apply("neg")

    def __abs__(self) -> "Node":
        if self.type is not Type.FLOAT:
            return (self < 0).choose(-self, self)
        return abs(self.args[0]) if self.op in ("neg", "abs") else self.apply("abs")

    def __lt__(self, other: Operand) -> "Node":
        return self.apply("lt", other, result=Type.BOOL)

    def __le__(self, other: Operand) -> "Node":
        return self.apply("le", other, result=Type.BOOL)

    def __gt__(self, other: Operand) -> "Node":
        return self.graph.literal(other) < self

    def __ge__(self, other: Operand) -> "Node":
        return self.graph.literal(other) <= self

    def __and__(self, other: Operand) -> "Node":
        if isinstance(other, Node) and self.type is other.type is Type.BOOL and self.axes < other.axes:
            return self.choose(other, False)  # which lets a loop skip the second
        return self.apply("and", other, at_least=Type.BOOL)

    def __or__(self, other: Operand) -> "Node":
        return self.apply("or", other, at_least=Type.BOOL)

    def __xor__(self, other: Operand) -> "Node":
        return self.apply("xor", other, at_least=Type.BOOL)

    def __invert__(self) -> "Node":
        return self ^ (True if self.type is Type.BOOL else -1)

    def __lshift__(self, places: int) -> "Node":
        return self.apply("shl", places)

    def __rshift__(self, places: int) -> "Node":
        """Zeros are shifted in."""
        return self.apply("lshr", places)

    def equals(self, other: Operand) -> "Node":
        return self.apply("eq", other, result=Type.BOOL)

    def is_nan(self) -> "Node":
        return ~self.equals(self)

    def is_literal(self, value: float) -> bool:
        return self.op == "literal" and self.detail == value

    def choose(self, if_true: Operand, if_false: Operand) -> "Node":
        first, second = self.graph.promoted(if_true, if_false)
        if self.op == "literal":
            return first if self.detail else second
        return self.graph.node("select", first.type, (self.to(Type.BOOL), first, second))

    def rarely(self, if_true: "Node", if_false: "Node") -> "Node":
        """As `choose`, where the first is seldom chosen."""
        return self.graph.node("select", if_true.type, (self, if_true, if_false), detail=True)

    def unless(self, declined: "Node") -> "Node":
        """This value. A kernel that needs it where `declined` holds leaves its block to autograd."""
        return self.graph.node("checked", self.type, (self, declined))

    def to(self, type: Type) -> "Node":
        if type is self.type:
            return self
        if self.op in ("literal", "argument") and type > self.type:
            return self.graph.node(self.op, type, detail=(bool, int, float)[type](self.detail))
        if type is Type.BOOL:
            return self.args[0].to(type) if self.op == "convert" and self.type is Type.FLOAT else ~self.equals(0)
        if self.type is Type.FLOAT:
            fits = abs(self) < 2.0**62
            return self.graph.node("convert", type, (fits.choose(self, 0),)).unless(~fits)
        return self.graph.node("convert", type, (self,))

    def reinterpreted(self) -> "Node":
        """A float's bits as an integer, or the other way round."""
        return self.graph.node("bitcast", Type.INT if self.type is Type.FLOAT else Type.FLOAT, (self,))

    def apply(self, op: str, *others: Operand, at_least: Type = Type.INT, result: Type | None = None) -> "Node":
        args = self.graph.promoted(self, *others, at_least=at_least)
        return self.graph.node(op, args[0].type if result is None else result, args)


# A place along each axis of a tensor.
Index: TypeAlias = tuple[int | Node, ...]


@dataclass(eq=False)
class Graph:
    _nodes: dict[Hashable, Node] = field(default_factory=dict)

    def node(
        self, op: str, type: Type, args: tuple[Node, ...] = (), detail: Any = None, axes: Iterable[Axis] | None = None
    ) -> Node:
        # -0.0 equals 0.0, and NaN nothing.
        key = (op, type, args, detail.hex() if isinstance(detail, float) else detail)
        if key not in self._nodes:
            if len(self._nodes) >= _MOST_NODES:
                raise UnsupportedError(f"a formula of over {_MOST_NODES} steps")
            varying = frozenset(axes if axes is not None else (axis for arg in args for axis in arg.axes))
            self._nodes[key] = Node(self, op, type, args, detail, varying)
        return self._nodes[key]

    def literal(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else self.node("literal", _type_of(value), detail=value)

    def number(self, value: float) -> Node:
        """A number that a request may have chosen."""
        return self.literal(value) if value in _LITERALS else self.node("argument", _type_of(value), detail=value)

    def index(self, axis: Axis) -> Node:
        return self.node("index", Type.INT, detail=axis, axes=[axis])

    def load(self, buffer: Buffer, index: Index) -> Node:
        """Whatever the data, no load leaves its buffer."""
        index = tuple(self._within(place, size) for place, size in zip(index, buffer.shape, strict=True))
        places = [place for place in index if isinstance(place, Node)]
        computed = tuple(place for place in places if place.op != "index")
        type = {"bool": Type.BOOL, "int64": Type.INT}.get(buffer.element, Type.FLOAT)
        return self.node("load", type, computed, (buffer, index), axes_of(index))

    def reduction(self, kind: str, operand: Node, axes: frozenset[Axis]) -> Node:
        type = Type.INT if kind == "argmax" else operand.type
        return self.node("reduce", type, (operand,), (kind, axes), operand.axes - axes)

    def promoted(self, *operands: Operand, at_least: Type = Type.BOOL) -> tuple[Node, ...]:
        nodes = [self.literal(operand) for operand in operands]
        type = max(at_least, *(node.type for node in nodes))
        return tuple(node.to(type) for node in nodes)

    def _within(self, place: int | Node, size: int) -> int | Node:
        if isinstance(place, int):
            return min(max(place, 0), size - 1)
        if place.op == "index" and place.detail.size <= size:
            return place
        return ((place >= 0) & (place < self.number(size))).choose(place, 0)


def axes_of(index: Index) -> frozenset[Axis]:
    return frozenset(axis for place in index if isinstance(place, Node) for axis in place.axes)


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The loops to run, the outermost first."""
    return tuple(sorted((axis for axis in axes if not axis.merged), key=lambda axis: axis.position))


def reachable(roots: Iterable[Node], stop: Iterable[Node] = ()) -> Iterator[Node]:
    """Each node once, after its arguments. Those in `stop` are neither given nor entered."""
    seen = set(stop)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]


def _type_of(value: float) -> Type:
    return Type.BOOL if isinstance(value, bool) else Type.INT if isinstance(value, int) else Type.FLOAT
