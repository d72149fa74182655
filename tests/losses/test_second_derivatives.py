"""The diagonal of every plain loss's Hessian, from 1e-30 to 1e30 against mpmath."""

import zlib

import numpy as np
import pytest

from lossd import LossdError
from lossd.engine.catalogue import losses
from tests.losses.calls import PLAIN, compute, main_output
from tests.losses.oracles import ORACLES
from tests.losses.precisions import PRECISIONS, assert_within_roundings, draw_call
from tests.losses.truth import truth


def hessians(name, inputs, params, upstream, differentiable):
    """By each input for which lossd gives them. Only a loss whose elements interact may refuse."""
    found = {}
    for key in differentiable:
        try:
            reply = compute(name, inputs, params, hessian=[key], grad_outputs={losses()[name].outputs[0]: upstream})
        except LossdError as error:
            if not (ORACLES[name].interacts and error.field == "hessian"):
                raise
        else:
            found |= reply["hessians"]
            assert found[key].shape == inputs[key].shape
    return found


def sweep(name, dtype, seed, stride=1):
    random, precision = np.random.default_rng([zlib.crc32(f"{name} {dtype}".encode()), seed]), PRECISIONS[dtype]
    reductions = ["none", "none", "mean", "sum"] if "reduction" in losses()[name].params else []
    for power in precision.powers[::stride]:
        inputs, params = draw_call(name, precision, power, random)
        params |= {"reduction": str(random.choice(reductions))} if reductions else {}
        reply = compute(name, inputs, params, grad=True)
        output = main_output(reply)
        upstream = np.asarray(random.uniform(0.5, 2, output.shape), output.dtype).astype(precision.dtype)
        found = hessians(name, inputs, params, upstream, reply["grads"])
        of_row = precision.dtype is np.float64 and ORACLES[name].cancels
        for key, (least, most) in truth(name, inputs, params, upstream, found, order=2)[1].items():
            what = f"the second derivative by {key} at 1e{power:.1f} with {params}"
            want = found[key].astype(float).clip(least, most)
            assert_within_roundings(found[key], want, precision, what, of_row=of_row)


@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_the_extremes_or_refused(name):
    sweep(name, "float32", seed=0, stride=5)


@pytest.mark.extended
@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("name", PLAIN)
def test_is_right_at_every_magnitude_or_refused(name, dtype):
    sweep(name, dtype, seed=1, stride=1 if dtype in ("float64", "float32") else 3)
