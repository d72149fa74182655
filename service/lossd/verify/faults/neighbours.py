"""The right result of another loss that takes the same inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lossd.devices import to_numpy
from lossd.engine.catalogue import losses
from lossd.spec import Content, Kind, Option, Params, Role, Terms
from lossd.spec.declaration import Loss
from lossd.verify.faults.parts import Transform, conversion
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant
from lossd_client.errors import LimitError

_MOST_WORK = 4  # times that of the call itself
_Sources = dict[str, tuple[str, Transform]]  # by the neighbour's input: the call's own, and what is done to it


@fault(
    "other-loss",
    scope=Scope.GENERAL,
    rarity=1,
    fix="Check which definition you implemented; if it is the one you want, verify against that name.",
)
def other_loss(reference: Reference) -> Iterator[Variant]:
    """This is the right result of another loss."""
    for loss in losses().values():
        if loss.plain and loss is not reference.loss and loss.outputs[0] == reference.main:
            for sources in _sources(reference, loss):
                yield from _variants(reference, loss, sources)


def _variants(reference: Reference, loss: Loss, sources: _Sources) -> Iterator[Variant]:
    arrays = {name: to_numpy(tensor.contiguous()) for name, tensor in _fed(sources, reference.inputs).items()}
    roles = reference.call.roles
    for position, params in enumerate(_options(reference, loss)):
        try:
            call = reference.rebound(loss, arrays, params)
        except LimitError:
            return
        if not call or call.cost.work > _MOST_WORK * reference.call.cost.work + 1e8:
            return
        akin = all(call.roles[name].content is roles[own].content for name, (own, _) in sources.items())
        shown = ", ".join(f"{name}={value!r}" for name, value in params.items() if value != loss.params[name].default)
        explanation = f"This is the right result of {loss.name}{f', with {shown}' if shown else ''}."
        formula = partial(_terms, loss, sources, call.params)
        yield Variant(loss.name, formula=formula, explanation=explanation, rare=not akin or position > 1)


def _terms(loss: Loss, sources: _Sources, params: Params, inputs: Tensors, _: Params) -> Terms:
    return loss.terms(_fed(sources, inputs), params)


def _fed(sources: _Sources, inputs: Tensors) -> Tensors:
    return {name: change(inputs[own]) for name, (own, change) in sources.items()}


def _sources(reference: Reference, loss: Loss) -> Iterator[_Sources]:
    """The required inputs in order, predictions first: as they are, and in the form that the neighbour takes."""
    roles = reference.call.roles
    own = _in_order({name: role for name, role in roles.items() if role.content not in (Content.WEIGHTS, Content.MASK)})
    theirs = _in_order({name: declared.role for name, declared in loss.inputs.items() if declared.required})
    if len(own) != len(theirs):
        return
    pairs = dict(zip(theirs, own, strict=True))
    pairs |= {name: name for name in roles if name in loss.inputs and name not in (*own, *theirs)}
    converted = {name: _conversion(reference, source, loss.inputs[name].role) for name, source in pairs.items()}
    if all(_takes(loss.inputs[name].role, reference.inputs[source]) for name, source in pairs.items()):
        yield {name: (source, _unchanged) for name, source in pairs.items()}
    if any(converted.values()):
        sources = {name: (source, converted[name] or _unchanged) for name, source in pairs.items()}
        if all(_takes(loss.inputs[name].role, tensor) for name, tensor in _fed(sources, reference.inputs).items()):
            yield sources


def _in_order(roles: dict[str, Role]) -> list[str]:
    return sorted(roles, key=lambda name: roles[name].kind is not Kind.PREDICTION)


def _takes(role: Role, tensor: Tensor) -> bool:
    return (
        role.kind is Kind.KEY or role.dense is not None or tensor.is_floating_point() == (role.kind is not Kind.INTEGER)
    )


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _conversion(reference: Reference, name: str, wanted: Role) -> Transform | None:
    have, layout = reference.call.roles[name].content, reference.call.layout
    if have is Content.CLASS_IDS and wanted.kind is Kind.TARGET and reference.prediction in layout.class_axes:
        return partial(_one_hot, layout.classes, layout.class_axes[reference.prediction])
    return conversion(have, (wanted.dense or wanted).content, reference.class_axis(name))


def _one_hot(classes: int, axis: int, ids: Tensor) -> Tensor:
    return (ids[..., None] == torch.arange(classes)).double().movedim(-1, min(axis, ids.ndim))


def _options(reference: Reference, loss: Loss) -> Iterator[dict[str, Any]]:
    """Those that the two share, by their marks or names; the neighbour's defaults; and each of its switches."""
    own = reference.loss.option_names
    shared = {
        name: value for name, value in reference.params.items() if name in loss.params and name not in own.values()
    }
    shared |= {name: reference.params[own[option]] for option, name in loss.option_names.items() if option in own}
    reduction = {}
    if name := loss.option_names.get(Option.REDUCTION):
        reduces_itself = reference.right.reduction == "none" and not reference.right.values.ndim
        reduction = {name: "mean" if reduces_itself else reference.right.reduction}
    yield shared | reduction
    if shared.keys() - reduction.keys():
        yield reduction
    for name, param in loss.params.items():
        if isinstance(param.default, bool) and name not in shared:
            yield shared | reduction | {name: not param.default}
