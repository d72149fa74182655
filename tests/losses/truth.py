"""Values and derivatives of the textbook formulas, in arithmetic with digits to spare."""

import inspect
from math import comb

import numpy as np
from mpmath import mp

from tests.losses.oracles import ORACLES, stop_gradient

DIGITS, STEP = 250, "1e-110"
DIGITS_FOR_EACH_FURTHER_ORDER = 150

_exact = np.frompyfunc(mp.mpf, 1, 1)
_rounded = np.frompyfunc(lambda number: float(number) if abs(number) > 1e-300 else 0.0, 1, 1)


def truth(name, inputs, params, upstream, differentiated, order=1):
    """The value, and by each element the lesser and the greater one-sided derivative, which differ only at a kink."""
    formula, upstream = ORACLES[name].formula, np.asarray(upstream, float)
    with mp.workdps(DIGITS + (order - 1) * DIGITS_FOR_EACH_FURTHER_ORDER):
        arguments = _arguments(formula, inputs, params)
        value = stop_gradient.record(formula, arguments)

        def change(key, index, step):
            moved = arguments[key].copy()
            moved[*index] += step
            return np.sum(upstream * (stop_gradient.replay(formula, arguments | {key: moved}) - value))

        derivatives = {key: np.empty((2, *inputs[key].shape)) for key in differentiated}
        for key, sides in derivatives.items():
            for side, *index in np.ndindex(sides.shape):
                step = mp.mpf(STEP) * (2 * side - 1)
                terms = (
                    (-1) ** (order - k) * comb(order, k) * change(key, index, k * step) for k in range(1, order + 1)
                )
                sides[side, *index] = _rounded(sum(terms) / step**order)
            sides.sort(0)
        return np.asarray(_rounded(value), float), derivatives


def _arguments(formula, inputs, params):
    """Every float as an mpmath number, the formula's defaults included."""
    bound = inspect.signature(formula).bind(**inputs, **params)
    bound.apply_defaults()
    arguments = {key: mp.mpf(it) if type(it) is float else it for key, it in bound.arguments.items()}
    floats = {key: it for key, it in inputs.items() if it.dtype.kind not in "iub"}
    return arguments | {key: np.asarray(_exact(it.astype(float))) for key, it in floats.items()}
