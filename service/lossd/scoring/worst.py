"""The rows with the highest losses, or the highest differences from a baseline's."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document


class Worst:
    """NaN is worse than any number. Of equal rows, the one with the earlier file name and row number stays."""

    def __init__(self, count: int, metric: str) -> None:
        self._count, self._metric = count, metric
        self.rows: list[Document] = []

    def add(self, losses: Array, describe: Callable[[int], Document], above: float | None = None) -> None:
        """For later rows of the same file. `describe` is asked only about places that make the list."""
        if not self._count:
            return
        to_beat = self.rows[-1][self._metric] if len(self.rows) == self._count else above
        if to_beat is not None and math.isnan(to_beat):
            return
        places = np.arange(len(losses)) if to_beat is None else np.flatnonzero(~(losses <= to_beat))
        candidates = losses[places]
        order = np.lexsort((-candidates, ~np.isnan(candidates)))[: self._count]
        self._keep(map(describe, places[order].tolist()))

    def merge(self, other: "Worst") -> None:
        self._keep(other.rows)

    def _keep(self, rows: Iterable[Document]) -> None:
        self.rows = sorted([*self.rows, *rows], key=lambda row: (*rank(row[self._metric]), row["file"], row["row"]))
        del self.rows[self._count :]


def rank(loss: float) -> tuple[bool, float]:
    """A sort key that puts the worst loss first."""
    return (False, 0) if math.isnan(loss) else (True, -loss)
