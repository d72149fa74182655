"""A compiled loss, and how to run it on a block of rows."""

import ctypes
import math
import struct
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from lossd.engine.backends.compiled import codegen, machine, schedule
from lossd.engine.backends.compiled.graph import UnsupportedError
from lossd.engine.backends.compiled.program import TOTALS, ArrayType, Key, Program, Signature, Task, trace
from lossd_client.wire.dtypes import Array

Totals: TypeAlias = tuple[float, float]

_ALIGNMENT = 64
# Primes, so that they are not taken for the product of other sizes.
_TRACED_ROWS, _OTHER_ROWS = 1009, 1013


class Kernel:
    """Making one traces the loss. It can run once it is loaded."""

    def __init__(self, signature: Signature, target: machine.Target, rows: int = _TRACED_ROWS) -> None:
        program = trace(signature, rows)
        terms = program.terms
        self.reduction, self.empty_mean, self.coupled = terms.reduction, terms.empty_mean, terms.coupled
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
        self.compute = _Entry("compute", program, program.tasks, target, compensated)
        self.weigh = _Entry("weigh", program, program.weighing, target, compensated) if program.weighing else None
        self._entries = [entry for entry in (self.compute, self.weigh) if entry]
        self.source = codegen.module([entry.function for entry in self._entries])
        # The loss's Python code may have read the number of rows, or a random number.
        if rows == _TRACED_ROWS and Kernel(signature, target, _OTHER_ROWS)._identity != self._identity:
            raise UnsupportedError("a formula that changes with the number of rows, or from call to call")

    def load(self) -> "Kernel":
        for entry in self._entries:
            entry.load(self.source)
        return self

    @property
    def _identity(self) -> object:
        arguments = [(each.numbers, [array.tobytes() for array in each.constants.values()]) for each in self._entries]
        return self.source, arguments, self.count, self.reduction, self.outputs


class _Entry:
    """One function of a kernel."""

    _run: Callable[..., int]

    def __init__(self, name: str, program: Program, tasks: list[Task], target: machine.Target, compensated: bool):
        nests = schedule.nests(tasks, {})
        self.function = codegen.Function(name, nests, program.buffers[TOTALS], target.lanes, compensated)
        self.numbers = b"".join(
            struct.pack("d" if isinstance(it, float) else "q", it) for it in self.function.loops.numbers
        )
        self.constants = {buffer: tensor.numpy() for buffer, tensor in program.space.constants.items()}
        keys = {buffer: key for key, buffer in program.buffers.items()}
        self._name = name
        self._arguments = [
            (keys.get(buffer), self.constants.get(buffer), self.function.loops.scratch.get(buffer, (0, 0)))
            for buffer in self.function.loops.buffers
        ]

    def load(self, source: str) -> None:
        types = (ctypes.c_int64, ctypes.c_char_p, *[ctypes.c_void_p] * len(self._arguments))
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32, *types)(machine.address(source, self._name))
        del self.function  # its graph is far larger than all the rest

    def __call__(self, arrays: Mapping[Key, Array], rows: int) -> Totals | None:
        """The totals. None means that the block is declined, and that its outputs hold nothing of use.

        The arrays must have the types that were traced, and those that are written must be contiguous.
        """
        totals, alive, addresses = (ctypes.c_double * 2)(), [], list[object]()
        for key, array, (fixed, per_row) in self._arguments:
            if key == TOTALS:
                addresses.append(totals)
                continue
            if key:
                array = np.ascontiguousarray(arrays[key])
            alive.append(np.empty(8 * (fixed + per_row * rows) + _ALIGNMENT, np.uint8) if array is None else array)
            address = alive[-1].ctypes.data
            addresses.append(address + -address % _ALIGNMENT if array is None else address)
        declined = self._run(rows, self.numbers, *addresses)
        return None if declined or not math.isfinite(totals[0] + totals[1]) else (totals[0], totals[1])
