"""The prices of the usual kinds of formula."""

from lossd.limits import ELEMENT_WORK, Cost

# Autograd keeps about this many float64 copies of an input alive.
_BYTES_PER_ELEMENT = 12 * 8


def elementwise_cost(elements: float, unreduced: float = 0) -> Cost:
    """The price of a formula that passes over this many elements.

    `unreduced` is the size of the unreduced loss, where that is not the input's without its class axis.
    """
    return Cost(memory=_BYTES_PER_ELEMENT * elements, work=ELEMENT_WORK * elements, reply=8 * unreduced)


def pairwise_cost(rows: int, columns: int, depth: int) -> Cost:
    """The price of a matrix product of (rows, depth) by (depth, columns), and of a formula on its result."""
    return elementwise_cost(rows * columns + (rows + columns) * depth) + Cost(work=6 * rows * columns * depth)
