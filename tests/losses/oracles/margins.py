import numpy as np
from mpmath import mp

from tests.losses.oracles import oracle, reduce


def _close_scores(d, classes):
    return d.near(d.real((2, 1)).repeat(classes, 1))


@oracle(lambda d: d.pair("input1", "input2") | {"target": d.signs()} | d.maybe(margin=1.0))
def margin_ranking_loss(input1, input2, target, margin=0, reduction="mean"):
    return reduce(np.maximum(0, -target * (input1 - input2) + margin), reduction)


@oracle(lambda d: {"input": d.real(), "target": d.signs()} | d.maybe(margin=[0.0, 0.3]))
def hinge_embedding_loss(input, target, margin=1, reduction="mean"):
    return reduce(np.where(target == 1, input, np.maximum(0, -input + margin)), reduction)


@oracle(
    lambda d: {"input": _close_scores(d, 3), "target": d.ids()} | d.maybe(weight=d.uniform(3), p=2, margin=[0.0, 0.3]),
    interacts=True,
)
def multi_margin_loss(input, target, weight=None, p=1, margin=1, reduction="mean"):
    rows = zip(input, target, strict=True)
    losses = np.array(
        [sum(max(mp.zero, margin - x[y] + other) ** p for other in np.delete(x, y)) / len(x) for x, y in rows]
    )
    return reduce(losses if weight is None else losses * weight[target], reduction)


@oracle(
    lambda d: {"input": _close_scores(d, 5), "target": np.array([[3, 0, 4, -1, 1], [2, 2, -1, 0, 0]])}, interacts=True
)
def multilabel_margin_loss(input, target, reduction="mean"):
    losses = []
    for x, ids in zip(input, target, strict=True):
        true = list(ids[: [*ids, -1].index(-1)])
        losses.append(sum(max(mp.zero, 1 - x[j] + x[i]) for j in true for i in range(len(x)) if i not in true) / len(x))
    return reduce(np.array(losses), reduction)
