"""The totals of groups of rows, which merge in any order, and the mean and confidence interval that they give."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from lossd.scoring.exact import UNIT_BITS, add_up, add_up_exactly, quotient
from lossd_client.errors import LimitError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document

Group: TypeAlias = tuple[str | None, ...]  # a value of each column that the rows are grouped by

MAX_GROUPS = 100_000

# A row has a sum s and a weight w. `centre` is the c that makes `squares`, the sum of (s - c w)^2, least.
_ADDITIVE = {"rows": int, "counted": int, "sum": object, "weight": object, "wild_sum": float, "wild_weight": float}
_GROUP = np.dtype([*_ADDITIVE.items(), ("centre", float), ("squares", float), ("weight_squares", float)])

_NORMAL_QUANTILE = 1.959963984540054
_FIRST_T_QUANTILES = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004)


class RunningTotals:
    def __init__(self) -> None:
        self._places: dict[Group, int] = {}
        self._table: Array = np.zeros(0, _GROUP)

    @classmethod
    def of(
        cls,
        sums: Array,
        weights: Array | None,
        groups: Array | None = None,
        names: Sequence[Group] = ((),),
        *,
        with_spread: bool = True,
    ) -> Self:
        """`groups` holds each row's place in `names`. Without `weights`, every row weighs 1."""
        count, table = len(names), np.zeros(len(names), _GROUP)
        table["rows"] = len(sums) if groups is None else np.bincount(groups, minlength=count)
        with np.errstate(all="ignore"):
            table["sum"], table["wild_sum"] = add_up_exactly(sums, groups, count)
            if weights is None:
                table["counted"] = table["weight_squares"] = table["rows"]
                table["weight"] = table["rows"].astype(object) << UNIT_BITS
            else:
                table["counted"] = add_up((weights != 0) | (sums != 0), groups, count)
                table["weight_squares"] = add_up(weights * weights, groups, count)
                table["weight"], table["wild_weight"] = add_up_exactly(weights, groups, count)
        if with_spread:
            _set_spread(table, sums, weights, groups)
        else:
            table["squares"] = math.nan
        totals = cls()
        totals._places, totals._table = {name: place for place, name in enumerate(names)}, table
        return totals

    def less(
        self, other: "RunningTotals", differences: Array, weights: Array | None, groups: Array | None
    ) -> "RunningTotals":
        """The totals of the `differences` between our rows and those of `other`, which have the same weights."""
        totals = RunningTotals()
        totals._places, totals._table = dict(self._places), self._table.copy()
        with np.errstate(all="ignore"):
            for field in ("sum", "wild_sum"):
                totals._table[field] -= other._table[field]
        _set_spread(totals._table, differences, weights, groups)
        return totals

    def merge(self, other: "RunningTotals") -> None:
        places = np.array([self._places.setdefault(name, len(self._places)) for name in other._places], np.intp)
        if len(self._places) > MAX_GROUPS:
            raise LimitError(f"there are over {MAX_GROUPS:,} groups; use --out for the loss of each row")
        if added := len(self._places) - len(self._table):
            self._table = np.concatenate([self._table, np.zeros(added, _GROUP)])
        ours, theirs = self._table[places], other._table
        with np.errstate(all="ignore"):
            for field in _ADDITIVE:
                ours[field] += theirs[field]
            # Squares about each side's own centre, moved to the common one, lose nothing to cancellation.
            share = _share(theirs["weight_squares"], ours["weight_squares"] + theirs["weight_squares"])
            apart = theirs["centre"] - ours["centre"]
            ours["squares"] += theirs["squares"] + ours["weight_squares"] * share * apart * apart
            ours["centre"] += share * apart
            ours["weight_squares"] += theirs["weight_squares"]
        self._table[places] = ours

    @property
    def groups(self) -> list[Group]:
        return list(self._places)

    def renamed(self, rename: Callable[[Group], Group]) -> "RunningTotals":
        """Groups that get one name become one."""
        merged, rest = RunningTotals(), list(self._places.items())
        while rest:
            firsts = {rename(name): place for name, place in reversed(rest)}
            part, taken = RunningTotals(), set(firsts.values())
            part._places, part._table = {name: at for at, name in enumerate(firsts)}, self._table[list(firsts.values())]
            merged.merge(part)
            rest = [(name, place) for name, place in rest if place not in taken]
        return merged

    def estimates(self, *, summed: bool = False, floor: float = -math.inf) -> dict[Group, Document]:
        """For each group that has rows. A loss that is `summed` grows with the data, and so has no interval.

        An interval ends at `floor`, the least that the mean could be.
        """
        groups = (dict(zip(_GROUP.names or (), values, strict=True)) for values in self._table.tolist())
        named = zip(self._places, groups, strict=True)
        return {name: _estimate(each, summed, floor) for name, each in named if each["rows"]}


@np.errstate(all="ignore")
def _set_spread(table: Array, sums: Array, weights: Array | None, groups: Array | None) -> None:
    centre = _share(add_up(sums if weights is None else sums * weights, groups, len(table)), table["weight_squares"])
    expected = centre if groups is None else centre[groups]
    errors = sums - (expected if weights is None else expected * weights)
    table["centre"], table["squares"] = centre, add_up(np.square(errors, out=errors), groups, len(table))


def _share(part: Array, whole: Array) -> Array:
    return np.where(whole != 0, part / whole, 0)


def _estimate(group: dict[str, Any], summed: bool, floor: float) -> Document:
    total, weight = quotient(group["sum"]) + group["wild_sum"], quotient(group["weight"]) + group["wild_weight"]
    wild = group["wild_sum"] or group["wild_weight"]
    mean = total / weight if wild and weight else quotient(group["sum"], group["weight"])
    error = None if summed else _standard_error(group, mean, weight)
    margin = None if error is None else error * t_quantile(group["counted"] - 1)
    return {
        "loss": total if summed else mean,
        "totals": {"sum": total, "weight": weight},
        "rows": group["rows"],
        "standard_error": error,
        "interval": None if margin is None else [max(mean - margin, min(floor, mean)), mean + margin],
    }


def _standard_error(group: dict[str, Any], mean: float, weight: float) -> float | None:
    """Of a ratio of two sums over independent rows. The tokens of one row need not be independent."""
    rows, apart = group["counted"], mean - group["centre"]
    if rows < 2 or not weight or not group["weight_squares"]:
        return None
    error = math.sqrt((group["squares"] + group["weight_squares"] * apart * apart) * rows / (rows - 1)) / abs(weight)
    return error if math.isfinite(error) else None


def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t: from a table, then by its expansion about the normal one."""
    if freedom <= len(_FIRST_T_QUANTILES):
        return _FIRST_T_QUANTILES[freedom - 1]
    z = _NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / float(freedom) ** power for power, term in enumerate(terms))
