"""Pairs of changes are too many to run, so their numbers are predicted from those that each change gives alone."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lossd.verify.evidence import Witness
from lossd.verify.hypotheses import Group, Hypothesis

_MOST_RUN = 8
_LEAST_EFFECT = 0.01  # of the error: small effects are so many that one would make up for whatever another leaves
_MOST_MISFIT = 1e-3


class Shortlist(NamedTuple):
    pairs: list[Group]
    rivals: int  # how many of the pairs predicted so far came near, any of which luck might have chosen


def shortlists(samples: Mapping[Hypothesis, list[float]], witnesses: Sequence[Witness]) -> Iterator[Shortlist]:
    """The likelier first. Changes to separate terms add up, and a factor multiplies whatever comes before it."""
    if not witnesses or any(witness.degenerate for witness in witnesses):
        return
    got, want = torch.tensor([(each.got, each.want) for each in witnesses], dtype=torch.float64).unbind(1)
    error = (got - want).norm()

    def distinct(hypotheses: list[Hypothesis]) -> tuple[list[Hypothesis], Tensor]:
        kept = list({tuple(f"{x:.9g}" for x in samples[each]): each for each in reversed(hypotheses)}.values())[::-1]
        numbers = torch.tensor([samples[each] for each in kept], dtype=torch.float64).reshape(-1, len(witnesses))
        telling = (numbers - want).norm(dim=1) > _LEAST_EFFECT * error
        return [each for each, keep in zip(kept, telling.tolist(), strict=True) if keep], numbers[telling]

    scaling = {each for each in samples if each.variant.only_rescales and not each.variant.offset}
    factors, scaled = distinct([each for each in samples if each in scaling and not each.variant.rare])
    usual, of_usual = distinct([each for each in samples if each not in scaling and not each.variant.rare])
    rare, of_rare = distinct([each for each in samples if not each.variant.only_rescales and each.variant.rare])
    multipliers = scaled.new_tensor([each.variant.factor for each in factors])[:, None]
    once = torch.ones(len(usual), len(usual), dtype=torch.bool).triu(1)[..., None]
    rivals = 0
    for firsts, seconds, predicted in (
        (usual, factors, of_usual[:, None] * multipliers),
        (usual, usual, (of_usual[:, None] + of_usual - want).where(once, torch.inf)),
        (rare, factors, of_rare[:, None] * multipliers),
    ):
        rivals += int(((predicted[..., 0] - got[0]).abs() <= witnesses[0].reach).sum())
        misfits = (predicted - got).norm(dim=-1) / error
        close = (misfits < _MOST_MISFIT).nonzero().tolist()
        # Of those that fit alike, the simpler stay first.
        close.sort(key=lambda at: round(float(misfits[at[0], at[1]]), 9))
        pairs: list[Group] = [(firsts[one], seconds[other]) for one, other in close]
        yield Shortlist([pair for pair in pairs if pair[0].variant.combines_with(pair[1].variant)][:_MOST_RUN], rivals)
