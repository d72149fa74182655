"""Every plain loss, in value and gradient, from 1e-30 to 1e30 against mpmath."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from lossd.engine.catalogue import losses
from tests.losses.calls import PLAIN, compute, main_output, split
from tests.losses.draws import DRAWS, Draw
from tests.losses.truth import truth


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

# float64 has no wider type to add these gradients in, so each is held to the largest of its row.
SUMS_OF_BOTH_SIGNS = {
    "softmax",
    "log_softmax",
    "info_nce_loss",
    "supervised_contrastive_loss",
    "npair_loss",
    "triplet_margin_loss",
}


def assert_within_roundings(got, want, precision, what, *, of_row=False):
    got = got.astype(float)
    size = abs(want).max(-1, keepdims=True) if of_row else abs(want)
    with np.errstate(over="ignore", invalid="ignore"):
        allowed = precision.roundings * float(ml_dtypes.finfo(precision.dtype).eps) * size + precision.smallest
        right = (abs(got - want) <= allowed) | (got == want.astype(precision.dtype))
    assert right.all(), f"{what}: got {got[~right].tolist()}, want {want[~right].tolist()}"


def check(name, precision, power, random):
    gap, resolution = float(random.choice(precision.gaps)), float(ml_dtypes.finfo(precision.dtype).eps)
    inputs, params = split(name, DRAWS[name](Draw(random, 10.0**power, gap, resolution)))
    inputs = {key: value if value.dtype == int else value.astype(precision.dtype) for key, value in inputs.items()}
    declared = losses()[name]
    unreduced = params | ({"reduction": "none"} if "reduction" in declared.params else {})

    output = main_output(compute(name, inputs, unreduced))
    upstream = np.asarray(random.uniform(0.5, 2, output.shape), precision.dtype)
    reply = compute(name, inputs, unreduced, grad=True, grad_outputs={declared.outputs[0]: upstream})
    value, grads = truth(name, inputs, params, upstream, reply["grads"])
    where = f"at 1e{power:.1f} with {params}"
    assert_within_roundings(output, value, precision, f"the value {where}")
    of_row = precision.dtype is np.float64 and name in SUMS_OF_BOTH_SIGNS
    for key, (least, most) in grads.items():
        got = reply["grads"][key]
        assert_within_roundings(
            got, got.astype(float).clip(least, most), precision, f"the gradient of {key} {where}", of_row=of_row
        )


def sweep(name, dtype, seed, stride=1):
    random = np.random.default_rng([zlib.crc32(f"{name} {dtype}".encode()), seed])
    for power in PRECISIONS[dtype].powers[::stride]:
        check(name, PRECISIONS[dtype], power, random)


@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_the_extremes(name):
    sweep(name, "float32", seed=0, stride=5)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_every_magnitude(name, dtype):
    for seed in 1, 2:
        sweep(name, dtype, seed)
