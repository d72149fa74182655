"""The only calls that lossd may refuse though the framework answers, or answer though the framework refuses."""

from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import NamedTuple


class Departure(NamedTuple):
    names: str  # a pattern, as for fnmatch
    reason: str
    applies: Callable[[SimpleNamespace], bool]  # to the call's inputs and parameters


def _enlarges(array, beside):
    pairs = zip(reversed(array.shape), reversed(beside.shape), strict=False)
    return array.ndim > beside.ndim or any(size > other for size, other in pairs)


REFUSED = [
    Departure(
        "keras.*",
        "a y_true of one element, with an axis fewer than y_pred",
        lambda c: c.y_true.size == 1 and c.y_true.ndim < c.y_pred.ndim,
    ),
    Departure(
        "keras.Huber",
        "a weight that would be paired with every sample",
        lambda c: c.sample_weight.ndim > c.y_true.ndim,
    ),
    Departure("optax.softmax_cross_entropy", "labels that enlarge the result", lambda c: _enlarges(c.labels, c.logits)),
    Departure(
        "optax.softmax_cross_entropy_*", "a mask that enlarges the result", lambda c: c.where.ndim > c.logits.ndim
    ),
    Departure("optax.triplet_margin_loss", "an embedding without axes", lambda c: not c.negatives.ndim),
    Departure(
        "paddle.cross_entropy",
        "smoothing along another axis than the last, where Paddle uses the wrong one",
        lambda c: c.label_smoothing and c.axis not in (-1, c.input.ndim - 1),
    ),
    Departure(
        "torch.multilabel_soft_margin_loss", "a target that enlarges the result", lambda c: _enlarges(c.target, c.input)
    ),
    Departure(
        "torch.multilabel_soft_margin_loss", "a weight that enlarges the result", lambda c: _enlarges(c.weight, c.input)
    ),
]

ANSWERED = [
    Departure("keras.SparseCategoricalCrossentropy", "one unbatched class", lambda c: c.y_pred.shape == (1,)),
    Departure("megengine.cross_entropy", "an unbatched call", lambda c: c.pred.ndim == 1),
    Departure(
        "optax.softmax_cross_entropy_*", "one label for all the rows", lambda c: c.labels.ndim < c.logits.ndim - 1
    ),
    Departure(
        "paddle.cross_entropy",
        "smoothed ids of a single class, which have the shape of soft labels",
        lambda c: c.label_smoothing and c.label.shape == c.input.shape and not c.soft_label,
    ),
    Departure(
        "paddle.sigmoid_focal_loss", "a normalizer beside one logit", lambda c: c.logit.shape == c.normalizer.shape
    ),
    Departure(
        "torch.gaussian_nll_loss", "var as a tensor without axes, where torch wants a float", lambda c: not c.var.ndim
    ),
    Departure(
        "torch.linear_cross_entropy",
        "ignore_index beside probabilities, which it does not affect",
        lambda c: c.target.dtype.kind == "f" and c.ignore_index < 0,
    ),
    *(
        Departure(
            name,
            "an unbatched input whose target has an axis, on which torch can fail",
            lambda c: c.input.ndim == 1 and c.target.shape == (1,),
        )
        for name in ("torch.cross_entropy", "torch.nll_loss")
    ),
]


def listed(departures, name, arguments):
    """The departures that cover this call. One that reads an argument which the call leaves out does not."""
    found = []
    for departure in departures:
        with suppress(AttributeError):
            if fnmatchcase(name, departure.names) and departure.applies(SimpleNamespace(**arguments)):
                found.append(departure)
    return found
