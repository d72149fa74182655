import numpy as np

from tests.losses.oracles import log, one_hot, oracle, reduce


def _draw(d, prediction):
    weight = d.maybe(sample_weight=d.uniform(2))
    if d.choice(True, False):
        ids, labels, p = d.bits(2), [-1, 4], d.probabilities(d.choice(2, (2, 1)))
    else:
        ids, labels, p = d.ids(), [1, 2, 5], d.probabilities()
    truth = [{"y_true": ids}, {"y_true": np.array(labels)[ids], "labels": labels}]
    return {prediction: p} | weight | d.choice(*truth, *[{"y_true": d.uniform()}] * (p.size == 6))


def _columns(y_true, p, labels):
    p = np.stack([1 - p.ravel(), p.ravel()], 1) if p.size == len(p) else p
    if y_true.ndim == 2:
        return y_true, p
    return one_hot(y_true if labels is None else np.searchsorted(labels, y_true), p.shape[1]), p


@oracle(lambda d: _draw(d, "y_pred") | d.maybe(normalize=False))
def log_loss(y_true, y_pred, sample_weight=1, normalize=True, labels=None, reduction="mean"):
    y, p = _columns(y_true, y_pred, labels)
    reduction = "sum" if reduction == "mean" and not normalize else reduction
    return reduce(-(y * log(p)).sum(1) * sample_weight, reduction, sample_weight)


def _draw_brier(d):
    arguments = _draw(d, "y_proba") | d.maybe(scale_by_half=[True, False])
    single_column = arguments["y_proba"].size == 2 and "labels" not in arguments
    return arguments | (d.maybe(pos_label=0) if single_column else {})


@oracle(_draw_brier)
def brier_score_loss(
    y_true, y_proba, sample_weight=1, pos_label=None, labels=None, scale_by_half="auto", reduction="mean"
):
    y, p = _columns(y_true if pos_label is None else (y_true == pos_label).astype(int), y_proba, labels)
    halved = p.shape[1] == 2 if scale_by_half == "auto" else scale_by_half
    return reduce(((p - y) ** 2).sum(1) / (2 if halved else 1) * sample_weight, reduction, sample_weight)
