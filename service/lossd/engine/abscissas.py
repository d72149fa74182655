"""What a loss is plotted against, and where its other inputs are held. Both follow from the contents of its roles."""

from functools import cache
from typing import NamedTuple

from lossd.spec import Content, Layout, Params
from lossd.spec.declaration import Loss
from lossd.validation import read_tensors
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import values


class Abscissa(NamedTuple):
    label: str
    meaning: str
    start: float
    stop: float


_ERROR = Abscissa("error", "The error is the prediction minus the target.", -4, 4)
_LOGIT = Abscissa("logit", "The logit is the true class's score, with one other class at 0.", -6, 6)
_LOG = Abscissa("log of the prediction", "The prediction is positive, so its logarithm is varied.", -3, 3)
_LOG_RATIO = Abscissa("log-ratio", "The first log-probability is varied, relative to the second.", -2, 2)
_SHIFT = Abscissa("shift", "One unit square is moved sideways from the other.", -3, 3)
_PREDICTION = Abscissa("prediction", "The prediction itself is varied.", -4, 4)

_ABSCISSAS = {
    Content.REAL: _ERROR,
    Content.POSITIVE: _LOG,
    Content.LOG_LIKELIHOODS: _LOG_RATIO,
    Content.BOXES: _SHIFT,
    **dict.fromkeys((Content.SCORES, Content.LOGITS, Content.BINARY_LOGITS, Content.PROBABILITIES), _LOGIT),
    **dict.fromkeys((Content.DISTRIBUTION, Content.LOG_DISTRIBUTION), _LOGIT),
}
# The number at which each other input is held, unless the request gives one.
_HELD = {
    **dict.fromkeys((Content.REAL, Content.SCORES, Content.LOGITS, Content.BINARY_LOGITS, Content.BOXES), 0.0),
    **dict.fromkeys((Content.POSITIVE, Content.SIGNS, Content.PROBABILITIES, Content.DISTRIBUTION), 1.0),
    **dict.fromkeys((Content.LOG_DISTRIBUTION, Content.WEIGHTS, Content.MASK), 1.0),
    **dict.fromkeys((Content.CLASS_IDS, Content.CLASS_ID_LISTS), 0.0),
    Content.LOG_LIKELIHOODS: -10.0,
}
_FIXED = {Content.CLASS_IDS, Content.CLASS_ID_LISTS, Content.MASK, Content.BOXES}  # no other number says more


def describe_curve(loss: Loss) -> Document | None:
    if not (abscissa := abscissa_of(loss)):
        return None
    others = {name: content for name, content in contents_of(loss, _params(loss)).items() if name != loss.prediction}
    return abscissa._asdict() | {"held": {name: held_at(loss, name) for name in others if others[name] not in _FIXED}}


@cache
def abscissa_of(loss: Loss) -> Abscissa | None:
    params = _params(loss)
    others = contents_of(loss, params)
    role = loss.inputs[loss.prediction].role
    content = others.pop(loss.prediction)
    by_rows = loss.prediction in example_layout(loss).row_axes and not loss.coupling(params)
    shifted = any(loss.inputs[name].role.shifted for name in others)
    if loss.outputs[0] != "loss" or not by_rows or shifted or not _HELD.keys() >= set(others.values()):
        return None
    if Content.POSITIVE in (role.content, *(case.role.content for case in role.when)):
        return _LOG
    if content is Content.REAL and others and Content.REAL not in others.values():
        return _PREDICTION
    return _ABSCISSAS.get(content)


def _params(loss: Loss) -> Params:
    return {name: param.default for name, param in loss.params.items()} | loss.example_params


@cache
def example_layout(loss: Loss) -> Layout:
    tensors = read_tensors({"inputs": loss.example_inputs})["inputs"]
    return loss.layout(_params(loss), {name: values(each).shape for name, each in tensors.items() if each is not None})


def contents_of(loss: Loss, params: Params) -> dict[str, Content]:
    """Of the example's inputs, without weights that may be left out."""
    roles = loss.roles(params, example_layout(loss))
    needed = (name for name, role in roles.items() if loss.inputs[name].required or role.content is not Content.WEIGHTS)
    return {name: roles[name].content for name in needed}


def held_at(loss: Loss, name: str) -> float:
    """A real input beside a prediction of another kind is a factor, such as an advantage, so 0 would hide the curve."""
    content, predicted = (contents_of(loss, _params(loss))[each] for each in (name, loss.prediction))
    return 1.0 if content is Content.REAL and predicted is not Content.REAL else _HELD[content]
