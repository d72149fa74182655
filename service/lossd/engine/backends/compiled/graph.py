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


Operand: TypeAlias = "Scalar | float"


@dataclass(eq=False, repr=False)
class Scalar:
    """`<`, `&` and the like build nodes. `==` stays identity; `equals` builds the comparison."""

    graph: "ScalarGraph"
    op: str
    type: Type
    args: tuple["Scalar", ...]
    detail: Any  # a number's value, an index's axis, a load's (buffer, index), a reduction's (kind, axes)
    axes: frozenset[Axis]  # those that the value varies with

    def __bool__(self) -> bool:
        raise TypeError("a node has no value until its kernel runs")

    def __add__(self, other: Operand) -> "Scalar":
        return self.apply("add", other)

    def __radd__(self, other: float) -> "Scalar":
        return self + other

    def __sub__(self, other: Operand) -> "Scalar":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Scalar":
        return self.graph.literal(other) - self

    def __mul__(self, other: Operand) -> "Scalar":
        left, right = self.graph.promoted(self, other, at_least=Type.INT)
        return left if right.is_literal(1) else right if left.is_literal(1) else left.apply("mul", right)

    def __rmul__(self, other: float) -> "Scalar":
        return self * other

    def __truediv__(self, other: Operand) -> "Scalar":
        return self.to(Type.FLOAT).apply("div", other)

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.graph.literal(other) / self

    def __neg__(self) -> "Scalar":
        if self.type is not Type.FLOAT:
            return 0 - self
        return self.args[0] if self.op == "neg" else self.apply("neg")

    def __abs__(self) -> "Scalar":
        if self.type is not Type.FLOAT:
            return (self < 0).choose(-self, self)
        return abs(self.args[0]) if self.op in ("neg", "abs") else self.apply("abs")

    def __lt__(self, other: Operand) -> "Scalar":
        return self.apply("lt", other, result=Type.BOOL)

    def __le__(self, other: Operand) -> "Scalar":
        return self.apply("le", other, result=Type.BOOL)

    def __gt__(self, other: Operand) -> "Scalar":
        return self.graph.literal(other) < self

    def __ge__(self, other: Operand) -> "Scalar":
        return self.graph.literal(other) <= self

    def __and__(self, other: Operand) -> "Scalar":
        if isinstance(other, Scalar) and self.type is other.type is Type.BOOL and self.axes < other.axes:
            return self.choose(other, False)  # which lets a loop skip the second
        return self.apply("and", other, at_least=Type.BOOL)

    def __or__(self, other: Operand) -> "Scalar":
        return self.apply("or", other, at_least=Type.BOOL)

    def __xor__(self, other: Operand) -> "Scalar":
        return self.apply("xor", other, at_least=Type.BOOL)

    def __invert__(self) -> "Scalar":
        return self ^ (True if self.type is Type.BOOL else -1)

    def __lshift__(self, places: int) -> "Scalar":
        return self.apply("shl", places)

    def __rshift__(self, places: int) -> "Scalar":
        """Zeros are shifted in."""
        return self.apply("lshr", places)

    def equals(self, other: Operand) -> "Scalar":
        return self.apply("eq", other, result=Type.BOOL)

    def is_nan(self) -> "Scalar":
        return ~self.equals(self)

    def is_literal(self, value: float) -> bool:
        return self.op == "literal" and self.detail == value

    def choose(self, if_true: Operand, if_false: Operand) -> "Scalar":
        first, second = self.graph.promoted(if_true, if_false)
        if self.op == "literal":
            return first if self.detail else second
        return self.graph.node("select", first.type, (self.to(Type.BOOL), first, second))

    def rarely(self, if_true: "Scalar", if_false: "Scalar") -> "Scalar":
        """As `choose`, where the first is seldom chosen."""
        return self.graph.node("select", if_true.type, (self, if_true, if_false), detail=True)

    def unless(self, declined: "Scalar") -> "Scalar":
        """This value. A kernel that needs it where `declined` holds leaves its block to autograd."""
        return self.graph.node("checked", self.type, (self, declined))

    def to(self, type: Type) -> "Scalar":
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

    def reinterpreted(self) -> "Scalar":
        """A float's bits as an integer, or the other way round."""
        return self.graph.node("bitcast", Type.INT if self.type is Type.FLOAT else Type.FLOAT, (self,))

    def apply(self, op: str, *others: Operand, at_least: Type = Type.INT, result: Type | None = None) -> "Scalar":
        args = self.graph.promoted(self, *others, at_least=at_least)
        return self.graph.node(op, args[0].type if result is None else result, args)


# A place along each axis of a tensor.
Index: TypeAlias = tuple[int | Scalar, ...]


@dataclass(eq=False)
class ScalarGraph:
    _nodes: dict[Hashable, Scalar] = field(default_factory=dict)

    def node(
        self, op: str, type: Type, args: tuple[Scalar, ...] = (), detail: Any = None, axes: Iterable[Axis] | None = None
    ) -> Scalar:
        # -0.0 equals 0.0, and NaN nothing.
        key = (op, type, args, detail.hex() if isinstance(detail, float) else detail)
        if key not in self._nodes:
            if len(self._nodes) >= _MOST_NODES:
                raise UnsupportedError(f"a formula of over {_MOST_NODES} steps")
            varying = frozenset(axes if axes is not None else (axis for arg in args for axis in arg.axes))
            self._nodes[key] = Scalar(self, op, type, args, detail, varying)
        return self._nodes[key]

    def literal(self, value: Operand) -> Scalar:
        return value if isinstance(value, Scalar) else self.node("literal", _type_of(value), detail=value)

    def number(self, value: float) -> Scalar:
        """A number that a request may have chosen."""
        return self.literal(value) if value in _LITERALS else self.node("argument", _type_of(value), detail=value)

    def index(self, axis: Axis) -> Scalar:
        return self.node("index", Type.INT, detail=axis, axes=[axis])

    def load(self, buffer: Buffer, index: Index) -> Scalar:
        """Whatever the data, no load leaves its buffer."""
        index = tuple(self._within(place, size) for place, size in zip(index, buffer.shape, strict=True))
        places = [place for place in index if isinstance(place, Scalar)]
        computed = tuple(place for place in places if place.op != "index")
        type = {"bool": Type.BOOL, "int64": Type.INT}.get(buffer.element, Type.FLOAT)
        return self.node("load", type, computed, (buffer, index), axes_of(index))

    def reduction(self, kind: str, operand: Scalar, axes: frozenset[Axis]) -> Scalar:
        type = Type.INT if kind == "argmax" else operand.type
        return self.node("reduce", type, (operand,), (kind, axes), operand.axes - axes)

    def promoted(self, *operands: Operand, at_least: Type = Type.BOOL) -> tuple[Scalar, ...]:
        nodes = [self.literal(operand) for operand in operands]
        type = max(at_least, *(node.type for node in nodes))
        return tuple(node.to(type) for node in nodes)

    def _within(self, place: int | Scalar, size: int) -> int | Scalar:
        if isinstance(place, int):
            return min(max(place, 0), size - 1)
        if place.op == "index" and place.detail.size <= size:
            return place
        return ((place >= 0) & (place < self.number(size))).choose(place, 0)


def axes_of(index: Index) -> frozenset[Axis]:
    return frozenset(axis for place in index if isinstance(place, Scalar) for axis in place.axes)


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The loops to run, the outermost first."""
    return tuple(sorted((axis for axis in axes if not axis.merged), key=lambda axis: axis.position))


def reachable(roots: Iterable[Scalar], stop: Iterable[Scalar] = ()) -> Iterator[Scalar]:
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
