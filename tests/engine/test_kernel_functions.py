"""The kernels' own exponentials and logarithms: against mpmath, and against torch at the ends of the range."""

import mpmath
import numpy as np
import pytest
import torch

from lossd.spec import Prediction
from tests.engine.kernels import on_kernels, plugged_in

RANDOM = np.random.default_rng(0)
SIZES = np.concatenate([10 ** RANDOM.uniform(-300, 300, 40), 10 ** RANDOM.uniform(-3, 2.8, 150), RANDOM.random(100)])
ENDS = [0, 1, 1e-17, 707.9, 708.1, 709, 710.6, 740, 746.5, 1e9, 1e300, np.inf, np.nan]
FUNCTIONS = {
    "exp": (torch.exp, mpmath.exp),
    "expm1": (torch.expm1, mpmath.expm1),
    "exp2": (torch.exp2, lambda x: 2**x),
    "log": (torch.log, mpmath.log),
    "log1p": (torch.log1p, mpmath.log1p),
    "sigmoid": (torch.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
    "softplus": (lambda x: torch.nn.functional.softplus(x, threshold=40), lambda x: mpmath.log1p(mpmath.exp(x))),
    "tanh": (torch.tanh, mpmath.tanh),
    "tanh of a half": (lambda x: (x / 2).tanh(), lambda x: mpmath.tanh(x / 2)),
    "sinh": (torch.sinh, mpmath.sinh),
    "cosh": (torch.cosh, mpmath.cosh),
    "atanh": (torch.atanh, mpmath.atanh),
    "atan": (lambda x: x.nan_to_num(0, 1e301, -1e301).atan(), mpmath.atan),
    "a half-whole power": (lambda x: x.abs() ** -1.5, lambda x: abs(x) ** -1.5),
}
# A kernel declines to store what is not finite, so these stand in for NaN and the infinities.
STAND_INS = (-123.0, 456.0, -789.0)


def on_a_kernel(function, numbers):
    def formula(x: Prediction):
        return function(x).nan_to_num(*STAND_INS)

    with plugged_in(formula, "x: N") as compute, on_kernels() as blocks:
        found = compute({"x": numbers})["outputs"]["loss"]
    assert (blocks.computed, blocks.declined) == (1, 0)
    return found


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_three_roundings(name):
    function, exact = FUNCTIONS[name]
    numbers = np.concatenate([SIZES, -SIZES])
    numbers = numbers[
        function(torch.tensor(numbers)).isfinite().numpy() & (name.startswith("log") | (abs(numbers) < 700))
    ]
    with mpmath.workdps(40):
        want = [float(exact(mpmath.mpf(number))) for number in numbers]
    np.testing.assert_allclose(on_a_kernel(function, numbers), want, 3 * np.finfo(float).eps)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_torchs_at_the_ends(name):
    function, numbers = FUNCTIONS[name][0], np.concatenate([ENDS, np.negative(ENDS), np.ones(9)])
    want = function(torch.tensor(numbers)).nan_to_num(*STAND_INS)
    np.testing.assert_allclose(on_a_kernel(function, numbers), want, 1e-15, 1e-308 if name == "sigmoid" else 1e-323)
