"""One run of a network in which every number is off by a few roundings, as in a sound port."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lossd.verify.networks.request import DType
from lossd.verify.rounding import RandomRounding, format_of

_ROUNDINGS, _ROUNDINGS_IN_16_BITS = 7, 3.5
_PRINT_ERRORS = 3  # times the most that printing does to a number, since few runs have to cover many elements
# Ports compute these from a sum such as 1 + tanh(x), or from a fitted ratio, so small results have few right digits.
_SATURATING = {"elu", "erf", "sigmoid", "tanh"}
_GATED = {"gelu", "mish", "silu", *(f"{name}_backward" for name in ("elu", "gelu", "mish", "sigmoid", "silu", "tanh"))}


class Noise(RandomRounding):
    """`printed` is half a last digit for those inputs and layers whose numbers were printed."""

    depth = 0  # how many times over it is in force

    def __init__(self, dtype: DType, seed: int, printed: Mapping[str, Tensor]) -> None:
        roundings = _ROUNDINGS if dtype.itemsize > 2 else _ROUNDINGS_IN_16_BITS
        super().__init__(dtype, format_of(dtype).roundoff, roundings, seed)
        self.printed, self._generator = printed, torch.Generator().manual_seed(seed)

    def __enter__(self) -> Any:
        self.depth += 1
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        self.depth -= 1
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def moved(self, name: str, values: Tensor) -> Tensor:
        """An input, a weight or a given layer's value, as the port may really have held it."""
        moved = self.perturbed(values)
        if (half := self.printed.get(name)) is None:
            return moved
        shares = torch.empty_like(moved).uniform_(-_PRINT_ERRORS, _PRINT_ERRORS, generator=self._generator)
        return moved.addcmul_(shares, half.to(moved.dtype))

    def _further_errors(self, name: str, result: Tensor, args: Sequence[Any], func: Any) -> Iterator[Tensor]:
        yield from super()._further_errors(name, result, args, func)
        if name in _GATED or name in _SATURATING:
            yield self.error / 2 * (args[0].abs() if name in _GATED else result.new_ones(()))
        if name == "convolution":  # a sum in any order, whose terms may cancel
            size = result.abs()
            spread = size.mean([0, *range(2, size.ndim)], keepdim=True)
            yield size.add_(spread).mul_(2 * self.sum_roundoff * math.sqrt(args[1][0].numel()))
