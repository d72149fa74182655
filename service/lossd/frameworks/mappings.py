"""Argument mappings, and parts of them, that several frameworks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lossd.frameworks.declaration import ArgumentMapping, Arguments, Derived, Precondition
from lossd_client.errors import InvalidError


def is_dense(call: Arguments) -> bool:
    return bool(call.target.is_floating_point())


DENSE = Precondition("targets that are probabilities", is_dense)
SPARSE = Precondition("targets that are class ids", lambda call: not is_dense(call))


def classes_last(source: str, name: str, convert: Callable[[Tensor], Tensor] | None = None, how: str = "") -> Derived:
    """Plain losses have their classes on axis 1. `convert` gives probabilities, and a logarithm undoes it."""

    def to_framework(call: Arguments) -> Tensor:
        return _move(convert(vars(call)[source]) if convert else vars(call)[source], 1, -1)

    def to_plain(call: Arguments) -> Tensor:
        return _move(vars(call)[name].log() if convert else vars(call)[name], vars(call).get("axis", -1), 1)

    return Derived(source, f"{how}classes last", to_framework, to_plain)


def class_target(name: str, scores: str) -> Derived:
    """Probabilities move as the scores do. Class ids may come with a class axis of size 1, which plain ones lack."""
    dense = classes_last("target", name)

    def to_plain(call: Arguments) -> Tensor:
        target: Tensor = vars(call)[name]
        if target.is_floating_point():
            return _move(target, call.axis, 1)
        return target.squeeze(call.axis) if target.ndim == vars(call)[scores].ndim else target

    return dense._replace(to_plain=to_plain)


def _move(values: Tensor, origin: object, destination: int) -> Tensor:
    if not values.is_floating_point() or values.ndim < 2:
        return values
    if not isinstance(origin, int):
        raise InvalidError("plain losses have a single class axis")
    return values if origin % values.ndim == destination % values.ndim else values.movedim(origin, destination)


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(min(logits.ndim - 1, 1))


def exponentiated(source: str, name: str) -> Derived:
    return Derived(source, "exponentiated", lambda call: vars(call)[source].exp(), lambda call: vars(call)[name].log())


def kl_target(name: str) -> Derived:
    """For a framework that has no `log_target`."""
    return Derived(
        "target",
        "exponentiated",
        lambda call: call.target.exp() if call.log_target else call.target,
        lambda call: vars(call)[name],
    )


def softmax_axis(name: str, default: Callable[[Arguments], int] = lambda _: -1) -> Derived:
    def to_plain(call: Arguments) -> object:
        return default(call) if vars(call)[name] is None else vars(call)[name]

    return Derived("dim", "", lambda call: -1 if call.dim is None else call.dim, to_plain)


def hinge_mapping(scores: str, signs: str, **sources: Any) -> ArgumentMapping:
    """A hinge loss is margin_ranking_loss against 0, with a margin of 1."""

    def gap(call: Arguments) -> Tensor:
        difference: Tensor = call.input1 - call.input2
        return difference

    return ArgumentMapping(
        "margin_ranking_loss",
        precondition=Precondition("a margin of 1", lambda call: call.margin == 1),
        adds=lambda call: {"input2": torch.zeros_like(vars(call)[scores]), "margin": 1.0},
        accounts_for=["input2", "margin"],
        **{scores: Derived("input1", "minus input2", gap, lambda call: vars(call)[scores]), signs: "target", **sources},
    )


def cosine_mapping(prediction: str, truth: str, **sources: Any) -> ArgumentMapping:
    """A cosine loss is cosine_embedding_loss with every target 1."""

    def along_last(source: str, name: str) -> Derived:
        return Derived(source, "", lambda call: vars(call)[source], lambda call: _move(vars(call)[name], call.axis, -1))

    return ArgumentMapping(
        "cosine_embedding_loss",
        precondition=Precondition("targets that are all 1", lambda call: (call.target == 1).all()),
        adds=lambda call: {"target": torch.ones_like(_move(vars(call)[prediction], call.axis, -1).sum(-1))},
        accounts_for=["target", "margin", "axis"],
        **{prediction: along_last("input1", prediction), truth: along_last("input2", truth), **sources},
    )
