"""A tensor as the formula for its element at any index."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import torch

from lossd.engine.backends.compiled.graph import (
    Axis,
    Buffer,
    Index,
    Scalar,
    ScalarGraph,
    Type,
    UnsupportedError,
    axes_of,
)
from lossd_client.wire.dtypes import Array

Shape = tuple[int, ...]

TYPES = {
    torch.bool: Type.BOOL,
    torch.int32: Type.INT,
    torch.int64: Type.INT,
    torch.float32: Type.FLOAT,
    torch.float64: Type.FLOAT,
}
_MOST_UNROLLED = 4


@dataclass(eq=False)
class Space(ScalarGraph):
    """A graph, with the axes of the call that it computes."""

    axes: list[Axis] = field(default_factory=list)
    runs: list[tuple[Axis, ...]] = field(default_factory=list)  # of axes that stand side by side in an input
    constants: dict[Buffer, Array] = field(default_factory=dict)  # arrays that the formula itself holds
    _digits: dict[Scalar, list[tuple[int | Scalar, int]]] = field(default_factory=dict)

    def add_axis(self, size: int) -> Axis:
        self.axes.append(Axis(len(self.axes), size))
        return self.axes[-1]

    def indices(self, shape: Shape, beside: Index = ()) -> list[Index]:
        """Indices that cover a shape between them, on axes that `beside` does not use.

        Any axis of the right size would do. The inputs' own are preferred, so that equal work becomes one node.
        """
        places: list[Index] = []
        for size in shape:
            places.append(self._places(size, axes_of(beside + sum(places, ()))))
        return list(product(*places))

    def reshaped(self, index: Index, shape: Shape, source: Shape) -> Index:
        """The same element's index in the shape `source`."""
        digits = [each for place, size in zip(index, shape, strict=True) for each in self._digits_of(place, size)]
        found = []
        for size in source:
            taken: list[tuple[int | Scalar, int]] = []
            while math.prod(base for _, base in taken) < size:
                taken.append(digits.pop(0))
            if math.prod(base for _, base in taken) != size:
                raise UnsupportedError("a reshape that splits an axis")
            found.append(self._joined(taken))
        return tuple(found)

    def _places(self, size: int, used: frozenset[Axis]) -> Index:
        for run in [*self.runs, *((axis,) for axis in self.axes)]:
            if math.prod(axis.size for axis in run) == size and used.isdisjoint(run):
                return (self._joined([(self.index(axis), axis.size) for axis in run]),)
        return tuple(range(size)) if size <= _MOST_UNROLLED else (self.index(self.add_axis(size)),)

    def _digits_of(self, place: int | Scalar, size: int) -> list[tuple[int | Scalar, int]]:
        digits = self._digits.get(place, []) if isinstance(place, Scalar) else []
        return [] if size == 1 else digits if math.prod(base for _, base in digits) == size else [(place, size)]

    def _joined(self, digits: list[tuple[int | Scalar, int]]) -> int | Scalar:
        flat = digits[0][0] if digits else 0
        for place, base in digits[1:]:
            flat = (flat * base if isinstance(flat, int) else flat * self.number(base)) + place
        if len(digits) > 1 and isinstance(flat, Scalar):
            self._digits[flat] = digits
        return flat


@dataclass(eq=False)
class Formula:
    space: Space
    shape: Shape
    dtype: torch.dtype
    element: Callable[[Index], Scalar]
    # For the result of `any` or `all`: where the other answer is due, and the usual answer.
    assumption: tuple["Formula", bool] | None = None
    _known: dict[Index, Scalar] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.dtype not in TYPES or 0 in self.shape:
            raise UnsupportedError(f"a tensor of type {self.dtype} and shape {list(self.shape)}")

    def at(self, index: Index) -> Scalar:
        """`index` may be that of a shape to which this one broadcasts."""
        own = index[len(index) - len(self.shape) :]
        own = tuple(0 if size == 1 else place for place, size in zip(own, self.shape, strict=True))
        if own not in self._known:
            node = self.element(own).to(TYPES[self.dtype])
            self._known[own] = node.apply("to_float32") if self.dtype is torch.float32 else node
        return self._known[own]

    def derive(
        self, shape: Sequence[int], element: Callable[[Index], Scalar], dtype: torch.dtype | None = None
    ) -> "Formula":
        return Formula(self.space, tuple(shape), dtype or self.dtype, element)

    def axis(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise UnsupportedError(f"axis {dim} of a tensor of shape {list(self.shape)}")
        return dim % len(self.shape)
