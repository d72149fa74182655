"""Holding the candidate's tensors to what rounding can do between the given value before each and itself.

Every element is allowed a few roundings of its own size and of its tensor's, which takes one pass to check. A tensor
that needs more is computed again in a wider type, and is also allowed what runs with random rounding move it by.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.verify.checks import check
from lossd.verify.networks.noise import Noise
from lossd.verify.networks.request import Claim, DType, Key, narrowest
from lossd.verify.networks.runner import Runner
from lossd.verify.rounding import format_of
from lossd.verify.tolerance import Expected, errors
from lossd_client.wire.dtypes import NAMES
from lossd_client.wire.json_form import Document

RUNS = 16
_ROUNDINGS, _ROUNDINGS_IN_16_BITS = 8, 3  # of an element's own size, and of its tensor's typical one
_SAMPLE = 512
_EXACT = 1e-300  # what a whole number is allowed: nothing, in a form that can be divided by
_NEEDED_MORE = 1.0  # added to the mean excess for each widening of the tolerance that a tensor needed
_MOST_LOCAL = 32  # times the typical size, since a row may hold a mask
_DECISIVE = 1e3  # the odds against further runs moving a tensor as far as the candidate is off
# A mask is "minus a lot", and each port and each type has its own idea of that.
_MASK, _LEAST_MASK = -1e30, -1e3


@dataclass(frozen=True, eq=False)
class LayerFinding:
    claim: Claim
    check: Document
    mean_excess: float  # of a tensor that passes: its errors, as shares of the least that they are allowed
    precision: DType
    want: Tensor | None = None  # kept, with `allowed`, for a wrong tensor only
    allowed: Tensor | None = None

    @property
    def ok(self) -> bool:
        return bool(self.check["ok"])


class Span(NamedTuple):
    """What lies between a value and the given values that it is computed from."""

    terms: float = 0
    steps: int = 0
    precision: DType | None = None  # the narrowest among those values


@dataclass
class Judge:
    runner: Runner
    printed_inputs: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._spans: dict[str, Span] = {}
        flowing: dict[str, Span] = {}
        for node in self.runner.nodes:
            before = _joined([flowing[name] for name in node.inputs if name in flowing])
            for name in node.outputs:
                span = Span(before.terms + self.runner.terms.get(name, 0), before.steps + 1, before.precision)
                claim = self.runner.forced.get(name)
                self._spans[name], flowing[name] = span, Span(precision=claim.precision) if claim else span
        # A gradient may sum over any tensor, and passes through every layer.
        largest = max(self.runner.specs[name].extent for name in self._spans if name in self.runner.specs)
        given = [Span(precision=claim.precision) for claim in self.runner.forced.values()]
        self._whole = _joined([Span(largest + sum(self.runner.terms.values()), len(self._spans)), *given])

    def span(self, claim: Claim) -> Span:
        """With the type that the claim is held to."""
        span = self._whole if claim.key[0] == "grads" else self._spans.get(claim.value, Span())
        return span._replace(precision=narrowest(claim.precision, span.precision or claim.precision))

    def precision(self, claim: Claim) -> DType:
        return self.span(claim).precision or claim.precision

    def findings(self, claims: Sequence[Claim], changes: Mapping[str, Any] = {}) -> dict[Claim, LayerFinding]:
        found: dict[Claim, LayerFinding] = {}
        doubtful: dict[DType, list[Claim]] = defaultdict(list)
        by_key = _by_key(claims)
        precisions = set(map(self.precision, claims))
        with self.runner.with_vectors_in(precisions):
            for key, want in self.runner.run(by_key, working_type(precisions), None, changes):
                for claim in by_key[key]:
                    if finding := self._at_sight(claim, want, False) or self._at_sight(claim, want, True):
                        found[claim] = finding
                    else:
                        doubtful[self.precision(claim)].append(claim)
        for precision, group in doubtful.items():
            found |= self._with_noise(group, precision, changes)
        return {claim: found[claim] for claim in claims}

    def closely(self, finding: LayerFinding) -> LayerFinding:
        """With the right numbers from a wider type, and the least that they are allowed."""
        claim = finding.claim
        [(_, want)] = self.runner.run([claim.key], _wider(finding.precision))
        return replace(finding, want=want, allowed=self.least_allowed(claim, want).nan_to_num_(1, 1))

    def least_allowed(self, claim: Claim, want: Tensor, *, by_row: bool = False) -> Tensor:
        span, form = self.span(claim), format_of(self.precision(claim))
        # Sums of 16-bit numbers are to be kept in float32.
        sums = min(form.roundoff, 2.0**-24) * math.sqrt(span.terms)
        error = form.roundoff * (_ROUNDINGS if self.precision(claim).itemsize > 2 else _ROUNDINGS_IN_16_BITS)
        own, shared = error + sums, error * math.sqrt(span.steps) + 4 * sums
        sizes, usual = want.abs(), typical(want)
        local = _local_sizes(sizes, usual) if by_row and want.ndim > 1 else None
        allowed = sizes.mul_(own).add_(shared * usual + form.negligible)
        if local is not None:
            allowed.add_(local, alpha=shared)
        return allowed if claim.printed is None or claim.printed.shape != want.shape else allowed.add_(claim.printed)

    def _at_sight(self, claim: Claim, want: Tensor, by_row: bool) -> LayerFinding | None:
        precision = self.precision(claim)
        if claim.got.shape != want.shape or not want.numel():
            return _finding(claim, want, torch.ones((), dtype=torch.float64).expand(want.shape), precision)
        allowed = self._least(claim, want, by_row)
        excess = torch.sub(_like(claim.got, allowed), _like(want, allowed)).abs_().div_(allowed)
        position = int(excess.numpy().argmax())  # NaN counts as the largest
        worst = float(excess.reshape(-1)[position])
        if not worst <= 1:
            finding = _finding(claim, want, allowed, precision) if not math.isfinite(worst) else None
            return finding if finding and finding.ok else None
        index = tuple(map(int, np.unravel_index(position, want.shape)))
        one = _finding(claim, want[index], allowed[index], precision, claim.got[index]).check
        whole = {"shape": list(want.shape), "want_shape": list(want.shape), "count": want.numel(), "index": list(index)}
        return LayerFinding(claim, one | whole, _NEEDED_MORE * by_row + float(excess.mean()), precision)

    def _least(self, claim: Claim, want: Tensor, by_row: bool = True) -> Tensor:
        if want.is_floating_point():
            return self.least_allowed(claim, want, by_row=by_row)
        return torch.full(want.shape, _EXACT, dtype=torch.float64)

    def _with_noise(
        self, claims: list[Claim], precision: DType, changes: Mapping[str, Any]
    ) -> dict[Claim, LayerFinding]:
        """A tensor takes part in no more runs than it needs to pass, or to fail beyond doubt."""
        dtype, pending, found = _wider(precision), _by_key(claims), {}
        wants = dict(self.runner.run(pending, dtype, None, changes))
        trials = {claim: _Trial(claim, wants[claim.key], self._least(claim, wants[claim.key])) for claim in claims}
        printed = {name: claim.printed for name, claim in self.runner.forced.items() if claim.printed is not None}
        for runs in range(RUNS + 1):
            if runs:
                noise = Noise(precision, runs, {**self.printed_inputs, **printed})
                for key, moved in self.runner.run(pending, dtype, noise, changes):
                    for claim in pending[key]:
                        trials[claim].widen(moved)
            for claim, trial in list(trials.items()):
                smooth = self.runner.smooth and claim.key[0] == "outputs"
                if runs == RUNS or trial.is_settled(precision, runs if smooth else 0):
                    found[claim] = _finding(claim, trial.want, trials.pop(claim).allowed, precision)
            if not (pending := _by_key(trials)):
                break
        return found


class _Trial:
    def __init__(self, claim: Claim, want: Tensor, least: Tensor) -> None:
        self.claim, self.want, self.least = claim, _like(want, least), least.nan_to_num_(1, 1)
        self.allowed, self._most = self.least, torch.zeros_like(least)
        self._gaps: Tensor | None = None

    def widen(self, moved: Tensor) -> None:
        if moved.shape == self.want.shape:
            moves = torch.sub(_like(moved, self.want), self.want).abs_().nan_to_num_(0, 0, 0)
            torch.maximum(self._most, moves, out=self._most)
            # In a few runs an element may by chance hardly move, so it is allowed what a typical one does as well.
            shared = typical(self._most) if self.claim.got.is_floating_point() else 0
            self.allowed = torch.add(self.least, self._most, alpha=1.02).add_(shared)

    def is_settled(self, precision: DType, runs: int) -> bool:
        """An error that is k times the largest move in r runs is matched by the next with a chance of about k**-r."""
        if self._gaps is None:
            self._gaps = errors(_unmasked(_like(self.claim.got, self.want), self.want), self.want, precision)
        worst = float((self._gaps / self.allowed).max())
        if worst <= 1 or runs < 2:
            return worst <= 1
        among_all: bool = worst > (_DECISIVE * self.want.numel()) ** (1 / runs)
        return among_all or bool(self._gaps.max() / self.allowed.max() > _DECISIVE ** (1 / runs))


def working_type(precisions: Iterable[DType]) -> torch.dtype:
    return torch.float64 if any(precision.itemsize == 8 for precision in precisions) else torch.float32


def _wider(precision: DType) -> torch.dtype:
    return torch.float64 if precision.itemsize > 2 else torch.float32


def _local_sizes(sizes: Tensor, usual: float) -> Tensor:
    """What each element's channel and position, or row and column, suggest for the terms that it was made of."""
    table = sizes.flatten(2 if sizes.ndim > 3 else -1)
    rows, columns = table.mean(-1, keepdim=True), table.mean(-2, keepdim=True)
    local = (rows / rows.mean(-2, keepdim=True)).nan_to_num_(0, 0) * columns.nan_to_num_(0, 0)
    return local.clamp_(max=_MOST_LOCAL * usual).reshape(sizes.shape)


def typical(tensor: Tensor) -> float:
    """The median among the distinct sizes in a sample, which neither zeros nor a mask can sway."""
    flat = tensor.reshape(-1).numpy()
    places = np.arange(min(_SAMPLE, len(flat))) * 2654435761 % len(flat)
    sizes = np.unique(np.abs(flat[places]))
    sizes = sizes[(sizes > 0) & (sizes < -_MASK)]
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def _finding(claim: Claim, want: Tensor, allowed: Tensor, precision: DType, got: Tensor | None = None) -> LayerFinding:
    whole_numbers = not claim.got.is_floating_point()
    want, got = _like(want, allowed), _like(claim.got if got is None else got, allowed)
    if got.shape == want.shape:
        got, allowed = _unmasked(got, want), allowed.nan_to_num(1, 1)
    result = check(Expected({"": want}, {"": allowed}), "", got, precision)
    result["dtype"] = str(claim.got.dtype).removeprefix("torch.") if whole_numbers else NAMES[precision]
    if result.get("allowed") == _EXACT:
        result["allowed"] = 0.0
    if not result["ok"]:
        return LayerFinding(claim, result, math.inf, precision, want, allowed)
    return LayerFinding(claim, result, 2 * _NEEDED_MORE, precision)


def _unmasked(got: Tensor, want: Tensor) -> Tensor:
    return got.where((want > _MASK) | ~(got <= _LEAST_MASK), want) if want.numel() and want.min() <= _MASK else got


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.dtype)


def _by_key(claims: Iterable[Claim]) -> dict[Key, list[Claim]]:
    grouped: dict[Key, list[Claim]] = {}
    for claim in claims:
        grouped.setdefault(claim.key, []).append(claim)
    return grouped


def _joined(spans: Sequence[Span]) -> Span:
    precisions = [span.precision for span in spans if span.precision]
    terms, steps = max((span.terms for span in spans), default=0), max((span.steps for span in spans), default=0)
    return Span(terms, steps, narrowest(*precisions) if precisions else None)
