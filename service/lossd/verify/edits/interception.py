"""Catching each step of a torch function: a call to torch or to a primitive, or arithmetic on an option."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lossd.numerics import primitives
from lossd.verify.edits.steps import Key, Origin
from lossd.verify.edits.unfusing import textbook_form

Callee: TypeAlias = Callable[..., Any]

MOST_STEPS = 20_000
_REFLECTED = {"rsub": "sub", "rdiv": "div", "rtruediv": "div", "rpow": "pow", "rmatmul": "matmul"}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
OPERATORS: dict[str, Callee] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "matmul": operator.matmul,
}


class TracedOption(float):
    """An option, or a number worked out from one. Arithmetic on it is a step, since `1 - eps` can be wrong too."""

    tracer: "Tracer"
    origin: Origin | None = None

    def _apply(self, name: str, reflected: bool, other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.tracer.arithmetic(name, *((other, self) if reflected else (self, other)))


for _name, _method in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow"}.items():
    for _prefix in ("", "r"):
        setattr(
            TracedOption,
            f"__{_prefix}{_method}__",
            lambda self, other, name=_name, reflected=bool(_prefix): self._apply(name, reflected, other),
        )


class Tracer(TorchFunctionMode):
    """Sends every step through `step`. Calls made while one runs are its own business."""

    def __init__(self) -> None:
        super().__init__()
        self.in_step = True

    def run(self, function: Callee, inputs: Mapping[str, Tensor], options: Mapping[str, Any]) -> Any:
        traced = {name: self.traced(value) for name, value in options.items()}
        self.begin({**inputs, **traced})
        with self, primitives.substituting(self._primitive):
            return self.opened(function, (dict(inputs), traced), {})

    def begin(self, arguments: dict[str, Any]) -> None:
        raise NotImplementedError

    def step(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def untraced(self, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def opened(self, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function whose own calls are steps."""
        self.in_step = False
        try:
            return function(*args, **kwargs)
        finally:
            self.in_step = True

    def traced(self, value: Any) -> Any:
        if not isinstance(value, float):
            return value
        option = TracedOption(value)
        option.tracer = self
        return option

    def arithmetic(self, name: str, *numbers: float) -> Any:
        function = partial(_on_floats, OPERATORS[name])
        return function(*numbers) if self.in_step else self._dispatch(name, function, None, numbers, {})

    def __torch_function__(self, func: Callee, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.in_step or func is Tensor.__float__:  # which must give a plain float
            return self.untraced(func, args, kwargs or {})
        name = _name_of(func)
        if name in _REFLECTED:
            name, func, args = _REFLECTED[name], OPERATORS[_REFLECTED[name]], args[::-1]
        form = textbook_form(name)
        return self._dispatch(name, func, form and partial(self._reentered, form), args, kwargs or {})

    def _reentered(self, form: Callee, *args: Any, **kwargs: Any) -> Any:
        with self:  # torch leaves a mode while that handles a call
            return form(*args, **kwargs)

    def _primitive(self, primitive: primitives.Primitive[..., Any]) -> Callee:
        if self.in_step:
            return primitive.stable_form
        stable, form = primitive.stable_form, primitive.textbook_form
        return lambda *args, **kwargs: self._dispatch(form.__name__, stable, form, args, kwargs)

    def _dispatch(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        self.in_step = True
        try:
            return self.step(name, function, form, args, kwargs)
        finally:
            self.in_step = False


def _name_of(function: Callee) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `T`
        name = function.__self__.__name__  # type: ignore[attr-defined]
    return _plain_name(name)


@cache
def _plain_name(name: str) -> str:
    name = (name[2:-2] if name.startswith("__") else name).removeprefix("special_").removeprefix("linalg_")
    return _SYNONYMS.get(name, name)


def _on_floats(function: Callee, *numbers: Any) -> Any:
    return function(*(float(each) if isinstance(each, TracedOption) else each for each in numbers))


def keyed(args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def parts_of(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) and not isinstance(result, torch.Size) else (result,)
