"""Finding the faults whose variants reproduce a candidate."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

from lossd.verify import tolerance
from lossd.verify.budget import Budget
from lossd.verify.composing import shortlists
from lossd.verify.evidence import SUSPICIOUS_FROM, Evidence, Match
from lossd.verify.faults import FAULTS, Fault, Scope
from lossd.verify.hypotheses import Group, Hypothesis, combined, pairings
from lossd.verify.preview import Preview
from lossd.verify.tolerance import Expected
from lossd.verify.variants import Numbers, Searchable, Variant

Searched = TypeVar("Searched", bound=Searchable)

# A fit counts only if the chance is below this that luck gave it, among all the hypotheses that are no rarer and
# come as near. By rarity; the last is for two causes at once.
_MOST_LUCK = (0.04, 0.004, 0.003, 0.001, 0.001)
_MOST_LUCK_OF_SUSPICION = 0.1  # of a common mistake, where the difference is no more than a few roundings anyway
_MOST_LUCK_OF_A_HINT, _MOST_LUCK_OF_A_PREDICTION = 0.1, 0.003
_MOST_LUCK_IF_INEXACT, _MOST_MISFIT_IF_INEXACT = 2e-4, 0.003
_USUAL_EXCESS = 0.25  # of the allowed error; few honest results are further off
_DECISIVE = 1e-5
_MUCH_BETTER = 3
_CONFIRMATIONS = 3  # the most variants whose own tolerance is worked out
_MOST_CONFIRMED = 32
WORK_AFTER_A_FIT, WORK_OF_PAIRS = 1.2e10, 6e9


@dataclass(frozen=True)
class Fit:
    hypotheses: Group
    variant: Variant
    paths: tuple[str, ...]  # that it explains
    match: Match
    odds: float = 0  # the chance that luck gave it
    exact: bool = True  # or else it leaves a small part of the difference

    @property
    def rarity(self) -> int:
        return self.hypotheses[0].rarity if len(self.hypotheses) == 1 else len(_MOST_LUCK) - 1

    @property
    def scope(self) -> Scope:
        return max(each.fault.scope for each in self.hypotheses)


class Search(Generic[Searched]):
    """`allowances` takes the reference, a variant, its numbers and their types, and gives the errors they may have."""

    def __init__(
        self,
        reference: Searched,
        expected: Expected,
        got: Numbers,
        work: float = math.inf,
        faults: Iterable[Fault] | None = None,
        *,
        allowances: Callable[[Any, Variant, Numbers, Any], Numbers] = tolerance.allowances,
        preview: Callable[[Any, Evidence, str], Preview | None] = lambda *_: None,
        work_after_a_fit: float = WORK_AFTER_A_FIT,
        work_of_pairs: float = WORK_OF_PAIRS,
    ) -> None:
        self.reference, self.evidence = reference.on_cpu(), Evidence(reference, expected, got)
        self.faults = list(FAULTS.values() if faults is None else faults)
        self.lucky: list[Fit] = []  # these reproduce the numbers, but luck might have done as well
        self._inexact: list[Fit] = []
        self._budget, self._allowances = Budget(self.reference, work), allowances
        self._work_after_a_fit, self._work_of_pairs = work_after_a_fit, work_of_pairs
        self._hypotheses, self._preview = cache(self._generate), preview
        self._samples: dict[tuple[tuple[Variant, ...], str], list[float] | None] = {}

    @property
    def cut_short(self) -> bool:
        return self._budget.cut_short

    @property
    def hints(self) -> list[Fit]:
        """Of the lucky fits, those worth a check on more digits."""
        return self._ranked([fit for fit in self.lucky if fit.odds < _MOST_LUCK_OF_A_HINT])

    def causes(self) -> list[list[Fit]]:
        """For each part of a failure, the fits that could explain it, best first."""
        failed = self.evidence.beyond(1)
        found = self._singles(failed)
        if not any(fit.match.whole for fit in found):
            found = self._pairs(failed, only_whole=bool(found)) or found or self._ranked(self._inexact)
            found = found or self._predicted_pairs(failed)
        elif all(fit.scope is Scope.GENERAL and fit.variant.rare for fit in found):
            # Two common mistakes are likelier than one far-fetched change that comes to the same.
            found = [fit for fit in self._pairs(failed, only_whole=True) if fit.scope < Scope.GENERAL] or found
        # The forward and the backward pass are separate code, and may be wrong in separate ways.
        sections = dict.fromkeys(path.partition(".")[0] for path in failed)
        if found or len(sections) < 2:
            return [found]
        return [self._singles([path for path in failed if path.startswith(section)]) for section in sections]

    def suspicions(self) -> list[Fit]:
        """For a candidate within tolerance, the known faults that fit it much better than the right formula."""
        paths = self.evidence.beyond(SUSPICIOUS_FROM)
        if not paths:
            return []
        fits = self._fits(((each,) for each in self._hypotheses(False) if each.is_reproducible), paths, [])
        # The nearer the candidate is to failing, the less likely it is that rounding took it there.
        excess = max(self.evidence.worst[path] for path in paths)
        limits = (_MOST_LUCK_OF_SUSPICION * max(excess / _USUAL_EXCESS, 1), *_MOST_LUCK[1:])
        close = (fit for fit in fits if fit.match.whole and fit.match.misfit < 1 / _MUCH_BETTER)
        return self._ranked([fit for fit in close if fit.odds < limits[fit.rarity]])

    def undetectable(self) -> list[str]:
        """The known faults that would have passed on this input too."""
        known = [fault for fault in self.faults if fault.scope < Scope.GENERAL and self._applies(fault)]
        return [fault.slug for fault in known if not any(map(self._would_show, self._usual_variants(fault)))]

    def _usual_variants(self, fault: Fault) -> list[Variant]:
        """Those that are not rare, or else the first."""
        variants = self._variants(fault)
        return [variant for variant in variants if not variant.rare] or variants[:1]

    def _would_show(self, variant: Variant) -> bool:
        stages = (self.reference.outputs, self.reference.numbers)[: 1 + self.reference.differentiates]
        return any(self.evidence.shows(self.reference.attempt(stage, variant) or {}) for stage in stages)

    def _applies(self, fault: Fault) -> bool:
        return bool(self.reference.attempt(fault.applies_to, self.reference))

    def _variants(self, fault: Fault) -> list[Variant]:
        variants: list[Variant] = []
        if not self.reference.empty and (self.reference.differentiates or not fault.gradient_only):
            self.reference.attempt(lambda: variants.extend(fault.variants(self.reference)))
        return variants

    def _generate(self, general: bool) -> list[Hypothesis]:
        faults = [fault for fault in self.faults if (fault.scope is Scope.GENERAL) == general and self._applies(fault)]
        hypotheses = [Hypothesis(fault, variant) for fault in faults for variant in self._variants(fault)]
        return sorted(hypotheses, key=lambda each: each.rarity)

    def _singles(self, paths: list[str]) -> list[Fit]:
        tried: list[Group] = []
        found: list[Fit] = []
        for hypotheses, near in self._rounds(paths[0]):
            fits = self._fits(((each,) for each in hypotheses), paths, tried, near)
            found += self._confirmed([fit for fit in fits if fit.odds < _MOST_LUCK[fit.rarity]])
            doubtful = [fit for fit in fits if fit.odds >= _MOST_LUCK[fit.rarity]]
            if not found:
                self.lucky += filter(self._is_plainly_right, sorted(doubtful, key=lambda fit: fit.odds)[:4])
                self._inexact += (replace(fit, exact=False) for fit in fits if _is_nearly_exact(fit))
            named = [fit for fit in found if fit.scope is Scope.SPECIFIC and fit.match.whole]
            if any(fit.hypotheses[0].fault.standalone for fit in named):
                break
            if named:
                self._budget.settle(self._work_after_a_fit / (3 if self.reference.built_in else 1))
        return self._ranked(found)

    def _rounds(self, path: str) -> Iterator[tuple[list[Hypothesis], int]]:
        """The known faults, and then the rest. With each, how many came near in a preview, and so are rivals too."""
        preview = self.reference.attempt(self._preview, self.reference, self.evidence, path)
        if not preview:
            yield self._hypotheses(False), 0
            yield self._hypotheses(True), 0
            return
        known = self._hypotheses(False)
        yield [each for each in known if not each.variant.rare or not any(each.variant.forward)], 0
        rest = [each for each in known if each.variant.rare and any(each.variant.forward)] + self._hypotheses(True)
        distances: dict[Variant, float] = {}
        for _, variant in rest:
            if not variant.only_rescales and self._budget.allows_more(overdraft=-self._work_of_pairs):
                before, distances[variant] = preview.few.work, preview.distance(variant)
                self._budget.spend(preview.few.work - before)
        rest.sort(key=lambda each: -1 if each.variant.only_rescales else distances.get(each.variant, 1))
        yield rest, len({round(distance, 9) for distance in distances.values() if distance < 1})

    def _pairs(self, paths: list[str], only_whole: bool) -> list[Fit]:
        with self._budget.aside(self._work_of_pairs):
            fits = self._fits(pairings((*self._hypotheses(False), *self._hypotheses(True))), paths, [])
            credible = [fit for fit in fits if fit.odds < _MOST_LUCK[-1] and (fit.match.whole or not only_whole)]
            return self._simplest(credible)

    def _predicted_pairs(self, paths: list[str]) -> list[Fit]:
        path = paths[0]
        singles = (each for each in (*self._hypotheses(False), *self._hypotheses(True)) if each.is_reproducible)
        tried = (each for each in singles if _to_run((each,), path) in self._samples)
        samples = {each: sample for each in tried if (sample := self._sample((each,), path))}
        with self._budget.aside(self._work_of_pairs / 4):
            for pairs, rivals in shortlists(samples, self.evidence.witnesses(path)):
                fits = [fit for fit in self._fits(pairs, paths, [], rivals) if fit.match.whole]
                if found := self._simplest([fit for fit in fits if fit.odds < _MOST_LUCK_OF_A_PREDICTION]):
                    return found
        return []

    def _simplest(self, pairs: list[Fit]) -> list[Fit]:
        pairs = sorted(pairs, key=lambda fit: sum(each.rarity + each.fault.scope for each in fit.hypotheses))
        best = [fit for fit in pairs if not _is_beaten(fit, pairs)][:_CONFIRMATIONS]
        return next(filter(None, (self._confirmed([fit]) for fit in best)), [])

    def _fits(self, groups: Iterable[Group], paths: list[str], tried: list[Group], near: int = 0) -> list[Fit]:
        """Adds the groups that it could afford to `tried`, all of which count in the odds."""
        fits: list[Fit] = []
        for group in groups:
            if _to_run(group, paths[0]) not in self._samples and not self._budget.allows_more():
                continue
            tried.append(group)
            if match := self._match(group, paths):
                if match.whole and 0 < match.luck < _DECISIVE:
                    self._budget.settle(self._work_after_a_fit)
                fits.append(Fit(group, combined(each.variant for each in group), tuple(paths), match))

        @cache
        def rivals(rarity: int) -> int:
            likelier = (group for group in tried if group[0].rarity <= rarity and not group[0].variant.symptom)
            samples = filter(None, (self._sample(group, paths[0]) for group in likelier))
            return max(self.evidence.rivals(paths[0], samples), near * (rarity > 1))

        return [replace(fit, odds=fit.match.luck and fit.match.luck * rivals(fit.rarity)) for fit in fits]

    def _match(self, group: Group, paths: list[str]) -> Match | None:
        evidence, first = self.evidence, group[0].variant
        if first.symptom:
            got = {path: evidence.got[path] for path in paths if path in evidence.excess}
            return Match(1.0, 0.0, False) if first.symptom(got, evidence.want) else None
        sample = self._sample(group, paths[0])
        if sample is None or not evidence.comes_close(paths[0], sample, first):
            return None
        variant = combined(each.variant for each in group)
        if len(group) == 1 and not group[0].rarity and not any(sample):
            variant = replace(variant, degenerate=True)  # a common mistake may well leave a hinge at 0
        if not self._budget.allows_more(overdraft=self._work_of_pairs):
            return None
        return evidence.match(self._numbers(variant) or {}, paths, variant)

    def _sample(self, group: Group, path: str) -> list[float] | None:
        """The numbers where the witnesses stand. A factor or an offset takes no further pass."""
        key = _to_run(group, path)
        if key not in self._samples:
            numbers = self._numbers(combined(key[0]), outputs_only=path.startswith("outputs."))
            self._samples[key] = self.evidence.sample(path, numbers or {})
        sample = self._samples[key]
        for _, variant in group:
            if sample and variant.only_rescales:
                offset = variant.offset * (path == f"outputs.{self.reference.main}")
                sample = [value * variant.factor + offset for value in sample]
        return sample

    def _numbers(self, variant: Variant, outputs_only: bool = False) -> Numbers | None:
        return self.reference.attempt(self.reference.outputs if outputs_only else self.reference.numbers, variant)

    def _is_plainly_right(self, fit: Fit) -> bool:
        numbers = self._numbers(fit.variant) or {}
        return bool(numbers) and all(self.evidence.is_within_rounding(p, numbers[p], fit.variant) for p in fit.paths)

    def _confirmed(self, fits: list[Fit]) -> list[Fit]:
        """Those that reproduce the numbers within their own tolerance, which is costly to work out."""
        confirmed: list[Fit] = []
        judged: dict[object, bool] = {}  # fits that match alike give the same numbers
        for fit in sorted(fits, key=lambda fit: (fit.match.misfit, fit.rarity))[:_MOST_CONFIRMED]:
            if _is_beaten(fit, confirmed):
                break
            finite = all(self.evidence.worst[path] < math.inf for path in fit.paths)
            key = f"{fit.match.misfit:.6g}" if finite and not fit.variant.precision else fit.variant
            if key not in judged and not self._is_plainly_right(fit):
                affordable = len(judged) < _CONFIRMATIONS or fit.variant.symptom
                judged[key] = bool(affordable and self.reference.attempt(self._is_within_own_tolerance, fit))
            if judged.get(key, True):
                confirmed.append(fit)
        return confirmed

    def _is_within_own_tolerance(self, fit: Fit) -> bool:
        reference = self.reference
        numbers = reference.numbers(fit.variant)
        precisions = {path: fit.variant.precision or reference.precisions[path] for path in fit.paths}
        allowed = self._allowances(reference, fit.variant, numbers, precisions)
        return all(self.evidence.residue(path, numbers[path], allowed[path]) <= 1 for path in fit.paths)

    def _ranked(self, fits: list[Fit]) -> list[Fit]:
        kept = [fit for fit in fits if not _is_beaten(fit, fits)]
        kept = [fit for fit in kept if fit.match.whole] or kept
        least = min((fit.match.misfit for fit in kept), default=0)

        def rank(fit: Fit) -> tuple[float, ...]:
            first = fit.hypotheses[0]
            rarity = first.rarity * (fit.scope is Scope.GENERAL)
            return fit.scope, fit.match.misfit > 1.2 * least, rarity, first.variant.rare, self.faults.index(first.fault)

        return sorted(kept, key=rank)


def _to_run(group: Group, path: str) -> tuple[tuple[Variant, ...], str]:
    """The variants that take a pass to show what they do at this path."""
    acting = (variant for fault, variant in group if not (fault.gradient_only and path.startswith("outputs.")))
    return tuple(variant for variant in acting if not variant.only_rescales), path


def _is_nearly_exact(fit: Fit) -> bool:
    """Code with a fault often has another epsilon too, or narrower arithmetic."""
    credible = fit.hypotheses[0].is_reproducible and fit.odds < _MOST_LUCK_IF_INEXACT
    return credible and fit.match.whole and fit.match.misfit < _MOST_MISFIT_IF_INEXACT and not fit.variant.degenerate


def _is_beaten(fit: Fit, others: Iterable[Fit]) -> bool:
    """A framework may match to the last bit, which says nothing against the fault that it has."""
    rivals = (other for other in others if not other.hypotheses[0].fault.standalone)
    return any(fit.match.misfit > _MUCH_BETTER * other.match.misfit for other in rivals)
