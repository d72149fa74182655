"""Writing instructions in LLVM's language."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch

IN_MEMORY = {
    "bool": "i8",
    "int64": "i64",
    "float16": "half",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64"}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 1000}'


class Register(NamedTuple):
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


class Builder:
    """Instructions, each appended to `self.lines`."""

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names = count()

    def name(self) -> str:
        return f"v{next(self._names)}"

    def do(self, *lines: str) -> None:
        self.lines += lines

    def let(self, instruction: str, scalar: str, width: int = 0) -> Register:
        value = Register(f"%{self.name()}", scalar, width)
        self.do(f"{value.name} = {instruction}")
        return value

    def binary(self, instruction: str, left: Register, right: Register | float) -> Register:
        other = (
            self.widened(right, left.width) if isinstance(right, Register) else constant(right, left.scalar, left.width)
        )
        scalar = "i1" if "cmp" in instruction else left.scalar
        return self.let(f"{instruction} {left}, {other.name}", scalar, left.width)

    def branch(self, condition: Register, target: str, otherwise: str, *, rarely: bool = False) -> None:
        self.do(f"br {condition}, label %{target}, label %{otherwise}{_RARELY if rarely else ''}")

    @contextmanager
    def when(self, condition: Register, *, rarely: bool = False) -> Iterator[None]:
        inside, after = self.name(), self.name()
        self.branch(condition, inside, after, rarely=rarely)
        self.do(f"{inside}:")
        yield
        self.do(f"br label %{after}", f"{after}:")

    @contextmanager
    def below(self, counter: Register, end: Register) -> Iterator[Register]:
        """Repeat while a variable is below `end`. It gives the variable's value."""
        test = self.name()
        self.do(f"br label %{test}", f"{test}:")
        with self.when(self.binary("icmp slt", place := self.read(counter), end)):
            yield place
            self.do(f"br label %{test}", f"{self.name()}:")

    def select(self, condition: Register, first: Register, second: Register) -> Register:
        return self.let(f"select {condition}, {first}, {second}", first.scalar, first.width)

    def cast(self, instruction: str, value: Register, scalar: str) -> Register:
        return self.let(f"{instruction} {value} to {value._replace(scalar=scalar).type}", scalar, value.width)

    def call(self, intrinsic: str, result: Register | None, *args: Register, flags: str = "") -> Register:
        returned = result.type if result else "void"
        self.declarations[f"declare {returned} @llvm.{intrinsic}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {flags} {returned} @llvm.{intrinsic}({', '.join(map(str, args))})"
        if result is None:
            self.do(instruction)
            return args[0]
        return self.let(instruction, result.scalar, result.width)

    def across(self, operation: str, vector: Register) -> Register:
        """The lanes reduced to one number."""
        start = [constant(-0.0, "double")] if operation == "fadd" else []
        flags = {"fadd": "reassoc", "fmax": "nnan"}.get(operation, "")
        name = f"vector.reduce.{operation}.{vector.mangled}"
        return self.call(name, vector._replace(width=0), *start, vector, flags=flags)

    def only_lane(self, vector: Register) -> Register:
        return self.let(f"extractelement {vector}, i32 0", vector.scalar)

    def halves(self, vector: Register) -> list[Register]:
        width = vector.width // 2
        picks = (", ".join(f"i32 {start + lane}" for lane in range(width)) for start in (0, width))
        shuffles = (f"shufflevector {vector}, {vector.type} poison, <{width} x i32> <{each}>" for each in picks)
        return [self.let(shuffle, vector.scalar, width) for shuffle in shuffles]

    def widened(self, value: Register, width: int) -> Register:
        if value.width == width:
            return value
        if not value.width:
            value = self.let(f"insertelement <1 x {value.scalar}> poison, {value}, i32 0", value.scalar, 1)
        if width == 1:
            return value
        return self.let(
            f"shufflevector {value}, {value.type} poison, <{width} x i32> zeroinitializer", value.scalar, width
        )

    def variable(self, initial: Register) -> Register:
        variable = initial._replace(name=f"%{self.name()}")
        self.entry.append(f"{variable.name} = alloca {variable.type}")
        self.assign(variable, initial)
        return variable

    def read(self, variable: Register) -> Register:
        return self.let(f"load {variable.type}, ptr {variable.name}", variable.scalar, variable.width)

    def assign(self, variable: Register, value: Register) -> None:
        self.do(f"store {value}, ptr {variable.name}")

    def load(self, address: Register, scalar: str, width: int, mask: Register | None) -> Register:
        """`address` is that of the first lane, or a vector with each lane's."""
        zeros = Register("zeroinitializer", scalar, width)
        if not address.width and not mask:
            return self.let(f"load {zeros.type}, {address}, align 1", scalar, width)
        name = f"masked.gather.{zeros.mangled}.v{width}p0" if address.width else f"masked.load.{zeros.mangled}.p0"
        return self.call(name, zeros, address, constant(1, "i32"), mask or constant(True, "i1", width), zeros)

    def store(self, value: Register, address: Register, mask: Register | None) -> None:
        if not address.width and not mask:
            self.do(f"store {value}, {address}, align 1")
            return
        name = (
            f"masked.scatter.{value.mangled}.v{value.width}p0" if address.width else f"masked.store.{value.mangled}.p0"
        )
        self.call(name, None, value, address, constant(1, "i32"), mask or constant(True, "i1", value.width))

    def from_memory(self, value: Register, element: str) -> Register:
        if element == "bool":
            return self.binary("icmp ne", value, 0)
        if element == "bfloat16":
            value = self.cast("bitcast", self.binary("shl", self.cast("zext", value, "i32"), 16), "float")
        return self.cast("fpext", value, "double") if value.scalar in ("half", "float") else value

    def to_memory(self, value: Register, element: str) -> tuple[Register, Register | None]:
        """And for a float type, the lanes in which the result is not finite."""
        if element in ("int64", "bool"):
            return self.cast("zext", value, "i8") if element == "bool" else value, None
        if element != "float64":
            value = self.cast("fptrunc", value, "float")
        size = self.call(f"fabs.{value.mangled}", value, value)
        too_large = self.binary("fcmp ugt", size, torch.finfo(getattr(torch, element)).max)
        if element == "bfloat16":  # the upper half of a float32, rounded to even
            bits = self.cast("bitcast", value, "i32")
            half = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
            value = self.cast("trunc", self.binary("lshr", self.binary("add", bits, half), 16), "i16")
        return self.cast("fptrunc", value, "half") if element == "float16" else value, too_large


def constant(number: float, scalar: str, width: int = 0) -> Register:
    text = f"0x{struct.pack('>d', number).hex()}" if scalar in ("float", "double") else str(int(number))
    return Register(f"splat ({scalar} {text})" if width else text, scalar, width)
