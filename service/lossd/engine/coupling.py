"""Finding out whether the rows of a plug-in's loss interact, where it does not say so itself.

A large call is split into blocks of rows, and a data set into batches. Either would silently change such a loss.
"""

from collections.abc import Callable
from dataclasses import replace
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from lossd.engine.call import Call, bind
from lossd.engine.evaluation import Evaluation, evaluate
from lossd.limits import Limits
from lossd.spec import Domain, Params
from lossd.spec.declaration import Loss
from lossd_client.errors import LossdError
from lossd_client.wire.dtypes import Array

_TRIAL_ELEMENTS = 1 << 14  # so that a loss over the k hardest rows has more than k to choose from


def by_trial(example: Call) -> Callable[[Params], str | None]:
    """A value for the loss's `coupled`, which tries each new set of options on the example's rows."""
    uncoupled = replace(example.loss, coupled=None)
    parts = _two_batches(example)
    by_default = _rows_interact(uncoupled, parts, example.params)

    @cached(LRUCache(256), key=repr, lock=Lock())
    def coupled(params: Params) -> str | None:
        try:
            interact = _rows_interact(uncoupled, parts, params)
        except (LossdError, RuntimeError, IndexError, ValueError):  # these options need other shapes than the example's
            interact = by_default
        return "its rows interact" if interact else None

    return coupled


def _two_batches(example: Call) -> list[dict[str, Array]]:
    """The example, many copies of it with other predictions, and both together."""
    inputs, axes, prediction = example.inputs, example.layout.row_axes, example.loss.prediction
    copies = max(_TRIAL_ELEMENTS // max(example.layout.elements, 1), 1)
    others = inputs | {name: np.concatenate([inputs[name]] * copies, axis) for name, axis in axes.items()}
    if prediction in axes:
        others[prediction] = _rescaled(others[prediction], axes[prediction], example.roles[prediction].domain)
    both = inputs | {name: np.concatenate([inputs[name], others[name]], axis) for name, axis in axes.items()}
    return [inputs, others, both]


def _rescaled(prediction: Array, row_axis: int, domain: Domain | None) -> Array:
    """Each row times a factor of its own, on whichever side of 1 is legal."""
    shape = [size if axis == row_axis else 1 for axis, size in enumerate(prediction.shape)]
    factors = np.random.default_rng(0).uniform(0.2, 0.8, shape)
    scaled = (prediction * factors, prediction / factors)
    return next((each for each in scaled if not (domain and domain.outside(each).any())), prediction)


def _rows_interact(loss: Loss, batches: list[dict[str, Array]], params: Params) -> bool:
    calls = [bind(loss, {"inputs": each, "params": dict(params)}, Limits.model_construct(), "cpu") for each in batches]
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


def _totals(result: Evaluation) -> Array:
    return np.array([result.total, result.weight])


def _close(apart: Array, together: Array) -> bool:
    return apart.shape == together.shape and np.allclose(apart, together, 1e-9, 1e-12, equal_nan=True)
