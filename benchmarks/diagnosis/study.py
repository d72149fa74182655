"""Drawing candidates, judging them with lossd and with `torch.testing.assert_close`, and counting."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.diagnosis import kernels, problems
from benchmarks.diagnosis.kernels import Answer
from benchmarks.diagnosis.problems import Dice, Problem
from lossd.limits import Limits
from lossd.verify import diagnosis

# A fault that moves no number by more than this many roundings of its tensor's largest did not act on that input.
_ROUNDINGS = 4
_PAIRED = (
    (
        "sum-for-mean",
        "ignored-counted-in-mean",
        "weighted-mean-by-count",
        "half-factor",
        "log-base-2",
        "grad-sign-flipped",
    ),
    ("softmax-twice", "label-off-by-one", "swapped-arguments", "option-ignored", "wrong-axis", "squared-distance"),
)


class Trial(NamedTuple):
    seed: int
    loss: str
    dtype: str
    faults: tuple[str, ...]
    verdict: str
    named: list[str]
    close: bool  # by torch.testing.assert_close, against float64 results rounded to the type

    @property
    def explained(self) -> bool:
        return set(self.faults) <= set(self.named[:2])


def trial(seed: int, dtype: torch.dtype, fault_count: int) -> Trial:
    problem, faults, answer, program = candidate(seed, dtype, fault_count)
    reply = diagnose(problem, answer)
    named = [cause["slug"] for cause in reply["causes"]]
    close = _close(answer, kernels.run_torch(problem, program, torch.float64))
    return Trial(seed, problem.loss, str(dtype).removeprefix("torch."), faults, reply["verdict"], named, close)


def candidate(seed: int, dtype: torch.dtype, fault_count: int) -> tuple[Problem, tuple[str, ...], Answer, int]:
    random = np.random.default_rng([seed, dtype.itemsize, dtype == torch.float16, fault_count])
    slugs = [slug for slug in problems.FAULTS if dtype.itemsize > 2 or slug != "lower-precision"]
    while True:
        dice = Dice(random)
        faults = [(), (slugs[seed % len(slugs)],), tuple(dice.pick(*group) for group in _PAIRED)][fault_count]
        able = [loss for loss in problems.EVERY if all(loss in problems.FAULTS[slug][0] for slug in faults)]
        if not able:
            continue
        needs = [need for slug in faults for need in problems.FAULTS[slug][1].split()]
        problem, program = problems.draw(dice.pick(*able), dtype, Dice(random, needs)), int(random.integers(1 << 62))
        mended = kernels.run(problem, (), program)
        if not mended.loss.isfinite().all():  # the right answer overflows float16
            continue
        if not faults:
            # In 16 bits some of torch's CPU kernels keep a running sum in 16 bits, which is a fault.
            own = dtype.itemsize > 2 and problem.loss != problems.SOFT_MARGIN and dice.has("torch's own", 0.25)
            return problem, faults, kernels.run_torch(problem, program) if own else mended, program
        answer = kernels.run(problem, faults, program)
        fewer = (kernels.run(problem, set(faults) - {slug}, program) for slug in faults)
        if all(_differ(answer, other) for other in fewer):
            return problem, faults, answer, program


def diagnose(problem: Problem, answer: Answer) -> dict[str, Any]:
    request: dict[str, Any] = {"inputs": problem.inputs, "params": problem.params}
    request["candidate"] = {"outputs": {"loss": answer.loss}, "grads": answer.grads}
    if answer.upstream is not None:
        request["grad_outputs"] = {"loss": answer.upstream}
    return diagnosis.prepare(problem.loss, request, Limits(), "cpu").run()


def _pairs(one: Answer, other: Answer) -> Iterator[tuple[Tensor, Tensor]]:
    yield one.loss, other.loss
    yield from zip(one.grads.values(), other.grads.values(), strict=True)


def _differ(one: Answer, other: Answer) -> bool:
    for got, want in _pairs(one, other):
        slack = _ROUNDINGS * torch.finfo(got.dtype).eps / 2 * float(want.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(got.double(), want.double(), rtol=0, atol=slack, equal_nan=True):
            return True
    return False


def _close(answer: Answer, exact: Answer) -> bool:
    try:
        for got, want in _pairs(answer, exact):
            torch.testing.assert_close(got, want.to(got.dtype))
    except AssertionError:
        return False
    return True


def summary(trials: list[Trial]) -> list[str]:
    """One row of the table: false alarms and missed faults of both judges, and the causes named."""
    right, faulty, doubly = ([each for each in trials if len(each.faults) == count] for count in range(3))
    return [
        _rate(each.verdict != "pass" for each in right),
        _rate(not each.close for each in right),
        _rate(each.verdict == "pass" for each in faulty),
        _rate(each.close for each in faulty),
        _rate(each.explained for each in faulty if each.verdict != "pass"),
        _rate(each.explained for each in doubly),
    ]


def _rate(outcomes: Iterable[bool]) -> str:
    listed = list(outcomes)
    return f"{sum(listed)} of {len(listed)} ({sum(listed) / max(len(listed), 1):.1%})"
