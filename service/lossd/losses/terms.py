"""What a loss returns: its unreduced values, and how the engine is to reduce them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field
from torch import Tensor

from lossd_client.wire.dtypes import Array

Reduction: TypeAlias = Annotated[Literal["mean", "sum", "none"], Field(description="How the losses are combined.")]


@dataclass(slots=True)
class Terms:
    """`none` gives `values`, `sum` their sum, and `mean` the sum of `summands` over the sum of `weights`.

    Each tensor here has the rows as its first axis.
    """

    values: Tensor
    reduction: Reduction = "none"
    weights: Tensor | None = None  # default: 1 for each value
    summands: Tensor | None = None  # default: the values
    empty_mean: float = math.nan  # the mean when the weights sum to 0
    extras: dict[str, Tensor] | None = None  # further outputs, by name
    coupled: bool = False  # these rows interact, which the parameters alone did not show


class Fused(NamedTuple):
    """What a kernel returns: finite losses, and a function that writes the first input's gradient.

    `backward(upstream, out)` takes one factor for all the values. `out` may be the first input's own memory.
    """

    values: Array
    kept: Array | None  # the values that a mean counts; default: all
    total: float  # the sum of the values
    backward: Callable[[float, Array], object]
