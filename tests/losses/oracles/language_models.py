from dataclasses import replace

import numpy as np

from tests.losses.oracles import exp, log, one_hot, oracle, reduce
from tests.losses.oracles.classification import capped, z_loss
from tests.losses.oracles.softmax import log_softmax


def _over_items(losses, reduction, count, weights):
    if count is None:
        return reduce(losses, reduction, weights)
    return reduce(losses / count, "none" if reduction == "none" else "sum")


def _draw_causal(d):
    ignored = d.choice(-100, 1)
    labels = np.array([[d.choice(0, 2), d.choice(0, 2), ignored], [ignored, 0, d.choice(0, 2)]])
    options = d.maybe(shift_labels=labels[::-1], num_items_in_batch=7, softcap=[2.0, 30.0], lse_square_scale=0.1)
    return {"logits": d.real((2, 3, 3)), "labels": labels, "ignore_index": ignored} | options


@oracle(_draw_causal, cancels=True)
def causal_lm_loss(
    logits,
    labels,
    shift_labels=None,
    num_items_in_batch=None,
    ignore_index=-100,
    softcap=None,
    lse_square_scale=0,
    reduction="mean",
):
    if shift_labels is None:
        shift_labels = np.full_like(labels, ignore_index)
        shift_labels[:, :-1] = labels[:, 1:]
    kept, logits = (shift_labels != ignore_index).astype(int), capped(logits, softcap)
    losses = -(one_hot(shift_labels, logits.shape[-1]) * log_softmax(logits)).sum(-1) + z_loss(logits, lse_square_scale)
    return _over_items(losses * kept, reduction, num_items_in_batch, kept)


def _draw_jsd(d):
    labels = d.choice({}, {"labels": np.array([2, -100])}, {"labels": np.array([1, 0]), "ignore_index": 1})
    options = d.maybe(beta=[0.0, 0.3, 1.0], temperature=3.0, num_items_in_batch=7)
    # Confident models that disagree are at the loss's ceiling, where its derivatives are small differences of terms.
    logits = (d if d.gap < 1 else replace(d, scale=min(d.scale, 5))).pair("student_logits", "teacher_logits")
    return logits | labels | options


@oracle(_draw_jsd, cancels=True)
def generalized_jsd_loss(
    student_logits,
    teacher_logits,
    labels=None,
    beta=0.5,
    temperature=1,
    reduction="batchmean",
    num_items_in_batch=None,
    ignore_index=-100,
):
    log_q, log_p = log_softmax(student_logits / temperature), log_softmax(teacher_logits / temperature)
    q, p = exp(log_q), exp(log_p)
    if beta in (0, 1):
        terms = q * (log_q - log_p) if beta else p * (log_p - log_q)
    else:
        log_m = log(p * beta + q * (1 - beta))
        terms = p * (log_p - log_m) * beta + q * (log_q - log_m) * (1 - beta)
    kept = np.ones((len(terms), 1), int) if labels is None else (labels != ignore_index).astype(int)[:, None]
    if reduction == "batchmean":
        return _over_items((terms * kept).sum(-1, keepdims=True), "mean", num_items_in_batch, kept)
    return _over_items(terms * kept, reduction, num_items_in_batch, kept)
