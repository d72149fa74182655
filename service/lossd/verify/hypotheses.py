"""What a search tries: one variant of a fault, or two at once."""

import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import combinations, product
from typing import NamedTuple, TypeAlias

from lossd.verify.faults import Fault, Scope
from lossd.verify.variants import RIGHT, Variant


class Hypothesis(NamedTuple):
    fault: Fault
    variant: Variant

    @property
    def rarity(self) -> int:
        return self.fault.rarity + self.variant.rare

    @property
    def is_reproducible(self) -> bool:
        """Whether it gives numbers that no honest implementation would, digit for digit."""
        return not self.variant.symptom and not self.fault.standalone


Group: TypeAlias = tuple[Hypothesis, ...]  # one, or two at once


def combined(variants: Iterable[Variant]) -> Variant:
    return reduce(operator.add, list(variants) or [RIGHT])


def pairings(hypotheses: Iterable[Hypothesis]) -> Iterator[Group]:
    """The cheap and the likely first. Pairs with the same first member share its forward pass."""
    able = [each for each in hypotheses if each.is_reproducible]
    simple = [each for each in able if not each.variant.rare and each.rarity < 2]
    known = [each for each in simple if each.fault.scope < Scope.GENERAL]
    rescaling = [each for each in simple if each.variant.only_rescales]
    later = [each for each in known if not any(each.variant.forward) and not each.variant.only_rescales]
    common_later = [each for each in later if not each.rarity]
    earlier, known_earlier = ([each for each in group if any(each.variant.forward)] for group in (simple, known))
    rest = [each for each in able if each.rarity == 2 and not each.variant.only_rescales]
    rounds: list[Iterable[tuple[Hypothesis, Hypothesis]]] = [
        combinations([each for each in rescaling if each in known], 2),
        product(later + earlier, rescaling),
        combinations(later, 2),
        product(known_earlier, later),
        combinations(known_earlier, 2),
        product(rest, [each for each in rescaling if each in known]),
        product([each for each in earlier if each.fault.scope is Scope.GENERAL], common_later),
        product([each for each in earlier if each.variant.params], earlier),
        product(rest, common_later),
    ]
    for pairs in rounds:
        for one, other in pairs:
            distinct = one.fault is not other.fault or (one.variant.params and other.variant.params)
            if distinct and one.variant.combines_with(other.variant):
                yield one, other
