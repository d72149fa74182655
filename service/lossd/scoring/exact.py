"""Sums of floats with no rounding at all, which therefore cannot depend on the order of their terms."""

import math

import numpy as np

from lossd_client.wire.dtypes import Array

# Every float64 is a whole multiple of 2**-1074, so Python's integers can hold any sum in that unit.
UNIT_BITS = 1074
_WILD_FROM = 2.0**960


def add_up(values: Array, groups: Array | None, count: int) -> Array:
    """The rounded sum of each of `count` groups. Without `groups`, all the values are in one."""
    return values.sum(keepdims=True) if groups is None else np.bincount(groups, values, count)


def add_up_exactly(values: Array, groups: Array | None, count: int) -> tuple[Array, Array]:
    """Each group's sum in two parts: a whole number of units, and a float for NaN, infinity and values near it.

    Adding a large power of two and taking it away again leaves a value's leading bits, on a grid so coarse that
    they add up without rounding. The remainders then get the same treatment.
    """
    units, wild = np.zeros(count, object), np.zeros(count)
    while largest := max(values.max(initial=0), -values.min(initial=0)):
        if not largest < _WILD_FROM:
            tame = np.abs(values) < _WILD_FROM
            wild, values = add_up(np.where(tame, 0, values), groups, count), np.where(tame, values, 0)
            continue
        exponent = math.frexp(largest)[1] + len(values).bit_length() + 1
        leading = values + 2.0**exponent
        leading -= 2.0**exponent
        grid = max(exponent - 53, -UNIT_BITS)
        units += np.ldexp(add_up(leading, groups, count), -grid).astype(np.int64).astype(object) << (grid + UNIT_BITS)
        values = np.subtract(values, leading, out=leading)
    return units, wild


def quotient(units: int, divisor: int = 1 << UNIT_BITS) -> float:
    """Rounded once, to the nearest float."""
    try:
        return units / divisor if divisor else math.nan
    except OverflowError:
        return math.inf if (units > 0) == (divisor > 0) else -math.inf
