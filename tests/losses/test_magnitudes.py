"""Every plain loss, in value and gradient, from 1e-30 to 1e30 against mpmath."""

import inspect
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from lossd import LossdError
from lossd.engine.catalogue import describe, losses
from tests.losses.calls import PLAIN, compute, main_output, split, tensors
from tests.losses.draws import Draw
from tests.losses.oracles import ORACLES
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


def assert_within_roundings(got, want, precision, what, *, of_row=False):
    got = got.astype(float)
    size = abs(want).max(-1, keepdims=True) if of_row else abs(want)
    with np.errstate(over="ignore", invalid="ignore"):
        allowed = precision.roundings * float(ml_dtypes.finfo(precision.dtype).eps) * size + precision.smallest
        right = (abs(got - want) <= allowed) | (got == want.astype(precision.dtype))
    assert right.all(), f"{what}: got {got[~right].tolist()}, want {want[~right].tolist()}"


def draw(name, precision, power, random):
    gap, resolution = float(random.choice(precision.gaps)), float(ml_dtypes.finfo(precision.dtype).eps)
    inputs, params = split(name, ORACLES[name].draw(Draw(random, 10.0**power, gap, resolution)))
    return {key: it.astype(precision.dtype) if it.dtype.kind == "f" else it for key, it in inputs.items()}, params


def check(name, inputs, params, precision, random, where=""):
    output = main_output(compute(name, inputs, params))
    assert output.dtype == params.get("dtype", precision.dtype)
    upstream = np.asarray(random.uniform(0.5, 2, output.shape), output.dtype).astype(precision.dtype)
    reply = compute(name, inputs, params, grad=True, grad_outputs={losses()[name].outputs[0]: upstream})
    value, grads = truth(name, inputs, params, upstream, reply["grads"])
    where = f"{where}with {params}"
    assert output.shape == value.shape
    assert_within_roundings(output, value, PRECISIONS[output.dtype.name], f"the value {where}")
    of_row = precision.dtype is np.float64 and ORACLES[name].cancels
    for key, (least, most) in grads.items():
        got = reply["grads"][key]
        assert_within_roundings(
            got, got.astype(float).clip(least, most), precision, f"the gradient of {key} {where}", of_row=of_row
        )


def sweep(name, dtype, seed, stride=1):
    """Unreduced, so that a large loss cannot hide the error of a small one."""
    random, precision = np.random.default_rng([zlib.crc32(f"{name} {dtype}".encode()), seed]), PRECISIONS[dtype]
    unreduced = {"reduction": "none"} if "reduction" in losses()[name].params else {}
    for power in precision.powers[::stride]:
        inputs, params = draw(name, precision, power, random)
        check(name, inputs, params | unreduced, precision, random, f"at 1e{power:.1f} ")


@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_the_extremes(name):
    sweep(name, "float32", seed=0, stride=5)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_every_magnitude(name, dtype):
    for seed in 1, 2:
        sweep(name, dtype, seed)


@pytest.mark.parametrize("name", PLAIN)
def test_the_oracle_takes_every_argument(name):
    declared = losses()[name]
    assert inspect.signature(ORACLES[name].formula).parameters.keys() == {*declared.inputs, *declared.params}


def optional_arguments(described):
    """Each optional argument as (name, None), or as (name, choice) for each of its choices but the default."""
    found = {(key, None) for key, it in described["inputs"].items() if not it["required"]}
    for key, schema in described["params"].items():
        found |= (
            {(key, choice) for choice in schema["enum"] if choice != schema.get("default")}
            if "enum" in schema
            else {(key, None)}
        )
    return found


def changes_the_answer(name, arguments, key):
    given = tensors(compute(name, *split(name, arguments), grad=True))
    try:
        left_out = tensors(compute(name, *split(name, {k: v for k, v in arguments.items() if k != key}), grad=True))
    except LossdError:
        return True
    return not all(np.array_equal(given.get(key), left_out.get(key)) for key in given)


@pytest.mark.parametrize("name", PLAIN)
def test_is_right_with_every_option(name):
    """Draws until each optional argument has changed an answer that the oracle then confirms."""
    random, precision = np.random.default_rng(zlib.crc32(name.encode())), PRECISIONS["float64"]._replace(gaps=[1])
    described = describe(losses()[name])
    unseen, reductions = optional_arguments(described), described["params"].get("reduction", {}).get("enum")
    for turn in range(300):
        if not unseen:
            break
        inputs, params = draw(name, precision, 0, random)
        params |= {"reduction": reductions[turn % len(reductions)]} if reductions else {}
        arguments = inputs | params
        drawn = {
            (key, choice) for key, choice in unseen if key in arguments and (choice is None or choice == params[key])
        }
        if seen := {(key, choice) for key, choice in drawn if changes_the_answer(name, arguments, key)}:
            check(name, inputs, params, precision, random)
            unseen -= seen
    assert not unseen, "no drawn call depends on these arguments"
