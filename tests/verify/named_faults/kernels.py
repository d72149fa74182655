"""Losses as people write them, step by step in the claimed type, with the mistakes that people make."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tests.verify.named_faults import problems as p
from tests.verify.named_faults.problems import Dice, Problem


@dataclass
class Answer:
    loss: Tensor
    grads: dict[str, Tensor]
    upstream: Tensor | None


def run(problem: Problem, faults: Collection[str], seed: int) -> Answer:
    """The seed picks the algorithm. The same seed without faults gives the same program, mended."""
    narrow = problem.dtype.itemsize == 2
    dice, working = Dice(np.random.default_rng([seed, 0])), problem.dtype
    if dice.has("wider", 0.5 if narrow else 0.15) and not {"exp-overflow", "log-underflow"} & {*faults}:
        working = torch.float32 if narrow else torch.float64
    if "lower-precision" in faults:
        working = torch.float32 if problem.dtype == torch.float64 else dice.pick(torch.float16, torch.bfloat16)
    inputs = {
        name: each.to(working, copy=True) if each.is_floating_point() else each for name, each in problem.inputs.items()
    }
    leaves = [inputs[name].requires_grad_() for name in problem.grad]
    kernel = _Kernel(replace(problem, inputs=inputs), faults, seed)
    answer = kernel.finish(*kernel.terms(), leaves)
    grads = {name: grad.to(problem.dtype) for name, grad in answer.grads.items()}
    return Answer(answer.loss.to(problem.dtype), grads, answer.upstream)


def _upstream(problem: Problem, shape: tuple[int, ...], seed: int) -> Tensor | None:
    drawn = Dice(np.random.default_rng([seed, 1])).uniform(tuple(shape), 0.2, 3)
    return drawn.to(problem.dtype) if problem.upstream else None


class _Kernel:
    def __init__(self, problem: Problem, faults: Collection[str], seed: int) -> None:
        self.problem, self.faults, self.seed = problem, faults, seed
        self.inputs, self.params = dict(problem.inputs), dict(problem.params)
        self.style = Dice(np.random.default_rng([seed, 2]))  # choices that a right program makes too
        self.whim = Dice(np.random.default_rng([seed, 3]))  # the details of a fault
        self.epsilon, self.clips = self.whim.pick(1e-7, 1e-7, 1e-6, 1e-8, 1e-5, 1e-4, 1e-12), self.whim.has("", 0.6)
        self.leak: Tensor | None = None  # terms that are left out of the loss, but not of its gradient
        if "option-ignored" in faults:
            self.inputs.pop("pos_weight", None)
            self.params = {name: value for name, value in self.params.items() if name in ("reduction", "eps")}

    def terms(self) -> tuple[Tensor, Tensor | None]:
        """The unreduced losses, and their weights in a mean if those are not 1."""
        loss, weights = self.problem.loss, None
        if loss in (p.CE, p.NLL):
            terms, weights = self._classes()
        elif loss in p.REGRESSIONS:
            terms = self._regression()
        elif loss in (p.BCE, p.BCEL):
            terms = self._binary()
        else:
            terms = getattr(self, f"_{loss}")()
        if "half-factor" in self.faults:
            terms = terms * self.whim.pick(0.5, 2)
        if "log-base-2" in self.faults and loss != p.NPAIR:
            terms = terms * math.log2(math.e)
        if "tail-dropped" in self.faults:
            block = self.whim.pick(*(size for size in (2, 4, 8, 16, 32, 64, 128) if size < terms.numel()))
            terms = terms * (torch.arange(terms.numel()) < terms.numel() // block * block).reshape(terms.shape)
        return terms, weights

    def finish(self, terms: Tensor, weights: Tensor | None, leaves: list[Tensor]) -> Answer:
        reduction = self.params.get("reduction", "none")
        shares = self._shares(terms, weights, reduction)
        if reduction == "none":
            loss = terms.detach()
        elif shares.ndim or (terms.dtype.itemsize > 2 and self.style.has("divide first", 0.2)):
            loss = self._sum(terms.detach() * shares.to(terms.dtype))
        else:
            loss = self._sum(terms.detach()) * shares
        upstream = _upstream(self.problem, loss.shape, self.seed)
        seeds = torch.ones(()) if upstream is None or "upstream-ignored" in self.faults else upstream
        if "upstream-misapplied" in self.faults:
            seeds = self.whim.pick(seeds.flatten()[0], seeds.mean())
        if "grad-not-scaled" in self.faults:
            shares = self._shares(terms, weights, "mean" if reduction == "sum" else "sum")
        seeds = (seeds.double() * shares * (-1 if "grad-sign-flipped" in self.faults else 1)).to(terms.dtype)
        roots = terms if self.leak is None else terms + self.leak
        grads = torch.autograd.grad(roots, leaves, seeds.expand(terms.shape)) if leaves else ()
        return Answer(loss.to(terms.dtype), dict(zip(self.problem.grad, grads, strict=True)), upstream)

    def _shares(self, terms: Tensor, weights: Tensor | None, reduction: str) -> Tensor:
        """What each term is multiplied by."""
        faults, one = self.faults, torch.ones((), dtype=torch.float64)
        if reduction == "none" or "sum-for-mean" in faults or (reduction == "sum" and "mean-for-sum" not in faults):
            return one
        if (reduction == "batchmean") != ("batchmean-vs-mean" in faults):
            return one / len(terms)
        if weights is None or "ignored-counted-in-mean" in faults:
            weights = torch.ones_like(terms)
        if "weighted-mean-by-count" in faults:
            weights = weights > 0
        if "mean-of-batch-means" not in faults:
            return one / weights.double().sum()
        size = self.whim.pick(*(size for size in (1, 2, 4, 8, 16, 32) if size < len(terms)))
        batches = weights.double().split(size)
        counted = sum(bool(batch.sum()) for batch in batches)
        shares = [torch.full_like(batch, 1 / counted / (float(batch.sum()) or math.inf)) for batch in batches]
        return torch.cat(shares)

    def _sum(self, terms: Tensor) -> Tensor:
        flat = terms.flatten()
        if "half-precision-accumulation" in self.faults:
            half = (
                self.problem.dtype
                if self.problem.dtype.itemsize == 2
                else self.whim.pick(torch.float16, torch.bfloat16)
            )
            total = torch.zeros((), dtype=half)
            for term in flat.to(half):
                total += term
            return total.double()
        if flat.dtype.itemsize == 2:
            return (
                _pairwise(flat).double() if len(flat) < 256 and self.style.has("", 0.5) else flat.float().sum().double()
            )
        array = flat.numpy()
        match self.style.pick("forward", "backward", "sorted", "pairwise", "lanes"):
            case "pairwise":
                return _pairwise(flat).double()
            case "lanes":
                array = np.array([np.cumsum(array[lane::8])[-1] for lane in range(min(8, len(array)))])
            case "backward":
                array = array[::-1]
            case "sorted":
                array = np.sort(array)
        with np.errstate(all="ignore"):
            return torch.tensor(float(np.cumsum(array)[-1]), dtype=torch.float64)

    def _log(self, probabilities: Tensor) -> Tensor:
        if "eps-clipping" not in self.faults:
            return probabilities.log()
        guarded = probabilities.clamp(self.epsilon, 1 - self.epsilon) if self.clips else probabilities + self.epsilon
        return guarded.log()

    def _log_softmax(self, x: Tensor) -> Tensor:
        faults, axis = self.faults, 1
        if "softmax-twice" in faults:
            x = x.softmax(1)
        if "wrong-axis" in faults:
            axis = self.whim.pick(0, *range(2, x.ndim))
        if "padded-classes" in faults:
            padding = x.new_zeros(len(x), -x.shape[1] % self.whim.pick(4, 8, 16, 32, 64), *x.shape[2:])
            return torch.cat([x, padding], 1).log_softmax(1)[:, : x.shape[1]]
        if "missing-log" in faults:
            return x.softmax(axis)
        if "exp-overflow" in faults:
            return x - x.exp().sum(axis, keepdim=True).log()
        if "log-underflow" in faults or "eps-clipping" in faults:
            return self._log(x.softmax(axis))
        peak = x.detach().amax(axis, keepdim=True)
        match self.style.pick("library", "shifted", "logsumexp", "base 2", "online"):
            case "shifted":
                return x - peak - (x - peak).exp().sum(axis, keepdim=True).log()
            case "logsumexp":
                return x - x.logsumexp(axis, keepdim=True)
            case "base 2":
                return x - peak - ((x - peak) * math.log2(math.e)).exp2().sum(axis, keepdim=True).log2() * math.log(2)
            case "online" if x.isfinite().all():
                peak, total = torch.full_like(peak, -math.inf), torch.zeros_like(peak)
                for block in x.split(8, axis):
                    higher = torch.maximum(peak, block.detach().amax(axis, keepdim=True))
                    total = total * (peak - higher).exp() + (block - higher).exp().sum(axis, keepdim=True)
                    peak = higher
                return x - (peak + total.log())
        return x.log_softmax(axis)

    def _given_logs(self) -> Tensor:
        x = self.inputs["input"]
        return x.exp() if "missing-log" in self.faults else self._log(x.exp()) if "eps-clipping" in self.faults else x

    def _classes(self) -> tuple[Tensor, Tensor | None]:
        x, target = self.inputs["input"], self.inputs["target"]
        logs = self._log_softmax(x) if self.problem.loss == p.CE else self._given_logs()
        classes, smoothing = x.shape[1], self.params.get("label_smoothing", 0)
        weight = self.inputs.get("weight", x.new_ones(classes))
        weighted = logs * weight.reshape(-1, *[1] * (x.ndim - 2))
        if target.is_floating_point():
            target = target * (1 - smoothing) + smoothing / classes
            products = target * weighted
            return -(products if "zero-times-infinity" in self.faults else products.where(target > 0, 0)).sum(1), None
        if "target-shifted" in self.faults:
            step = self.whim.pick(-1, 1)
            target = target.roll(step, -1)
            target[..., min(step, 0)] = -100
        kept = target != -100
        ids = target * kept
        if "label-off-by-one" in self.faults:
            ids = (ids + self.whim.pick(-1, 1)) % classes
        own = weighted.gather(1, ids[:, None])[:, 0]
        terms = -own
        if "smoothing-k-minus-1" in self.faults:
            terms = -(1 - smoothing) * own - smoothing / (classes - 1) * (weighted.sum(1) - own)
        elif smoothing:
            terms = -(1 - smoothing) * own - smoothing * weighted.mean(1)
        if "grad-on-ignored" in self.faults:
            self.leak = x.logsumexp(1) * ~kept
        return terms.where(kept, 0), weight[ids] * kept

    def _kl_div(self) -> Tensor:
        x, target = self._given_logs(), self.inputs["target"]
        if "swapped-arguments" in self.faults:
            return x.exp() * (x - target.log())
        if "zero-times-infinity" in self.faults:
            return target * (target.log() - x)
        if self.style.has("", 0.5):
            return torch.xlogy(target, target) - target * x
        return target * (target.where(target > 0, 1).log() - x)

    def _binary(self) -> Tensor:
        x, target, faults = self.inputs["input"], self.inputs["target"], self.faults
        if "swapped-arguments" in faults:
            x, target = target, x
        if "softmax-twice" in faults:
            x = x.sigmoid()
        if self.problem.loss == p.BCE or "eps-clipping" in faults or "log-underflow" in faults:
            chance = x if self.problem.loss == p.BCE else x.sigmoid()
            if "eps-clipping" in faults and self.clips:
                chance = chance.clamp(self.epsilon, 1 - self.epsilon)
                yes, no = chance.log(), (1 - chance).log()
            elif "eps-clipping" in faults or "zero-times-infinity" in faults or self.problem.loss == p.BCEL:
                yes, no = self._log(chance), self._log(1 - chance)
            else:
                yes = chance.where(target != 0, 1).log()
                rest = chance.where(target != 1, 0)
                no = self.style.pick((-rest).log1p(), (1 - rest).log())
        else:
            if "exp-overflow" in faults:
                yes = -(1 + (-x).exp()).log()
            elif "grad-at-zero" in faults:
                yes = x - x.relu() - (-x.abs()).exp().log1p()
            else:
                yes = self.style.pick(functional.logsigmoid(x), -torch.logaddexp(-x, torch.zeros_like(x)))
            direct = self.style.has("", 0.5) and not {"exp-overflow", "grad-at-zero"} & {*faults}
            no = functional.logsigmoid(-x) if direct else yes - x
        boost = self.inputs.get("pos_weight", 1)
        if "pos-weight-on-both-terms" in faults:
            return -(target * yes + (1 - target) * no) * (1 + (boost - 1) * target)
        return -(boost * target * yes + (1 - target) * no)

    def _regression(self) -> Tensor:
        x, target, loss = self.inputs["input"], self.inputs["target"], self.problem.loss
        error = x - (target[:, 0] if "broadcast-all-pairs" in self.faults else target)
        if loss in (p.MSE, p.L1):
            return error * error if loss == p.MSE else error.abs()
        knee, size = self.params.get("delta", self.params.get("beta", 1.0)), error.abs()
        if self.style.has("", 0.5):
            huber = torch.where(size < knee, 0.5 * error * error, knee * (size - 0.5 * knee))
        else:
            inner = size.clamp(max=knee)
            huber = 0.5 * inner * inner + knee * (size - inner)
        return huber if (loss == p.HUBER) != ("huber-vs-smooth-l1" in self.faults) else huber / knee

    def _soft_margin_loss(self) -> Tensor:
        margin = self.inputs["input"] * self.inputs["target"]
        return (1 + (-margin).exp()).log() if "exp-overflow" in self.faults else -functional.logsigmoid(margin)

    def _poisson_nll_loss(self) -> Tensor:
        x, target = self.inputs["input"], self.inputs["target"]
        return target.exp() - x * target if "swapped-arguments" in self.faults else x.exp() - target * x

    def _gaussian_nll_loss(self) -> Tensor:
        error, variance = self.inputs["input"] - self.inputs["target"], self.inputs["var"]
        return self.style.pick(
            0.5 * (variance.log() + error**2 / variance), variance.sqrt().log() + error / variance * error / 2
        )

    def _cosine_embedding_loss(self) -> Tensor:
        one, other = self.inputs["input1"], self.inputs["input2"]
        if self.style.has("", 0.5):
            cosine = (one * other).sum(1) / (one.norm(dim=1) * other.norm(dim=1))
        else:
            cosine = (functional.normalize(one) * functional.normalize(other)).sum(1)
        return torch.where(self.inputs["target"] > 0, 1 - cosine, (cosine - self.params.get("margin", 0)).relu())

    def _triplet_margin_loss(self) -> Tensor:
        anchor, near, far = self.inputs.values()
        if "swapped-arguments" in self.faults:
            near, far = far, near

        def distance(other: Tensor) -> Tensor:
            gap: Tensor = anchor - other + self.params.get("eps", 1e-6)
            if "squared-distance" in self.faults:
                return gap.square().sum(1)
            length: Tensor = gap.square().sum(1).sqrt() if "grad-at-zero" in self.faults else gap.norm(dim=1)
            return length

        return torch.relu(distance(near) - distance(far) + self.params.get("margin", 1.0))

    def _npair_loss(self) -> Tensor:
        anchor, positive, labels = self.inputs.values()
        same = labels[:, None] == labels
        logs = self._log_softmax(anchor @ positive.T)
        entropy = -(logs.where(same, 0).sum(1) / same.sum(1)).mean()
        entropy = entropy / math.log(2) if "log-base-2" in self.faults else entropy
        lengths = anchor.square().sum(1).mean() + positive.square().sum(1).mean()
        return entropy + float(self.params.get("l2_reg", 0.002)) / 4 * lengths


def _pairwise(terms: Tensor) -> Tensor:
    while len(terms) > 1:
        terms = functional.pad(terms, (0, len(terms) % 2)).reshape(-1, 2).sum(1)
    return terms[0]
