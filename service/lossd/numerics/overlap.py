"""One less the Dice or Tversky score of predicted and true regions, for each row and class.

The stable forms add up the misses by themselves, since 1 less a score near 1 would keep no digits.
"""

from typing import NamedTuple

from torch import Tensor

from lossd.numerics.elementary import expm1, fraction, ramp, sigmoid, square
from lossd.numerics.primitives import primitive
from lossd.numerics.softmax import log_softmax


class Regions(NamedTuple):
    """Tensors of shape (rows, classes, ...)."""

    p: Tensor
    not_p: Tensor  # 1 - p, with the digits that the subtraction would lose
    target: Tensor
    soft: bool  # the overlap is min(p, target), not their product
    batch: bool  # the rows are pooled

    def pooled(self, values: Tensor) -> Tensor:
        return values[..., None].flatten(2).sum((0, 2) if self.batch else 2)

    def intersection(self) -> Tensor:
        if not self.soft:
            return self.pooled(self.p * self.target)
        # The sign of p - target, which still shows where p has rounded to the target. A tie is shared.
        above = (self.p * (1 - self.target) - self.not_p * self.target).detach().sign()
        return self.pooled(self.p * (1 - above) / 2 + self.target * (1 + above) / 2)

    def false_positives_and_negatives(self) -> tuple[Tensor, Tensor]:
        extra, missed = self.p * (1 - self.target), self.not_p * self.target
        return (ramp(extra - missed), ramp(missed - extra)) if self.soft else (extra, missed)


@primitive
def probability_and_complement(logits: Tensor, across_classes: bool) -> tuple[Tensor, Tensor]:
    p = log_softmax(logits, 1).exp() if across_classes else logits.sigmoid()
    return p, 1 - p


@probability_and_complement.stable
def _(logits: Tensor, across_classes: bool) -> tuple[Tensor, Tensor]:
    if not across_classes:
        return sigmoid(logits), sigmoid(-logits)
    logs = log_softmax(logits, 1)
    return logs.exp(), -expm1(logs)


@primitive
def dice(regions: Regions, squared: bool, jaccard: bool, smooth_nr: float, smooth_dr: float) -> Tensor:
    p, target = (regions.p**2, regions.target**2) if squared else (regions.p, regions.target)
    intersection, total = regions.intersection(), regions.pooled(p) + regions.pooled(target)
    denominator = 2 * (total - intersection) if jaccard else total
    return 1 - (2 * intersection + smooth_nr) / (denominator + smooth_dr)


@dice.stable
def _(regions: Regions, squared: bool, jaccard: bool, smooth_nr: float, smooth_dr: float) -> Tensor:
    extra, missed = regions.false_positives_and_negatives()
    misses = regions.pooled(square(extra - missed) if squared else extra + missed) * (2 if jaccard else 1)
    return _one_less_score(2 * regions.intersection(), misses, smooth_nr, smooth_dr)


@primitive
def generalized_dice(regions: Regions, weights: Tensor, smooth_nr: float, smooth_dr: float) -> Tensor:
    """One score for all the classes, each with its weight."""
    intersection = (regions.intersection() * weights).sum(-1, keepdim=True)
    total = ((regions.pooled(regions.p) + regions.pooled(regions.target)) * weights).sum(-1, keepdim=True)
    return 1 - (2 * intersection + smooth_nr) / (total + smooth_dr)


@generalized_dice.stable
def _(regions: Regions, weights: Tensor, smooth_nr: float, smooth_dr: float) -> Tensor:
    extra, missed = regions.false_positives_and_negatives()
    hits, misses = (
        (each * weights).sum(-1, keepdim=True) for each in (regions.intersection(), regions.pooled(extra + missed))
    )
    return _one_less_score(2 * hits, misses, smooth_nr, smooth_dr)


@primitive
def tversky(regions: Regions, alpha: float, beta: float, smooth_nr: float, smooth_dr: float) -> Tensor:
    intersection = regions.intersection()
    false_positives = regions.pooled(regions.p) - intersection
    false_negatives = regions.pooled(regions.target) - intersection
    denominator = intersection + alpha * false_positives + beta * false_negatives
    return 1 - (intersection + smooth_nr) / (denominator + smooth_dr)


@tversky.stable
def _(regions: Regions, alpha: float, beta: float, smooth_nr: float, smooth_dr: float) -> Tensor:
    extra, missed = regions.false_positives_and_negatives()
    return _one_less_score(regions.intersection(), regions.pooled(alpha * extra + beta * missed), smooth_nr, smooth_dr)


def _one_less_score(hits: Tensor, misses: Tensor, smooth_nr: float, smooth_dr: float) -> Tensor:
    return fraction(misses + (smooth_dr - smooth_nr), hits + smooth_nr, hits + misses + smooth_dr)
