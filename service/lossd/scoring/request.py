"""One run of `lossd score`, as it is sent to whoever scores a shard, and the columns that it reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from lossd.files import Column
from lossd.scoring.backend import EngineAddress
from lossd.scoring.model import ScoredModel
from lossd_client.errors import InvalidError, clip, suggest

# Columns are read under the names of the inputs, or under these, which no input has.
WEIGHT = "--weight"
_AGAINST = "--against "


@dataclass(frozen=True)
class ScoreRequest:
    model: ScoredModel
    backend: EngineAddress
    specs: Mapping[str, str]  # the columns of each input that was given
    baseline: ScoredModel | None = None
    baseline_specs: Mapping[str, str] | None = None  # where they differ
    by: Sequence[str] = ()
    weight: str | None = None
    batch_size: int | None = None
    skip_bad: bool = False
    worst: int = 0
    worsened: int = 0
    distribution: bool = False

    @property
    def models(self) -> list[ScoredModel]:
        return [self.model, self.baseline] if self.baseline else [self.model]

    @property
    def groups(self) -> list[str]:
        """The names under which the columns of `by` are read."""
        return [f"--by {spec}" for spec in self.by]

    @cached_property
    def sources(self) -> list[dict[str, str]]:
        """For each model, the name under which each of its inputs is read. A required one needs no spec."""
        own = self.baseline_specs or {}
        return [
            {
                name: _AGAINST + name if model is self.baseline and name in own else name
                for name, required in model.inputs.items()
                if name not in model.constants and (required or name in self.specs or (place and name in own))
            }
            for place, model in enumerate(self.models)
        ]

    def columns(self) -> dict[str, Column]:
        self._check_names()
        specs = {**self.specs, **{_AGAINST + name: spec for name, spec in (self.baseline_specs or {}).items()}}
        columns: dict[str, Column] = {}
        for model, sources in zip(self.models, self.sources, strict=True):
            if not sources:
                raise InvalidError("no input comes from a file; for numbers typed in, use `lossd compute`")
            if model.classes and model.loss.labels not in sources:
                raise InvalidError(f"--classes names the labels in a file, but {model.loss.name} reads none here")
            for name, source in sources.items():
                columns.setdefault(source, _column(model, name, specs.get(source, name)))
        if self.weight is not None:
            columns[WEIGHT] = Column(self.weight)
        return columns | {name: Column(spec, as_text=True) for name, spec in zip(self.groups, self.by, strict=True)}

    def _check_names(self) -> None:
        known = {name: None for model in self.models for name in model.inputs}
        given = [(name, self.model, known) for name in [*self.specs, *self.model.constants]]
        if self.baseline:
            own = [*(self.baseline_specs or ()), *self.baseline.constants]
            given += [(name, self.baseline, dict.fromkeys(self.baseline.inputs)) for name in own]
        for name, model, inputs in given:
            if name not in inputs:
                problem = "comes from the network" if name in model.loss.inputs else f"is no input of {model.loss.name}"
                raise InvalidError(f"{clip(name)} {problem}; {suggest(name, inputs)}", code="input")


def _column(model: ScoredModel, name: str, spec: str) -> Column:
    column = Column(spec, ragged_from=model.ragged_from(name), allow_gaps=True)
    if model.feeds_network(name):
        return column
    if name == model.loss.labels and model.classes:
        return replace(column, classes=model.classes, ignored=model.loss.option("ignore_index"))
    if name == model.loss.labels and model.loss.content(name) in ("class_ids", "signs", "probabilities"):
        column = replace(column, hint="; if the labels are names, list them with --classes")
    # Class ids are places among the columns. Names are checked against the columns, and so allow any numbers.
    return replace(column, allow_gaps=bool(model.classes) or not model.loss.chooses_a_class)
