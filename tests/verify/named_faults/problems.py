"""Random calls, drawn so that a given fault has something to act on."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

CE, NLL, KL = "cross_entropy", "nll_loss", "kl_div"
BCE, BCEL = "binary_cross_entropy", "binary_cross_entropy_with_logits"
MSE, L1, HUBER, SMOOTH = "mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"
TRIPLET, NPAIR, SOFT_MARGIN = "triplet_margin_loss", "npair_loss", "soft_margin_loss"
POISSON, GAUSSIAN, COSINE = "poisson_nll_loss", "gaussian_nll_loss", "cosine_embedding_loss"

REGRESSIONS = (MSE, L1, HUBER, SMOOTH)
REDUCING = (CE, CE, NLL, KL, BCE, BCEL, *REGRESSIONS, TRIPLET, SOFT_MARGIN, POISSON, GAUSSIAN, COSINE)
EVERY = (*REDUCING, NPAIR)

# For each fault, the losses that can have it, and what a call needs in order to show it.
FAULTS: dict[str, tuple[tuple[str, ...], str]] = {
    "sum-for-mean": (REDUCING, "mean"),
    "mean-for-sum": (REDUCING, "sum"),
    "ignored-counted-in-mean": ((CE, NLL), "mean ignored ids"),
    "weighted-mean-by-count": ((CE, NLL), "mean weight ids"),
    "batchmean-vs-mean": ((KL, KL, MSE, L1, BCEL), "mean matrix"),
    "mean-of-batch-means": (REDUCING, "mean"),
    "tail-dropped": (REDUCING, ""),
    "softmax-twice": ((CE, NPAIR, BCEL, BCE), ""),
    "missing-log": ((CE, NLL, KL), ""),
    "swapped-arguments": ((KL, BCE, BCEL, POISSON, TRIPLET), "soft"),
    "wrong-axis": ((CE, NPAIR), ""),
    "padded-classes": ((CE, NPAIR), ""),
    "label-off-by-one": ((CE, NLL), "ids"),
    "target-shifted": ((CE, NLL), "ids sequences"),
    "broadcast-all-pairs": (REGRESSIONS, "column reduced"),
    "half-factor": ((MSE, GAUSSIAN, *EVERY), ""),
    "huber-vs-smooth-l1": ((HUBER, SMOOTH), "option"),
    "smoothing-k-minus-1": ((CE,), "ids option"),
    "eps-clipping": ((CE, NLL, KL, BCE, BCEL), "large"),
    "pos-weight-on-both-terms": ((BCEL,), "soft option"),
    "squared-distance": ((TRIPLET,), ""),
    "log-base-2": ((CE, NLL, KL, BCE, BCEL, NPAIR, SOFT_MARGIN), ""),
    "option-ignored": ((CE, BCEL, HUBER, SMOOTH, TRIPLET, NPAIR, COSINE), "option"),
    "exp-overflow": ((CE, NPAIR, BCEL, SOFT_MARGIN), "overflowing"),
    "log-underflow": ((CE, NPAIR, BCEL), "overflowing"),
    "zero-times-infinity": ((CE, KL, BCE), "zeros soft"),
    "half-precision-accumulation": ((CE, MSE, L1, BCEL, HUBER), "long reduced"),
    "lower-precision": (EVERY, ""),
    "grad-not-scaled": (REDUCING, "grad reduced"),
    "grad-sign-flipped": (EVERY, "grad"),
    "grad-on-ignored": ((CE,), "grad ignored ids"),
    "grad-at-zero": ((TRIPLET, BCEL), "grad kink"),
    "upstream-ignored": (EVERY, "grad upstream"),
    "upstream-misapplied": (REDUCING, "grad upstream none"),
}


@dataclass
class Problem:
    loss: str
    dtype: torch.dtype
    inputs: dict[str, Tensor] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    grad: list[str] = field(default_factory=list)
    upstream: bool = False


class Dice:
    """The random choices for one candidate. A need is always met; any other trait appears by chance."""

    def __init__(self, random: np.random.Generator, needs: Collection[str] = ()) -> None:
        self.random, self.needs = random, needs

    def has(self, trait: str, chance: float = 0) -> bool:
        return self.random.random() < chance or trait in self.needs

    def pick(self, *choices: T) -> T:
        return choices[int(self.random.integers(len(choices)))]

    def normal(self, shape: tuple[int, ...], scale: float = 1) -> Tensor:
        return torch.from_numpy(np.asarray(self.random.normal(0, scale, shape)))

    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> Tensor:
        return torch.from_numpy(np.asarray(self.random.uniform(low, high, shape)))


def draw(loss: str, dtype: torch.dtype, dice: Dice) -> Problem:
    problem = Problem(loss, dtype)
    rows = int(dice.random.integers(600, 5000) if dice.has("long", 0.04) else dice.random.integers(3, 70))
    rows, width = min(rows, 40) if loss == NPAIR else rows, int(dice.random.integers(3, 8 if rows > 100 else 60))
    if loss != NPAIR:
        demanded = [name for name in ("mean", "sum", "none") if name in dice.needs]
        reduction = dice.pick(*demanded or ["mean", "mean", "sum", *["none"] * (not dice.has("reduced"))])
        problem.params["reduction"] = dice.pick("mean", "batchmean") if (loss, reduction) == (KL, "mean") else reduction
    scale = dice.pick(0.5, 1, 2, 3, 5)
    if dice.has("overflowing", 0.04) or dice.has("large", 0.1):
        scale = 0.8 * np.log(torch.finfo(dtype).max) if "overflowing" in dice.needs else dice.pick(8, 12, 20)
    fill = _classes if loss in (CE, NLL, KL) else _vectors if loss in (TRIPLET, NPAIR, COSINE) else _elements
    fill(problem, dice, rows, width, scale)
    problem.inputs = {
        name: each.to(dtype) if each.is_floating_point() else each for name, each in problem.inputs.items()
    }
    if dice.has("grad", 0.6):
        problem.grad = list(problem.inputs)[: {TRIPLET: 3, NPAIR: 2, COSINE: 2}.get(loss, 1)]
        problem.upstream = dice.has("upstream", 0.25)
    return problem


def _classes(problem: Problem, dice: Dice, rows: int, classes: int, scale: float) -> None:
    inputs, loss = problem.inputs, problem.loss
    sequences = loss != KL and rows < 100 and dice.has("sequences", 0.2)
    shape = (rows // 8 + 2, classes, int(dice.random.integers(3, 12))) if sequences else (rows, classes)
    logits = dice.normal(shape, scale) + (dice.pick(0, 0, 0, 0, 10, -30) if problem.dtype.itemsize > 2 else 0)
    inputs["input"] = logits if loss == CE else logits.log_softmax(1)
    if loss == KL or (loss == CE and not dice.has("ids") and dice.has("soft", 0.25)):
        scores = logits + dice.normal(shape, 0.05) if loss == KL and dice.has("near", 0.15) else dice.normal(shape, 1.5)
        if dice.has("zeros"):
            scores[:, 0] = -torch.inf
            if loss == CE:
                logits[:, 0] = -torch.inf
        inputs["target"] = scores.softmax(1)
    else:
        ids = torch.from_numpy(dice.random.integers(classes, size=(shape[0], *shape[2:])))
        if dice.has("confident", 0.1) and not dice.needs:
            ids = logits.argmax(1)
        if dice.has("ignored", 0.3):
            ids.view(-1)[1:][dice.uniform((ids.numel() - 1,), 0, 1) < 0.3] = -100
        inputs["target"] = ids
    if loss != KL and dice.has("weight", 0.25):
        inputs["weight"] = dice.uniform((classes,), 0.2, 3)
    if loss == CE and not dice.has("zeros") and dice.has("option", 0.2):
        problem.params["label_smoothing"] = dice.pick(0.05, 0.1, 0.2)


def _elements(problem: Problem, dice: Dice, rows: int, width: int, scale: float) -> None:
    inputs, params, loss = problem.inputs, problem.params, problem.loss
    shape = (rows, 1) if dice.has("column") else (rows, width) if dice.has("matrix", 0.5 * (rows < 100)) else (rows,)
    x = inputs["input"] = dice.normal(shape, scale)
    if loss in REGRESSIONS or loss == GAUSSIAN:
        x += dice.pick(0, 0, 0, 20) * (problem.dtype.itemsize > 2)
        inputs["target"] = x + dice.normal(shape, dice.pick(0.1, 1, 1, 3))
        if loss == GAUSSIAN:
            inputs["var"] = dice.uniform(shape, 0.2, 3)
        if loss in (HUBER, SMOOTH) and dice.has("option", 0.5):
            params["delta" if loss == HUBER else "beta"] = dice.pick(0.1, 0.3, 0.7, 1.5, 3.0)
    elif loss == POISSON:
        inputs |= {"input": dice.normal(shape), "target": dice.uniform(shape, 0, 6).round()}
        if dice.has("soft"):
            inputs["input"] = inputs["input"].abs()
    elif loss == SOFT_MARGIN:
        inputs["target"] = dice.normal(shape).sign()
    else:
        target = dice.uniform(shape, 0.02, 0.98)
        inputs["target"] = target if dice.has("soft", 0.3) else target.round()
        if loss == BCE:
            step = torch.finfo(problem.dtype).eps
            inputs["input"] = x.sigmoid().clamp(max(1e-11, 64 * torch.finfo(problem.dtype).tiny), 1 - max(step, 1e-11))
            if dice.has("zeros"):
                inputs["input"].view(-1)[0] = inputs["target"].view(-1)[0] = dice.pick(0, 1)
        elif dice.has("option", 0.3):
            inputs["pos_weight"] = dice.uniform(shape[-1:], 0.3, 4)
        if dice.has("kink"):
            x.view(-1)[::3] = 0


def _vectors(problem: Problem, dice: Dice, rows: int, width: int, scale: float) -> None:
    first, second = dice.normal((rows, width)), dice.normal((rows, width))
    if problem.loss == NPAIR:
        length = (scale / width**0.5) ** 0.5
        labels = torch.from_numpy(dice.random.integers(max(rows // 2, 2), size=rows))
        problem.inputs = {"anchor": first * length, "positive": second * length, "labels": labels}
        option, value = "l2_reg", dice.pick(0.01, 0.05, 0.2)
    elif problem.loss == COSINE:
        problem.inputs = {
            "input1": first,
            "input2": second + first * dice.pick(0, 1, 5),
            "target": dice.normal((rows,)).sign(),
        }
        option, value = "margin", dice.pick(-0.3, 0.2, 0.5)
    else:
        problem.inputs = {"anchor": first, "positive": second, "negative": dice.normal((rows, width))}
        option, value = "margin", dice.pick(0.2, 0.5, 2.0, 3.0)
        if dice.has("kink"):
            second[0] = first[0]
            problem.params["eps"] = 0.0
    if dice.has("option", 0.4):
        problem.params[option] = value
