"""Which losses have a fused kernel."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from lossd_client.wire.dtypes import Array


class Fused(NamedTuple):
    """What a kernel returns: finite losses, and a function that writes the first input's gradient.

    `backward(upstream, out)` takes one factor for all the values. `out` may be the first input's own memory.
    """

    values: Array
    kept: Array | None  # the values that a mean counts; default: all
    total: float  # the sum of the values
    backward: Callable[[float, Array], object]


Kernel: TypeAlias = Callable[..., Fused | None]
KERNELS: dict[Callable[..., object], Kernel] = {}


def kernel(body: Callable[..., object]) -> Callable[[Kernel], Kernel]:
    """Declare a faster implementation of a plain loss. It returns None for a block that it cannot do accurately."""
    return lambda function: KERNELS.setdefault(body, function)
