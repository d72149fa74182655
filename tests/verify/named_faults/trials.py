"""Drawing a kernel with one named fault, and asking lossd for its cause."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lossd.limits import Limits
from lossd.verify import diagnosis
from tests.verify.named_faults import kernels, problems
from tests.verify.named_faults.kernels import Answer
from tests.verify.named_faults.problems import Dice, Problem

# A fault that moves no number by more than this many roundings of its tensor's largest did not act on that input.
_ROUNDINGS = 64


class Trial(NamedTuple):
    loss: str
    faults: tuple[str, ...]
    verdict: str
    named: list[str]

    @property
    def explained(self) -> bool:
        return set(self.faults) <= set(self.named[:2])


def trial(seed: int, dtype: torch.dtype) -> Trial:
    problem, fault, answer = candidate(seed, dtype)
    reply = diagnose(problem, answer)
    return Trial(problem.loss, (fault,), reply["verdict"], [cause["slug"] for cause in reply["causes"]])


def candidate(seed: int, dtype: torch.dtype) -> tuple[Problem, str, Answer]:
    random = np.random.default_rng([seed, dtype.itemsize, False, 1])
    fault = list(problems.FAULTS)[seed % len(problems.FAULTS)]
    losses, needs = problems.FAULTS[fault]
    while True:
        dice = Dice(random)
        loss = dice.pick(*(each for each in problems.EVERY if each in losses))
        problem, program = problems.draw(loss, dtype, Dice(random, needs.split())), int(random.integers(1 << 62))
        mended, answer = (kernels.run(problem, faults, program) for faults in ((), (fault,)))
        if mended.loss.isfinite().all() and _differ(answer, mended):
            return problem, fault, answer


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
