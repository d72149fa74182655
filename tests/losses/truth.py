"""Values and derivatives of the textbook formulas, in arithmetic with digits to spare."""

import inspect

import numpy as np
from mpmath import mp

from tests.losses.oracles import ORACLES, stop_gradient

DIGITS, STEP = 250, "1e-110"

_exact = np.frompyfunc(mp.mpf, 1, 1)
_rounded = np.frompyfunc(lambda number: float(number) if abs(number) > 1e-300 else 0.0, 1, 1)


def truth(name, inputs, params, upstream, differentiated):
    """The value, and each gradient's least and greatest one-sided slope, which differ only at a kink."""
    formula, upstream = ORACLES[name].formula, np.asarray(upstream, float)
    with mp.workdps(DIGITS):
        arguments = _arguments(formula, inputs, params)
        value, grads = stop_gradient.record(formula, arguments), {}
        for key in differentiated:
            slopes = np.empty((2, *inputs[key].shape))
            for side, *index in np.ndindex(slopes.shape):
                moved, step = arguments[key].copy(), mp.mpf(STEP) * (2 * side - 1)
                moved[*index] += step
                change = stop_gradient.replay(formula, arguments | {key: moved}) - value
                slopes[side, *index] = _rounded(np.sum(upstream * change) / step)
            grads[key] = np.sort(slopes, 0)
        return np.asarray(_rounded(value), float), grads


def _arguments(formula, inputs, params):
    """Every float as an mpmath number, the formula's defaults included."""
    bound = inspect.signature(formula).bind(**inputs, **params)
    bound.apply_defaults()
    arguments = {key: mp.mpf(it) if type(it) is float else it for key, it in bound.arguments.items()}
    floats = {key: it for key, it in inputs.items() if it.dtype.kind not in "iub"}
    return arguments | {key: np.asarray(_exact(it.astype(float))) for key, it in floats.items()}
