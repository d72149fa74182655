"""Writing nests of loops as a function in LLVM's language.

A value that varies along the nest's lane axis is a vector, and any other a vector of one. The function takes the
number of rows, its numeric arguments and its buffers. It returns 0, or 1 as soon as it declines the block.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import ml_dtypes

from lossd.engine.backends.compiled.graph import Axis, Buffer, Index, Node, Type, in_order
from lossd.engine.backends.compiled.program import Guard, Store, Task, Total
from lossd.engine.backends.compiled.schedule import Nest, Pass, strides

ALIGNMENT = 64

_SCALARS = {Type.BOOL: "i1", Type.INT: "i64", Type.FLOAT: "double"}
_IN_MEMORY = {"bool": "i8", "int64": "i64", "float16": "half", "bfloat16": "i16", "float32": "float"}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64"}
# For integers and for floats.
_INSTRUCTIONS = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "div": ("sdiv", "fdiv"),
    "lt": ("icmp slt", "fcmp olt"),
    "le": ("icmp sle", "fcmp ole"),
    "eq": ("icmp eq", "fcmp oeq"),
    **{name: (name, name) for name in ("and", "or", "xor", "shl", "lshr")},
}


class Value(NamedTuple):
    name: str
    scalar: str
    width: int = 0  # 0: not a vector

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.scalar}>" if self.width else self.scalar

    @property
    def mangled(self) -> str:
        return f"v{self.width}{_MANGLED.get(self.scalar, self.scalar)}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class _Scope:
    """The body of a loop, or of the function."""

    axis: Axis | None = None
    counter: Value = Value("0", "i64")  # noqa: RUF009
    mask: Value | None = None  # in a loop's last, partial vector: the lanes that are inside
    lines: list[str] = field(default_factory=list)
    values: dict[Node, Value] = field(default_factory=dict)


class Builder:
    """Instructions, each appended to the scope `self.scope`."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.scope = _Scope()
        self.declarations: dict[str, None] = {}
        self._names = count()

    def name(self) -> str:
        return f"v{next(self._names)}"

    def do(self, *lines: str) -> None:
        self.scope.lines += lines

    def let(self, instruction: str, scalar: str, width: int = 0) -> Value:
        value = Value(f"%{self.name()}", scalar, width)
        self.do(f"{value.name} = {instruction}")
        return value

    def binary(self, instruction: str, left: Value, right: Value | float) -> Value:
        other = (
            self.widened(right, left.width) if isinstance(right, Value) else constant(right, left.scalar, left.width)
        )
        scalar = "i1" if "cmp" in instruction else left.scalar
        return self.let(f"{instruction} {left}, {other.name}", scalar, left.width)

    def select(self, condition: Value, first: Value, second: Value) -> Value:
        return self.let(f"select {condition}, {first}, {second}", first.scalar, first.width)

    def cast(self, instruction: str, value: Value, scalar: str) -> Value:
        return self.let(f"{instruction} {value} to {value._replace(scalar=scalar).type}", scalar, value.width)

    def call(self, intrinsic: str, result: Value | None, *args: Value, flags: str = "") -> Value:
        returned = result.type if result else "void"
        self.declarations[f"declare {returned} @llvm.{intrinsic}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {flags} {returned} @llvm.{intrinsic}({', '.join(map(str, args))})"
        if result is None:
            self.do(instruction)
            return args[0]
        return self.let(instruction, result.scalar, result.width)

    def across(self, operation: str, vector: Value) -> Value:
        """The lanes reduced to one number."""
        start = [constant(-0.0, "double")] if operation == "fadd" else []
        flags = {"fadd": "reassoc", "fmax": "nnan"}.get(operation, "")
        name = f"vector.reduce.{operation}.{vector.mangled}"
        return self.call(name, vector._replace(width=0), *start, vector, flags=flags)

    def widened(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if not value.width:
            value = self.let(f"insertelement <1 x {value.scalar}> poison, {value}, i32 0", value.scalar, 1)
        if width == 1:
            return value
        return self.let(
            f"shufflevector {value}, {value.type} poison, <{width} x i32> zeroinitializer", value.scalar, width
        )

    def variable(self, initial: Value) -> Value:
        variable = initial._replace(name=f"%{self.name()}")
        self.entry.append(f"{variable.name} = alloca {variable.type}")
        self.assign(variable, initial)
        return variable

    def read(self, variable: Value) -> Value:
        return self.let(f"load {variable.type}, ptr {variable.name}", variable.scalar, variable.width)

    def assign(self, variable: Value, value: Value) -> None:
        self.do(f"store {value}, ptr {variable.name}")

    def load(self, address: Value, scalar: str, width: int, mask: Value | None) -> Value:
        """`address` is that of the first lane, or a vector with each lane's."""
        zeros = Value("zeroinitializer", scalar, width)
        if not address.width and not mask:
            return self.let(f"load {zeros.type}, {address}, align 1", scalar, width)
        name = f"masked.gather.{zeros.mangled}.v{width}p0" if address.width else f"masked.load.{zeros.mangled}.p0"
        return self.call(name, zeros, address, constant(1, "i32"), mask or constant(True, "i1", width), zeros)

    def store(self, value: Value, address: Value, mask: Value | None) -> None:
        if not address.width and not mask:
            self.do(f"store {value}, {address}, align 1")
            return
        name = (
            f"masked.scatter.{value.mangled}.v{value.width}p0" if address.width else f"masked.store.{value.mangled}.p0"
        )
        self.call(name, None, value, address, constant(1, "i32"), mask or constant(True, "i1", value.width))

    def from_memory(self, value: Value, element: str) -> Value:
        if element == "bool":
            return self.binary("icmp ne", value, 0)
        if element == "bfloat16":
            value = self.cast("bitcast", self.binary("shl", self.cast("zext", value, "i32"), 16), "float")
        return self.cast("fpext", value, "double") if value.scalar in ("half", "float") else value

    def to_memory(self, value: Value, element: str) -> Value:
        if element in ("float64", "int64"):
            return value
        if element == "bool":
            return self.cast("zext", value, "i8")
        single = self.cast("fptrunc", value, "float")
        if element == "bfloat16":  # the upper half of a float32, rounded to even
            bits = self.cast("bitcast", single, "i32")
            half = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
            return self.cast("trunc", self.binary("lshr", self.binary("add", bits, half), 16), "i16")
        return self.cast("fptrunc", single, "half") if element == "float16" else single


def constant(number: float, scalar: str, width: int = 0) -> Value:
    text = f"0x{struct.pack('>d', number).hex()}" if scalar == "double" else str(int(number))
    return Value(f"splat ({scalar} {text})" if width else text, scalar, width)


class _Sum:
    """With `compensated`, what each addition rounds off is summed as well, so that the error does not grow."""

    def __init__(self, code: Builder, scalar: str, width: int, compensated: bool) -> None:
        zero = constant(0, scalar, width)
        self._code, self._add = code, "fadd" if scalar == "double" else "add"
        self._total = code.variable(zero)
        self._lost = code.variable(zero) if compensated and scalar == "double" else None

    def add(self, value: Value, mask: Value | None, place: Callable[[], Value]) -> None:
        code, value = self._code, self._code.widened(value, self._total.width)
        if mask:
            value = code.select(mask, value, constant(0, value.scalar, value.width))
        before = code.read(self._total)
        code.assign(self._total, after := code.binary(self._add, before, value))
        if self._lost:
            lost = code.binary("fsub", value, code.binary("fsub", after, before))
            code.assign(self._lost, code.binary("fadd", code.read(self._lost), lost))

    def result(self, across_lanes: bool) -> Value:
        code, total = self._code, self._code.read(self._total)
        if self._lost:  # which is NaN beside an infinite total
            mended = code.binary("fadd", total, code.read(self._lost))
            total = code.select(code.binary("fcmp ord", mended, 0), mended, total)
        return code.widened(code.across(self._add, total), 1) if across_lanes else total


class _Maximum:
    """The largest of values that are not NaN or, with `locate`, the first place at which it stands."""

    def __init__(self, code: Builder, width: int, locate: bool) -> None:
        self._code, self._best = code, code.variable(constant(-math.inf, "double", width))
        self._place = code.variable(constant(0, "i64", width)) if locate else None

    def add(self, value: Value, mask: Value | None, place: Callable[[], Value]) -> None:
        code, best = self._code, self._code.read(self._best)
        if mask:
            value = code.select(mask, value, constant(-math.inf, "double", value.width))
        better = code.binary("fcmp ogt", value, best)
        code.assign(self._best, code.select(better, value, best))
        if self._place:
            code.assign(self._place, code.select(better, code.widened(place(), best.width), code.read(self._place)))

    def result(self, across_lanes: bool) -> Value:
        code, best = self._code, self._code.read(self._best)
        if not across_lanes:
            return code.read(self._place) if self._place else best
        largest = code.widened(code.across("fmax", best), 1)
        if not self._place:
            return largest
        never = constant(2**62, "i64", best.width)
        places = code.select(code.binary("fcmp oeq", best, largest), code.read(self._place), never)
        return code.widened(code.across("smin", places), 1)


class Function:
    """`numbers` and `buffers` are its arguments. Those buffers that it needs for itself are also in `scratch`."""

    def __init__(self, name: str, nests: Sequence[Nest], totals: Buffer, lanes: int, compensated: bool) -> None:
        self.numbers: list[float] = []
        self.buffers: list[Buffer] = []
        self.scratch: dict[Buffer, tuple[int, int]] = {}  # its elements: so many, and so many more for each row
        self._code, self._lanes, self._compensated = Builder(), lanes, compensated
        self._scopes = [self._code.scope]
        self._kept: dict[Node, tuple[Buffer, tuple[Axis, ...]]] = {}
        for self._nest in nests:
            self._write_nest(totals)
        buffers = "".join(f", ptr noalias %buffer{at}" for at in range(len(self.buffers)))
        self.declarations = self._code.declarations
        self.text = "\n".join([
            f"define i32 @{name}(i64 %rows, ptr noalias %numbers{buffers}) #0 {{",
            *self._code.entry,
            *self._code.scope.lines,
            "ret i32 0\ndecline:\nret i32 1\n}",
        ])  # fmt: skip

    def _write_nest(self, totals: Buffer) -> None:
        code, nest = self._code, self._nest
        self._sums = {
            task: _Sum(code, "double", self._width(task.axes), compensated=True)
            for each in nest.passes
            for task in each.tasks
            if isinstance(task, Total)
        }
        self._loops(nest.outer, self._write_passes)
        for task, total in self._sums.items():
            address = code.let(f"getelementptr double, {self._pointer(totals)}, i64 {task.slot}", "ptr")
            found = code.binary("fadd", code.load(address, "double", 1, None), total.result(across_lanes=True))
            code.store(found, address, None)

    def _write_passes(self) -> None:
        self._kept = {}
        for each in self._nest.passes:
            self._write_pass(each)

    def _write_pass(self, within: Pass) -> None:
        accumulators = {node: self._accumulator(node) for node in within.reductions}
        kept = {node: (self._room_for(within), within.axes) for node in within.keeps}

        def body() -> None:
            for node, accumulator in accumulators.items():
                mask = self._mask(node.detail[1])
                accumulator.add(self._value(node.args[0]), mask, lambda: self._places(within.axes[-1]))
            for task in within.tasks:
                self._write_task(task)
            for node, (buffer, axes) in kept.items():
                self._code.store(self._value(node), self._kept_address(buffer, axes), None)

        self._loops(within.axes, body)
        self._kept |= kept
        for node, accumulator in accumulators.items():
            self._scopes[-1].values[node] = accumulator.result(across_lanes=self._nest.lane in within.axes)

    def _accumulator(self, node: Node) -> _Sum | _Maximum:
        kind, width = node.detail[0], self._width(node.args[0].axes)
        if kind == "sum":
            return _Sum(self._code, _SCALARS[node.type], width, self._compensated)
        return _Maximum(self._code, width, locate=kind == "argmax")

    def _write_task(self, task: Task) -> None:
        code, mask = self._code, self._mask(task.axes)
        value = code.widened(self._value(task.value), self._width(task.axes))
        if isinstance(task, Guard):
            self._decline_if(value, mask)
        elif isinstance(task, Total):
            self._sums[task].add(value, mask, lambda: value)
        elif isinstance(task, Store):
            if task.temporary:
                axes = in_order(task.axes)
                size = math.prod(axis.per_row or axis.size for axis in axes)
                self.scratch[task.buffer] = (0, size) if axes and axes[0].per_row else (size, 0)
            else:
                largest = float(ml_dtypes.finfo(task.buffer.element).max)
                self._decline_if(
                    code.binary("fcmp ugt", code.call(f"fabs.{value.mangled}", value, value), largest), mask
                )
            code.store(code.to_memory(value, task.buffer.element), self._address(task.buffer, task.index), mask)

    def _loops(self, axes: Sequence[Axis], body: Callable[[], None]) -> None:
        if not axes:
            body()
            return
        code, axis = self._code, axes[0]
        step = self._lanes if axis is self._nest.lane else 1
        size = self._number(axis.per_row or axis.size, "i64")
        if axis.per_row:
            size = code.binary("mul", size, Value("%rows", "i64"))
        whole, counter = code.binary("and", size, -step), code.variable(constant(0, "i64"))
        for end in (whole, size) if step > 1 else (size,):
            outside, test, inside, after = code.scope, code.name(), code.name(), code.name()
            # The body is set down last, so that what does not vary in the loop can go before it.
            scope = code.scope = _Scope(axis)
            code.do(f"br label %{test}", f"{test}:")
            scope.counter = code.read(counter)
            code.do(f"br {code.binary('icmp slt', scope.counter, end)}, label %{inside}, label %{after}", f"{inside}:")
            self._scopes.append(scope)
            if step > 1 and end is size:
                scope.mask = code.binary("icmp slt", self._places(axis), size)
            self._loops(axes[1:], body)
            self._scopes.pop()
            code.assign(counter, code.binary("add", scope.counter, step))
            code.scope = outside
            code.do(*scope.lines, f"br label %{test}", f"{after}:")

    def _value(self, node: Node) -> Value:
        for scope in self._scopes:
            if node in scope.values:
                return scope.values[node]
        asker = self._code.scope
        home = next((scope for scope in reversed(self._scopes) if scope.axis in node.axes), self._scopes[0])
        self._code.scope = home
        home.values[node] = self._computed(node, self._width(node.axes))
        self._code.scope = asker
        return home.values[node]

    def _computed(self, node: Node, width: int) -> Value:
        code, scalar = self._code, _SCALARS[node.type]
        if store := self._nest.stored.get(node):
            return self._load(store.buffer, store.index, node.axes)
        if node in self._kept and self._kept[node][1] == tuple(scope.axis for scope in self._inner_scopes()):
            return code.load(self._kept_address(*self._kept[node]), scalar, width, None)
        match node.op:
            case "literal":
                return constant(node.detail, scalar, width)
            case "argument":
                return code.widened(self._number(node.detail, scalar), width)
            case "index":
                return self._places(node.detail)
            case "load":
                return self._load(*node.detail, node.axes)
        first, *others = args = [code.widened(self._value(arg), width) for arg in node.args]
        match node.op:
            case "select":
                return code.select(*args)
            case "checked":
                self._decline_if(others[0], self._mask(node.axes))
                return first
            case "neg":
                return code.let(f"fneg {first}", scalar, width)
            case "bitcast":
                return code.cast("bitcast", first, scalar)
            case "convert":
                steps = {"i1i64": "zext", "i1double": "uitofp", "i64double": "sitofp", "doublei64": "fptosi"}
                return code.cast(steps[first.scalar + scalar], first, scalar)
            case "to_float32":
                return code.from_memory(code.to_memory(first, "float32"), "float32")
        if node.op in _INSTRUCTIONS:
            return code.binary(_INSTRUCTIONS[node.op][first.scalar == "double"], first, others[0])
        return code.call(f"{'fabs' if node.op == 'abs' else node.op}.{first.mangled}", first, *args)

    def _load(self, buffer: Buffer, index: Index, axes: frozenset[Axis]) -> Value:
        scalar = _IN_MEMORY.get(buffer.element, "double")
        loaded = self._code.load(self._address(buffer, index), scalar, self._width(axes), self._mask(axes))
        return self._code.from_memory(loaded, buffer.element)

    def _address(self, buffer: Buffer, index: Index) -> Value:
        """That of the first lane if the others follow it in memory, or else a vector with each lane's."""
        code, terms = self._code, strides(buffer, index)
        offset = constant(sum(place * stride for place, stride in terms if isinstance(place, int)), "i64")
        across = [(place, stride) for place, stride in terms if isinstance(place, Node) and self._width(place.axes) > 1]
        adjacent = len(across) == 1 and across[0][0].op == "index" and across[0][1] == 1
        lanes = []
        for place, stride in terms:
            if isinstance(place, int) or (place.op == "index" and place.detail.merged):
                continue
            # A box's stride is written out, which lets the compiler load several boxes at once.
            step = constant(stride, "i64") if stride <= 4 else self._number(stride, "i64")
            if place.op == "index" and (adjacent or place.detail is not self._nest.lane):
                offset = code.binary("add", offset, code.binary("mul", self._scope_of(place.detail).counter, step))
            elif self._width(place.axes) > 1:
                lanes.append(code.binary("mul", self._value(place), step))
            else:
                only = code.let(f"extractelement {self._value(place)}, i32 0", "i64")
                offset = code.binary("add", offset, code.binary("mul", only, step))
        scalar = _IN_MEMORY.get(buffer.element, "double")
        address = code.let(f"getelementptr {scalar}, {self._pointer(buffer)}, {offset}", "ptr")
        for offsets in lanes:
            address = code.let(f"getelementptr {scalar}, {address}, {offsets}", "ptr", self._lanes)
        return address

    def _room_for(self, within: Pass) -> Buffer:
        buffer = Buffer("float64", ())
        self.scratch[buffer] = math.prod(self._kept_sizes(within.axes)), 0
        return buffer

    def _kept_sizes(self, axes: tuple[Axis, ...]) -> list[int]:
        """There is room for whole vectors, so no access needs a mask."""
        lane, lanes = self._nest.lane, self._lanes
        sizes = [-(-axis.size // lanes) * lanes if axis is lane else axis.size for axis in axes]
        return [*sizes, 1 if axes[-1] is lane else lanes]

    def _kept_address(self, buffer: Buffer, axes: tuple[Axis, ...]) -> Value:
        code, sizes, offset = self._code, self._kept_sizes(axes), constant(0, "i64")
        for axis, next_size in zip(axes, sizes[1:], strict=True):
            step = constant(next_size, "i64") if axis is axes[-1] else self._number(next_size, "i64")
            offset = code.binary("mul", code.binary("add", offset, self._scope_of(axis).counter), step)
        return code.let(f"getelementptr double, {self._pointer(buffer)}, {offset}", "ptr")

    def _pointer(self, buffer: Buffer) -> Value:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return Value(f"%buffer{self.buffers.index(buffer)}", "ptr")

    def _number(self, number: float, scalar: str) -> Value:
        name = f"%number{len(self.numbers)}"
        self._code.entry += [
            f"{name}.at = getelementptr i64, ptr %numbers, i64 {len(self.numbers)}",
            f"{name} = load {scalar}, ptr {name}.at",
        ]
        self.numbers.append(float(number) if scalar == "double" else int(number))
        return Value(name, scalar)

    def _places(self, axis: Axis) -> Value:
        code, width = self._code, self._width(frozenset([axis]))
        steps = Value(f"<{', '.join(f'i64 {lane}' for lane in range(width))}>", "i64", width)
        return code.binary("add", steps, self._scope_of(axis).counter)

    def _decline_if(self, marks: Value, mask: Value | None) -> None:
        code, onward = self._code, self._code.name()
        found = code.across("or", code.binary("and", marks, mask) if mask else marks)
        code.do(f"br {found}, label %decline, label %{onward}, !prof !0", f"{onward}:")

    def _width(self, axes: frozenset[Axis]) -> int:
        return self._lanes if self._nest.lane in axes else 1

    def _mask(self, axes: frozenset[Axis]) -> Value | None:
        lane = self._nest.lane
        return self._scope_of(lane).mask if lane and lane in axes else None

    def _scope_of(self, axis: Axis) -> _Scope:
        return next(scope for scope in self._scopes if scope.axis is axis)

    def _inner_scopes(self) -> list[_Scope]:
        return self._scopes[1 + len(self._nest.outer) :]


def module(functions: Sequence[Function]) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    return "\n".join([
        *(function.text for function in functions),
        *declarations,
        'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }',
        '!0 = !{!"branch_weights", i32 1, i32 100000}',
    ])  # fmt: skip
