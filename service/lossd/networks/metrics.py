"""Accuracy, for the losses whose roles show that their targets are class labels."""

import math

import numpy as np

from lossd.engine.call import Call
from lossd.spec import Content, Kind, Option
from lossd_client.wire.dtypes import Array

# The value above which a number of each content stands for the positive class.
_PREDICTION_THRESHOLDS = {
    Content.BINARY_LOGITS: 0.0,
    Content.SCORES: 0.0,
    Content.PROBABILITIES: 0.5,
    Content.DISTRIBUTION: 0.5,
}
_LABEL_THRESHOLDS = {Content.CLASS_IDS: 0.5, Content.PROBABILITIES: 0.5, Content.SIGNS: 0.0}
_OVER_CLASSES = (Content.LOGITS, Content.DISTRIBUTION, Content.LOG_DISTRIBUTION)


def count_correct(call: Call) -> dict[str, int]:
    """`correct` and `counted`, or nothing if the loss has no labels. Ignored and masked labels do not count."""
    prediction = call.loss.prediction
    # Labels that the caller has shifted already take the place of those that the loss would shift.
    for name, role in sorted(call.roles.items(), key=lambda item: item[1].shifted):
        if role.kind is not Kind.PREDICTION and (
            found := _by_class(call, prediction, name) or _binary(call, prediction, name)
        ):
            right, counted = np.broadcast_arrays(*found)
            return {"correct": int(np.count_nonzero(right & counted)), "counted": int(np.count_nonzero(counted))}
    return {}


def _by_class(call: Call, prediction: str, target: str) -> tuple[Array, Array] | None:
    """Whether each label names the highest score, and whether it counts."""
    scores, labels, content = call.inputs[prediction], call.inputs[target], call.roles[target].content
    axis = call.layout.class_axes.get(prediction)
    if axis is None or not scores.shape[axis]:
        return None
    one_hot = content is Content.DISTRIBUTION or (
        content is Content.PROBABILITIES and call.roles[prediction].content in _OVER_CLASSES
    )
    if one_hot and labels.shape == scores.shape:
        counted, labels = labels.any(axis, keepdims=True), labels.argmax(axis, keepdims=True)
    elif content is Content.CLASS_IDS and (ids := _without_classes(call, target, prediction)) is not None:
        if call.roles[target].shifted:  # each position predicts the next one's label
            along = max(each for each in range(ids.ndim) if each != axis)
            ids, scores = np.delete(ids, slice(1), along), scores[(slice(None),) * along + (slice(-1),)]
        counted, labels = np.asarray(ids != call.loss.option(Option.IGNORE_INDEX, call.params)), ids
    else:
        return None
    if (mask := _mask(call, prediction)) is not None and mask.shape == scores.shape:
        scores, counted = np.where(mask, scores, -np.inf), counted & mask.any(axis, keepdims=True)
    best = scores.argmax(axis, keepdims=True)
    # argmax picks NaN, which is no prediction at all.
    return (best == labels) & ~np.isnan(np.take_along_axis(scores, best, axis)), np.asarray(counted)


def _binary(call: Call, prediction: str, target: str) -> tuple[Array, Array] | None:
    """Whether each element is on its label's side of the threshold, and whether it counts."""
    scores, labels = call.inputs[prediction], call.inputs[target]
    threshold = _PREDICTION_THRESHOLDS.get(call.roles[prediction].content)
    label_threshold = _LABEL_THRESHOLDS.get(call.roles[target].content)
    ranks_pairs = sum(role.kind is Kind.PREDICTION for role in call.roles.values()) > 1
    if threshold is None or label_threshold is None or ranks_pairs or labels.squeeze().shape != scores.squeeze().shape:
        return None
    labels = labels.reshape(scores.shape)
    right = ((scores > threshold) == (labels > label_threshold)) & ~np.isnan(scores) & ~np.isnan(labels)
    mask = _mask(call, prediction)
    return right, np.asarray(True) if mask is None else mask


def _without_classes(call: Call, name: str, prediction: str) -> Array | None:
    """An input that has the prediction's other axes, in its shape but with a class axis of length 1."""
    axis, axes = call.layout.class_axes.get(prediction), call.layout.axes
    if axis is None:
        return None
    shape, others = call.inputs[prediction].shape, axes[prediction][:axis] + axes[prediction][axis + 1 :]
    array, wanted = call.inputs[name], (*shape[:axis], 1, *shape[axis + 1 :])
    alike = list(filter(None, axes[name])) == list(filter(None, others)) and array.size == math.prod(wanted)
    return array.reshape(wanted) if alike else None


def _mask(call: Call, prediction: str) -> Array | None:
    """The elements of the prediction that the loss reads, if it has a mask."""
    name = next((name for name, role in call.roles.items() if role.content is Content.MASK), None)
    if name is None:
        return None
    mask, shape = call.inputs[name], call.inputs[prediction].shape
    if (by_label := _without_classes(call, name, prediction)) is not None:
        mask = by_label
    elif call.layout.row_axes.get(name) == call.layout.row_axes.get(prediction) == 0:
        mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    try:
        return np.broadcast_to(mask != 0, shape)
    except ValueError:  # it masks something else, such as pairs of rows
        return None
