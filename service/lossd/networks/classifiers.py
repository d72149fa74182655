"""Between a model that lists its classes, as those from scikit-learn and LightGBM do, and a loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lossd.engine.call import Call
from lossd.spec import Content, InputWarning
from lossd_client.errors import clip
from lossd_client.wire.dtypes import FLOATS, Array

_SUM_ERROR = 1e-4  # of adding up some thousand trees' votes in float32


def clipped_probabilities(scores: Array) -> Array:
    """Rounding puts a unanimous forest's probabilities just outside 0 to 1, where a loss would refuse them."""
    are_probabilities = scores.dtype in FLOATS and (np.abs(scores - 0.5) <= 0.5 + _SUM_ERROR).all()
    return scores.clip(0, 1) if are_probabilities else scores


def positions_are_due(classes: Sequence[Any]) -> str:
    return f"give each label as its position, from 0, among the model's classes {clip(list(classes[:20]))}"


def labels_for_positions(call: Call, classes: Sequence[Any]) -> list[InputWarning]:
    """Warn of targets that are valid as positions, but are all labels too, and as such name other classes."""
    for name, role in call.roles.items():
        if classes and role.content is Content.CLASS_IDS:
            given = np.unique(call.inputs[name]).tolist()
            if set(given) <= set(classes) and any(classes.index(label) != label for label in given):
                message = f"{name} is read as positions, but looks like labels; {positions_are_due(classes)}"
                return [InputWarning("class_labels", message)]
    return []
