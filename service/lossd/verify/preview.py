"""A large call leaves time for few hypotheses, so all are first tried on a few of its rows."""

import math

import numpy as np
import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.verify.evidence import Evidence
from lossd.verify.reference import Reference
from lossd.verify.variants import RIGHT, Variant

_ELEMENTS, _FEWEST_ROWS, _LEAST_SAVING = 6000, 4, 6


class Preview:
    def __init__(self, few: Reference, path: str, got: Tensor, want: Tensor) -> None:
        self.few, self._path, self._got = few, path, got
        self._run = few.outputs if path.startswith("outputs.") else few.numbers
        # A mean's gradient grows on fewer rows, and a sum shrinks.
        right = self._run(RIGHT)[path]
        self._scale, self._error = (want * right).sum() / right.square().sum(), float((got - want).norm())

    def distance(self, variant: Variant) -> float:
        """About how far the variant's numbers are from the candidate's, where the right ones are 1 away."""
        numbers = (self.few.attempt(self._run, variant) or {}).get(self._path)
        if numbers is None or numbers.shape != self._got.shape:
            return math.inf
        return float(((self._scale * numbers - self._got).norm() / self._error).nan_to_num(math.inf, math.inf))


def of(reference: Reference, evidence: Evidence, path: str) -> Preview | None:
    """None unless the call is large, and takes the same steps on fewer rows."""
    prediction, got, want = reference.inputs[reference.prediction], evidence.got[path], evidence.want[path]
    axes = reference.row_axes
    if reference.prediction not in axes or not math.isfinite(evidence.worst[path]):
        return None
    rows = prediction.shape[axes[reference.prediction]]
    count = max(_ELEMENTS * rows // prediction.numel(), _FEWEST_ROWS)
    axis = 0 if path.startswith("outputs.") else axes.get(path.partition(".")[2])
    if rows < _LEAST_SAVING * count or (got.ndim and (axis is None or got.shape[axis] != rows)):
        return None
    chosen = torch.arange(count) * (rows // count)
    if got.ndim and axis is not None:
        chosen[0] = int(np.unravel_index(int(evidence.excess[path].argmax()), got.shape)[axis])
        got, want = got.index_select(axis, chosen), want.index_select(axis, chosen)
    inputs = reference.inputs | {name: reference.inputs[name].index_select(at, chosen) for name, at in axes.items()}
    few = reference.on_other_call(
        {name: to_numpy(each.contiguous()) for name, each in inputs.items()}, reference.params
    )
    if not few or [step.name for step in few.trace.steps] != [step.name for step in reference.trace.steps]:
        return None
    few.upstream = {
        name: each[chosen] if each.shape[:1] == (rows,) else each for name, each in reference.upstream.items()
    }
    return Preview(few, path, got, want)
