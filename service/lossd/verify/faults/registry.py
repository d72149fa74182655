"""A fault is one decorated function, which yields the ways in which it could change a call."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from lossd.verify.reference import Reference
from lossd.verify.variants import Variant

Variants: TypeAlias = Callable[[Any], Iterator[Variant]]  # of the reference
Need: TypeAlias = Callable[[Reference], object]


class Scope(IntEnum):
    """How much a cause says. Of those that fit, the more specific is named first."""

    SPECIFIC = 0  # one known mistake
    BROAD = 1  # a known mistake that can mimic others
    GENERAL = 2  # a search near the reference, with no known mistake in mind


@dataclass(frozen=True, eq=False)
class Fault:
    slug: str
    explanation: str
    fix: str
    variants: Variants
    needs: tuple[Need, ...] = ()  # the traits without which a loss cannot have this fault
    scope: Scope = Scope.SPECIFIC
    # From 0, for a common mistake with one form, to 2. The higher it is, the more digits have to agree.
    rarity: int = 0
    gradient_only: bool = False
    # It may reproduce an honest result too, so it is no ground for suspicion, and never one of two causes.
    standalone: bool = False

    def applies_to(self, reference: Any) -> bool:
        return all(need(reference) for need in self.needs)


FAULTS: dict[str, Fault] = {}


def fault(
    slug: str,
    *needs: Need,
    fix: str,
    scope: Scope = Scope.SPECIFIC,
    rarity: int = 0,
    gradient_only: bool = False,
    standalone: bool = False,
) -> Callable[[Variants], Variants]:
    """Declare a fault. The function's docstring is its explanation."""

    def declare(variants: Variants) -> Variants:
        explanation = inspect.getdoc(variants) or ""
        FAULTS[slug] = Fault(slug, explanation, fix, variants, needs, scope, rarity, gradient_only, standalone)
        return variants

    return declare
