"""Putting the faults of reports.toml to lossd."""

import inspect
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.causes import calls, formulas
from lossd.engine.catalogue import losses
from lossd.testing import verify
from lossd_client.verify import Verdict

REFERENCES = ("built-in loss", "own function")
FORMS = ("float32 loss", "loss and gradient", "loss to 4 decimals")


@dataclass(frozen=True)
class Report:
    source: str
    formula: str
    patch: list[list[str]]
    causes: list[str]
    params: dict[str, Any] = field(default_factory=dict)
    backward: bool = False
    batch: int = 1

    def can_be_put(self, reference: str, form: str) -> bool:
        return (reference == "own function" or self.formula in losses()) and (form == FORMS[1] or not self.backward)

    def is_explained_by(self, verdict: Verdict) -> bool:
        return any(cause["slug"] in self.causes for cause in verdict.causes[:2])

    def verdict(self, reference: str, form: str, seed: int = 0, *, mended: bool = False) -> Verdict:
        right = getattr(formulas, self.formula)
        inputs, params = calls.draw(self.formula, seed)
        params |= self.params
        first = next(iter(inputs))
        inputs[first].requires_grad_()
        loss = (right if mended else self._patched(right))(**inputs, **params)
        grads = {first: torch.autograd.grad(loss, inputs[first])[0]} if form == FORMS[1] else {}
        value = (right(**inputs, **params) if self.backward else loss).detach()
        outputs = {"loss": round(float(value), 4) if form == FORMS[2] else value}
        candidate: dict[str, Any] = {"outputs": outputs, "grads": grads}
        return verify(right if reference == "own function" else self.formula, inputs, params, candidate=candidate)

    def _patched(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        text, scope = inspect.getsource(function), dict(vars(formulas))
        for old, new in self.patch:
            if old not in text:
                raise ValueError(f"{self.formula} does not hold {old!r}")
            text = text.replace(old, new)
        exec(text, scope)
        patched: Callable[..., Tensor] = scope[self.formula]
        return patched


REPORTS = [Report(**each) for each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["report"]]
