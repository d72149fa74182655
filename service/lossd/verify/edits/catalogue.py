"""The edits that are tried on a trace: the slips of someone who writes the formula out again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lossd.verify.edits import insertions, literals, replacements
from lossd.verify.edits.names import SYMBOLS
from lossd.verify.edits.steps import Slip, Step
from lossd.verify.edits.tracing import Trace

_MOST_REPEATS_EDITED_SINGLY = 4


def slips(trace: Trace[Any], *, gradients: bool) -> Iterator[Slip]:
    """The likelier kinds first."""
    groups = list(_groups(trace))
    kinds: list[Callable[[tuple[Step, ...]], Iterator[Slip]]] = [
        *([partial(insertions.detached, trace), insertions.backward_only] if gradients else []),
        replacements.left_out,
        replacements.siblings,
        replacements.swapped,
        partial(replacements.other_operands, trace, True),
        literals.other_axes,
        literals.other_numbers,
        literals.other_switches,
        literals.other_indices,
        partial(replacements.reordered, trace),
        insertions.sums_short_of_one,
        insertions.inserted,
        partial(insertions.options_applied, trace),
        insertions.epsilons,
        partial(insertions.inserted_for_one_use, trace),
        partial(replacements.other_operands, trace, False),
    ]
    for kind in kinds:
        for steps, singled_out in groups:
            for slip in kind(steps):
                yield slip._replace(rare=True) if singled_out else slip


def _groups(trace: Trace[Any]) -> Iterator[tuple[tuple[Step, ...], bool]]:
    """A slip in the source acts each time its line runs. Outer lines come first, since they say more."""
    by_place: dict[object, list[Step]] = defaultdict(list)
    by_line: dict[object, list[Step]] = defaultdict(list)
    for step in sorted(trace.steps, key=lambda step: len(list(step.ancestors()))):
        if (step.result.floating or step.result.boolean) and step.operands:
            by_place[step.place, step.name, tuple(step.operands)].append(step)
            by_line[step.place.code, step.place.line, step.name, tuple(step.operands)].append(step)
    for steps in by_place.values():
        yield tuple(steps), False
        if 1 < len(steps) <= _MOST_REPEATS_EDITED_SINGLY:
            yield from (((step,), True) for step in steps)
    for steps in by_line.values():
        if len({step.place for step in steps}) > 1 and steps[0].name not in SYMBOLS:
            yield tuple(steps), True
