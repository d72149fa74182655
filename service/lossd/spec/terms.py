"""What a loss returns: its unreduced values, and how to reduce them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lossd.spec.options import Reduction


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

    @property
    def mean_summands(self) -> Tensor:
        """What a mean adds up, and so what the totals add up."""
        return self.values if self.summands is None else self.summands

    @property
    def addends(self) -> Tensor:
        """What this reduction adds up."""
        return self.mean_summands if self.reduction == "mean" else self.values

    def total_weight(self) -> Tensor:
        """What a mean divides by."""
        if self.weights is None:
            return self.values.new_tensor(self.values.numel(), dtype=torch.float64)
        return self.weights.sum(dtype=torch.float64)

    def divisor(self) -> Tensor:
        """What this reduction divides by."""
        return self.total_weight() if self.reduction == "mean" else self.values.new_ones((), dtype=torch.float64)

    def reduced(self, divisor: float | Tensor | None = None) -> Tensor:
        """The loss. Where these terms are one block of a larger mean, `divisor` is the weight of the whole."""
        if self.reduction == "none":
            return self.values
        total = self.addends.sum(dtype=torch.float64)
        if self.reduction == "sum":
            return total
        if divisor is not None:
            return total / divisor
        weight = self.total_weight()
        return total / weight if weight else weight.new_tensor(self.empty_mean)
