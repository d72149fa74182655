"""All that is remembered of the rows scored so far. Its size does not grow with their number."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lossd.scoring.batches import RowTotals
from lossd.scoring.distribution import Distribution
from lossd.scoring.request import ScoreRequest
from lossd.scoring.rows import Rows
from lossd.scoring.shards import Shard
from lossd.scoring.totals import Group, RunningTotals
from lossd.scoring.worst import Worst
from lossd_client.errors import InvalidError
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values

_EXAMPLES = 10
_SHOWN_ELEMENTS = 16


@dataclass(frozen=True)
class Scored:
    """One block of a file, with the losses of its rows."""

    shard: Shard
    block: Rows
    skipped: Array  # a mask of the block
    rows: Rows  # the others, which all that follows is about
    metrics: Mapping[str, RowTotals]  # `loss`; with a baseline `against` and `difference`; perhaps `kl` and `agreement`
    summed: bool
    groups: Array | None  # each row's place in `group_names`
    group_names: Sequence[Group]

    @cached_property
    def unweighted(self) -> bool:
        return bool((self.metrics["loss"].weights == 1).all())

    @cached_property
    def counted(self) -> Array | slice:
        """The rows that have a loss: one whose targets are all ignored has none."""
        loss = self.metrics["loss"]
        return slice(None) if self.unweighted else np.flatnonzero((loss.weights != 0) | (loss.sums != 0))

    def by_row(self, metric: str, rows: Array | slice) -> Array:
        totals = self.metrics[metric][rows]
        with np.errstate(all="ignore"):
            return totals.sums if self.unweighted or self.summed else totals.sums / totals.weights


@dataclass
class Noted:
    """A count of rows, and where the first few are."""

    count: int = 0
    first: list[Document] = field(default_factory=list)

    def add(self, shard: Shard, rows: Rows, marked: Array) -> None:
        places = np.flatnonzero(marked)
        first = (shard.locate(rows, place) for place in places[:_EXAMPLES])
        self.merge(Noted(len(places), [{"file": file, "row": row} for file, row in first]))

    def merge(self, other: "Noted") -> None:
        self.count += other.count
        self.first = (self.first + other.first)[:_EXAMPLES]


class Tally:
    def __init__(self, request: ScoreRequest) -> None:
        self.whole: dict[str, RunningTotals] = defaultdict(RunningTotals)  # by metric
        self.groups: dict[str, RunningTotals] = defaultdict(RunningTotals)
        self.worst, self.worsened = Worst(request.worst, "loss"), Worst(request.worsened, "difference")
        self.distribution = Distribution()
        self.skipped, self.not_finite = Noted(), Noted()
        self.warnings: dict[str, str] = {}
        self.has_negative_loss = False
        self.first_class_column: str | None = None  # if the classes' columns are numbered from 1
        self.has_class_zero = False
        self._widths: dict[str, tuple[str, str]] = {}

    def check_widths(self, widths: Mapping[str, tuple[str, str]]) -> None:
        """Each input's number of columns or classes, and the file that has it. All files must agree."""
        for name, (width, file) in widths.items():
            known, first = self._widths.setdefault(name, (width, file))
            if known != width:
                raise InvalidError(f"{name} has {known} in {first}, but {width} in {file}", code="column")

    def add(self, scored: Scored, request: ScoreRequest) -> None:
        _merge(self.whole, _totals(scored, None, [()]))
        if scored.groups is not None:
            _merge(self.groups, _totals(scored, scored.groups, scored.group_names))
        self.skipped.add(scored.shard, scored.block, scored.skipped)
        finite = np.isfinite(scored.metrics["difference" if request.baseline else "loss"].sums)
        self.not_finite.add(scored.shard, scored.rows, ~finite)
        losses, counted = scored.by_row("loss", scored.counted), scored.counted
        self.has_negative_loss |= bool((losses < 0).any())
        if self.first_class_column and not self.has_class_zero:
            labels = scored.rows.tensors.get(request.model.loss.labels or "")
            self.has_class_zero = labels is None or values(labels).ndim > 1 or bool((values(labels) == 0).any())

        def describe(at: int) -> Document:
            return _describe(scored, at if isinstance(counted, slice) else int(counted[at]), request)

        self.worst.add(losses, describe)
        if request.baseline:
            self.worsened.add(scored.by_row("difference", counted), describe, above=0)
        if request.distribution:
            self.distribution.add(losses)

    def merge(self, other: "Tally") -> None:
        self.check_widths(other._widths)
        _merge(self.whole, other.whole)
        _merge(self.groups, other.groups)
        self.worst.merge(other.worst)
        self.worsened.merge(other.worsened)
        self.distribution.merge(other.distribution)
        self.skipped.merge(other.skipped)
        self.not_finite.merge(other.not_finite)
        self.warnings = other.warnings | self.warnings
        self.has_negative_loss |= other.has_negative_loss
        self.first_class_column = self.first_class_column or other.first_class_column
        self.has_class_zero |= other.has_class_zero


def _totals(scored: Scored, groups: Array | None, names: Sequence[Group]) -> dict[str, RunningTotals]:
    """By metric. Only the loss and the difference get an interval."""
    weights = None if scored.unweighted else scored.metrics["loss"].weights
    totals = {"loss": RunningTotals.of(scored.metrics["loss"].sums, weights, groups, names)}
    for metric, each in scored.metrics.items():
        if metric == "difference":
            totals[metric] = totals["loss"].less(totals["against"], each.sums, weights, groups)
        elif metric != "loss":
            own = weights if metric == "against" else each.weights
            totals[metric] = RunningTotals.of(each.sums, own, groups, names, with_spread=False)
    return totals


def _merge(ours: Mapping[str, RunningTotals], theirs: Mapping[str, RunningTotals]) -> None:
    for metric, totals in theirs.items():
        ours[metric].merge(totals)


def group_name(group: Group) -> str | list[str | None] | None:
    return group[0] if len(group) == 1 else list(group)


def _describe(scored: Scored, place: int, request: ScoreRequest) -> Document:
    """Where a row is, its losses, and what it holds, long vectors aside."""
    file, number = scored.shard.locate(scored.rows, place)
    metrics = (each for each in ("loss", "against", "difference") if each in scored.metrics)
    row: Document = {metric: float(scored.by_row(metric, slice(place, place + 1))[0]) for metric in metrics}
    row |= {"file": file, "row": number, "inputs": {}}
    if scored.groups is not None:
        row["group"] = group_name(scored.group_names[scored.groups[place]])
    model = request.model
    for name, source in request.sources[0].items():
        cell = np.asarray(values(scored.rows.tensors[source])[place])
        if name == model.loss.prediction and model.loss.chooses_a_class and cell.ndim == 1 and cell.size > 1:
            row["predicted"] = model.classes[cell.argmax()] if model.classes else int(cell.argmax())
        if cell.size <= _SHOWN_ELEMENTS:
            if model.classes and name == model.loss.labels:
                names = dict(enumerate(model.classes))
                cell = np.array([names.get(each, each) for each in cell.ravel().tolist()], object).reshape(cell.shape)
            elif cell.dtype in FLOATS:
                cell = cell.astype(str).astype(float) if cell.dtype == np.float32 else cell.astype(float)
            row["inputs"][name] = cell.tolist()
    return row
