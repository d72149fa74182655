"""Each loss as a function with its own signature, as in `torch.nn.functional`."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, NamedTuple

from lossd_client.errors import DTypeError, InvalidError, NotFoundError, clip, suggest
from lossd_client.results import Result
from lossd_client.wire.json_form import Document

if TYPE_CHECKING:
    from lossd_client._stubs import Losses as _Declared
else:
    _Declared = object

_TENSOR = "TensorLike"
_ANNOTATIONS = {"number": "Number", "integer": "Integer", "boolean": "bool", "string": "str", "null": "None"}


class Declaration(NamedTuple):
    signature: Signature
    summary: str
    plain: bool  # false for a framework's loss, which must round as the framework does


class _NoSuchLossError(NotFoundError, AttributeError):
    """Also what Python raises for a missing attribute."""


class _ArgumentError(InvalidError, TypeError):
    """Also what Python raises for a call that does not fit a signature."""


class Functional(_Declared):
    """The losses of a client, as attributes. A prefix, such as `torch` or a plug-in's, holds more of them."""

    def __init__(self, client: Any, prefix: str = "") -> None:
        self._client, self._prefix = client, prefix

    def __repr__(self) -> str:
        return f"{self._client!r}.functional{'.' * bool(self._prefix)}{self._prefix[:-1]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Functional, (self._client, self._prefix)

    def __dir__(self) -> list[str]:
        names = (name.removeprefix(self._prefix) for name in _built_in() if name.startswith(self._prefix))
        return sorted({name.partition(".")[0] for name in names})

    if not TYPE_CHECKING:  # so that a type checker finds a misspelt name

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            found = vars(self)[name] = self._find(self._prefix + name)
            return found

    def _find(self, name: str) -> "LossFunction | Functional":
        """Built-in losses need no request, since their declarations come with the client."""
        if name in _built_in():
            return LossFunction(self._client, name, _built_in()[name])
        if any(each.startswith(f"{name}.") for each in _built_in()):
            return Functional(self._client, f"{name}.")
        known = [entry["name"] for entry in self._client._blocking.losses()]
        if name in known:
            return LossFunction(self._client, name, declaration_of(self._client._blocking.describe(name)))
        if any(each.startswith(f"{name}.") for each in known):
            return Functional(self._client, f"{name}.")
        raise _NoSuchLossError(f"no loss is named {clip(name)}; {suggest(name, known)}")


class LossFunction:
    def __init__(self, client: Any, name: str, declaration: Declaration) -> None:
        self._client, self._declaration = client, declaration
        self.__name__, self.__doc__, self.__signature__ = name, declaration.summary, declaration.signature
        self._unreduced: set[tuple[Any, ...]] = set()  # the kinds of call that have given more than one number

    def __repr__(self) -> str:
        return f"<loss {self.__name__}{self.__signature__}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, params = self._bind(args, kwargs)
        torch = sys.modules.get("torch")
        if not (torch and any(isinstance(each, torch.Tensor) for each in inputs.values())):
            return _then(self._client.compute(self.__name__, inputs, params), lambda result: result.loss)
        if torch.compiler.is_compiling():  # it would trace its way into the client
            return torch.compiler.disable(self._call_with_torch)(inputs, params)
        return self._call_with_torch(inputs, params)

    def _call_with_torch(self, inputs: Document, params: Document) -> Any:
        from lossd_client._autograd import TorchCall

        call = TorchCall(self._client, self.__name__, inputs, params, plain=self._declaration.plain)
        # A scalar's gradient comes with it. For any other output that would be wasted, as it needs the upstream one.
        kind = tuple((name, value) for name, value in params.items() if isinstance(value, str | None))

        def finish(result: Result) -> Any:
            (self._unreduced.add if result.outputs[result.main_output].ndim else self._unreduced.discard)(kind)
            return call.output(result)

        return _then(call.forward(with_grads=kind not in self._unreduced), finish)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Document, Document]:
        signature = self.__signature__
        if not kwargs.keys() <= signature.parameters.keys():  # the server may be newer than this client
            signature = self.__signature__ = declaration_of(self._client._blocking.describe(self.__name__)).signature
        for name in kwargs.keys() - signature.parameters.keys():
            message = f"{self.__name__} has no argument {clip(name)}; {suggest(name, signature.parameters)}"
            raise _ArgumentError(message, f"params.{name}", "param")
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise _ArgumentError(f"{self.__name__}: {error}; give options by keyword", code="param") from None
        inputs, params = {}, {}
        for place, (name, value) in enumerate(given.items()):
            parameter = signature.parameters[name]
            if parameter.annotation != _TENSOR:
                params[name] = _checked_option(parameter, value)
            elif value is not None or parameter.default is not None:
                inputs[name] = _checked_input(parameter, value, positional=place < len(args))
        return inputs, params


def _checked_input(parameter: Parameter, value: object, *, positional: bool) -> object:
    name = parameter.name
    if isinstance(value, bool) and positional and parameter.default is None:
        # torch has `size_average` in this place, which would pass for a weight of 0 or 1.
        raise DTypeError(f"{name} is {value}, not a tensor; give options by keyword", f"inputs.{name}")
    if isinstance(value, list | tuple):
        _refuse_lost_gradient(name, value, "stack the list's tensors into one")
    return value


def _checked_option(parameter: Parameter, value: object) -> object:
    name, annotation = parameter.name, parameter.annotation
    if value is None and annotation.startswith("Literal") and "None" not in annotation:
        # In a request null means the default, so `reduction=None` would give the mean.
        raise InvalidError(
            f"{name} is None; choose from {annotation.removeprefix('Literal')}", f"params.{name}", "param"
        )
    _refuse_lost_gradient(name, value, "options are constants, so detach it")
    return value


def declaration_of(description: Document) -> Declaration:
    """From a loss's entry in the catalogue. Options are keyword-only, except the first of a function of one tensor."""
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if each["required"] else None,
            annotation=_TENSOR,
        )
        for name, each in description["inputs"].items()
    ]
    for name, schema in description["params"].items():
        kind = Parameter.POSITIONAL_OR_KEYWORD if len(parameters) == 1 else Parameter.KEYWORD_ONLY
        default = description["defaults"].get(name, Parameter.empty)
        parameters.append(Parameter(name, kind, default=default, annotation=_annotation(schema)))
    return Declaration(Signature(parameters), description["summary"], description["framework"] is None)


def _annotation(schema: Document) -> str:
    """The Python type of an option, from its JSON Schema."""
    if "anyOf" in schema:
        return " | ".join(dict.fromkeys(map(_annotation, schema["anyOf"])))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else []):
        if any(isinstance(choice, float) for choice in choices):
            return "Number"
        return "DTypeLike" if "float32" in choices else f"Literal[{', '.join(map(repr, choices))}]"
    if schema.get("type") == "array":
        return f"Sequence[{_annotation(schema.get('items', {}))}]"
    return _ANNOTATIONS.get(str(schema.get("type")), "Any")


@cache
def _built_in() -> dict[str, Declaration]:
    from lossd_client._stubs import Losses

    def declared(holder: type, prefix: str) -> Iterator[tuple[str, Declaration]]:
        for name, member in vars(holder).items():
            if name.startswith("_"):
                continue
            if inspect.isfunction(member):
                signature = Signature(list(inspect.signature(member).parameters.values())[1:])
                yield prefix + name, Declaration(signature, inspect.getdoc(member) or "", plain=not prefix)
            else:
                yield from declared(type(member), f"{prefix}{name}.")

    return dict(declared(Losses, ""))


def _refuse_lost_gradient(name: str, value: object, fix: str) -> None:
    if any(each.requires_grad for each in _tensors_in(value)) and sys.modules["torch"].is_grad_enabled():
        raise InvalidError(f"{name} requires grad, but would get none; {fix}", name, "grad")


def _tensors_in(value: object) -> Iterator[Any]:
    """The torch tensors in a value or in nested lists."""
    if (torch := sys.modules.get("torch")) is None:
        return
    level = [value]
    while level:
        kinds = set(map(type, level))
        if any(issubclass(kind, torch.Tensor) for kind in kinds):
            yield from (each for each in level if isinstance(each, torch.Tensor))
        nested = any(issubclass(kind, list | tuple) for kind in kinds)
        level = [item for each in level if isinstance(each, list | tuple) for item in each] if nested else []


def _then(reply: Result | Awaitable[Result], finish: Callable[[Result], Any]) -> Any:
    """`finish(reply)`, or for an `AsyncClient` a coroutine that gives it."""
    if isinstance(reply, Result):
        return finish(reply)

    async def awaited() -> Any:
        return finish(await reply)

    return awaited()
