"""Rows of totals: their label says so, and their numbers are the sums or the means of the other rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lossd.files.arrow import matches, may_contain, plain
from lossd.files.blocks import ArrowArray
from lossd_client.wire.dtypes import Array

_SUMS = "(sub ?|grand )?totals?|sum(me|a)?|gesamt(summe|ergebnis)?|zwischensumme|somme|totale|all|overall"
_MEANS = "average|avg|mean|mittelwert|durchschnitt|moyenne"
_STATISTICS = "std|std ?dev|sd|sem|var(iance)?|median|min(imum)?|max(imum)?|count"  # these follow a mean or a sum
_LETTERS = b"admuADMU"  # each of those words has one, so a column of numbers need not be searched
_LABEL = r"(?i)^[\s*_]*(.{{0,40}} )?({})\b[^\n]{{0,40}}$"
_MOST_FALSE_ALARMS = 100  # after these the words are taken for data, but at the end of the file


class TotalRows:
    """Follows one file. A mean counts only at its end, since "average" is also a common rating."""

    def __init__(self) -> None:
        self._whole: Array = np.zeros((2, 1))  # the count of numbers in each column, and their sum
        self._section = self._whole  # the same since the last row of totals
        self._first: Array | None = None  # the file's first row, if it is labelled as a sum
        self._has_begun = False
        self._false_alarms = 0

    def find(self, labels: Sequence[ArrowArray], numbers: Array, *, is_last: bool) -> list[int]:
        """The rows that sum up those above them. `numbers` is by column and row, with NaN for an unreadable cell."""
        texts = [column for column in map(plain, labels) if may_contain(column, _LETTERS)]

        def says(words: str) -> Array:
            if not texts:
                return np.zeros(numbers.shape[1], np.bool_)
            found = matches(pa.concat_arrays(texts), _LABEL.format(words))
            return np.asarray(found.reshape(len(texts), -1).any(axis=0))

        labelled = says(f"{_SUMS}|{_MEANS}|{_STATISTICS}")
        candidates: list[int] = []
        if labelled.any():
            bad = np.isnan(numbers).any(axis=0)
            sums, means = says(_SUMS), says(_MEANS)
            at_end = np.logical_and.accumulate((labelled | bad)[::-1])[::-1] & is_last
            at_end[:-_MOST_FALSE_ALARMS] = False
            candidates = np.flatnonzero((sums | (labelled & at_end)) & ~bad).tolist()
            if sums[0] and not self._has_begun:
                self._first = numbers[:, 0].copy()
        self._has_begun = True
        found, start = [], 0
        for row in candidates:
            if not (sums[row] or means[row]) or (self._false_alarms > _MOST_FALSE_ALARMS and not at_end[row]):
                continue
            self._add(numbers[:, start:row])
            start, own = row, numbers[:, row]
            least = 1 if at_end[row] else 2  # a row may well repeat the one above it
            if any(_summarises(own, above, least, means=at_end[row]) for above in (self._whole, self._section)):
                found.append(row)
                if at_end[row]:
                    found += [each for each in candidates if each > row and not (sums[each] or means[each])]
                self._section, start = np.zeros((2, 1)), row + 1
            else:
                self._false_alarms += 1
        self._add(numbers[:, start:])
        return sorted(set(found))

    def first_is_total(self) -> bool:
        """Once the whole file has been seen."""
        if self._first is None:
            return False
        return _summarises(self._first, self._whole - [np.ones_like(self._first), self._first], 2, means=False)

    @np.errstate(all="ignore")
    def _add(self, numbers: Array) -> None:
        """As a spreadsheet does, which passes over an empty cell but not the rest of its row."""
        known = ~np.isnan(numbers)
        added = np.array([known.sum(axis=1), numbers.sum(axis=1, where=known)])
        self._whole, self._section = self._whole + added, self._section + added


@np.errstate(all="ignore")
def _summarises(own: Array, others: Array, least: int, *, means: bool) -> bool:
    count, sums = others
    if count.min() < least or not own.any():
        return False
    # A total may be rounded, and so may its terms. A small whole number is taken to be exact.
    scales = 10.0 ** np.arange(10)[:, None]
    is_round = np.isclose(own * scales, np.rint(own * scales), rtol=1e-12, atol=0)
    unit = np.where(is_round, 1 / scales, 0).max(axis=0)
    slack = np.where(unit < 1, unit, np.minimum(1, 0.01 * np.abs(own))) / 2 + 1e-6 * np.abs(own)
    is_sum = np.abs(own - sums) <= np.maximum(slack, np.minimum(slack * np.sqrt(count) * 2, 0.001 * np.abs(own)))
    return bool((is_sum | (means & (np.abs(own - sums / count) <= slack))).all())
