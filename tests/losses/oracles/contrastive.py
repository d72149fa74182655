import numpy as np
from mpmath import mp

from tests.losses.oracles import normalize, oracle, reduce
from tests.losses.oracles.classification import cross_entropy
from tests.losses.oracles.softmax import log_softmax


def _draw_npair(d):
    return {"anchor": d.real((3, 2)), "positive": d.real((3, 2)), "labels": np.array([0, 1, 0])} | d.maybe(l2_reg=0.1)


@oracle(_draw_npair, cancels=True, interacts=True)
def npair_loss(anchor, positive, labels, l2_reg=0.002):
    same = (labels[:, None] == labels) * mp.one
    penalty = ((anchor**2).sum(1).mean() + (positive**2).sum(1).mean()) * l2_reg / 4
    return cross_entropy(anchor @ positive.T, same / same.sum(1, keepdims=True)) + penalty


def _draw_info_nce(d):
    paired = {"negative_keys": d.real((2, 2, 3)), "negative_mode": "paired"}
    negatives = d.choice({}, {}, {"negative_keys": d.real()}, paired)
    return {"query": d.real(), "positive_key": d.real()} | negatives | d.maybe(temperature=0.02)


@oracle(_draw_info_nce, cancels=True, interacts=True)
def info_nce_loss(query, positive_key, negative_keys=None, temperature=0.1, negative_mode="unpaired", reduction="mean"):
    queries, positives = normalize(query), normalize(positive_key)
    if negative_keys is None:
        return cross_entropy(queries @ positives.T / temperature, np.arange(len(query)), reduction=reduction)
    negatives = normalize(negative_keys)
    scores = [
        np.vstack([positives[i], negatives[i] if negative_mode == "paired" else negatives]) @ row
        for i, row in enumerate(queries)
    ]
    return cross_entropy(np.array(scores) / temperature, np.zeros(len(query), int), reduction=reduction)


def _draw_supervised(d):
    labels = d.choice([0, 1, 0, 1], [0, 1, 0, 0])
    return {"embeddings": d.real((4, 3)), "labels": np.array(labels)} | d.maybe(temperature=0.5)


@oracle(_draw_supervised, cancels=True, interacts=True)
def supervised_contrastive_loss(embeddings, labels, temperature=0.1, reduction="mean"):
    directions, losses, counted = normalize(embeddings), [], []
    for i, row in enumerate(directions @ directions.T / temperature):
        positives = np.delete(labels, i) == labels[i]
        losses.append(-log_softmax(np.delete(row, i))[positives].mean() if positives.any() else mp.zero)
        counted.append(int(positives.any()))
    return reduce(np.array(losses), reduction, counted)
