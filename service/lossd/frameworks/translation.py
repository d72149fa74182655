"""A plain call as a framework's, and back. Tensors go through torch, so gradients can be carried across."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lossd.frameworks.declaration import FRAMEWORK_LOSSES, ArgumentMapping, Arguments, Derived, Fixed, FrameworkLoss
from lossd.spec import Option
from lossd.spec.declaration import LOSSES, Loss
from lossd_client.errors import InvalidError


class Translation(NamedTuple):
    arguments: dict[str, Any]  # the framework's inputs, and those parameters that are not at their default
    inputs_from: dict[str, str]
    then: str | None  # the reduction that is left to the caller


def counterparts(plain: Loss) -> Iterator[tuple[FrameworkLoss, ArgumentMapping]]:
    for _, theirs in sorted(FRAMEWORK_LOSSES.items()):
        if mapping := next((each for each in theirs.mappings if each.counterpart == plain.name), None):
            yield theirs, mapping


def arguments_of(loss: Loss, given: Mapping[str, Any]) -> Arguments:
    return Arguments(**_defaults(loss) | dict(given))


def to_framework(
    theirs: FrameworkLoss, mapping: ArgumentMapping, call: Arguments, *, compensate: bool = True
) -> Translation:
    """Without `compensate`, `Fixed` options stay at the framework's default, as in a port made by name alone."""
    plain, loss, sources = LOSSES[mapping.counterpart], theirs.loss, _sources(theirs, mapping)
    used = {*mapping.accounts_for, *(_plain_name(source) for source in sources.values())}
    reduction_name = plain.option_names.get(Option.REDUCTION)
    reduction = None if reduction_name in used else plain.option(Option.REDUCTION, vars(call))
    for name, default in _defaults(plain).items():
        if name not in used and name != reduction_name and not _is_default(vars(call)[name], default):
            raise InvalidError(f"it has no argument that corresponds to {name}")
    if reduction not in (None, "mean") and _always_averages(loss):
        raise InvalidError("it gives one number for the batch, and has no reduction")

    arguments, inputs_from, defaults = {}, {}, _defaults(loss)
    for name, source in sources.items():
        if isinstance(source, Fixed):
            value = source.value if compensate else defaults[name]
        else:
            value = vars(call)[source] if isinstance(source, str) else source.to_framework(call)
        if not _is_default(value, defaults[name]):
            arguments[name] = value
            if name in loss.inputs and not isinstance(source, Fixed):
                inputs_from[name] = _origin(source, value, call)
    return Translation(arguments, inputs_from, None if reduction == "none" else reduction)


def to_plain(theirs: FrameworkLoss, call: Arguments) -> tuple[Loss, dict[str, Any]]:
    """The plain loss that a framework's call asks for, and its arguments."""
    obstacle = "no plain loss takes these inputs"
    for mapping in theirs.mappings:
        sources = _sources(theirs, mapping)
        if any(isinstance(source, Fixed) and source.value != vars(call)[name] for name, source in sources.items()):
            continue
        plain, arguments = LOSSES[mapping.counterpart], {}
        for name, default in _defaults(theirs.loss).items():
            source = sources.get(name)
            if isinstance(source, str):
                arguments[source] = vars(call)[name]
            elif isinstance(source, Derived) and source.to_plain:
                arguments[source.source] = source.to_plain(call)
            elif not (
                isinstance(source, Fixed) or name in mapping.accounts_for or _is_default(vars(call)[name], default)
            ):
                obstacle = f"{name} has no counterpart in {plain.name}; compare {plain.name} itself instead"
                break
        else:
            arguments |= mapping.adds(call)
            if reduction_name := plain.option_names.get(Option.REDUCTION):
                arguments.setdefault(reduction_name, "mean" if _always_averages(theirs.loss) else "none")
            return plain, {name: value for name, value in arguments.items() if value is not None}
    raise InvalidError(obstacle)


def _always_averages(loss: Loss) -> bool:
    """With no reduction to choose, a loss whose rows always interact gives the mean over its batch."""
    return isinstance(loss.coupled, str)


def _sources(theirs: FrameworkLoss, mapping: ArgumentMapping) -> dict[str, str | Derived | Fixed]:
    mentioned = {_plain_name(source) for source in mapping.sources.values()}
    shared = _defaults(LOSSES[mapping.counterpart]).keys() - mentioned
    same: dict[str, str | Derived | Fixed] = {name: name for name in _defaults(theirs.loss) if name in shared}
    return same | mapping.sources


def _defaults(loss: Loss) -> dict[str, Any]:
    return dict.fromkeys(loss.inputs) | {name: param.default for name, param in loss.params.items()}


def _plain_name(source: str | Derived | Fixed) -> str | None:
    return source if isinstance(source, str) else source.source if isinstance(source, Derived) else None


def _is_default(value: object, default: object) -> bool:
    return value is None if default is None else value == default


def _origin(source: str | Derived, value: object, call: Arguments) -> str:
    if isinstance(source, str):
        return source
    return source.source if value is vars(call)[source.source] else f"{source.source}, {source.conversion}"
