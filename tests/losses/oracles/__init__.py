"""Every plain loss as its textbook writes it, on object arrays of mpmath numbers. None shares code with lossd.

Each module here holds one family and is found by itself. An oracle is named after its loss, takes all of the loss's
arguments, and is decorated with a function that draws a call from a `Draw`. The tests choose `reduction`; the draw
must now and then give each other optional argument a value that changes the answer.

Write `array * number`, not `number * array`, which mpmath is slow to hand over to numpy.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpmath import mp


class Oracle(NamedTuple):
    formula: Callable
    draw: Callable
    # The gradient adds terms of both signs. float64 has no wider type to add them in, so there each element is held
    # to the largest of its row.
    cancels: bool
    # Elements interact other than through one softmax over a row, so lossd may refuse its second derivatives.
    interacts: bool


ORACLES: dict[str, Oracle] = {}


def oracle(draw, *, cancels=False, interacts=False):
    def register(formula):
        ORACLES[formula.__name__] = Oracle(formula, draw, cancels, interacts)
        return formula

    return register


class _StopGradient:
    """`stop_gradient(x)` keeps the value that x had before an input was moved to measure a slope."""

    def __call__(self, value):
        if self._replayed is not None:
            return next(self._replayed)
        self._recorded.append(value)
        return value

    def record(self, formula, arguments):
        self._recorded, self._replayed = [], None
        return formula(**arguments)

    def replay(self, formula, arguments):
        self._replayed = iter(self._recorded)
        return formula(**arguments)


stop_gradient = _StopGradient()
exp, log, sqrt, cosh = (np.frompyfunc(function, 1, 1) for function in (mp.exp, mp.log, mp.sqrt, mp.cosh))
xlogy = np.frompyfunc(lambda x, y: x * mp.log(y) if x else 0, 2, 1)


def softplus(x):
    return log(1 + exp(x))


def sigmoid(x):
    return 1 / (1 + exp(-x))


def normalize(x):
    return x / sqrt((x * x).sum(-1, keepdims=True))


def one_hot(ids, classes):
    return (ids[..., None] == np.arange(classes)).astype(int)


def reduce(values, reduction, weights=1):
    """A mean divides by the sum of the weights, which are broadcast to the values."""
    if reduction == "none":
        return values
    total = np.sum(values) * mp.one
    return {"sum": total, "mean": total / np.sum(np.ones(np.shape(values), object) * weights)}[reduction]


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
