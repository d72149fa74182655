"""From rows to their losses, a batch at a time. What the engine says of a batch is told of the file."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lossd.files import take
from lossd.scoring.backend import InProcess
from lossd.scoring.formula import Formula
from lossd.scoring.shards import Shard
from lossd_client import Client, Result
from lossd_client.errors import InvalidError, LimitError, clip
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import WireTensor

_ELEMENT = re.compile(r"([\w.]+)((?:\[\d+\])+)(.*)", re.DOTALL)
_ABOUT_ONE_BATCH = ("not_finite", "empty_mean")  # the data set as a whole gets warnings of its own for these


@dataclass(frozen=True)
class Rows:
    numbers: Array  # in their file
    tensors: Mapping[str, WireTensor]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, chosen: slice | Array) -> "Rows":
        return Rows(self.numbers[chosen], take(self.tensors, chosen))


class Batches:
    def __init__(self, engine: Client | InProcess, formula: Formula, shard: Shard, size: int | None) -> None:
        self._engine, self._formula, self._shard, self._size = engine, formula, shard, size
        self._scored = 0
        self._warned: Counter[str] = Counter()
        self._messages: dict[str, str] = {}

    def score(self, rows: Rows) -> tuple[Array, Array]:
        """The sum and the weight of each row."""
        if not self._scored:
            self._check_independence(rows)
        results, start = [], 0
        while start < len(rows):
            batch = rows[start : start + (self._size or len(rows))]
            try:
                result = self._call(batch)
            except LimitError:
                if len(batch) == 1:
                    raise
                self._size = len(batch) // 2
                continue
            self._note_warnings(result, batch)
            results.append((result.outputs["row_sum"], result.outputs["row_weight"]))
            start += len(batch)
        sums, weights = results[0] if len(results) == 1 else map(np.concatenate, zip(*results, strict=True))
        return sums, weights

    def warnings(self) -> dict[str, str]:
        """By code. A suspicion rests on a sample, so it counts only if it was raised for most of the file."""
        common = {code for code, rows in self._warned.items() if 2 * rows > self._scored or code == "out_of_range"}
        return {code: message for code, message in self._messages.items() if code in common}

    def _check_independence(self, rows: Rows) -> None:
        """Score two rows in batches of two sizes.

        A column given for class weights fits a batch that has as many rows as classes, and a network may mix its rows.
        """
        if self._formula.network and self._size == 1:
            return
        last = len(rows) - 1
        try:
            pair, triple = (self._call(rows[np.array(chosen)]).outputs for chosen in ([0, last], [last, last, last]))
        except LimitError:
            return  # the rows will go one or two at a time
        sums = pair["row_sum"][-1], triple["row_sum"][-1]
        if _differ(*sums):
            where = f"{self._shard.name}, row {rows.numbers[last]}"
            problem = f"its loss is {sums[0]:.6g} in one batch and {sums[1]:.6g} in another"
            raise InvalidError(f"{where}: {problem}; rows that interact cannot be scored in batches", code="coupled")

    def _call(self, rows: Rows) -> Result:
        try:
            result = self._formula.call(self._engine, rows.tensors)
        except InvalidError as error:
            if error.code == "coupled":
                raise InvalidError(f"{error}; give all the rows to `lossd compute`", code="coupled") from None
            if error.code in ("shape", "out_of_range") and not (error.field or "").startswith("params"):
                raise type(error)(self._located(str(error), rows, error.code), error.field, error.code) from None
            raise
        if len(result.outputs["row_sum"]) != len(rows):
            problem = f"{self._formula.name} does not take the file's rows as its own rows"
            raise InvalidError(f"{self._shard.name}: {problem}; check each input's columns", code="shape")
        if self._formula.summed and _differ(float(result.loss), result.outputs["row_sum"].sum()):
            problem = f"the totals of {self._formula.name} add up to its mean, not to its sum"
            raise InvalidError(f"{problem}; leave out reduction=sum", "params.reduction", "param")
        return result

    def _note_warnings(self, result: Result, rows: Rows) -> None:
        self._scored += len(rows)
        for code, message in {warning["code"]: warning["message"] for warning in result.warnings}.items():
            if code not in _ABOUT_ONE_BATCH:
                self._warned[code] += len(rows)
                self._messages.setdefault(code, self._located(message, rows, code))

    def _located(self, message: str, rows: Rows, code: str) -> str:
        """`target[3] is 7` as `y.csv, row 65540, column label: target is 7`."""
        element = _ELEMENT.fullmatch(message)
        name = element[1].removeprefix("targets.") if element else ""
        if element is None or name not in rows.tensors:
            batch = f", in a batch of {len(rows)} rows" if code == "shape" else ""
            return f"{self._shard.name}{batch}: {message}"
        indices = re.findall(r"\d+", element[2])
        row = rows.numbers[int(indices.pop(self._formula.row_axis(name)))]
        path, spec = next((path, columns[name].spec) for path, columns in self._shard.files.items() if name in columns)
        column = f", column {clip(spec)}" if spec else ""
        return f"{path}, row {row}{column}: {name}{''.join(f'[{index}]' for index in indices)}{element[3]}"


def _differ(one: float, other: float) -> bool:
    """By more than bfloat16 could explain."""
    return math.isfinite(one) and math.isfinite(other) and not math.isclose(one, other, rel_tol=0.05, abs_tol=1e-3)
