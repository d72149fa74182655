"""All that is remembered of the rows scored so far. Its size does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lossd.scoring.batches import Rows
from lossd.scoring.distribution import Distribution
from lossd.scoring.job import Job
from lossd.scoring.totals import Totals
from lossd.scoring.worst import Worst
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

_EXAMPLES = 10
_SHOWN_ELEMENTS = 16


@dataclass(frozen=True)
class Scored:
    """The readable rows of one block, with their losses."""

    file: str
    rows: Rows
    sums: Array
    weights: Array
    summed: bool
    groups: Array | None  # each row's place in `group_names`
    group_names: Sequence[str]

    @cached_property
    def unweighted(self) -> bool:
        return bool((self.weights == 1).all())

    @cached_property
    def counted(self) -> Array | slice:
        """The rows that have a loss: one whose targets are all ignored has none."""
        return slice(None) if self.unweighted else np.flatnonzero((self.weights != 0) | (self.sums != 0))

    @cached_property
    def losses(self) -> Array:
        with np.errstate(all="ignore"):
            return self.sums if self.unweighted or self.summed else self.sums / self.weights


@dataclass
class Noted:
    """A count of rows, and where the first few are."""

    count: int = 0
    first: list[Document] = field(default_factory=list)

    def add(self, file: str, numbers: Array) -> None:
        self.merge(Noted(len(numbers), [{"file": file, "row": number} for number in numbers[:_EXAMPLES].tolist()]))

    def merge(self, other: "Noted") -> None:
        self.count += other.count
        self.first = (self.first + other.first)[:_EXAMPLES]


class Tally:
    def __init__(self, job: Job) -> None:
        self.whole, self.groups = Totals(), Totals()
        self.worst, self.distribution = Worst(job.worst), Distribution()
        self.skipped, self.not_finite = Noted(), Noted()
        self.warnings: dict[str, str] = {}

    def add(self, scored: Scored, job: Job) -> None:
        weights = None if scored.unweighted else scored.weights
        self.whole.merge(Totals.of(scored.sums, weights))
        if scored.groups is not None:
            self.groups.merge(Totals.of(scored.sums, weights, scored.groups, scored.group_names))
        if not (finite := np.isfinite(scored.sums)).all():
            self.not_finite.add(scored.file, scored.rows.numbers[~finite])
        losses, places = scored.losses[scored.counted], scored.counted
        self.worst.add(losses, lambda at: _describe(scored, at if isinstance(places, slice) else places[at], job))
        if job.distribution:
            self.distribution.add(losses)

    def merge(self, other: "Tally") -> None:
        self.whole.merge(other.whole)
        self.groups.merge(other.groups)
        self.worst.merge(other.worst)
        self.distribution.merge(other.distribution)
        self.skipped.merge(other.skipped)
        self.not_finite.merge(other.not_finite)
        self.warnings = other.warnings | self.warnings


def _describe(scored: Scored, place: int, job: Job) -> Document:
    """Where a row is and what it holds, long vectors aside."""
    row: Document = {"file": scored.file, "row": int(scored.rows.numbers[place]), "inputs": {}}
    if scored.groups is not None:
        row["group"] = scored.group_names[scored.groups[place]]
    for name, tensor in scored.rows.tensors.items():
        cell = np.asarray(values(tensor)[place])
        if (
            name == job.formula.prediction
            and job.formula.chooses_a_class
            and cell.ndim == 1
            and not job.formula.network
        ):
            row["predicted"] = job.classes[cell.argmax()] if job.classes else int(cell.argmax())
        if cell.size <= _SHOWN_ELEMENTS:
            named = job.classes and name == job.formula.labels
            shown = (
                np.array(job.classes, object)[cell] if named else cell.astype(float) if cell.dtype in FLOATS else cell
            )
            row["inputs"][name] = np.asarray(shown).tolist()
    return row
