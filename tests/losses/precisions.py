"""The magnitudes at which each float type is tried, and the error that it is allowed."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.losses.calls import split
from tests.losses.draws import Draw
from tests.losses.oracles import ORACLES


class Precision(NamedTuple):
    dtype: type
    roundings: int
    smallest: float  # errors below this pass
    gaps: list[float]
    powers: list[float]


POWERS = [-30, -17, -8, -3, 0, 1, 1.6, 4, 9, 18, 30]
PRECISIONS = {
    # An exponential multiplies the rounding of its argument by that argument, which is up to 230 here.
    "float64": Precision(np.float64, 500, 1e-100, [1, 1e-4, 1e-9, 1e-12], POWERS),
    "float32": Precision(np.float32, 1, 2e-45, [1, 1e-2, 1e-4], POWERS),
    "bfloat16": Precision(ml_dtypes.bfloat16, 1, 1e-40, [1, 0.1], POWERS),
    "float16": Precision(np.float16, 1, 6e-8, [1, 0.1], [-3, -2, -1, 0, 1, 1.6, 2.5, 3.3]),
}


def assert_within_roundings(got, want, precision, what, *, of_row=False):
    got = got.astype(float)
    size = abs(want).max(-1, keepdims=True) if of_row else abs(want)
    with np.errstate(over="ignore", invalid="ignore"):
        allowed = precision.roundings * float(ml_dtypes.finfo(precision.dtype).eps) * size + precision.smallest
        right = (abs(got - want) <= allowed) | (got == want.astype(precision.dtype))
    assert right.all(), f"{what}: got {got[~right].tolist()}, want {want[~right].tolist()}"


def draw_call(name, precision, power, random):
    gap, resolution = float(random.choice(precision.gaps)), float(ml_dtypes.finfo(precision.dtype).eps)
    inputs, params = split(name, ORACLES[name].draw(Draw(random, 10.0**power, gap, resolution)))
    return {key: it.astype(precision.dtype) if it.dtype.kind == "f" else it for key, it in inputs.items()}, params
