"""The edits that are tried on a trace: the slips of someone who writes the formula out again."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

from lossd.verify.edits import brackets, insertions, literals, replacements
from lossd.verify.edits.names import COPYING
from lossd.verify.edits.steps import Slip, Step
from lossd.verify.edits.tracing import Trace

Steps: TypeAlias = tuple[Step, ...]
Kind: TypeAlias = Callable[[Steps], Iterator[Slip]]

_MOST_REPEATS_EDITED_SINGLY, _MOST_PLACES_EDITED_ALIKE = 4, 4


def slips(trace: Trace[Any], *, gradients: bool) -> Iterator[Slip]:
    """The likelier kinds first, and outer lines before inner ones, since they say more."""
    steps = [step for step in trace.recorded if step.operands and step.name not in COPYING]
    steps.sort(key=lambda step: (step.in_other_form, len(list(step.ancestors()))))
    real = list(filter(_is_real, steps))
    # A slip in the source acts each time its line runs.
    places = _grouped(real, _place)
    singles: list[Steps] = [
        (step,) for group in places if 1 < len(group) <= _MOST_REPEATS_EDITED_SINGLY for step in group
    ]
    # A misunderstanding acts on all the like steps of a line or of a function.
    alike = [*_grouped(real, lambda step: (_form(step), step.place.line)), *_grouped(real, _form)]
    alike = [
        each for each in dict.fromkeys(alike) if 1 < len({step.place for step in each}) <= _MOST_PLACES_EDITED_ALIKE
    ]
    # Whole numbers may be indices, and get only the edits that keep those in range.
    whole = _grouped((step for step in steps if step.results and not _is_real(step)), _place)

    kinds: list[tuple[Kind, list[Steps], list[Steps]]] = [
        (partial(insertions.detached, trace), places * gradients, (singles + alike) * gradients),
        (insertions.backward_only, places * gradients, singles * gradients),
        (replacements.bounds_left_out, places, singles + alike),
        (replacements.left_out, places, singles + alike),
        (partial(replacements.two_left_out, trace), places, singles + alike),
        (replacements.siblings, places, singles + alike),
        (literals.other_numbers, places, singles + alike),
        (insertions.rescaled, places, singles + alike),
        (replacements.swapped, places, singles + alike),
        (partial(replacements.other_operands, trace, True), places, singles),
        (literals.other_axes, places, singles + alike),
        (literals.other_switches, places, singles + alike),
        (literals.other_indices, places + whole, singles),
        (insertions.other_sums, places + whole, singles),
        (partial(brackets.misplaced, trace), places, singles),
        (partial(insertions.inserted_for_one_use, trace), places, []),
        (insertions.inserted, places, singles + alike),
        (partial(insertions.options_applied, trace), places, singles),
        (insertions.epsilons, places, alike),
        (partial(replacements.other_operands, trace, False), places, []),
    ]
    for kind, usual, rare in kinds:
        yield from (slip._replace(rare=slip.rare or group[0].in_other_form) for group in usual for slip in kind(group))
        yield from (slip._replace(rare=True) for group in rare for slip in kind(group))


def _is_real(step: Step) -> bool:
    return step.result.floating or step.result.boolean


def _grouped(steps: Iterable[Step], key: Callable[[Step], Hashable]) -> list[Steps]:
    groups: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        groups[key(step), step.in_other_form].append(step)
    return [tuple(group) for group in groups.values()]


def _place(step: Step) -> Hashable:
    return step.place, step.name, tuple(step.operands)


def _form(step: Step) -> Hashable:
    operands = tuple((key, value.shape, repr(value.constant)) for key, value in step.operands.items())
    return step.place.code, step.name, operands
