"""Rows of totals: their label says so, and their numbers are the sums or the means of the rows above."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lossd.files.arrow import matches, plain
from lossd.files.blocks import ArrowArray
from lossd_client.wire.dtypes import Array

_SUMS = "(sub ?|grand )?totals?|sum(me|a)?|gesamt(summe|ergebnis)?|zwischensumme|somme|totale|all|overall"
_MEANS = "average|avg|mean|mittelwert|durchschnitt|moyenne"
_LABEL = r"(?i)^[\s*_]*(.{{0,40}} )?({})\b[^\n]{{0,40}}$"
_MOST_CANDIDATES = 1000  # in a batch; a word that labels more rows than this is data


class TotalRows:
    """Follows one file. A mean counts only at its end, since "average" is also a common rating."""

    def __init__(self) -> None:
        self._whole: Array | float = 0.0  # a count of rows, then the sum of each column
        self._section: Array | float = 0.0  # the same since the last row of totals

    def find(self, labels: Sequence[ArrowArray], numbers: Sequence[Array], bad: Array, *, is_last: bool) -> list[int]:
        """`numbers` are vectors or matrices, with a row for each row of the batch."""
        texts = pa.concat_arrays([plain(column) for column in labels])
        labelled = matches(texts, _LABEL.format(f"{_SUMS}|{_MEANS}")).reshape(len(labels), -1).any(axis=0)
        candidates: list[int] = []
        if labelled.any():
            sums = matches(texts, _LABEL.format(_SUMS)).reshape(len(labels), -1).any(axis=0)
            at_end = np.logical_and.accumulate((labelled | bad)[::-1])[::-1] & is_last
            candidates = np.flatnonzero((sums | (labelled & at_end)) & ~bad)[-_MOST_CANDIDATES:].tolist()
        found, start = [], 0
        for row in candidates:
            self._add(numbers, bad, slice(start, row))
            own = np.concatenate([np.atleast_1d(each[row]) for each in numbers]).astype(float)
            start = row
            least = 1 if at_end[row] else 2  # a row may well repeat the one above it
            if any(_summarises(own, above, least, means=at_end[row]) for above in (self._whole, self._section)):
                found.append(row)
                self._section, start = 0.0, row + 1
        self._add(numbers, bad, slice(start, None))
        return found

    def _add(self, numbers: Sequence[Array], bad: Array, rows: slice) -> None:
        good = ~bad[rows]
        parts = (each[rows] if good.all() else each[rows][good] for each in numbers)
        with np.errstate(all="ignore"):
            added = np.concatenate([[good.sum()], *(np.atleast_1d(each.sum(axis=0, dtype=float)) for each in parts)])
            self._whole, self._section = self._whole + added, self._section + added


def _summarises(own: Array, above: Array | float, least: int, *, means: bool) -> bool:
    if not isinstance(above, np.ndarray) or above[0] < least or not own.any():
        return False
    count, sums = above[0], above[1:]
    with np.errstate(all="ignore"):
        # A total may be rounded, and so may its terms. A small whole number is taken to be exact.
        scales = 10.0 ** np.arange(10)[:, None]
        is_round = np.isclose(own * scales, np.rint(own * scales), rtol=1e-12, atol=0)
        unit = np.where(is_round, 1 / scales, 0).max(axis=0)
        slack = np.where(unit < 1, unit, np.minimum(1, 0.01 * np.abs(own))) / 2 + 1e-6 * np.abs(own)
        is_sum = np.abs(own - sums) <= np.maximum(slack, np.minimum(slack * np.sqrt(count) * 2, 0.001 * np.abs(own)))
        return bool((is_sum | (means & (np.abs(own - sums / count) <= slack))).all())
