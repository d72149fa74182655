"""Finding out whether the rows of a plug-in's loss interact, where it does not say so itself.

A large call is split into blocks of rows, and a data set into batches. Either would silently change such a loss.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from lossd.engine.call import Call, bind
from lossd.engine.evaluation import Evaluation, evaluate
from lossd.limits import Limits
from lossd.spec import Domain, Params
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError
from lossd_client.wire.dtypes import FLOATS, Array

_TRIAL_ELEMENTS = 1 << 14  # so that a loss over the k hardest rows has more than k to choose from
_REFUSALS = (LossdError, RuntimeError, IndexError, ValueError)


def by_trial(example: Call) -> Callable[[Params], str | None]:
    """A value for the loss's `coupled`, which tries each new set of options on the example's rows."""
    uncoupled = replace(example.loss, coupled=None)
    # Few rows first, since a loss over every pair of many takes seconds.
    first = _two_batches(example, example.loss.prediction, _TRIAL_ELEMENTS // 64)
    further = [_two_batches(example, name) for name in example.layout.row_axes]
    further += [_two_batches(call, name) for name, call in _with_optional_inputs(example, uncoupled)]

    def interact(batches: list[dict[str, Array]], params: Params, *, if_refused: bool) -> bool:
        try:
            return _rows_interact(uncoupled, batches, params)
        except _REFUSALS:  # these options need other shapes than the example's, or the loss other values
            return if_refused

    def interact_further(params: Params) -> bool:
        return any(interact(each, params, if_refused=False) for each in further)

    by_default = _rows_interact(uncoupled, first, example.params) or interact_further(example.params)

    @cached(LRUCache(256), key=repr, lock=Lock())
    def coupled(params: Params) -> str | None:
        found = interact(first, params, if_refused=by_default) or interact_further(params)
        return "its rows interact" if found else None

    return coupled


def _with_optional_inputs(example: Call, loss: Loss) -> Iterator[tuple[str, Call]]:
    """The example with ones for an input that it lacks, in each shape with rows that is taken."""
    given = (example.inputs[name].shape for name in example.layout.row_axes)
    shapes = dict.fromkeys(shape[:rank] for shape in given for rank in range(1, len(shape) + 1))
    for name, shape in product([name for name in loss.inputs if name not in example.inputs], shapes):
        with suppress(*_REFUSALS):
            call = _bound(loss, example.inputs | {name: np.ones(shape)}, example.params)
            if name in call.layout.row_axes:
                yield name, call


def _two_batches(example: Call, varied: str, elements: int = _TRIAL_ELEMENTS) -> list[dict[str, Array]]:
    """The example, many copies of its rows with other values of one input, and both together."""
    inputs, axes, rows = example.inputs, example.layout.row_axes, example.layout.rows
    count = rows * max(elements // max(example.layout.elements, 1), 1)
    # The first rows are copied most, so that the labels come in other shares than the example's.
    chosen = (rows * np.linspace(0, 1, count, endpoint=False) ** 3).astype(int)
    others = inputs | {name: inputs[name].take(chosen, axis) for name, axis in axes.items()}
    if varied in axes and others[varied].dtype in FLOATS:
        others[varied] = _rescaled(others[varied], axes[varied], example.roles[varied].domain)
    elif varied in axes and others[varied].dtype == bool:
        others[varied] = others[varied] & (np.random.default_rng(0).random(others[varied].shape) < 0.8)
    both = inputs | {name: np.concatenate([inputs[name], others[name]], axis) for name, axis in axes.items()}
    return [inputs, others, both]


def _rescaled(values: Array, row_axis: int, domain: Domain | None) -> Array:
    """Each row times a factor of its own, on whichever side of 1 is legal."""
    shape = [size if axis == row_axis else 1 for axis, size in enumerate(values.shape)]
    factors = np.random.default_rng(0).uniform(0.2, 0.8, shape)
    scaled = (values * factors, values / factors)
    return next((each for each in scaled if not (domain and domain.outside(each).any())), values)


def _rows_interact(loss: Loss, batches: list[dict[str, Array]], params: Params) -> bool:
    calls = [_bound(loss, each, params) for each in batches]
    *apart, whole = (evaluate(replace(call, block_rows=None)) for call in calls)
    main = loss.outputs[0]
    if not whole.outputs[main].ndim:
        return not _close(np.add(*map(_totals, apart)), _totals(whole))
    if len(whole.outputs[main]) != calls[-1].layout.rows:
        return True
    try:
        return not _close(np.concatenate([each.outputs[main] for each in apart]), whole.outputs[main])
    except ValueError:  # another axis grows with the rows too
        return True


def _bound(loss: Loss, inputs: dict[str, Array], params: Params) -> Call:
    return bind(loss, {"inputs": inputs, "params": dict(params)}, Limits.model_construct(), "cpu")


def _totals(result: Evaluation) -> Array:
    return np.array([result.total, result.weight])


def _close(apart: Array, together: Array) -> bool:
    return apart.shape == together.shape and np.allclose(apart, together, 1e-9, 1e-12, equal_nan=True)
