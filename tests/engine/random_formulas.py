"""Formulas drawn at random, as a plug-in's might be, to try the compiler on what no loss of ours does."""

import numpy as np
import torch

from lossd.spec import ClassIds, ClassWeight, Prediction, Target, Terms

SHAPES = "x: N C *D, y: N C *D, ids: N *D, weight: C"
_SIZES = [1, 2, 3, 4, 5, 11, 16, 17, 24, 33, 48]

# Each takes two tensors that broadcast, an axis other than the rows, and the class ids.
_STEPS = [
    lambda a, b, dim, ids: a + b * 0.3,
    lambda a, b, dim, ids: a * b,
    lambda a, b, dim, ids: a / (1 + b * b),
    lambda a, b, dim, ids: torch.maximum(a, b + 0.01),
    lambda a, b, dim, ids: torch.where(a > 1.7, (b.abs() + 1).log() * b.tanh(), a.sigmoid()),
    lambda a, b, dim, ids: torch.where(b.mean(dim, keepdim=True) > 0.01, (-a * a).exp(), (a * a).log1p()),
    lambda a, b, dim, ids: a.sum(dim, keepdim=True) / 4,
    lambda a, b, dim, ids: (a * b).mean(tuple(range(1, a.ndim)), keepdim=True),
    lambda a, b, dim, ids: a.amax(dim, keepdim=True),
    lambda a, b, dim, ids: a.min(dim, keepdim=True).values + b,
    lambda a, b, dim, ids: a.softmax(dim),
    lambda a, b, dim, ids: a.logsumexp(dim, keepdim=True) - b,
    lambda a, b, dim, ids: a.gather(1, ids[:, None] * (a.shape[1] > 1)) if a.shape[2:] == ids.shape[1:] else a,
    lambda a, b, dim, ids: a.scatter(1, ids[:, None], 0.25) if a.shape[2:] == ids.shape[1:] and a.shape[1] > 1 else a,
    lambda a, b, dim, ids: a.narrow(dim, a.shape[dim] - 1, 1) + b,
    lambda a, b, dim, ids: torch.cat(a.tensor_split([1], dim)[::-1], dim) if a.shape[dim] > 1 else a,
    lambda a, b, dim, ids: (a.flatten(1) * 2).softmax(1).reshape(a.shape),
    lambda a, b, dim, ids: a.transpose(1, -1).tanh().mean(1, keepdim=True).transpose(1, -1),
    lambda a, b, dim, ids: (a.unsqueeze(-1) - b.sum(-1, keepdim=True).unsqueeze(-1) * a.unsqueeze(-2)).tanh().mean(-1),
    lambda a, b, dim, ids: (a * a + 1).sqrt() - b.detach(),
    lambda a, b, dim, ids: (a + b).mul_(b.detach()).clamp(-1.1, 0.9),
]  # fmt: skip


def draw(seed):
    """A loss's function, its inputs, and the rest of a request."""
    random = np.random.default_rng(seed)
    rank = random.choice([2, 2, 3, 4])
    shape = tuple(map(int, random.choice(_SIZES if rank < 4 else _SIZES[:8], rank)))
    steps = [
        (random.choice(_STEPS), -random.integers(1, 3), random.integers(made), int(random.integers(1, rank)))
        for made in range(3, 3 + random.integers(2, 7))
    ]
    reduction, weighted = str(random.choice(["mean", "sum", "none"])), random.random() < 0.3

    def function(x: Prediction, y: Target, ids: ClassIds, weight: ClassWeight) -> Terms:
        made = [weight.reshape(1, -1, *[1] * (rank - 2)) * y, y, x]
        for step, first, second, dim in steps:
            made.append(step(made[first], made[second], dim, ids))
        values = made[-1] + made[-2].mean(1, keepdim=True)
        return Terms(values, reduction, weight.take(ids) if weighted else None)

    x, y = random.standard_normal((2, *shape))
    ids = random.integers(shape[1], size=(shape[0], *shape[2:]))
    inputs = {"x": x, "y": y, "ids": ids, "weight": random.uniform(0.5, 2, shape[1])}
    return function, inputs, {"grad": [False, ["x"], True][random.integers(3)]}
