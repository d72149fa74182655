"""One run of `lossd score`, as it is sent to whoever scores a shard."""

from collections.abc import Mapping
from dataclasses import dataclass

from lossd.files import Column
from lossd.scoring.backend import Backend
from lossd.scoring.formula import Formula
from lossd_client.errors import InvalidError

GROUP = "--by"  # the name under which the column of groups is read; no input has it


@dataclass(frozen=True)
class Job:
    formula: Formula
    backend: Backend
    classes: tuple[str, ...] = ()
    batch_size: int | None = None
    skip_bad: bool = False
    worst: int = 0
    distribution: bool = False

    def columns(self, specs: Mapping[str, str], by: str | None) -> dict[str, Column]:
        """What to read. An input that is required but not given comes from the column of its own name."""
        formula = self.formula
        formula.check_names([*specs, *formula.constants])
        columns = {
            name: Column(specs.get(name, name), self.classes if name == formula.labels else ())
            for name, required in formula.inputs.items()
            if (required or name in specs) and name not in formula.constants
        }
        if not columns:
            raise InvalidError("no input comes from a file; for numbers typed in, use `lossd compute`")
        if self.classes and formula.labels not in columns:
            raise InvalidError(f"--classes names the labels in a file, but {formula.name} reads none here")
        return columns if by is None else columns | {GROUP: Column(by, is_group=True)}
