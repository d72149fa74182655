"""How well some numbers reproduce a candidate, and how easily luck could have done as well."""

import math
from collections.abc import Collection, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lossd.verify.tolerance import Expected, errors, format_of
from lossd.verify.variants import Numbers, Searchable, Variant

SUSPICIOUS_FROM = 0.15  # of the allowed error
_SCREEN_ROUNDINGS, _SCREEN_SHARE = 32, 1e-3
_WITNESSES, _CONSIDERED = 3, 64
_HONEST_SHARE = 0.1  # of the allowed error, which an honest result is off by
_LUCK_OF_A_PATTERN = 1e-4  # that NaN, infinity or 0 stands in the same places
_LUCK_OF_SPARING, _CLEARLY_WRONG = 0.1, 100  # that a change spares the very elements that are right


class Witness(NamedTuple):
    """One wrong element. Most hypotheses are refuted by a few of these, with no look at the rest."""

    position: int
    got: float
    want: float  # NaN where the shapes differ
    allowed: float
    blur: float  # half its last digit: no match can be known to be closer
    scale: float  # of its tensor

    @property
    def degenerate(self) -> bool:
        return abs(self.got) <= self.allowed / 4 or not math.isfinite(self.got)

    @property
    def reach(self) -> float:
        """How far wrong numbers of this kind spread."""
        error = abs(self.got - self.want)
        return min(error, abs(self.got)) if math.isfinite(error) else abs(self.got)

    def tells_more_than(self, other: "Witness") -> bool:
        """Two elements that are off by the same factor or the same amount are one piece of evidence."""
        if self.degenerate or other.degenerate or not math.isfinite(self.want + other.want):
            return self.got != other.got and not (self.degenerate and other.degenerate)
        noise = 4 * (self.blur * abs(other.want) + other.blur * abs(self.want))
        noise += self.allowed * abs(other.got) / 2 + other.allowed * abs(self.got) / 2
        same_factor = abs(self.got * other.want - other.got * self.want) <= noise and bool(self.want and other.want)
        same_amount = abs(self.got - self.want - other.got + other.want) <= 4 * (self.blur + other.blur)
        return not same_factor and not same_amount


class Match(NamedTuple):
    misfit: float  # what remains of the candidate's error, as a share of it
    luck: float  # the chance that one unrelated hypothesis, of those that come near, would match as well
    whole: bool  # it also agrees with the numbers that it was not asked to explain


class Evidence:
    def __init__(self, reference: Searchable, expected: Expected, got: Numbers) -> None:
        self.precisions, self.printed = reference.precisions, reference.printing.candidate
        self.got, self.want, self.allowed = (
            {path: numbers[path].cpu() for path in got} for numbers in (got, expected.want, expected.allowed)
        )
        self.excess = {
            path: errors(tensor, self.want[path], self.precisions[path]) / self.allowed[path]
            for path, tensor in self.got.items()
            if tensor.shape == self.want[path].shape
        }
        self.worst = {path: _worst(self.excess[path]) if path in self.excess else math.inf for path in got}
        self.witnesses = cache(self._witnesses)

    def beyond(self, share: float) -> list[str]:
        """The paths that are off by more than this share of their allowance, outputs first."""
        paths = [path for path, worst in self.worst.items() if worst > share]
        return sorted(paths, key=lambda path: not path.startswith("outputs."))

    def sample(self, path: str, numbers: Numbers) -> list[float] | None:
        """The elements that stand where the witnesses do."""
        if path not in numbers or numbers[path].shape != self.got[path].shape:
            return None
        flat = numbers[path].reshape(-1)
        return [float(flat[witness.position]) for witness in self.witnesses(path)]

    def comes_close(self, path: str, sample: list[float], variant: Variant) -> bool:
        share = self._screen_share(path, variant)
        for witness, value in zip(self.witnesses(path), sample, strict=True):
            if not math.isfinite(value):
                if not witness.degenerate and path.startswith("outputs."):
                    return False
            elif not math.isfinite(witness.got):
                if abs(value) < format_of(self.precisions[path]).largest:
                    return False
            elif abs(value - witness.got) > share * (abs(value) + witness.scale) + 4 * witness.allowed:
                return False
        # Most variants change little, and so come as close as the right numbers do.
        first = zip(self.witnesses(path)[:1], sample, strict=False)
        return not any(math.isfinite(value) and 2 * abs(value - it.got) > abs(it.want - it.got) for it, value in first)

    def rivals(self, path: str, samples: Iterable[list[float]]) -> int:
        """How many different results, among these, come near enough to have matched by luck."""
        for witness in self.witnesses(path)[:1]:
            if not witness.degenerate:
                near = (first for first, *_ in samples if abs(first - witness.got) <= witness.reach)
                return max(len({round((each - witness.got) / (2 * witness.blur)) for each in near}), 1)
        return 1

    def match(self, numbers: Numbers, paths: Collection[str], variant: Variant) -> Match | None:
        """None unless the numbers come much closer to those at `paths` than the right ones do."""
        if not numbers.keys() >= set(paths) or (_all_finite(self.got) and not _all_finite(numbers)):
            return None
        misfit = max(self._misfit(path, numbers[path], variant) for path in paths)
        if misfit >= 1:
            return None
        whole = all(
            self.residue(path, numbers[path], self.allowed[path]) <= min(max(2 * self.worst[path], SUSPICIOUS_FROM), 1)
            for path in numbers.keys() - set(paths)
        )
        return Match(misfit, self._luck(numbers, paths, variant), whole)

    def residue(self, path: str, faulty: Tensor, allowed: Tensor) -> float:
        return _worst(self._gaps(path, faulty) / allowed) if faulty.shape == self.got[path].shape else math.inf

    def is_within_rounding(self, path: str, faulty: Tensor, variant: Variant) -> bool:
        """Whether the variant reproduces the candidate by a tolerance that takes no further pass to work out."""
        form, sizes = format_of(self.precisions[path]), faulty.abs().nan_to_num(0, 0)
        allowed = 4 * form.roundoff * sizes + form.negligible + self._printed(path)
        if self.precisions[path].itemsize > 2 and sizes.numel() > 1:
            allowed = allowed + 8 * form.roundoff * _worst(sizes)
        if path in self.excess and (right := _worst(self.want[path].abs().nan_to_num(0, 0))):
            allowed = allowed + self.allowed[path] * min(_worst(sizes) / right, max(abs(variant.factor), 1))
        return self.residue(path, faulty, allowed) <= 1

    def common_factor(self) -> float | None:
        """The one number, plain or not, that takes the right numbers to the wrong ones, if there are several."""
        paths = self.beyond(1)
        if not all(math.isfinite(self.worst[path]) for path in paths):
            return None
        got, want, allowed = (
            torch.cat([each[path].flatten() for path in paths]) for each in (self.got, self.want, self.allowed)
        )
        factor = float(got @ want / (want @ want))
        fits = ((got - factor * want).abs() <= 2 * allowed * abs(factor)).all()
        return factor if fits and len(want.abs().unique()) > 2 else None

    def shows(self, numbers: Numbers) -> bool:
        """Whether these numbers would have failed."""
        return any(
            tensor.shape != self.want[path].shape
            or _worst(errors(tensor, self.want[path], self.precisions[path]) / self.allowed[path]) > 1
            for path, tensor in numbers.items()
        )

    def _witnesses(self, path: str) -> list[Witness]:
        """The worst elements that each tell something new; plain numbers before NaN, infinity and 0."""
        got, alike = self.got[path].reshape(-1), path in self.excess
        excess = self.excess[path].reshape(-1).nan_to_num(posinf=1e300) if alike else got.abs().nan_to_num(1, 1) + 2
        wrong = excess > (1 if self.worst[path] > 1 else SUSPICIOUS_FROM)
        ranks = excess.log().where(self._is_telling(path).reshape(-1), -1e3).where(wrong, -math.inf)
        scale = float(got.abs().nan_to_num(0, 0).mean()) if len(got) else 0.0
        blurs, chosen = self._blur(path).reshape(-1), list[Witness]()
        for index in ranks.topk(min(_CONSIDERED, int(wrong.sum()))).indices.tolist():
            want, allowed = (
                (float(each[path].reshape(-1)[index]) for each in (self.want, self.allowed)) if alike else (math.nan, 0)
            )
            witness = Witness(index, float(got[index]), want, allowed + float(blurs[index]), float(blurs[index]), scale)
            if len(chosen) < _WITNESSES and all(witness.tells_more_than(other) for other in chosen):
                chosen.append(witness)
        return chosen

    def _is_telling(self, path: str) -> Tensor:
        """Not NaN, infinity, 0 or what rounding leaves of a 0."""
        got = self.got[path]
        return got.isfinite() & (got.abs() > (self.allowed[path] / 4 if path in self.excess else 0))

    def _is_partly_right(self, path: str) -> bool:
        failed = _CLEARLY_WRONG < self.worst[path] < math.inf
        return failed and bool((self._is_telling(path) & (self.excess[path] <= 1)).any())

    def _luck(self, numbers: Numbers, paths: Collection[str], variant: Variant) -> float:
        counted: list[Witness] = []
        luck = 1.0
        for path in paths:
            for witness, value in zip(self.witnesses(path), self.sample(path, numbers) or (), strict=True):
                if len(counted) == _WITNESSES or not all(witness.tells_more_than(other) for other in counted):
                    continue
                counted.append(witness)
                if witness.degenerate:
                    patterned = bool(self._is_telling(path).any())
                    luck *= _LUCK_OF_A_PATTERN if patterned or variant.degenerate else 1
                elif math.isfinite(value):
                    luck *= min(max(abs(value - witness.got), witness.blur) / witness.reach, 1)
        if any(self._is_partly_right(path) for path in paths):
            luck *= _LUCK_OF_SPARING
        return luck

    def _misfit(self, path: str, faulty: Tensor, variant: Variant) -> float:
        if faulty.shape != self.got[path].shape:
            return math.inf
        gaps, sizes = self._gaps(path, faulty), faulty.abs().nan_to_num(0, 0)
        if not gaps.numel():
            return 0.0
        slack = self._screen_share(path, variant) * (sizes + sizes.mean()) + self._printed(path)
        if (gaps > slack + (4 * self.allowed[path] if path in self.excess else 0)).any():
            return math.inf
        if self.worst[path] == math.inf:
            # Where the candidate is not finite, the variant that spoils most would always seem to fit best.
            return _SCREEN_SHARE
        least = self._blur(path) / self.allowed[path]
        if self.worst[path] > 1:
            least = least.clamp(min=_HONEST_SHARE)
        return _size(torch.maximum(gaps / self.allowed[path], least)) / max(_size(self.excess[path]), 1e-300)

    def _screen_share(self, path: str, variant: Variant) -> float:
        return max(_SCREEN_ROUNDINGS * format_of(variant.precision or self.precisions[path]).roundoff, _SCREEN_SHARE)

    def _printed(self, path: str) -> Tensor | float:
        return self.printed[path].cpu() if path in self.printed else 0.0

    def _blur(self, path: str) -> Tensor:
        form = format_of(self.precisions[path])
        return form.roundoff / 2 * self.got[path].abs().nan_to_num(0, 0) + self._printed(path) + form.negligible

    def _gaps(self, path: str, faulty: Tensor) -> Tensor:
        """Once a variant overflows, whether NaN or infinity comes out, and what its gradient is, are accidents."""
        got = self.got[path]
        gaps = errors(got, faulty, self.precisions[path])
        if math.isfinite(float(gaps.sum())):
            return gaps
        broken, lost = ~faulty.isfinite(), ~got.isfinite() | (got == 0)  # a mask, or 1 / infinity, leaves 0
        return gaps.masked_fill(broken & lost if path.startswith("outputs.") else broken, 0)


def _all_finite(numbers: Numbers) -> bool:
    return all(tensor.isfinite().all() for tensor in numbers.values())


def _worst(tensor: Tensor) -> float:
    return float(tensor.max()) if tensor.numel() else 0.0


def _size(tensor: Tensor) -> float:
    """The Euclidean norm, which must not overflow."""
    worst = _worst(tensor)
    return worst * float((tensor / worst).norm()) if 0 < worst < math.inf else worst
