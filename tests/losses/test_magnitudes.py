"""Every plain loss, in value and gradient, from 1e-30 to 1e30 against mpmath."""

import inspect
import zlib

import numpy as np
import pytest

from lossd import LossdError
from lossd.engine.catalogue import describe, losses
from tests.losses.calls import PLAIN, compute, main_output, split, tensors
from tests.losses.oracles import ORACLES
from tests.losses.precisions import PRECISIONS, assert_within_roundings, draw_call
from tests.losses.truth import truth


def check(name, inputs, params, precision, random, where=""):
    output = main_output(compute(name, inputs, params))
    assert output.dtype == params.get("dtype", precision.dtype)
    upstream = np.asarray(random.uniform(0.5, 2, output.shape), output.dtype).astype(precision.dtype)
    reply = compute(name, inputs, params, grad=True, grad_outputs={losses()[name].outputs[0]: upstream})
    value, grads = truth(name, inputs, params, upstream, reply["grads"])
    where = f"{where}with {params}"
    assert output.shape == value.shape
    for each in output, main_output(reply):
        assert_within_roundings(each, value, PRECISIONS[output.dtype.name], f"the value {where}")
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
        inputs, params = draw_call(name, precision, power, random)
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
        inputs, params = draw_call(name, precision, 0, random)
        params |= {"reduction": reductions[turn % len(reductions)]} if reductions else {}
        arguments = inputs | params
        drawn = {
            (key, choice) for key, choice in unseen if key in arguments and (choice is None or choice == params[key])
        }
        if seen := {(key, choice) for key, choice in drawn if changes_the_answer(name, arguments, key)}:
            check(name, inputs, params, precision, random)
            unseen -= seen
    assert not unseen, "no drawn call depends on these arguments"
