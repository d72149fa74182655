"""From rows to their losses, a batch at a time. What the engine says of a batch is told of the file."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.scoring.divergence import compare_outputs, has_class_outputs
from lossd.scoring.model import ModelResult, ScoredModel
from lossd.scoring.request import ScoreRequest
from lossd.scoring.rows import Rows
from lossd.scoring.shards import Shard
from lossd_client.client import Methods
from lossd_client.errors import DTypeError, InvalidError, LimitError, LossdError
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import values

_ABOUT_ONE_BATCH = ("not_finite", "empty_mean")  # the data set as a whole gets warnings of its own for these
_ABOUT_ALL_VALUES = ("labels_start_at_one", "logits_in_unit_interval")  # true of some batches of any sorted file


@dataclass(frozen=True)
class RowTotals:
    """Each row's share of a mean."""

    sums: Array
    weights: Array

    def __getitem__(self, rows: slice | Array) -> "RowTotals":
        return RowTotals(self.sums[rows], self.weights[rows])


class Batches:
    def __init__(self, engine: Methods, request: ScoreRequest, shard: Shard) -> None:
        self._engine, self._request, self._shard = engine, request, shard
        self._compares_outputs = has_class_outputs(request.models)
        self._metrics = ["loss", "against"][: len(request.models)] + ["kl", "agreement"] * self._compares_outputs
        self._most_elements = math.inf  # in a batch, once one has been over a limit
        self._is_independent = False
        self._scored = 0
        self._warned: Counter[str] = Counter()
        self._messages: dict[str, str] = {}

    def score(self, rows: Rows) -> tuple[dict[str, RowTotals], Array]:
        """Each metric by row, and a mask of the rows that are skipped because their lists do not fit together."""
        parts: list[tuple[slice | Array, dict[str, RowTotals]]] = []
        skipped = np.zeros(len(rows), np.bool_)
        for places, alike in rows.by_shape() if rows else ():
            try:
                for start, totals in self._score_alike(alike):
                    part = slice(start, start + len(totals["loss"].sums))
                    parts.append((part if isinstance(places, slice) else places[part], totals))
            except InvalidError as error:
                if not (rows.is_ragged and error.code == "shape" and self._request.skip_bad):
                    raise
                skipped[places] = True
        if len(parts) == 1 and len(parts[0][1]["loss"].sums) == len(rows):
            return parts[0][1], skipped
        metrics = {name: RowTotals(np.zeros(len(rows)), np.zeros(len(rows))) for name in self._metrics}
        for places, totals in parts:
            for name, each in totals.items():
                metrics[name].sums[places], metrics[name].weights[places] = each.sums, each.weights
        return metrics, skipped

    def warnings(self) -> dict[str, str]:
        """By code."""
        return {
            code: message
            for code, message in self._messages.items()
            if code not in _ABOUT_ALL_VALUES or 2 * self._warned[code] > self._scored
        }

    def _score_alike(self, rows: Rows) -> Iterator[tuple[int, dict[str, RowTotals]]]:
        sizes = {name: values(tensor)[0].size for name, tensor in rows.tensors.items()}
        models = [(model, sources) for model, sources in self._models if model.network]
        if any(not sizes[sources[name]] for model, sources in models for name in sources if model.feeds_network(name)):
            return  # an empty text has no token to score
        wanted = self._request.batch_size or min(
            (model.network.batch_rows(self._inputs(rows, sources)) for model, sources in models if model.network),
            default=max(len(rows), 3),
        )
        row_elements, start = max(sum(sizes.values()), 1), 0
        while start < len(rows):
            size = max(1, int(min(wanted, self._most_elements / row_elements)))
            batch = rows[start : start + size]
            try:
                self._check_independence(batch, size)
                answers = self._call(batch)
            except LimitError:
                if size == 1:
                    raise
                self._most_elements = len(batch) // 2 * row_elements
                continue
            self._note_warnings(answers, batch)
            self._note_scored_padding(batch)
            totals = [(each.result.outputs["row_sum"], each.result.outputs["row_weight"]) for each in answers]
            if self._compares_outputs:
                totals += compare_outputs(self._request.model.loss, *answers)
            yield start, {name: RowTotals(*each) for name, each in zip(self._metrics, totals, strict=True)}
            start += len(batch)

    def _check_independence(self, rows: Rows, size: int) -> None:
        """Score one row in batches of two sizes.

        A column given for class weights fits a batch that has as many rows as classes, and a network may mix its rows.
        """
        has_network = any(model.network for model in self._request.models)
        if self._is_independent or (has_network and size == 1):
            return
        last = len(rows) - 1
        batches = [0, last], [last] * (1 if has_network and size == 2 else 3)
        try:
            one, other = (self._call(rows[np.array(chosen)]) for chosen in batches)
        except LimitError:
            return  # the rows will go one or two at a time
        for answers in zip(one, other, strict=True):
            here, there = (answer.result.outputs["row_sum"][-1] for answer in answers)
            if _differ(here, there):
                problem = f"its loss is {here:.6g} in one batch and {there:.6g} in another"
                reason = "rows that interact cannot be scored in batches"
                raise InvalidError(f"{self._shard.where(rows, last)}: {problem}; {reason}", code="coupled")
        self._is_independent = True

    @property
    def _models(self) -> list[tuple[ScoredModel, Mapping[str, str]]]:
        return list(zip(self._request.models, self._request.sources, strict=True))

    @staticmethod
    def _inputs(rows: Rows, sources: Mapping[str, str]) -> dict[str, Any]:
        return {name: rows.tensors[source] for name, source in sources.items()}

    def _call(self, rows: Rows) -> list[ModelResult]:
        return [self._call_model(model, sources, rows) for model, sources in self._models]

    def _call_model(self, model: ScoredModel, sources: Mapping[str, str], rows: Rows) -> ModelResult:
        name = model.loss.name
        try:
            answer = model.call(self._engine, self._inputs(rows, sources), fetch_outputs=self._compares_outputs)
        except (InvalidError, DTypeError) as error:
            raise self._about_the_file(error, model, sources, rows) from None
        sums = answer.result.outputs["row_sum"]
        if len(sums) != len(rows):
            problem = f"{name} does not take the file's rows as its own rows"
            raise InvalidError(f"{self._shard.name}: {problem}; check each input's columns", code="shape")
        weight = 1 if model.loss.summed else answer.result.outputs["row_weight"].sum()
        if weight and not np.ndim(answer.result.loss) and _differ(float(answer.result.loss), sums.sum() / weight, 1e-6):
            given = ", ".join(f"{option}={value}" for option, value in model.loss.params.items())
            problem = f"the totals of {name} do not add up to its value, so it cannot be scored in batches"
            raise InvalidError(f"{problem}; leave out {given}" if given else problem, "params", "param")
        return answer

    def _about_the_file(
        self, error: LossdError, model: ScoredModel, sources: Mapping[str, str], rows: Rows
    ) -> LossdError:
        """`target[3] is 7` as `y.csv, row 65540, column label: target is 7`."""
        field = error.field or ""
        if error.code == "coupled":
            return InvalidError(f"{error}; give all the rows to `lossd compute`", code="coupled")
        if error.code not in ("shape", "out_of_range", "dtype", "limit") or field.startswith(("params", "loss.params")):
            return error
        name, where, message = field.partition(".")[2], self._where(rows), str(error)
        if error.index and name in sources:
            within = list(error.index)
            where = self._shard.where(rows, within.pop(min(model.row_axis(name), len(within) - 1)), sources[name])
            message = message.replace(name + _subscript(error.index), name + _subscript(within), 1)
        return type(error)(f"{where}: {message}", error.field, error.code)

    def _note_warnings(self, answers: Sequence[ModelResult], rows: Rows) -> None:
        self._scored += len(rows)
        noted = set(_ABOUT_ONE_BATCH)
        if self._request.model.classes:
            noted.add("class_labels")  # the labels have been turned into places here
        for answer, model in zip(answers, ("", "--against: "), strict=False):
            for warning in answer.warnings:
                if (code := warning["code"]) not in noted:
                    noted.add(code)
                    self._warned[code] += len(rows)
                    self._messages.setdefault(code, f"{model}{self._where(rows)}: {warning['message']}")

    def _note_scored_padding(self, rows: Rows) -> None:
        for model, sources in self._models:
            if (place := model.first_scored_padding(self._inputs(rows, sources))) is not None:
                problem = "its mask marks padding whose labels are not ignored, so the padding is scored too"
                fix = f"set those labels to {model.loss.option('ignore_index')}, or save the rows unpadded"
                self._messages.setdefault("scored_padding", f"{self._shard.where(rows, place)}: {problem}; {fix}")

    def _where(self, rows: Rows) -> str:
        return f"{f'the batch of {len(rows):,} rows from ' if len(rows) > 1 else ''}{self._shard.where(rows, 0)}"


def _subscript(index: Sequence[int]) -> str:
    return "".join(f"[{step}]" for step in index)


def _differ(one: float, other: float, least: float = 1e-3) -> bool:
    """By more than bfloat16 could explain."""
    return math.isfinite(one) and math.isfinite(other) and not math.isclose(one, other, rel_tol=0.05, abs_tol=least)
