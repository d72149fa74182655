"""Writing nests of loops as a function in LLVM's language.

The function takes the number of rows, its numeric arguments and numpy arrays. It returns 0, or 1 as soon as it declines
the block.
"""

import math
from collections.abc import Sequence
from functools import partial

from lossd.engine.backends.compiled import shortcuts
from lossd.engine.backends.compiled.accumulators import Maximum, Sum
from lossd.engine.backends.compiled.graph import Axis, Buffer, Index, Scalar, Type, axes_of, in_order
from lossd.engine.backends.compiled.ir import IN_MEMORY, Builder, Register, constant
from lossd.engine.backends.compiled.loops import CACHE_LINE, Loops
from lossd.engine.backends.compiled.program import Assignment, Guard, Statement, Total
from lossd.engine.backends.compiled.schedule import LoopPass, Nest
from lossd_client.wire.dtypes import DTYPES

_SCALARS = {Type.BOOL: "i1", Type.INT: "i64", Type.FLOAT: "double"}
_CONVERSIONS = {"i1i64": "zext", "i1double": "uitofp", "i64double": "sitofp", "doublei64": "fptosi"}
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


class FunctionWriter:
    def __init__(self, name: str, nests: Sequence[Nest], totals: Buffer, lanes: int, compensated: bool) -> None:
        self._code, self._compensated = Builder(), compensated
        self.loops = Loops(self._code, lanes)
        self._kept: dict[Scalar, tuple[Buffer, tuple[Axis, ...]]] = {}
        self._skippable: dict[shortcuts.Branch, list[Scalar]] = {}
        for self._nest in nests:
            self._write_nest(totals)
        arrays = "".join(f", ptr %array{at}" for at in range(len(self.loops.buffers)))
        self.declarations = self._code.declarations
        self.text = "\n".join([
            f"define i32 @{name}(i64 %rows, ptr noalias %numbers{arrays}) #0 {{",
            *self._code.entry,
            *self._code.lines,
            "ret i32 0\ndecline:\nret i32 1\n}",
        ])  # fmt: skip

    def _write_nest(self, totals: Buffer) -> None:
        code, loops, nest = self._code, self.loops, self._nest
        loops.lane = nest.lane
        self._sums = {
            task: Sum(code, "double", loops.width(task.axes), across_lanes=True, compensated=True)
            for each in nest.passes
            for task in each.tasks
            if isinstance(task, Total)
        }
        self._shortcuts = shortcuts.find(nest)
        loops.write(nest.outer, self._write_passes)
        for task, total in self._sums.items():
            address = code.let(f"getelementptr double, {loops.pointer(totals)}, i64 {task.slot}", "ptr")
            code.store(code.binary("fadd", code.load(address, "double", 1, None), total.result()), address, None)

    def _write_passes(self) -> None:
        self._kept = {}
        for each in self._nest.passes:
            self._write_pass(each)

    def _write_pass(self, within: LoopPass) -> None:
        code, loops, found = self._code, self.loops, self._shortcuts[within]
        accumulators = {node: self._accumulator(node, within) for node in within.reductions}
        kept = {node: (loops.room_for(within.axes), within.axes) for node in within.keeps}
        self._skippable = found.skippable

        def body() -> None:
            for access in found.prefetches:
                self._prefetch(*access)
            for node, accumulator in accumulators.items():
                accumulator.add(self._value(node.args[0]), loops.fresh(node.detail[1]))
            for task in within.tasks:
                self._write_task(task)
            for node, (buffer, axes) in kept.items():
                code.store(self._value(node), loops.kept_address(buffer, axes), None)

        loops.write(within.axes, body, {test: code.only_lane(self._value(at)) for test, at in found.matches.items()})
        self._kept |= kept
        for node, accumulator in accumulators.items():
            loops.scopes[-1].values[node] = accumulator.result()

    def _accumulator(self, node: Scalar, within: LoopPass) -> Sum | Maximum:
        kind, width, across = node.detail[0], self.loops.width(node.args[0].axes), self._nest.lane in within.axes
        if kind == "sum":
            return Sum(self._code, _SCALARS[node.type], width, across_lanes=across, compensated=self._compensated)
        places = partial(self.loops.places, within.axes[-1]) if kind == "argmax" else None
        return Maximum(self._code, width, places, across_lanes=across)

    def _write_task(self, task: Statement) -> None:
        code, loops, mask = self._code, self.loops, self.loops.inside(task.axes)
        value = code.widened(self._value(task.value), loops.width(task.axes))
        if isinstance(task, Guard):
            self._decline_if(value, mask)
        elif isinstance(task, Total):
            self._sums[task].add(value, loops.fresh(task.axes))
        elif isinstance(task, Assignment):
            stored, not_finite = code.to_memory(value, task.buffer.element)
            if task.temporary:
                axes = in_order(task.axes)
                size = math.prod(axis.per_row or axis.size for axis in axes)
                loops.scratch[task.buffer] = (0, size) if axes and axes[0].per_row else (size, 0)
            elif not_finite:
                self._decline_if(not_finite, mask)
            code.store(stored, loops.address(task.buffer, task.index, self._value), mask)

    def _value(self, node: Scalar) -> Register:
        for scope in self.loops.scopes:
            if node in scope.values:
                return scope.values[node]
        asker, home = self._code.lines, self.loops.home(node)
        self._code.lines = home.lines
        home.values[node] = self._computed(node, self.loops.width(node.axes))
        self._code.lines = asker
        return home.values[node]

    def _computed(self, node: Scalar, width: int) -> Register:
        code, loops, scalar = self._code, self.loops, _SCALARS[node.type]
        if store := self._nest.stored.get(node):
            return self._load(store.buffer, store.index)
        inner = tuple(scope.axis for scope in loops.scopes[1 + len(self._nest.outer) :])
        if node in self._kept and self._kept[node][1] == inner:
            return code.load(loops.kept_address(*self._kept[node]), scalar, width, None)
        match node.op:
            case "literal":
                return constant(node.detail, scalar, width)
            case "argument":
                return code.widened(loops.number(node.detail, scalar), width)
            case "index":
                return loops.places(node.detail)
            case "load":
                return self._load(*node.detail)
            case "select":
                return self._selected(node, width)
        first, *others = args = [code.widened(self._value(arg), width) for arg in node.args]
        match node.op:
            case "checked":
                self._decline_if(others[0], loops.inside(node.axes))
                return first
            case "neg":
                return code.let(f"fneg {first}", scalar, width)
            case "bitcast":
                return code.cast("bitcast", first, scalar)
            case "convert":
                return code.cast(_CONVERSIONS[first.scalar + scalar], first, scalar)
            case "to_float32":
                return code.cast("fpext", code.cast("fptrunc", first, "float"), "double")
        if node.op in _INSTRUCTIONS:
            return code.binary(_INSTRUCTIONS[node.op][first.scalar == "double"], first, others[0])
        return code.call(f"{'fabs' if node.op == 'abs' else node.op}.{first.mangled}", first, *args)

    def _selected(self, node: Scalar, width: int) -> Register:
        """A costly branch is jumped over where no lane takes it."""
        code, scope = self._code, self.loops.home(node)
        test, choices = self._value(node.args[0]), {True: node.args[1], False: node.args[2]}
        skippable = (
            [] if self.loops.inside(node.axes) else [side for side in choices if (node, side) in self._skippable]
        )
        values = {side: code.widened(self._value(arg), width) for side, arg in choices.items() if side not in skippable}
        if not skippable:
            return code.select(code.widened(test, width), *values.values())
        result = code.variable(next(iter(values.values()), constant(0, _SCALARS[node.type], width)))
        for side in skippable:
            for shared in self._skippable[node, side]:
                self._value(shared)
            known, taken = dict(scope.values), test if side else code.binary("xor", test, True)
            with code.when(code.across("or", taken), rarely=node.detail is side):
                value = code.widened(self._value(choices[side]), width)
                code.assign(result, code.select(code.widened(taken, width), value, code.read(result)))
            scope.values = known
        return code.read(result)

    def _load(self, buffer: Buffer, index: Index) -> Register:
        loops, axes = self.loops, axes_of(index)
        address = loops.address(buffer, index, self._value)
        loaded = self._code.load(address, IN_MEMORY[buffer.element], loops.width(axes), loops.inside(axes))
        return self._code.from_memory(loaded, buffer.element)

    def _prefetch(self, buffer: Buffer, index: Index, ahead: int) -> None:
        """`ahead` is the stride of the innermost outer loop, or 0. An address past the end does no harm here."""
        code, loops, size = self._code, self.loops, DTYPES[buffer.element].itemsize
        address = loops.address(buffer, index, self._value)
        distance = loops.number(ahead * loops.width(frozenset(self._nest.outer[-1:])) * size, "i64")
        for start in range(0, loops.width(axes_of(index)) * size, CACHE_LINE):
            line = code.let(f"getelementptr i8, {address}, {code.binary('add', distance, start)}", "ptr")
            code.call("prefetch.p0", None, line, *(constant(flag, "i32") for flag in (0, 2, 1)))  # data, into L2

    def _decline_if(self, marks: Register, mask: Register | None) -> None:
        code, onward = self._code, self._code.name()
        code.branch(
            code.across("or", code.binary("and", marks, mask) if mask else marks), "decline", onward, rarely=True
        )
        code.do(f"{onward}:")


def module(functions: Sequence[FunctionWriter]) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    return "\n".join([
        *(function.text for function in functions),
        *declarations,
        'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }',
    ])  # fmt: skip
