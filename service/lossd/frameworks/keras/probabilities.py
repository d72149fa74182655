"""How Keras's cross-entropies rescale, clip and smooth probabilities, and the quirks that follow."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from lossd.frameworks import examples
from lossd.frameworks.declaration import Arguments, Quirk
from lossd.frameworks.keras.base import EPSILON, clipped
from lossd_client.errors import InvalidError

Alpha = Annotated[float | list[float], Field(description="One weight, or one for each class.")]
DENSE_EXAMPLE = (examples.SOFT_TARGETS, examples.PROBABILITIES)


def is_extreme(probabilities: Tensor) -> bool:
    return bool(((probabilities <= EPSILON) | (probabilities >= 1 - EPSILON)).any())


def _takes_probabilities(call: Arguments) -> bool:
    return not call.from_logits


ARGUMENT_ORDER = "The truth comes first, and y_pred holds probabilities unless from_logits=true."
CLIPPED = Quirk(
    "Probabilities are clipped to [1e-7, 1 - 1e-7], so a loss is at most 16.118 and has no gradient there.",
    lambda call: _takes_probabilities(call) and is_extreme(call.y_pred),
)
RESCALED = Quirk(
    "Probabilities are first rescaled to sum to 1.",
    lambda call: _takes_probabilities(call) and ((call.y_pred.sum(call.axis) - 1).abs() > 1e-6).any(),
)
RESCALED_GRADIENT = Quirk(
    "The gradient by probabilities passes through their rescaling.", _takes_probabilities, gradient_only=True
)
INFINITE_LOGIT = Quirk(
    "A logit of -Infinity gives NaN, also where its class is not the true one.", lambda call: call.y_pred.isinf().any()
)
SATURATES = Quirk(
    "Logits too are turned into probabilities and clipped to [1e-7, 1 - 1e-7], so the loss saturates.",
    lambda call: (call.y_pred.abs() > 8).any() if call.from_logits else is_extreme(call.y_pred),
)


def class_probabilities(y_pred: Tensor, from_logits: bool, axis: int) -> Tensor:
    y_pred = y_pred.softmax(axis) if from_logits else y_pred
    return clipped(y_pred / y_pred.sum(axis, keepdim=True))


def class_log_probabilities(y_pred: Tensor, from_logits: bool, axis: int) -> Tensor:
    return y_pred.log_softmax(axis) if from_logits else class_probabilities(y_pred, False, axis).log()


def smoothed(y_true: Tensor, smoothing: float, classes: int) -> Tensor:
    return y_true * (1 - smoothing) + smoothing / max(classes, 1) if smoothing else y_true


def check_alpha(alpha: float | list[float], classes: int) -> None:
    if isinstance(alpha, list) and len(alpha) != classes:
        raise InvalidError(f"alpha has {len(alpha)} weights, but there are {classes} classes", "params.alpha", "param")
