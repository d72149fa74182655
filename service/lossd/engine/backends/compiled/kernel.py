"""A compiled loss, and how to run it on a block of rows."""

import ctypes
import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from itertools import count
from typing import TypeAlias

import numpy as np

from lossd.engine.backends.compiled import codegen, machine, schedule
from lossd.engine.backends.compiled.graph import UnsupportedError
from lossd.engine.backends.compiled.program import TOTALS, ArrayType, Key, Program, Signature, Statement, trace
from lossd_client.wire.dtypes import Array

Totals: TypeAlias = tuple[float, float]

_FEW_ROWS, _MANY_ROWS = 11, 10007


def derive(signature: Signature, target: machine.Target) -> "Kernel":
    """Traced twice, since the loss's Python code may read the number of rows, or a random number."""
    first, second = (Kernel(signature, target, _unlike_any_axis(signature, rows)) for rows in (_FEW_ROWS, _MANY_ROWS))
    if first.identity() != second.identity():
        raise UnsupportedError("a formula that changes with the number of rows, or from call to call")
    return second


class Kernel:
    """It can run once it is loaded. `rows` stands for their number while it is traced."""

    def __init__(self, signature: Signature, target: machine.Target, rows: int) -> None:
        program = trace(signature, rows)
        terms = program.terms
        self.reduction, self.coupled = terms.reduction, terms.coupled
        self.has_second_total = terms.addends is not terms.mean_summands
        self.by_rows = bool(program.by_rows)
        self.split = {key for key, buffer in program.buffers.items() if buffer in program.by_rows}
        self.count = terms.values.numel() // (rows if self.by_rows else 1)  # of a row's values, or of all
        self.outputs = {
            name: ArrayType(buffer.element, buffer.shape[self.by_rows :], self.by_rows)
            for (section, name), buffer in program.buffers.items()
            if section == "outputs"
        }
        schedule.merge_axes(program)
        # Beside the rounding to a narrower type, that of a plain sum along a row does not show.
        compensated = "float64" in (signature.grad_element, signature.output_element) or signature.row_totals
        self.compute = NativeFunction("compute", program, program.tasks, target, compensated)
        self.weigh = (
            NativeFunction("weigh", program, program.weighing, target, compensated) if program.weighing else None
        )
        self._functions = [each for each in (self.compute, self.weigh) if each]
        self.source = codegen.module([each.code for each in self._functions])
        self.digest = hashlib.sha256(self.source.encode()).hexdigest()

    def load(self) -> "Kernel":
        library = machine.load(self.digest, self.source)
        for each in self._functions:
            each.link(library[each.name])
        del self.source
        return self

    def scratch_bytes(self, rows: int) -> int:
        return max(each.scratch_bytes(rows) for each in self._functions)

    def identity(self) -> object:
        return self.digest, [each.identity() for each in self._functions], self.count, self.reduction, self.outputs


class NativeFunction:
    _run: Callable[..., int]

    def __init__(self, name: str, program: Program, tasks: list[Statement], target: machine.Target, compensated: bool):
        self.name = name
        self.code = codegen.FunctionWriter(
            name, schedule.nests(tasks, {}), program.buffers[TOTALS], target.lanes, compensated
        )
        loops, keys = self.code.loops, {buffer: key for key, buffer in program.buffers.items()}
        self._numbers = b"".join(struct.pack("d" if isinstance(each, float) else "q", each) for each in loops.numbers)
        # Each buffer is an array of the call, a constant, scratch of some size, or the totals.
        self._buffers = [
            (keys.get(buffer), program.space.constants.get(buffer), loops.scratch.get(buffer))
            for buffer in loops.buffers
        ]

    def link(self, address: int) -> None:
        types = (ctypes.c_int64, ctypes.c_char_p, *[ctypes.py_object] * len(self._buffers))
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32, *types)(address)
        del self.code  # its graph is far larger than all the rest

    def scratch_bytes(self, rows: int) -> int:
        return 8 * sum(scratch[0] + scratch[1] * rows for _, _, scratch in self._buffers if scratch)

    def identity(self) -> object:
        return self._numbers, [constant.tobytes() for _, constant, _ in self._buffers if constant is not None]

    def __call__(self, arrays: Mapping[Key, Array], rows: int) -> Totals | None:
        """None means that the block is declined, and that its outputs hold nothing of use.

        The arrays must have the types that were traced, and those that are written must be contiguous.
        """
        totals, arguments = np.zeros(2), list[Array | None]()
        for key, constant, scratch in self._buffers:
            if key:
                arguments.append(totals if key is TOTALS else np.ascontiguousarray(arrays[key]))
            else:
                arguments.append(np.empty(scratch[0] + scratch[1] * rows) if scratch else constant)
        if self._run(rows, self._numbers, *arguments):
            return None
        first, second = totals.tolist()
        return (first, second) if math.isfinite(first + second) else None


def _unlike_any_axis(signature: Signature, least: int) -> int:
    """The tracer knows an axis by its size, so the rows' must not be that of another, of a slice or of a product."""
    sizes = {size - less for array in signature.arrays.values() for size in array.shape for less in (0, 1)} - {0}
    primes = (each for each in count(least) if all(each % factor for factor in range(2, math.isqrt(each) + 1)))
    return next(prime for prime in primes if all(size % prime for size in sizes))
