"""Accuracy, for the losses whose targets are class labels."""

import numpy as np

from lossd.engine.call import Call
from lossd.spec import Content, Kind, Option
from lossd_client.wire.dtypes import Array


def accuracy(call: Call, prediction: str) -> float | None:
    """The share of labels, ignored ones aside, that name the highest score. None if there are no labels."""
    scores, axes = call.inputs[prediction], call.layout.axes[prediction]
    if "C" not in axes or not scores.size:
        return None
    axis = axes.index("C")
    found = _labels(call, prediction, axis)
    if found is None or not found[1].any():
        return None
    labels, counted = found
    best = scores.argmax(axis, keepdims=True)
    # argmax picks NaN, which is no prediction at all.
    right = (best == labels) & ~np.isnan(np.take_along_axis(scores, best, axis))
    return float(right[counted].mean())


def _labels(call: Call, prediction: str, axis: int) -> tuple[Array, Array] | None:
    """The labels and whether each counts, in the prediction's shape but with a class axis of length 1."""
    shape, axes = call.inputs[prediction].shape, call.layout.axes[prediction]
    one_a_row = (*shape[:axis], 1, *shape[axis + 1 :])
    for name, target in call.inputs.items():
        role, own_axes = call.roles[name], call.layout.axes[name]
        if role.content is Content.CLASS_IDS and list(filter(None, own_axes)) == [
            each for each in axes if each and each != "C"
        ]:
            ids = target.reshape(one_a_row)
            return ids, np.asarray(ids != call.loss.option(Option.IGNORE_INDEX, call.params))
        dense = call.loss.inputs[name].role.dense or "cross_entropy" in (call.loss.like, call.loss.name)
        if dense and name != prediction and role.kind is not Kind.PREDICTION and own_axes == axes:
            return target.argmax(axis, keepdims=True), np.asarray(target.any(axis, keepdims=True))
    return None
