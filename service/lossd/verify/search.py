"""Finding the faults whose variants reproduce a candidate."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import combinations, product
from typing import NamedTuple, TypeAlias

from lossd.limits import share_of_time_used
from lossd.spec.declaration import LOSSES
from lossd.verify import tolerance
from lossd.verify.evidence import SUSPICIOUS_FROM, Evidence, Match
from lossd.verify.faults import FAULTS, Fault, Scope
from lossd.verify.reference import Reference
from lossd.verify.tolerance import Expected
from lossd.verify.variants import RIGHT, Numbers, Variant

# A fit counts only if the chance is below this that luck gave it, among all the hypotheses that are no rarer and
# come as near. By rarity; the last is for two causes at once.
_MOST_LUCK = (0.04, 0.004, 0.003, 0.001, 0.001)
_MOST_LUCK_OF_SUSPICION = 0.1  # of a common mistake, where the difference is no more than a few roundings anyway
_USUAL_EXCESS = 0.25  # of the allowed error; few honest results are further off
_DECISIVE = 1e-5
_MUCH_BETTER = 3
_CONFIRMATIONS = 3  # the most variants whose own tolerance is worked out
_WORK_AFTER_A_FIT, _WORK_AFTER_A_NAME = 1.2e10, 5e9  # to find the causes that coincide with it
WORK_OF_PAIRS = 8e9
_MOST_CONFIRMED = 32
# The work of a forward pass: a fixed part, and so much for each call to torch and each element in its trace.
_PASS_WORK, _CALL_WORK, _ELEMENT_WORK = 1e6, 8e4, 15
_SHARE_OF_TIME = 0.8  # of the job's deadline, after which the verdict is sent with what has been found


class Hypothesis(NamedTuple):
    fault: Fault
    variant: Variant

    @property
    def rarity(self) -> int:
        return self.fault.rarity + self.variant.rare


Group: TypeAlias = tuple[Hypothesis, ...]  # one, or two at once


@dataclass(frozen=True)
class Fit:
    hypotheses: Group
    variant: Variant
    paths: tuple[str, ...]  # that it explains
    match: Match

    @property
    def rarity(self) -> int:
        return self.hypotheses[0].rarity if len(self.hypotheses) == 1 else len(_MOST_LUCK) - 1

    @property
    def scope(self) -> Scope:
        return max(each.fault.scope for each in self.hypotheses)


class Search:
    """It serves any reference: a built-in loss, a plug-in's, or a function that was wrapped as one."""

    def __init__(
        self,
        reference: Reference,
        expected: Expected,
        got: Numbers,
        work: float = math.inf,
        faults: Iterable[Fault] | None = None,
    ) -> None:
        self.reference, self.evidence = reference.on_cpu(), Evidence(reference, expected, got)
        self.faults = list(FAULTS.values() if faults is None else faults)
        self.cut_short = False  # some single hypotheses were left untried, for lack of work or of time
        self.lucky = 0  # hypotheses that fit, but no better than luck would
        self._work_left, self._settled = work, False
        self._hypotheses = cache(self._generate)
        self._samples: dict[tuple[tuple[Variant, ...], str], list[float] | None] = {}

    def causes(self) -> list[list[Fit]]:
        """For each part of a failure, the fits that could explain it, best first."""
        failed = self.evidence.beyond(1)
        found = self._singles(failed)
        if not any(fit.match.whole for fit in found):
            found = self._pairs(failed, only_whole=bool(found)) or found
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
        groups, tried = ((each,) for each in self._hypotheses(False) if _is_reproducible(each)), list[Group]()
        fits = [fit for fit in self._fits(groups, paths, tried) if fit.match.whole]
        # The nearer the candidate is to failing, the less likely it is that rounding took it there.
        excess = max(self.evidence.worst[path] for path in paths)
        limits = (_MOST_LUCK_OF_SUSPICION * max(excess / _USUAL_EXCESS, 1), *_MOST_LUCK[1:])
        close = (fit for fit in fits if fit.match.misfit < 1 / _MUCH_BETTER)
        return self._ranked([fit for fit in close if self._odds(fit, tried) < limits[fit.rarity]])

    def undetectable(self) -> list[str]:
        """The known faults that would have passed on this input too."""
        known = [fault for fault in self.faults if fault.scope < Scope.GENERAL and self._applies(fault)]
        return [fault.slug for fault in known if not any(map(self._would_show, self._variants(fault)))]

    def _would_show(self, variant: Variant) -> bool:
        if variant.rare:
            return False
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
        # In the user's own function the line is worth a longer search, even where the mistake has a name.
        built_in = self.reference.loss in LOSSES.values()
        for general in (False, True):
            fits = list(self._fits(((each,) for each in self._hypotheses(general)), paths, tried))
            credible = [fit for fit in fits if self._odds(fit, tried) < _MOST_LUCK[fit.rarity]]
            found += self._confirmed(credible)
            self.lucky += sum(self._is_plainly_right(fit) for fit in fits[:8] if fit not in credible)
            named = [fit for fit in found if fit.scope is Scope.SPECIFIC and fit.match.whole]
            if any(fit.hypotheses[0].fault.standalone for fit in named):
                break
            if named:
                self._settle(_WORK_AFTER_A_NAME if built_in else _WORK_AFTER_A_FIT)
        return self._ranked(found)

    def _pairs(self, paths: list[str], only_whole: bool) -> list[Fit]:
        """Pairs have a budget of their own, and are too many for anyone to expect all of them tried."""
        saved = self._work_left, self.cut_short
        self._work_left, tried = WORK_OF_PAIRS, list[Group]()
        fits = [fit for fit in self._fits(self._pairings(), paths, tried) if fit.match.whole or not only_whole]
        credible = [fit for fit in fits[:_MOST_CONFIRMED] if self._odds(fit, tried) < _MOST_LUCK[-1]]
        credible.sort(key=lambda fit: sum(each.rarity + each.fault.scope for each in fit.hypotheses))
        found = next(filter(None, (self._confirmed([fit]) for fit in credible[:_CONFIRMATIONS])), [])
        self._work_left, self.cut_short = saved
        return found

    def _pairings(self) -> Iterator[Group]:
        """The cheap and the likely first. Pairs with the same first member share its forward pass."""
        able = [each for each in (*self._hypotheses(False), *self._hypotheses(True)) if _is_reproducible(each)]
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

    def _fits(self, groups: Iterable[Group], paths: list[str], tried: list[Group]) -> Iterator[Fit]:
        """Adds the groups that it could afford to `tried`."""
        for group in groups:
            if _to_run(group, paths[0]) not in self._samples and not self._can_go_on():
                continue
            tried.append(group)
            if match := self._match(group, paths):
                if match.whole and 0 < match.luck < _DECISIVE:
                    self._settle(_WORK_AFTER_A_FIT)
                yield Fit(group, _combined(each.variant for each in group), tuple(paths), match)

    def _settle(self, work: float) -> None:
        self._settled, self._work_left = True, min(self._work_left, work)

    def _match(self, group: Group, paths: list[str]) -> Match | None:
        evidence, first = self.evidence, group[0].variant
        if first.symptom:
            got = {path: evidence.got[path] for path in paths if path in evidence.excess}
            return Match(1.0, 0.0, False) if first.symptom(got, evidence.want) else None
        sample = self._sample(group, paths[0])
        if sample is None or not evidence.comes_close(paths[0], sample, first):
            return None
        variant = _combined(each.variant for each in group)
        if len(group) == 1 and not group[0].rarity and not any(sample):
            variant = replace(variant, degenerate=True)  # a common mistake may well leave a hinge at 0
        return evidence.match(self._numbers(variant) or {}, paths, variant) if self._can_go_on(-WORK_OF_PAIRS) else None

    def _sample(self, group: Group, path: str) -> list[float] | None:
        """The numbers where the witnesses stand. A factor or an offset takes no further pass."""
        key = _to_run(group, path)
        if key not in self._samples:
            numbers = self._numbers(_combined(key[0]), outputs_only=path.startswith("outputs."))
            self._samples[key] = self.evidence.sample(path, numbers or {})
        sample = self._samples[key]
        for _, variant in group:
            if sample and variant.only_rescales:
                offset = variant.offset * (path == f"outputs.{self.reference.main}")
                sample = [value * variant.factor + offset for value in sample]
        return sample

    def _numbers(self, variant: Variant, outputs_only: bool = False) -> Numbers | None:
        reference, before = self.reference, self.reference.passes
        numbers = reference.attempt(reference.outputs if outputs_only else reference.numbers, variant)
        self._spend(reference.passes - before)
        return numbers

    def _spend(self, passes: float) -> None:
        trace = self.reference.trace
        self._work_left -= passes * (_PASS_WORK + _CALL_WORK * trace.calls + _ELEMENT_WORK * trace.elements)

    def _can_go_on(self, floor: float = 0) -> bool:
        if self._work_left > floor and share_of_time_used() < _SHARE_OF_TIME:
            return True
        self.cut_short = self.cut_short or not self._settled
        return False

    def _odds(self, fit: Fit, tried: Iterable[Group]) -> float:
        if not fit.match.luck:
            return 0
        rivals = (group for group in tried if group[0].rarity <= fit.rarity and not group[0].variant.symptom)
        samples = filter(None, (self._sample(group, fit.paths[0]) for group in rivals))
        return fit.match.luck * self.evidence.rivals(fit.paths[0], samples)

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
        reference, before = self.reference, self.reference.passes
        numbers = reference.numbers(fit.variant)
        precisions = {path: fit.variant.precision or reference.precisions[path] for path in fit.paths}
        allowed = tolerance.allowances(reference, fit.variant, numbers, precisions)
        self._spend(2 * (reference.passes - before))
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


def _combined(variants: Iterable[Variant]) -> Variant:
    return reduce(operator.add, list(variants) or [RIGHT])


def _is_reproducible(hypothesis: Hypothesis) -> bool:
    return not hypothesis.variant.symptom and not hypothesis.fault.standalone


def _is_beaten(fit: Fit, others: Iterable[Fit]) -> bool:
    """A framework may match to the last bit, which says nothing against the fault that it has."""
    rivals = (other for other in others if not other.hypotheses[0].fault.standalone)
    return any(fit.match.misfit > _MUCH_BETTER * other.match.misfit for other in rivals)
