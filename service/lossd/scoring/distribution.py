"""How the finite losses are spread. The bins are fixed beforehand, so that counts from any files add up."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from lossd_client.wire.dtypes import Array

_STEPS = 512  # in each doubling, so a loss is known to 0.07%
_LEAST_STEP = -1100 * _STEPS  # under any float: it stands for 0
_BARS = 48


@dataclass(frozen=True)
class Histogram:
    edges: Array
    counts: Array  # the first bar also has the losses below it
    logarithmic: bool


class Distribution:
    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, losses: Array) -> None:
        losses = losses[np.isfinite(losses) & (np.abs(losses) < 1e300)]
        with np.errstate(divide="ignore"):
            steps = np.maximum(np.rint(np.log2(np.abs(losses)) * _STEPS), _LEAST_STEP) - _LEAST_STEP
        keys, counts = np.unique(np.copysign(steps, losses).astype(np.int32), return_counts=True)
        self._counts.update(dict(zip(keys.tolist(), counts.tolist(), strict=True)))

    def merge(self, other: "Distribution") -> None:
        self._counts.update(other._counts)

    def quantile(self, share: float) -> float:
        return _quantile(*self._bins(), share)

    def histogram(self) -> Histogram:
        """On a logarithmic scale, unless some losses are negative or all are within a factor of 30."""
        losses, counts = self._bins()
        positive = losses > 0
        lowest = _quantile(losses[positive], counts[positive], 0.01) if positive.any() else 0
        if losses[0] >= 0 and losses[-1] > 30 * lowest:
            edges = np.geomspace(lowest, losses[-1], _BARS + 1)
            return Histogram(edges, np.histogram(losses.clip(edges[0], edges[-1]), edges, weights=counts)[0], True)
        bars, edges = np.histogram(losses, _BARS, weights=counts) if len(losses) > 1 else (counts, losses.repeat(2))
        return Histogram(edges, bars, False)

    def _bins(self) -> tuple[Array, Array]:
        keys, counts = np.array(sorted(self._counts.items())).T
        with np.errstate(under="ignore"):
            return np.copysign(np.exp2((np.abs(keys) + _LEAST_STEP) / _STEPS), keys), counts


def _quantile(losses: Array, counts: Array, share: float) -> float:
    return float(losses[np.searchsorted(counts.cumsum(), share * counts.sum())])
