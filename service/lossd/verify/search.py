"""Finding the faults whose variants reproduce a candidate."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from lossd.verify import tolerance
from lossd.verify.faults import FAULTS, Fault
from lossd.verify.reference import Numbers, Reference, Variant
from lossd.verify.tolerance import Expected, errors, format_of
from lossd_client.errors import LimitError

# A fit counts only if luck is this unlikely to have produced it, given how many variants were tried.
_LUCK, _LUCK_OF_PAIRS, _LUCK_OF_SUSPICION = 0.2, 0.05, 0.1
_MUCH_BETTER = 3
_CONFIRMATIONS = 3  # the most variants whose own tolerance is worked out
_SUSPICIOUS_FROM = 0.15  # of the allowed error
_SCREEN_ROUNDINGS, _SCREEN_SHARE = 32, 1e-3


class Suspect(NamedTuple):
    fault: Fault
    variant: Variant


@dataclass(frozen=True)
class Fit:
    suspects: tuple[Suspect, ...]
    variant: Variant
    misfit: float  # what remains of the candidate's error, as a share of it
    luck: float  # the chance that an unrelated number would fit as well
    whole: bool  # it also agrees with the numbers that are within tolerance


class Search:
    def __init__(self, reference: Reference, expected: Expected, got: Numbers, passes: int) -> None:
        """The search for two causes at once stops after `passes` passes."""
        self.reference, self.got, self.passes = reference, got, passes
        self.want, self.allowed = expected.want, expected.allowed
        self.faults = [fault for fault in FAULTS.values() if fault.applies_to(reference.loss, reference.family)]
        empty = not reference.right.values.numel() or not all(tensor.numel() for tensor in reference.inputs.values())
        self.suspects = [
            Suspect(fault, variant)
            for fault in ([] if empty else self.faults)
            if reference.call.grad or not fault.gradient_only
            for variant in _variants(fault, reference)
        ]
        self.excess = {
            path: errors(tensor, self.want[path], reference.precisions[path]) / self.allowed[path]
            for path, tensor in got.items()
            if tensor.shape == self.want[path].shape
        }
        self.worst = {path: _worst(self.excess[path]) if path in self.excess else math.inf for path in got}
        self.distance = {path: _size(self.excess[path]) if path in self.excess else math.inf for path in got}

    def causes(self) -> tuple[list[Suspect], bool]:
        """The causes of a failure, best first, and whether they account for all of it."""
        failed = [path for path, worst in self.worst.items() if worst > 1]
        found = self._singles(failed)
        if not any(fit.whole for fit in found):
            found = self._pairs(failed, whole=bool(found)) or found
        if found:
            return _named(found), True
        # The forward and the backward pass are separate code, and may be wrong in separate ways.
        sections = [[path for path in failed if path.startswith(section)] for section in ("outputs", "grads")]
        fits = [self._singles(paths) for paths in sections] if all(sections) else [[]]
        leading = [fit for found in fits for fit in found[:1]]
        return _named([*leading, *(fit for found in fits for fit in found[1:])]), all(fits)

    def suspicions(self) -> list[Suspect]:
        """For a candidate within tolerance, the faults that fit it much better than the right formula."""
        doubtful = [path for path, worst in self.worst.items() if worst > _SUSPICIOUS_FROM]
        if not doubtful:
            return []
        fits = (self._fit((suspect,), doubtful) for suspect in self._reproducible())
        return _named(
            self._ranked(
                fit
                for fit in fits
                if fit and fit.whole and fit.misfit < 1 / _MUCH_BETTER and self._odds(fit) < _LUCK_OF_SUSPICION
            )
        )

    def undetectable(self) -> list[str]:
        shown: set[Fault] = set()
        for fault, variant in self.suspects:
            if fault not in shown and not variant.rare and self._would_show(variant):
                shown.add(fault)
        return [fault.slug for fault in self.faults if fault not in shown]

    def _reproducible(self) -> list[Suspect]:
        return [each for each in self.suspects if not each.variant.telltale and not each.fault.alone]

    def _would_show(self, variant: Variant) -> bool:
        for numbers in self._stages(variant):
            if numbers and any(
                self._gap(path, tensor, self.want[path], self.allowed) > 1 for path, tensor in numbers.items()
            ):
                return True
        return False

    def _gap(self, path: str, got: Tensor, want: Tensor, allowed: Numbers) -> float:
        if got.shape != want.shape:
            return math.inf
        return _worst(errors(got, want, self.reference.precisions[path]) / allowed[path])

    def _stages(self, variant: Variant) -> Iterator[Numbers | None]:
        """The outputs, and only on demand the gradients too. None if the variant cannot be computed at all."""
        stages = (self.reference.outputs, self.reference.numbers)[
            : 1 + bool(self.reference.call.grad or self.reference.call.hessian)
        ]
        for stage in stages:
            numbers = None
            with _unless_refused():
                numbers = stage(variant)
            yield numbers
            if numbers is None:
                return

    def _singles(self, failed: list[str]) -> list[Fit]:
        fits = (self._fit((suspect,), failed) for suspect in self.suspects)
        return self._confirmed((fit for fit in fits if fit and self._odds(fit) < _LUCK), failed)

    def _pairs(self, failed: list[str], whole: bool) -> list[Fit]:
        fits, tried, last_pass = [], 0, self.reference.passes + self.passes
        # An edit of the terms costs a share of a pass, by how many of them there are.
        edit = min(self.reference.right.values.numel() / self.reference.call.layout.elements / 8 + 0.02, 1)
        for pair in self._pairings():
            if self.reference.passes + tried * edit > last_pass:
                break
            tried += 1
            if fit := self._fit(pair, failed):
                fits.append(fit)
        credible = [fit for fit in fits if fit.luck * tried < _LUCK_OF_PAIRS]
        if whole:
            # A narrow type has few numbers near the right one, so some pair is bound to round to the candidate.
            credible = [fit for fit in credible if fit.whole and not self._fits_by_rounding(fit, failed)]
        return self._confirmed(credible, failed)[:1]

    def _fits_by_rounding(self, fit: Fit, failed: list[str]) -> bool:
        return fit.variant.precision is not None and all(self.got[path].numel() == 1 for path in failed)

    def _pairings(self) -> Iterator[tuple[Suspect, Suspect]]:
        """The cheap and the likely first. Pairs with the same first member share its forward pass."""
        able = self._reproducible()
        fronts = [each for each in able if any(each.variant.front)]
        backs = [each for each in able if not any(each.variant.front)]
        usual_fronts, usual_backs = ([each for each in group if not each.variant.rare] for group in (fronts, backs))
        rounds: list[Iterable[tuple[Suspect, Suspect]]] = [
            combinations(usual_backs, 2),
            product(usual_fronts, usual_backs),
            combinations(usual_fronts, 2),
            product((each for each in able if each.variant.rare), usual_backs),
        ]
        for pairs in rounds:
            for one, other in pairs:
                distinct = one.fault is not other.fault or one.fault.slug == "option-ignored"
                if distinct and not (one.variant.formula and other.variant.formula):
                    yield one, other

    def _fit(self, suspects: tuple[Suspect, ...], failed: Collection[str]) -> Fit | None:
        """A cheap test that the variant comes much closer to the failed numbers than the right formula does."""
        variant = suspects[0].variant if len(suspects) == 1 else suspects[0].variant + suspects[1].variant
        if variant.telltale:
            marked = variant.telltale({path: self.got[path] for path in failed if path in self.excess}, self.want)
            return Fit(suspects, variant, 1.0, 0.0, False) if marked else None
        shares: dict[str, float] = {}
        numbers = None
        for numbers in self._stages(variant):
            if numbers is None:
                return None
            for path in numbers.keys() - shares.keys():
                shares[path] = self._share(path, numbers[path], variant)
                if path in failed and shares[path] >= 1:
                    return None
                # A usual fault may be in the backward pass alone. For the others that is not worth a pass.
                if shares[path] == math.inf and (variant.rare or len(suspects) > 1):
                    return None
        if not numbers or not shares.keys() >= set(failed) or not self._breaks_alike(numbers):
            return None
        luck = math.prod(shares[path] ** min(self.got[path].numel(), 2) for path in failed)
        whole = all(
            self._residue(path, numbers[path], self.allowed) <= min(max(2 * self.worst[path], _SUSPICIOUS_FROM), 1)
            for path in numbers.keys() - set(failed)
        )
        # Where the candidate is not finite, the variant that spoils most would always seem to fit best.
        least = _SCREEN_SHARE if any(self.distance[path] == math.inf for path in failed) else 0
        return Fit(suspects, variant, max(least, *(shares[path] for path in failed)), luck, whole)

    def _share(self, path: str, faulty: Tensor, variant: Variant) -> float:
        got, allowed = self.got[path], self.allowed[path]
        if faulty.shape != got.shape:
            return math.inf
        gaps = self._gaps(path, faulty)
        if not gaps.numel():
            return 0.0
        sizes = faulty.abs().nan_to_num(0, 0)
        roundoff = format_of(variant.precision or self.reference.precisions[path]).roundoff
        slack = max(_SCREEN_ROUNDINGS * roundoff, _SCREEN_SHARE) * (sizes + sizes.mean())
        if (gaps > slack + (4 * allowed if path in self.excess else 0)).any():
            return math.inf
        if self.distance[path] == math.inf:
            return _size(gaps / (sizes.mean() + format_of(self.reference.precisions[path]).negligible)) / gaps.numel()
        # No fit can be known to be closer than the candidate's own rounding.
        blur = format_of(self.reference.precisions[path]).roundoff / 2 * sizes
        return _size(torch.maximum(gaps, blur) / allowed) / max(self.distance[path], 1e-300)

    def _gaps(self, path: str, faulty: Tensor) -> Tensor:
        """Once a variant overflows, whether NaN or infinity comes out, and what its gradient is, are accidents."""
        got = self.got[path]
        gaps = errors(got, faulty, self.reference.precisions[path])
        if math.isfinite(float(gaps.sum())):
            return gaps
        broken, lost = ~faulty.isfinite(), ~got.isfinite() | (got == 0)  # a mask, or 1 / infinity, leaves 0
        return gaps.masked_fill(broken if path.startswith("grads") else broken & lost, 0)

    def _residue(self, path: str, faulty: Tensor, allowed: Numbers) -> float:
        return _worst(self._gaps(path, faulty) / allowed[path]) if faulty.shape == self.got[path].shape else math.inf

    def _breaks_alike(self, numbers: Numbers) -> bool:
        return all(tensor.isfinite().all() for tensor in numbers.values()) or not all(
            tensor.isfinite().all() for tensor in self.got.values()
        )

    def _odds(self, fit: Fit) -> float:
        fault, variant = fit.suspects[0]
        rivals = sum(each.fault is fault and each.variant.rare <= variant.rare for each in self.suspects)
        return fit.luck * rivals

    def _ranked(self, fits: Iterable[Fit]) -> list[Fit]:
        """The best fit of each fault, without those that another fault beats by far."""
        ordered = sorted(fits, key=lambda fit: fit.misfit)
        best = {tuple(each.fault for each in fit.suspects): fit for fit in reversed(ordered)}
        kept = [fit for fit in best.values() if not _beaten(fit, ordered)]
        declared = list(FAULTS.values())
        return sorted(
            kept,
            key=lambda fit: (
                not fit.whole,
                sum(each.fault.general for each in fit.suspects),
                fit.misfit > 1.2 * ordered[0].misfit,
                fit.variant.rare,
                declared.index(fit.suspects[0].fault),
            ),
        )

    def _confirmed(self, fits: Iterable[Fit], failed: list[str]) -> list[Fit]:
        """Those that reproduce the failed numbers within their own tolerance, which is costly to work out."""
        confirmed: list[Fit] = []
        attempts = 0
        for fit in sorted(fits, key=lambda fit: fit.misfit):
            faults = [each.fault for each in fit.suspects]
            if _beaten(fit, confirmed):
                break
            if any(faults == [each.fault for each in other.suspects] for other in confirmed):
                continue
            numbers = self.reference.numbers(fit.variant)
            if not self._within_rounding(numbers, failed):
                if (attempts := attempts + 1) > _CONFIRMATIONS and not fit.variant.telltale:
                    continue
                precisions = {path: fit.variant.precision or self.reference.precisions[path] for path in failed}
                allowed = tolerance.allowances(self.reference, fit.variant, numbers, precisions)
                if any(self._residue(path, numbers[path], allowed) > 1 for path in failed):
                    continue
            confirmed.append(fit)
        ranked = self._ranked(confirmed)
        return [fit for fit in ranked if fit.whole] or ranked

    def _within_rounding(self, numbers: Numbers, failed: list[str]) -> bool:
        """A shortcut: agreement to a few roundings is within any tolerance."""
        formats = {path: format_of(self.reference.precisions[path]) for path in failed}
        least = {
            path: tolerance.ROUNDINGS * form.roundoff * numbers[path].abs().nan_to_num(0, 0) + form.negligible
            for path, form in formats.items()
        }
        return all(self._residue(path, numbers[path], least) <= 1 for path in failed)


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Where torch refuses a variant's shapes or options, a program with that fault would have given no numbers."""
    try:
        yield
    except (torch.OutOfMemoryError, LimitError):
        raise
    except (RuntimeError, IndexError, ValueError):
        pass


def _variants(fault: Fault, reference: Reference) -> Iterator[Variant]:
    with _unless_refused():
        yield from fault.variants(reference)


def _beaten(fit: Fit, others: Iterable[Fit]) -> bool:
    """A framework may match to the last bit, which says nothing against the fault that it has."""
    return any(fit.misfit > _MUCH_BETTER * other.misfit for other in others if not other.suspects[0].fault.alone)


def _named(fits: Iterable[Fit]) -> list[Suspect]:
    """Each fault once, unless one fit has it twice, as with two options ignored."""
    named: list[Suspect] = []
    for fit in fits:
        known = {each.fault for each in named}
        named += sorted((each for each in fit.suspects if each.fault not in known), key=lambda each: each.fault.general)
    return named


def _worst(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _size(tensor: Tensor) -> float:
    """The Euclidean norm, which must not overflow."""
    worst = _worst(tensor)
    return worst * float((tensor / worst).norm()) if 0 < worst < math.inf else worst
