"""Edits that put a bracket in the wrong place, so that two steps are taken in the wrong order."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lossd.verify.edits.names import REARRANGING
from lossd.verify.edits.steps import OPERATION, Change, Edit, Key, Origin, PendingStep, Slip, Step, Value
from lossd.verify.edits.tracing import Trace

_WORDS = "two steps are taken in the wrong order, which makes `{new}` of `{old}`"


def misplaced(trace: Trace[Any], steps: tuple[Step, ...]) -> Iterator[Slip]:
    def edit(change: Change, key: Key, into: tuple[Key, ...], operand: Key | None) -> Edit:
        sources = {each.index: trace.source_of(each.operands[key]) for each in steps}
        borrows = {index: Origin(source.index, OPERATION) for index, source in sources.items() if source}
        return Edit(steps, change, _WORDS, operand=operand, moved_into=into, borrows=borrows)

    step = steps[0]
    sources = {key: trace.source_of(value) for key, value in step.operands.items() if value.floating}
    inners = {key: inner for key, inner in sources.items() if inner and _computes(inner) and _computes(step)}
    for key, inner in inners.items():
        keys = [each for each, value in inner.operands.items() if value.floating and isinstance(each, int)]
        if step.name == inner.name and step.name in ("add", "mul"):
            continue
        for into in keys:  # `a / (b + c)` becomes `a / b + c`
            yield Slip(edit(partial(_moved, key, (into,)), key, (into,), key), rare=inner.operands[into].shape is None)
        if keys == [0, 1]:  # `(a - b) ** 2` becomes `a ** 2 - b ** 2`
            yield Slip(edit(partial(_moved, key, (0, 1)), key, (0, 1), key), rare=True)
    if 0 in inners and 1 in inners and inners[0] is not inners[1] and inners[0].name == inners[1].name:
        for into in (0, 1):  # `a.sum() / b.sum()` becomes `(a / b).sum()`
            if all(inners[key].operands.get(into, Value()).floating for key in (0, 1)):
                yield Slip(edit(partial(_factored, into), 0, (into,), None), rare=bool(into))


def _computes(step: Step) -> bool:
    return step.name not in REARRANGING and step.result.floating and len(step.results) == 1


def _moved(key: Key, into: tuple[Key, ...], operation: PendingStep) -> Any:
    inner = operation.borrowed[key]
    return inner.run({each: operation.run({key: inner.operands[each]}) for each in into})


def _factored(into: Key, operation: PendingStep) -> Any:
    inners = operation.borrowed
    return inners[0].run({into: operation.run({key: inners[key].operands[into] for key in (0, 1)})})
