"""Loops over a nest's axes, and the addresses that they run through, in LLVM's language.

A value that varies along the lane axis is a vector, and any other a vector of one. Sizes and strides are arguments,
so that one kernel serves every shape of a kind.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lossd.engine.backends.compiled.graph import Axis, Buffer, Index, Scalar
from lossd.engine.backends.compiled.ir import IN_MEMORY, Builder, Register, constant
from lossd.engine.backends.compiled.schedule import strides

# Where a numpy array holds the address of its elements, by numpy's C interface. Python takes far longer to tell.
_DATA_FIELD = object.__basicsize__
CACHE_LINE = 64
_LARGEST_WRITTEN_STRIDE = 4  # a box's; knowing it, the compiler can load several boxes at once


@dataclass
class LoopBody:
    """The body of a loop, or of the function."""

    axis: Axis | None
    counter: Register
    lines: list[str]
    # In what may be a loop's last vector: the lanes that lie inside the arrays, and those that count in a reduction.
    inside: Register | None = None
    fresh: Register | None = None
    values: dict[Scalar, Register] = field(default_factory=dict)


class Loops:
    """`numbers` and `buffers` gather the function's arguments, and `scratch` the buffers that it needs for itself."""

    def __init__(self, code: Builder, lanes: int) -> None:
        self.numbers: list[float] = []
        self.buffers: list[Buffer] = []
        self.scratch: dict[Buffer, tuple[int, int]] = {}  # its elements: so many, and so many more for each row
        self.scopes = [LoopBody(None, constant(0, "i64"), code.lines)]
        self.lane: Axis | None = None
        self._code, self._lanes = code, lanes

    def write(
        self, axes: Sequence[Axis], body: Callable[[], None], matches: dict[Scalar, Register] | None = None
    ) -> None:
        """`matches` are conditions that hold at one place along the last axis, such as a label's, with that place.

        Along the lane axis the body is written twice. One is for whole vectors in which none of those holds.
        """
        if not axes:
            body()
            return
        code, axis = self._code, axes[0]
        size = self.number(axis.per_row or axis.size, "i64")
        if axis.per_row:
            size = code.binary("mul", size, Register("%rows", "i64"))
        counter, step = code.variable(constant(0, "i64")), self.width(frozenset([axis]))
        own = (matches or {}) if len(axes) == 1 else {}

        def turn(place: Register, *, partial: bool) -> None:
            self.scopes.append(scope := LoopBody(axis, place, code.lines))
            if not partial:
                scope.values = dict.fromkeys(own, constant(False, "i1", step))
            elif axis.size >= step and not axis.per_row:  # stepping back over done elements is quicker than masking
                last = code.binary("sub", size, step)
                scope.counter = code.select(code.binary("icmp slt", place, last), place, last)
                scope.fresh = code.binary("icmp sge", self.places(axis), place)
            else:
                scope.inside = scope.fresh = code.binary("icmp slt", self.places(axis), size)
            self.write(axes[1:], body, matches)
            self.scopes.pop()
            code.assign(counter, code.binary("add", place, step))

        # The loop is set down last, so that what does not vary in it can go before it.
        outside, code.lines = code.lines, []
        with code.below(counter, size) as start:
            if axis is not self.lane:
                turn(start, partial=False)
            else:
                stop = size
                for match in own.values():
                    sooner = code.binary(
                        "and", code.binary("icmp sge", match, start), code.binary("icmp slt", match, stop)
                    )
                    stop = code.select(sooner, match, stop)
                with code.below(counter, code.binary("and", stop, -step)) as place:
                    turn(place, partial=False)
                with code.when(code.binary("icmp slt", place := code.read(counter), size)):
                    turn(place, partial=True)
        outside += code.lines
        code.lines = outside

    def home(self, node: Scalar) -> LoopBody:
        """The outermost scope in which a value can be computed."""
        return next((scope for scope in reversed(self.scopes) if scope.axis in node.axes), self.scopes[0])

    def width(self, axes: frozenset[Axis]) -> int:
        return self._lanes if self.lane in axes else 1

    def inside(self, axes: frozenset[Axis]) -> Register | None:
        return self._scope_of(self.lane).inside if self.lane and self.lane in axes else None

    def fresh(self, axes: frozenset[Axis]) -> Register | None:
        return self._scope_of(self.lane).fresh if self.lane and self.lane in axes else None

    def places(self, axis: Axis) -> Register:
        width = self.width(frozenset([axis]))
        steps = Register(f"<{', '.join(f'i64 {lane}' for lane in range(width))}>", "i64", width)
        return self._code.binary("add", steps, self._scope_of(axis).counter)

    def address(self, buffer: Buffer, index: Index, value: Callable[[Scalar], Register]) -> Register:
        """That of the first lane if the others follow it in memory, or else a vector with each lane's."""
        code, terms = self._code, strides(buffer, index)
        offset = constant(sum(place * stride for place, stride in terms if isinstance(place, int)), "i64")
        across = [(place, stride) for place, stride in terms if isinstance(place, Scalar) and self.lane in place.axes]
        adjacent = len(across) == 1 and across[0][0].op == "index" and across[0][1] == 1
        lanes = []
        for place, stride in terms:
            if isinstance(place, int) or (place.op == "index" and place.detail.merged):
                continue
            step = constant(stride, "i64") if stride <= _LARGEST_WRITTEN_STRIDE else self.number(stride, "i64")
            if place.op == "index" and (adjacent or place.detail is not self.lane):
                offset = code.binary("add", offset, code.binary("mul", self._scope_of(place.detail).counter, step))
            elif self.lane in place.axes:
                lanes.append(code.binary("mul", value(place), step))
            else:
                offset = code.binary("add", offset, code.binary("mul", code.only_lane(value(place)), step))
        scalar = IN_MEMORY[buffer.element]
        address = code.let(f"getelementptr {scalar}, {self.pointer(buffer)}, {offset}", "ptr")
        for offsets in lanes:
            address = code.let(f"getelementptr {scalar}, {address}, {offsets}", "ptr", self._lanes)
        return address

    def room_for(self, axes: tuple[Axis, ...]) -> Buffer:
        """To keep a value from one pass along these axes for the next."""
        buffer = Buffer("float64", ())
        self.scratch[buffer] = math.prod(self._kept_sizes(axes)) + CACHE_LINE // 8, 0
        return buffer

    def kept_address(self, buffer: Buffer, axes: tuple[Axis, ...]) -> Register:
        code, sizes, offset = self._code, self._kept_sizes(axes), constant(0, "i64")
        for axis, next_size in zip(axes, sizes[1:], strict=True):
            step = constant(next_size, "i64") if axis is axes[-1] else self.number(next_size, "i64")
            offset = code.binary("mul", code.binary("add", offset, self._scope_of(axis).counter), step)
        inside = code.let(f"getelementptr i8, {self.pointer(buffer)}, i64 {CACHE_LINE - 1}", "ptr")
        aligned = code.call("ptrmask.p0.i64", inside, inside, constant(-CACHE_LINE, "i64"))
        return code.let(f"getelementptr double, {aligned}, {offset}", "ptr")

    def pointer(self, buffer: Buffer) -> Register:
        if buffer not in self.buffers:
            at = len(self.buffers)
            self.buffers.append(buffer)
            self._code.entry += [
                f"%field{at} = getelementptr i8, ptr %array{at}, i64 {_DATA_FIELD}",
                f"%buffer{at} = load ptr, ptr %field{at}",
            ]
        return Register(f"%buffer{self.buffers.index(buffer)}", "ptr")

    def number(self, number: float, scalar: str) -> Register:
        name = f"%number{len(self.numbers)}"
        self._code.entry += [
            f"{name}.at = getelementptr i64, ptr %numbers, i64 {len(self.numbers)}",
            f"{name} = load {scalar}, ptr {name}.at",
        ]
        self.numbers.append(float(number) if scalar == "double" else int(number))
        return Register(name, scalar)

    def _kept_sizes(self, axes: tuple[Axis, ...]) -> list[int]:
        """There is room for whole vectors, so no access needs a mask."""
        sizes = [-(-axis.size // self._lanes) * self._lanes if axis is self.lane else axis.size for axis in axes]
        return [*sizes, 1 if axes[-1] is self.lane else self._lanes]

    def _scope_of(self, axis: Axis) -> LoopBody:
        return next(scope for scope in self.scopes if scope.axis is axis)
