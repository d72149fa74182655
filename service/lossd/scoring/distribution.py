"""How the finite losses are spread. Each is counted exactly until there are too many, and then with fewer digits."""

from dataclasses import dataclass

import numpy as np

from lossd_client.wire.dtypes import Array

_MOST_VALUES = 1 << 17
_BARS = 48


@dataclass(frozen=True)
class Histogram:
    edges: Array
    counts: Array  # the first bar also has the losses below it
    logarithmic: bool


class Distribution:
    """The digits kept depend on the set of losses alone, so that the order of merging cannot matter."""

    def __init__(self) -> None:
        self._parts: list[tuple[Array, Array]] = []  # losses and their counts
        self._size = 0
        self._dropped_bits = 0

    def __bool__(self) -> bool:
        return bool(self._size)

    @property
    def is_exact(self) -> bool:
        self._counted()
        return not self._dropped_bits

    def add(self, losses: Array) -> None:
        losses = losses[np.abs(losses) < 1e300]
        self._append(*np.unique(self._truncated(losses), return_counts=True))

    def merge(self, other: "Distribution") -> None:
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        for part in other._parts:
            self._append(*part)

    def quantile(self, share: float) -> float:
        return _quantile(*self._counted(), share)

    def histogram(self) -> Histogram:
        """On a logarithmic scale, unless some losses are negative or all are within a factor of 30."""
        losses, counts = self._counted()
        positive = losses > 0
        lowest = _quantile(losses[positive], counts[positive], 0.01) if positive.any() else 0
        is_logarithmic = bool(losses[0] >= 0 and losses[-1] > 30 * lowest)
        edges = (
            np.geomspace(lowest, losses[-1], _BARS + 1)
            if is_logarithmic
            else np.linspace(losses[0], losses[-1], _BARS + 1)
        )
        if len(edges := np.unique(edges)) == 1:
            return Histogram(edges.repeat(2), counts, False)
        return Histogram(
            edges, np.histogram(losses.clip(edges[0], edges[-1]), edges, weights=counts)[0], is_logarithmic
        )

    def _append(self, losses: Array, counts: Array) -> None:
        self._parts.append((losses, counts))
        self._size += len(losses)
        if self._size > 4 * _MOST_VALUES:
            self._counted()

    def _counted(self) -> tuple[Array, Array]:
        """The different losses in order, and how often each occurs."""
        losses, counts = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(losses, kind="stable")
        losses, counts = losses[order], counts[order]
        while True:
            losses = self._truncated(losses)
            starts = np.flatnonzero(np.diff(losses, prepend=-np.inf))
            losses, counts = losses[starts], np.add.reduceat(counts, starts)
            if len(losses) <= _MOST_VALUES:
                self._parts, self._size = [(losses, counts)], len(losses)
                return losses, counts
            self._dropped_bits += 1

    def _truncated(self, losses: Array) -> Array:
        return np.asarray((losses + 0.0).view(np.int64) >> self._dropped_bits << self._dropped_bits).view(np.float64)


def _quantile(losses: Array, counts: Array, share: float) -> float:
    """Between the two nearest ranks, as numpy has it."""
    rank = share * (counts.sum() - 1)
    below, above = losses[np.searchsorted(counts.cumsum(), [np.floor(rank), np.ceil(rank)], "right")]
    return float(below + (above - below) * (rank % 1))
