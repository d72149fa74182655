"""What scoring needs to know of a loss, read from its entry in the catalogue, which may be a server's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lossd_client.wire.json_form import Document

_GIVEN = "<given>"  # lossd.spec has it too, but imports torch
_VECTORS = ("boxes", "distribution", "log_distribution", "embeddings")


@dataclass(frozen=True)
class DeclaredLoss:
    entry: Document
    params: Mapping[str, Any]  # those given

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    @property
    def inputs(self) -> Mapping[str, Document]:
        inputs: Mapping[str, Document] = self.entry["inputs"]
        return inputs

    @cached_property
    def prediction(self) -> str:
        return next(name for name, each in self.inputs.items() if each["kind"] == "prediction")

    @cached_property
    def labels(self) -> str | None:
        """The input that class names are read for."""
        others = (name for name, each in self.inputs.items() if each["kind"] != "prediction")
        return next((name for name in others if self.content(name) not in ("weights", "input_lengths")), None)

    @property
    def summed(self) -> bool:
        return self.option("reduction") == "sum" or self.option("size_average") is False

    @cached_property
    def chooses_a_class(self) -> bool:
        """Whether the prediction has a number for each class, and a label is the id of one."""
        if self.labels is None or self.content(self.labels) != "class_ids" or "1" in self.pattern(self.labels):
            return False
        return self.class_axis(self.prediction) is not None

    def has_perplexity(self, given: Collection[str]) -> bool:
        """Only a plain mean of negative log-likelihoods is the logarithm of one."""
        is_weighted = any(self.content(name) == "weights" for name in given if name in self.inputs)
        has_more_terms = self.option("label_smoothing") or self.option("lse_square_scale")
        return self.entry["log_likelihood"] and not (self.summed or is_weighted or has_more_terms)

    def option(self, option: str) -> Any:
        """The value of an option that lossd itself reads, whatever this loss calls it."""
        return self._all_params.get(self.entry["options"].get(option))

    def content(self, name: str) -> str:
        role = self.inputs[name]
        options = ((case, self._all_params.get(case["option"])) for case in role["when"])
        cases = (
            case
            for case, value in options
            if (value is not None if case["value"] == _GIVEN else value == case["value"])
        )
        return str(next(cases, role)["content"])

    def pattern(self, name: str) -> list[str]:
        """An input's part of a signature, such as `N C *D`. A loss that computes its signatures shows none."""
        return self._patterns.get(name, "").lstrip("~&").split()

    def broadcasts(self, name: str) -> bool:
        return self._patterns.get(name, "").startswith(("~", "&"))

    def row_axis(self, name: str) -> int:
        """A file has its rows first, but CTC, for one, has time first."""
        pattern, rows = self.pattern(name), self.entry["axes"]["rows"]
        return pattern.index(rows) if rows in pattern else 0

    def class_axis(self, name: str) -> int | None:
        """Counted from the end if it is last or follows a group of axes."""
        pattern, axes = self.pattern(name), self.entry["axes"]
        if axes["classes"] not in pattern and (pattern or name != self.prediction):
            return None
        if isinstance(chosen := self._all_params.get(axes["option"]), int):
            return chosen
        if not pattern:
            return -1
        place = pattern.index(axes["classes"])
        from_end = place == len(pattern) - 1 or any(part.startswith("*") for part in pattern[:place])
        return place - len(pattern) if from_end else place

    def ragged_from(self, name: str, *, classes_last: bool) -> int | None:
        """The least depth of lists whose outer length may vary from row to row, as that of a sequence does."""
        axis = self.class_axis(name)
        if not self.pattern(name) or self._patterns[name].startswith("&"):
            return None
        if axis is None:
            return 2 if self.content(name) in _VECTORS else 1
        return 2 if axis < 0 or classes_last else None

    @cached_property
    def _all_params(self) -> dict[str | None, Any]:
        return {**self.entry["defaults"], **self.params}

    @cached_property
    def _patterns(self) -> dict[str, str]:
        """Of the first signature in which the prediction has the class axis, or else of the first."""
        signatures = [
            {name.strip(): pattern.strip() for name, _, pattern in (part.partition(":") for part in text.split(","))}
            for text in self.entry["shapes"]
        ] or [{}]
        with_classes = (
            each for each in signatures if self.entry["axes"]["classes"] in each.get(self.prediction, "").split()
        )
        return next(with_classes, signatures[0])
