"""Running a recorded function again, with some of its steps edited."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lossd.verify.edits.interception import MOST_STEPS, Callee, Tracer, keyed, parts_of
from lossd.verify.edits.other_forms import OTHER_FORMS
from lossd.verify.edits.steps import OPERATION, Edit, Key, Origin, PendingStep, Step, Value

_STEP_WORK = 2.5e5  # of catching a step, whether or not it then runs
_BY_VALUE = (int, float, str, slice)


class _Remembered(NamedTuple):
    operands: tuple[Any, ...]
    result: Any
    versions: list[tuple[Tensor, int]]  # of the tensors among both, which show a change in place


class Memo:
    """The latest result of each step. An edit leaves most steps with the very operands that they had before."""

    def __init__(self) -> None:
        self.work = 0.0  # of the replays that used it
        self._latest: dict[tuple[int, bool], _Remembered] = {}

    def run(self, step: Step, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        key, operands = (step.index, torch.is_grad_enabled()), (*args, *kwargs.values())
        known = self._latest.get(key)
        if known and _are_same(known.operands, operands) and all(x._version == at for x, at in known.versions):
            return known.result
        self.work += step.work
        before = [*_versions(operands)]
        result = function(*args, **kwargs)
        if isinstance(result, Tensor | tuple) and step.is_remembered:
            self._latest[key] = _Remembered(operands, result, [*before, *_versions((result,))])
        return result


def _are_same(one: Any, other: Any) -> bool:
    if one is other and type(one) is Tensor:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_are_same, one, other))
    return one == other if isinstance(one, _BY_VALUE) else one is other and not isinstance(one, list)


def _versions(values: tuple[Any, ...]) -> Iterator[tuple[Tensor, int]]:
    for value in values:
        if isinstance(value, Tensor):
            yield value, value._version
        elif isinstance(value, tuple):
            yield from _versions(value)


class Replayer(Tracer):
    def __init__(self, steps: list[Step], edits: Iterable[Edit], memo: Memo, *, small: bool) -> None:
        super().__init__()
        self.steps, self.index, self.memo, self.small = steps, 0, memo, small
        self.pending = {step.index: edit for edit in edits for step in edit.steps}
        self.to_open = {outer.index for index in self.pending for outer in self.steps[index].ancestors()}
        self.kept: dict[int, Any] = {
            origin.step: None
            for edit in set(self.pending.values())
            for index, borrowed in edit.borrows.items()
            for origin in (_sources(steps[index]).values() if borrowed.position == OPERATION else [borrowed])
        }

    def begin(self, arguments: dict[str, Any]) -> None:
        self.kept[-1] = tuple(arguments.values())

    def step(self, name: str, function: Callee, form: Callee | None, args: Any, kwargs: dict[str, Any]) -> Any:
        index = self.index
        self.index += 1
        self.memo.work += _STEP_WORK
        step = self.steps[index] if index < len(self.steps) else None
        if step is None or step.name != name.rstrip("_"):
            if self.pending:
                raise ValueError("the function has taken another branch")
            if index > MOST_STEPS:
                raise RecursionError("the edit keeps a loop from ending")
            self.index = max(self.index, len(self.steps))
            return function(*args, **kwargs)
        opens = form is not None and index in self.to_open
        if form and opens:
            if any(edited in step.other_form for edited in self.pending):
                form, self.index = OTHER_FORMS[form], step.other_form.start
            function = partial(self._opened_form, form)
        if edit := self.pending.pop(index, None):
            self.memo.work += step.work
            result = self._edited(step, edit, name, function, args, kwargs)
        else:
            result = function(*args, **kwargs) if opens else self.memo.run(step, function, args, kwargs)
        self.index = index + step.inner + 1
        if index in self.kept:
            self.kept[index] = (*parts_of(result), PendingStep(function, keyed(args, kwargs)))
        return self.traced(result)

    def _opened_form(self, form: Callee, *args: Any, **kwargs: Any) -> Any:
        return self.opened(form, args, kwargs)

    def _edited(self, step: Step, edit: Edit, name: str, function: Callee, args: Any, kwargs: dict[str, Any]) -> Any:
        origin = edit.borrows.get(step.index)
        borrowed = origin and self.kept[origin.step][origin.position]
        if origin and origin.position == OPERATION:
            borrowed = {key: self.kept[source.step][OPERATION] for key, source in _sources(step).items()}
        in_place = name.endswith("_")
        if in_place:
            function = getattr(Tensor, step.name)
        operands = keyed((args[0].clone(), *args[1:]) if in_place else args, kwargs)
        result = edit.change(PendingStep(function, operands, borrowed))
        if isinstance(result, complex) or (isinstance(result, Tensor) and result.is_complex()):
            raise ValueError("the edit takes the root of a negative number")
        if not isinstance(result, Tensor):
            return result
        if result.shape != step.result.shape and not self.small and not _stays_small(result, step):
            raise ValueError("the edit could blow the result up")
        # A copy, since the edit may hand on an argument, which a later step would then change in place.
        return args[0].copy_(result) if in_place else result.clone()


def _sources(step: Step) -> dict[Key, Origin]:
    return {key: value.origin for key, value in step.operands.items() if value.origin and value.origin.step >= 0}


def _stays_small(result: Tensor, step: Step) -> bool:
    """Whether it is one number, or a slice or a reduction that still lines up with the step's first operand."""
    whole = step.operands.get(0, Value()).shape or ()
    return not result.ndim or (result.ndim == len(whole) == len(step.result.shape or ()))
