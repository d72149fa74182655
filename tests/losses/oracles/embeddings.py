import numpy as np
from mpmath import mp

from tests.losses.oracles import normalize, oracle, reduce


@oracle(
    lambda d: d.pair("input1", "input2") | {"target": np.array([1, -1])} | d.maybe(margin=[0.5, -0.5]), interacts=True
)
def cosine_embedding_loss(input1, input2, target, margin=0, reduction="mean"):
    cos = (normalize(input1) * normalize(input2)).sum(1)
    return reduce(np.where(target == 1, 1 - cos, np.maximum(0, cos - margin)), reduction)


def _draw_triplets(d):
    moved, *pair = d.random.permutation(["anchor", "positive", "negative"]).tolist()
    factor = d.choice(1, 1, min(1e20, 1e30 / d.scale) if d.resolution < 1e-4 else 1)
    return {moved: d.real() * factor} | d.pair(*pair) | d.maybe(margin=0.0, swap=True)


@oracle(lambda d: _draw_triplets(d) | d.maybe(eps=0.0, p=[1, 3]), cancels=True, interacts=True)
def triplet_margin_loss(anchor, positive, negative, margin=1, p=2, eps=1e-6, swap=False, reduction="mean"):
    def distance(a, b):
        return (abs(a - b + eps) ** p).sum(1) ** (mp.one / p)

    away = np.minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return reduce(np.maximum(0, distance(anchor, positive) - away + margin), reduction)


@oracle(_draw_triplets, cancels=True, interacts=True)
def triplet_margin_with_distance_loss(anchor, positive, negative, margin=1, swap=False, reduction="mean"):
    return triplet_margin_loss(anchor, positive, negative, margin, swap=swap, reduction=reduction)


def _draw_contrastive(d):
    return (
        d.pair("input1", "input2") | {"target": d.choice(d.bits(2), d.uniform(2))} | d.maybe(margin=[2.0, 9 * d.scale])
    )


@oracle(_draw_contrastive, interacts=True)
def contrastive_loss(input1, input2, target, margin=1, reduction="mean"):
    squares = ((input1 - input2) ** 2).sum(-1)
    return reduce((target * squares + (1 - target) * np.maximum(0, -(squares**0.5) + margin) ** 2) / 2, reduction)
