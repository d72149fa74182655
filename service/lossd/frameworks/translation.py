"""A plain call in a framework's terms, and back. Tensors go through torch, so gradients can be carried across."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lossd.frameworks.declaration import DIALECTS, Arguments, Dialect, Fixed, Like, Made
from lossd.spec.declaration import LOSSES, Loss
from lossd_client.errors import InvalidError


class Translation(NamedTuple):
    arguments: dict[str, Any]  # the framework's inputs, and those parameters that are not at their default
    inputs_from: dict[str, str]
    then: str | None  # the reduction that is left to the caller


def counterparts(plain: Loss) -> Iterator[tuple[Dialect, Like]]:
    for _, dialect in sorted(DIALECTS.items()):
        if like := next((like for like in dialect.likes if like.plain == plain.name), None):
            yield dialect, like


def arguments_of(loss: Loss, given: Mapping[str, Any]) -> Arguments:
    return Arguments(**_defaults(loss) | dict(given))


def forward(dialect: Dialect, like: Like, call: Arguments, *, compensate: bool = True) -> Translation:
    """Without `compensate`, what `like` fixes stays at the framework's default, as in a port made by name alone."""
    plain, loss, sources = LOSSES[like.plain], dialect.loss, _sources(dialect, like)
    used = {*like.absorbs, *(_plain_name(source) for source in sources.values())}
    reduction = None if "reduction" in used else vars(call).get("reduction")
    for name, default in _defaults(plain).items():
        if name not in used and name != "reduction" and not _is(vars(call)[name], default):
            raise InvalidError(f"it has nothing like {name}")
    if reduction not in (None, "mean") and _averages(loss):
        raise InvalidError("it gives one number for the batch, and has no reduction")

    arguments, inputs_from, defaults = {}, {}, _defaults(loss)
    for name, source in sources.items():
        if isinstance(source, Fixed):
            value = source.value if compensate else defaults[name]
        else:
            value = vars(call)[source] if isinstance(source, str) else source.make(call)
        if not _is(value, defaults[name]):
            arguments[name] = value
            if name in loss.inputs and not isinstance(source, Fixed):
                inputs_from[name] = _origin(source, value, call)
    return Translation(arguments, inputs_from, None if reduction == "none" else reduction)


def back(dialect: Dialect, call: Arguments) -> tuple[Loss, dict[str, Any]]:
    """The plain loss that a framework's call asks for, and its arguments."""
    obstacle = "no plain loss takes these inputs"
    for like in dialect.likes:
        sources = _sources(dialect, like)
        if any(isinstance(source, Fixed) and source.value != vars(call)[name] for name, source in sources.items()):
            continue
        plain, arguments = LOSSES[like.plain], {}
        for name, default in _defaults(dialect.loss).items():
            source = sources.get(name)
            if isinstance(source, str):
                arguments[source] = vars(call)[name]
            elif isinstance(source, Made) and source.back:
                arguments[source.source] = source.back(call)
            elif not (isinstance(source, Fixed) or name in like.absorbs or _is(vars(call)[name], default)):
                obstacle = f"{name} has no counterpart in {plain.name}; start from that name"
                break
        else:
            arguments |= like.implies(call)
            if "reduction" in plain.params and "reduction" not in arguments:
                arguments["reduction"] = "mean" if _averages(dialect.loss) else "none"
            return plain, {name: value for name, value in arguments.items() if value is not None}
    raise InvalidError(obstacle)


def _averages(loss: Loss) -> bool:
    """With no reduction to choose, a loss whose rows always interact gives the mean over its batch."""
    return isinstance(loss.coupled, str)


def _sources(dialect: Dialect, like: Like) -> dict[str, str | Made | Fixed]:
    shared = _defaults(LOSSES[like.plain]).keys() - {_plain_name(source) for source in like.sources.values()}
    same: dict[str, str | Made | Fixed] = {name: name for name in _defaults(dialect.loss) if name in shared}
    return same | like.sources


def _defaults(loss: Loss) -> dict[str, Any]:
    return dict.fromkeys(loss.inputs) | {name: param.default for name, param in loss.params.items()}


def _plain_name(source: str | Made | Fixed) -> str | None:
    return source if isinstance(source, str) else source.source if isinstance(source, Made) else None


def _is(value: object, default: object) -> bool:
    return value is None if default is None else value == default


def _origin(source: str | Made, value: object, call: Arguments) -> str:
    if isinstance(source, str):
        return source
    return source.source if value is vars(call)[source.source] else f"{source.source}, {source.how}"
