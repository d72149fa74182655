"""Values and slopes of the textbook formulas, in arithmetic with digits to spare."""

import numpy as np
from mpmath import mp

from tests.losses import formulas

DIGITS, STEP = 250, "1e-110"

_exact = np.frompyfunc(mp.mpf, 1, 1)
_rounded = np.frompyfunc(lambda number: float(number) if abs(number) > 1e-300 else 0.0, 1, 1)


def truth(name, inputs, params, upstream, differentiated):
    """The unreduced value, and each gradient's least and greatest one-sided slope, which differ only at a kink."""
    formula, upstream = getattr(formulas, name), np.asarray(upstream, float)
    with mp.workdps(DIGITS):
        arguments = {key: _exact(it.astype(float)) if it.dtype != int else it for key, it in inputs.items()}
        arguments |= {key: mp.mpf(it) if type(it) is float else it for key, it in params.items()}
        value, grads = formula(**arguments), {}
        for key in differentiated:
            slopes = np.empty((2, *inputs[key].shape))
            for side, *index in np.ndindex(slopes.shape):
                moved, step = arguments[key].copy(), mp.mpf(STEP) * (2 * side - 1)
                moved[*index] += step
                slopes[side, *index] = _rounded(np.sum((formula(**arguments | {key: moved}) - value) * upstream) / step)
            grads[key] = np.sort(slopes, 0)
        return np.asarray(_rounded(value), float), grads
