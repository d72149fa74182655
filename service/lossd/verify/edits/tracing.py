"""Recording the steps of a torch function, and running it again with some of them edited.

A fused operation or a primitive is one step, followed by the steps of its textbook form. It runs in that form only
when one of those is edited, so an edit elsewhere keeps all its accuracy.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lossd.numerics import primitives
from lossd.verify.edits.steps import Edit, Key, Operation, Origin, Place, Step, Value
from lossd.verify.edits.unfusing import textbook_form
from lossd_client.errors import LimitError, UnavailableError

Result = TypeVar("Result")
Callee: TypeAlias = Callable[..., Any]

_MOST_STEPS = 20_000
_MOST_ELEMENTS_RESHAPED = 1024  # a result of another shape may be broadcast to the square of its size
_HIDDEN_FILES = (f"{Path(torch.__file__).parent}/", __file__, primitives.__file__)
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
# Errors that end the whole job. Any other means only that a program with this edit would have given no numbers.
FATAL = (LimitError, UnavailableError, torch.OutOfMemoryError, MemoryError)


@dataclass(frozen=True)
class Trace(Generic[Result]):
    """The steps of `function(inputs, options)`."""

    function: Callable[[dict[str, Tensor], dict[str, Any]], Result]
    steps: list[Step]
    arguments: dict[str, Value]
    calls: int  # to torch, in the stable and the textbook forms together
    elements: int  # that those calls wrote

    def named(self, *names: str) -> tuple[Step, ...]:
        """The steps of these names, without those that are part of another such step."""
        found = (step for step in self.steps if step.name in names and step.result.floating)
        return tuple(step for step in found if not any(outer.name in names for outer in step.ancestors()))

    def source_of(self, value: Value) -> Step | None:
        return self.steps[value.origin.step] if value.origin and value.origin.step >= 0 else None

    def is_used(self, value: Value) -> bool:
        return self._uses[value.origin] > 0

    def is_shared(self, value: Value) -> bool:
        """Whether an edit to one use of it can differ from an edit to the step that made it."""
        return value.origin is not None and (value.origin.step < 0 or self._uses[value.origin] > 1)

    @cached_property
    def _uses(self) -> Counter[Origin | None]:
        return Counter(value.origin for step in self.steps if step.results for value in step.operands.values())

    def replay(self, edits: Iterable[Edit], inputs: Mapping[str, Tensor], options: Mapping[str, Any]) -> Result:
        result: Result = _Replayer(self, edits).run(self.function, inputs, options)
        return result


def record(
    function: Callable[[dict[str, Tensor], dict[str, Any]], Result],
    inputs: Mapping[str, Tensor],
    options: Mapping[str, Any],
) -> Trace[Result]:
    """A function that cannot be traced has no steps."""
    recorder = _Recorder()
    try:
        recorder.run(function, inputs, options)
    except FATAL:
        raise
    except Exception:
        recorder.steps = []
    return Trace(function, recorder.steps, recorder.arguments, recorder.calls, recorder.elements)


class _Option(float):
    """An option, or a number worked out from one. Arithmetic on it is a step, since `1 - eps` can be wrong too."""

    tracer: "_Tracer"
    origin: Origin | None = None

    def _apply(self, name: str, reflected: bool, other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.tracer.arithmetic(name, *((other, self) if reflected else (self, other)))


for _name, _method in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow"}.items():
    for _prefix in ("", "r"):
        setattr(
            _Option,
            f"__{_prefix}{_method}__",
            lambda self, other, name=_name, reflected=bool(_prefix): self._apply(name, reflected, other),
        )


class _Tracer(TorchFunctionMode):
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
        option = _Option(value)
        option.tracer = self
        return option

    def arithmetic(self, name: str, *numbers: float) -> Any:
        function = partial(_on_floats, OPERATORS[name])
        return function(*numbers) if self.in_step else self._dispatch(name, function, None, numbers, {})

    def __torch_function__(self, func: Callee, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.in_step:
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


class _Recorder(_Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.arguments: dict[str, Value] = {}
        self.calls = self.elements = 0
        self._origins = WeakIdKeyDictionary()
        self._parent: Step | None = None

    def begin(self, arguments: dict[str, Any]) -> None:
        for position, (name, value) in enumerate(arguments.items()):
            self.arguments[name] = self._noted(value, Origin(-1, position))

    def untraced(self, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.calls += 1
        self.elements += result.numel() if isinstance(result, Tensor) else 0
        return result

    def step(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(self.steps) > _MOST_STEPS:
            raise RecursionError
        frame = _caller()
        calls = self.calls
        operands = {key: self._described(value) for key, value in _keyed(args, kwargs).items()}
        scope = {key: self._described(value) for key, value in frame.f_locals.items() if _is_traceable(value)}
        self.calls = calls  # looking at the tensors is no work of the function's
        place = Place(frame.f_code, frame.f_lasti, frame.f_lineno)
        step = Step(len(self.steps), name.rstrip("_"), function, operands, place, scope, self._parent)
        self.steps.append(step)
        if form:
            self._record_inside(step, form, args, kwargs)
        result = self.traced(self.untraced(function, args, kwargs))
        if not any(result is operand for operand in args) or name.endswith("_"):
            step.results = [self._noted(part, Origin(step.index, at)) for at, part in enumerate(_parts(result))]
        return result

    def _record_inside(self, step: Step, form: Callee, args: Any, kwargs: dict[str, Any]) -> None:
        self._parent = step
        try:
            self.opened(form, args, kwargs)
        except (TypeError, ValueError, RuntimeError, IndexError):  # the form does not take these arguments
            del self.steps[step.index + 1 :]
        self._parent, step.inner = step.parent, len(self.steps) - step.index - 1

    def _noted(self, value: Any, origin: Origin) -> Value:
        if isinstance(value, Tensor):
            self._origins[value] = origin
        elif isinstance(value, _Option):
            value.origin = origin
        return self._described(value)

    def _described(self, value: Any) -> Value:
        if isinstance(value, Tensor):
            dtype = value.dtype
            return Value(self._origins.get(value), tuple(value.shape), dtype.is_floating_point, dtype == torch.bool)
        if isinstance(value, _Option):
            return Value(value.origin, floating=True, constant=float(value))
        return Value(constant=value if _is_literal(value) else None)


class _Replayer(_Tracer):
    def __init__(self, trace: Trace[Any], edits: Iterable[Edit]) -> None:
        super().__init__()
        self.steps, self.index = trace.steps, 0
        self.pending = {step.index: edit for edit in edits for step in edit.steps}
        self.to_open = {outer.index for index in self.pending for outer in self.steps[index].ancestors()}
        self.kept: dict[int, Any] = {
            origin.step: None for edit in set(self.pending.values()) for origin in edit.borrows.values()
        }
        self.small = trace.elements <= _MOST_ELEMENTS_RESHAPED * trace.calls and all(
            torch.Size(value.shape or ()).numel() <= _MOST_ELEMENTS_RESHAPED for value in trace.arguments.values()
        )

    def begin(self, arguments: dict[str, Any]) -> None:
        self.kept[-1] = tuple(arguments.values())

    def step(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        index = self.index
        self.index += 1
        if not self.pending:
            if index > _MOST_STEPS:
                raise RecursionError("the edit keeps a loop from ending")
            return function(*args, **kwargs)
        step = self.steps[index]
        if step.name != name.rstrip("_"):
            raise ValueError("the function has taken another branch")
        if form and index in self.to_open:
            function = partial(self._opened_form, form)
        if edit := self.pending.pop(index, None):
            result = self._edited(step, edit, name, function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        self.index = index + step.inner + 1
        if index in self.kept:
            self.kept[index] = (*_parts(result), Operation(function, _keyed(args, kwargs)))
        return self.traced(result)

    def _opened_form(self, form: Callee, *args: Any, **kwargs: Any) -> Any:
        return self.opened(form, args, kwargs)

    def _edited(self, step: Step, edit: Edit, name: str, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        origin = edit.borrows.get(step.index)
        borrowed = origin and self.kept[origin.step][origin.position]
        in_place = name.endswith("_")
        if in_place:
            function = getattr(Tensor, step.name)
        operands = _keyed((args[0].clone(), *args[1:]) if in_place else args, kwargs)
        result = edit.change(Operation(function, operands, borrowed))
        if not isinstance(result, Tensor):
            return result
        if result.shape != step.result.shape and not self.small and not _stays_small(result, step):
            raise ValueError("the edit could blow the result up")
        # A copy, since the edit may hand on an argument, which a later step would then change in place.
        return args[0].copy_(result) if in_place else result.clone()


def _stays_small(result: Tensor, step: Step) -> bool:
    """Whether it is one number, or a reduction that still lines up with the step's first operand."""
    whole = step.operands.get(0, Value()).shape or ()
    return not result.ndim or (result.ndim == len(whole) == len(step.result.shape or ()))


def _name_of(function: Callee) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `T`
        name = function.__self__.__name__  # type: ignore[attr-defined]
    name = (name[2:-2] if name.startswith("__") else name).removeprefix("special_").removeprefix("linalg_")
    return _SYNONYMS.get(name, name)


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_HIDDEN_FILES):
        frame = frame.f_back
    return frame


def _on_floats(function: Callee, *numbers: float) -> Any:
    return function(*map(float, numbers))


def _keyed(args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    return dict([*enumerate(args), *kwargs.items()])


def _parts(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) and not isinstance(result, torch.Size) else (result,)


def _is_traceable(value: object) -> bool:
    return isinstance(value, Tensor | _Option)


def _is_literal(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else (value,)
    return all(part is None or part is ... or isinstance(part, int | float | str | slice) for part in parts)
