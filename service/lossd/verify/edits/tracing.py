"""Recording the steps of a torch function, and running it again with some of them edited.

A fused operation or a primitive is one step, followed by the steps of its textbook form. It runs in that form only
when one of those is edited, so an edit elsewhere keeps all its accuracy.
"""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lossd.numerics import primitives
from lossd.verify.edits import interception
from lossd.verify.edits.interception import MOST_STEPS, Callee, TracedOption, Tracer, keyed, parts_of
from lossd.verify.edits.names import COPYING
from lossd.verify.edits.other_forms import OTHER_FORMS
from lossd.verify.edits.replaying import Memo, Replayer
from lossd.verify.edits.steps import Edit, Origin, Place, Step, Value
from lossd_client.errors import LimitError, UnavailableError

Result = TypeVar("Result")

# The work of a call to torch, and of each element that it writes, on the scale of `Cost`.
_CALL_WORK, _ELEMENT_WORK = 1.2e5, 25
_MOST_ELEMENTS_REMEMBERED = 1 << 24
_MOST_ELEMENTS_RESHAPED = 1024  # a result of another shape may be broadcast to the square of its size
_HIDDEN_FILES = (f"{Path(torch.__file__).parent}/", __file__, interception.__file__, primitives.__file__)
# Errors that end the whole job. Any other means only that a program with this edit would have given no numbers.
FATAL = (LimitError, UnavailableError, torch.OutOfMemoryError, MemoryError)


@dataclass(frozen=True)
class Trace(Generic[Result]):
    """The steps of `function(inputs, options)`."""

    function: Callable[[dict[str, Tensor], dict[str, Any]], Result]
    recorded: list[Step]  # by index, with those of other forms
    arguments: dict[str, Value]
    work: float  # of one run, with no step opened

    @cached_property
    def steps(self) -> list[Step]:
        return [step for step in self.recorded if not step.in_other_form]

    def named(self, *names: str) -> tuple[Step, ...]:
        """The steps of these names, without those that are part of another such step."""
        found = (step for step in self.steps if step.name in names and step.result.floating)
        return tuple(step for step in found if not any(outer.name in names for outer in step.ancestors()))

    def source_of(self, value: Value) -> Step | None:
        return self.recorded[value.origin.step] if value.origin and value.origin.step >= 0 else None

    def is_used(self, value: Value) -> bool:
        return self._uses[value.origin] > 0

    def is_shared(self, value: Value) -> bool:
        """Whether an edit to one use of it can differ from an edit to the step that made it."""
        source = self.source_of(value)
        return value.origin is not None and (not source or source.name in COPYING or self._uses[value.origin] > 1)

    @cached_property
    def _uses(self) -> Counter[Origin | None]:
        return Counter(value.origin for step in self.recorded if step.results for value in step.operands.values())

    def replay(
        self, edits: Iterable[Edit], inputs: Mapping[str, Tensor], options: Mapping[str, Any], memo: Memo | None = None
    ) -> Result:
        replayer = Replayer(self.recorded, edits, memo or Memo(), small=self._is_small)
        result: Result = replayer.run(self.function, inputs, options)
        return result

    @cached_property
    def _is_small(self) -> bool:
        values = (*self.arguments.values(), *(step.result for step in self.steps))
        return all(math.prod(value.shape or ()) <= _MOST_ELEMENTS_RESHAPED for value in values)


def record(
    function: Callable[[dict[str, Tensor], dict[str, Any]], Result],
    inputs: Mapping[str, Tensor],
    options: Mapping[str, Any],
) -> Trace[Result]:
    """A function that cannot be traced has no steps."""
    # What torch has to say about an edited formula is of no use to anybody.
    warnings.filterwarnings("ignore", module=r"lossd\.verify\.edits\.")
    recorder = _Recorder()
    try:
        recorder.run(function, inputs, options)
    except FATAL:
        raise
    except Exception:
        recorder.steps = []
    return Trace(function, recorder.steps, recorder.arguments, recorder.work)


class _Recorder(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.arguments: dict[str, Value] = {}
        self.work, self._elements = 0.0, 0
        self._origins = WeakIdKeyDictionary()
        self._parent: Step | None = None

    def begin(self, arguments: dict[str, Any]) -> None:
        for position, (name, value) in enumerate(arguments.items()):
            self.arguments[name] = self._noted(value, Origin(-1, position))

    def untraced(self, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.work += _CALL_WORK + _ELEMENT_WORK * max(map(_elements, (result, *args)))
        return result

    def step(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(self.steps) > MOST_STEPS:
            raise RecursionError
        frame = _caller()
        work = self.work
        operands = {key: self._described(value) for key, value in keyed(args, kwargs).items()}
        scope = {key: self._described(value) for key, value in frame.f_locals.items() if _is_traceable(value)}
        place = Place(frame.f_code, frame.f_lasti, frame.f_lineno)
        step = Step(len(self.steps), name.rstrip("_"), function, operands, place, scope, self._parent)
        self.steps.append(step)
        if form:
            self._record_inside(step, form, args, kwargs)
        if form in OTHER_FORMS:
            step.other_form = self._record_inside(step, OTHER_FORMS[form], args, kwargs)
            for inner in self.steps[step.other_form.start :]:
                inner.in_other_form = True
        self.work = 0  # neither the textbook form nor a look at the operands is part of a run
        result = self.traced(self.untraced(function, args, kwargs))
        step.work, self._elements = self.work, self._elements + _elements(result)
        step.is_remembered = self._elements <= _MOST_ELEMENTS_REMEMBERED
        if not any(result is operand for operand in args) or name.endswith("_"):
            step.results = [self._noted(part, Origin(step.index, at)) for at, part in enumerate(parts_of(result))]
        self.work = work + step.work
        return result

    def _record_inside(self, step: Step, form: Callee, args: Any, kwargs: dict[str, Any]) -> range:
        self._parent, start = step, len(self.steps)
        try:
            self.opened(form, args, kwargs)
        except (TypeError, ValueError, RuntimeError, IndexError):  # the form does not take these arguments
            del self.steps[start:]
        self._parent, step.inner = step.parent, len(self.steps) - step.index - 1
        return range(start, len(self.steps))

    def _noted(self, value: Any, origin: Origin) -> Value:
        if isinstance(value, Tensor):
            self._origins[value] = origin
        elif isinstance(value, TracedOption):
            value.origin = origin
        return self._described(value)

    def _described(self, value: Any) -> Value:
        if isinstance(value, Tensor):
            dtype = value.dtype
            return Value(self._origins.get(value), tuple(value.shape), dtype.is_floating_point, dtype == torch.bool)
        if isinstance(value, TracedOption):
            return Value(value.origin, floating=True, constant=float(value))
        return Value(constant=value if _is_literal(value) else None)


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_HIDDEN_FILES):
        frame = frame.f_back
    return frame


def _is_traceable(value: object) -> bool:
    return isinstance(value, Tensor | TracedOption)


def _is_literal(value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else (value,)
    return all(part is None or part is ... or isinstance(part, int | float | str | slice) for part in parts)


def _elements(value: object) -> int:
    with torch._C.DisableTorchFunction():
        return value.numel() if isinstance(value, Tensor) else 0
