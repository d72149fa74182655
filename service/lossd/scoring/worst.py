"""The rows with the highest losses."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document


class Worst:
    """NaN is worse than any number. Of equal rows, the one with the earlier file name and row number stays."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.rows: list[Document] = []

    def add(self, losses: Array, describe: Callable[[int], Document]) -> None:
        """For later rows of the same file. `describe` is asked only about places that make the list."""
        if not self._count:
            return
        to_beat = self.rows[-1]["loss"] if len(self.rows) == self._count else None
        if to_beat is not None and math.isnan(to_beat):
            return
        places = np.arange(len(losses)) if to_beat is None else np.flatnonzero(~(losses <= to_beat))
        candidates = losses[places]
        order = np.lexsort((-candidates, ~np.isnan(candidates)))[: self._count]
        self._keep({"loss": float(losses[place]), **describe(place)} for place in places[order].tolist())

    def merge(self, other: "Worst") -> None:
        self._keep(other.rows)

    def _keep(self, rows: Iterable[Document]) -> None:
        self.rows = sorted([*self.rows, *rows], key=lambda row: (*rank(row["loss"]), row["file"], row["row"]))
        del self.rows[self._count :]


def rank(loss: float) -> tuple[bool, float]:
    """A sort key that puts the worst loss first."""
    return (False, 0) if math.isnan(loss) else (True, -loss)
