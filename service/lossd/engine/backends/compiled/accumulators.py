"""Sums and maxima over a loop, in LLVM's language."""

import math
from collections.abc import Callable

from lossd.engine.backends.compiled.ir import Builder, Register, constant

_SUM_LANES = 4  # more would take up registers that the formula needs


class Sum:
    """With `compensated`, what each addition rounds off is summed as well, so that the error does not grow."""

    def __init__(self, code: Builder, scalar: str, width: int, *, across_lanes: bool, compensated: bool) -> None:
        zero = constant(0, scalar, min(width, _SUM_LANES) if across_lanes else width)
        self._code, self._width, self._across_lanes = code, width, across_lanes
        self._add = "fadd nsz" if scalar == "double" else "add"  # nsz lets the compiler drop additions of 0
        self._total = code.variable(zero)
        self._lost = code.variable(zero) if compensated and scalar == "double" else None

    def add(self, value: Register, mask: Register | None) -> None:
        code, value = self._code, self._code.widened(value, self._width)
        if mask:
            value = code.select(mask, value, constant(0, value.scalar, value.width))
        while value.width > self._total.width:
            value = code.binary(self._add, *code.halves(value))
        before = code.read(self._total)
        code.assign(self._total, after := code.binary(self._add, before, value))
        if self._lost:
            lost = code.binary("fsub", value, code.binary("fsub", after, before))
            code.assign(self._lost, code.binary("fadd", code.read(self._lost), lost))

    def result(self) -> Register:
        code, total = self._code, self._code.read(self._total)
        if self._lost:  # which is NaN beside an infinite total
            mended = code.binary("fadd", total, code.read(self._lost))
            total = code.select(code.binary("fcmp ord", mended, 0), mended, total)
        return code.widened(code.across(self._add.split()[0], total), 1) if self._across_lanes else total


class Maximum:
    """The largest of values that are not NaN or, given the loop's `places`, the first at which it stands."""

    def __init__(self, code: Builder, width: int, places: Callable[[], Register] | None, *, across_lanes: bool) -> None:
        self._code, self._places, self._across_lanes = code, places, across_lanes
        self._best = code.variable(constant(-math.inf, "double", width))
        self._place = code.variable(constant(0, "i64", width))

    def add(self, value: Register, mask: Register | None) -> None:
        code, best = self._code, self._code.read(self._best)
        if mask:
            value = code.select(mask, value, constant(-math.inf, "double", value.width))
        better = code.binary("fcmp ogt", value, best)
        code.assign(self._best, code.select(better, value, best))
        if self._places:
            place = code.widened(self._places(), best.width)
            code.assign(self._place, code.select(better, place, code.read(self._place)))

    def result(self) -> Register:
        code, best = self._code, self._code.read(self._best)
        if not self._across_lanes:
            return code.read(self._place) if self._places else best
        largest = code.widened(code.across("fmax", best), 1)
        if not self._places:
            return largest
        never = constant(2**62, "i64", best.width)
        places = code.select(code.binary("fcmp oeq", best, largest), code.read(self._place), never)
        return code.widened(code.across("smin", places), 1)
