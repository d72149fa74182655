"""Every plain loss as its textbook writes it, on object arrays of mpmath numbers. Losses are left unreduced."""

from itertools import groupby, product

import numpy as np
from mpmath import mp

exp, log, sqrt, cosh = (np.frompyfunc(function, 1, 1) for function in (mp.exp, mp.log, mp.sqrt, mp.cosh))


def _softplus(x):
    return log(1 + exp(x))


def _sigmoid(x):
    return 1 / (1 + exp(-x))


def _xlog(x, y):
    return np.frompyfunc(lambda x, y: x * mp.log(y) if x else 0, 2, 1)(x, y)


def _directions(x):
    return x / sqrt((x * x).sum(-1, keepdims=True))


def log_softmax(input, dim=-1):
    shifted = input - input.max(dim, keepdims=True)
    return shifted - log(exp(shifted).sum(dim, keepdims=True))


def softmax(input, dim=-1):
    return exp(log_softmax(input, dim))


def cross_entropy(input, target, weight=1, label_smoothing=0):
    classes = input.shape[1]
    truth = target if target.ndim == 2 else (target[:, None] == np.arange(classes)).astype(int)
    return -(weight * (truth * (1 - label_smoothing) + label_smoothing / classes) * log_softmax(input)).sum(1)


def linear_cross_entropy(input, linear_weight, target, linear_bias):
    return cross_entropy(input @ linear_weight.T + linear_bias, target)


def nll_loss(input, target, weight):
    return -(weight * input)[range(len(input)), target]


def binary_cross_entropy(input, target):
    return -_xlog(target, input) - _xlog(1 - target, 1 - input)


def binary_cross_entropy_with_logits(input, target, weight=1, pos_weight=1):
    return weight * (pos_weight * target * _softplus(-input) + (1 - target) * _softplus(input))


def multilabel_soft_margin_loss(input, target):
    return binary_cross_entropy_with_logits(input, target).mean(1)


def soft_margin_loss(input, target):
    return _softplus(-input * target)


def mse_loss(input, target, weight=1):
    return weight * (input - target) ** 2


def l1_loss(input, target):
    return abs(input - target)


def huber_loss(input, target, delta):
    size = abs(input - target)
    return np.where(size <= delta, size**2 / 2, (size - delta / 2) * delta)


def smooth_l1_loss(input, target, beta):
    size = abs(input - target)
    return np.where(size < beta, size**2 / (2 * beta), size - beta / 2)


def log_cosh_loss(input, target):
    return log(cosh(input - target))


def quantile_loss(y_true, y_pred, alpha):
    return np.maximum((y_true - y_pred) * alpha, (y_true - y_pred) * (alpha - 1))


def kl_div(input, target, log_target=False):
    return exp(target) * (target - input) if log_target else _xlog(target, target) - target * input


def js_div(pred, target):
    middle = (pred + target) / 2
    return (_xlog(pred, pred / middle) + _xlog(target, target / middle)).sum(1) / 2


def distillation_loss(student_logits, teacher_logits, temperature):
    log_q, log_p = log_softmax(student_logits / temperature), log_softmax(teacher_logits / temperature)
    return (exp(log_p) * (log_p - log_q)).sum(1) * temperature**2


def poisson_nll_loss(input, target, log_input=True, full=False, eps=1e-8):
    values = exp(input) - target * input if log_input else input - target * log(input + eps)
    stirling = [y * mp.log(y) - y + mp.log(2 * mp.pi * y) / 2 if full and y > 1 else 0 for y in target]
    return values + np.array(stirling)


def gaussian_nll_loss(input, target, var, eps=1e-6):
    var = np.maximum(var, eps)
    return (log(var) + (input - target) ** 2 / var) / 2


def ctc_loss(log_probs, targets, input_lengths, target_lengths):
    """Every path, one by one."""
    losses = []
    for row, (labels, frames, length) in enumerate(zip(targets, input_lengths, target_lengths, strict=True)):
        scores = [
            sum(log_probs[frame, row, symbol] for frame, symbol in enumerate(path))
            for path in product(range(log_probs.shape[2]), repeat=frames)
            if [symbol for symbol, _ in groupby(path) if symbol] == list(labels[:length])
        ]
        losses.append(-max(scores) - mp.log(sum(mp.exp(score - max(scores)) for score in scores)))
    return np.array(losses)


def margin_ranking_loss(input1, input2, target, margin=0):
    return np.maximum(0, -target * (input1 - input2) + margin)


def hinge_embedding_loss(input, target, margin=1):
    return np.where(target == 1, input, np.maximum(0, -input + margin))


def multi_margin_loss(input, target, p=1):
    rows = zip(input, target, strict=True)
    return np.array([sum(max(0, 1 - x[y] + other) ** p for other in np.delete(x, y)) / len(x) for x, y in rows])


def multilabel_margin_loss(input, target):
    losses = []
    for x, ids in zip(input, target, strict=True):
        true = list(ids[: [*ids, -1].index(-1)])
        losses.append(sum(max(0, 1 - x[j] + x[i]) for j in true for i in range(len(x)) if i not in true) / len(x))
    return np.array(losses)


def cosine_embedding_loss(input1, input2, target, margin=0):
    cos = (_directions(input1) * _directions(input2)).sum(1)
    return np.where(target == 1, 1 - cos, np.maximum(0, cos - margin))


def triplet_margin_loss(anchor, positive, negative, margin=1, p=2, eps=1e-6, swap=False):
    def distance(a, b):
        return (abs(a - b + eps) ** p).sum(1) ** (mp.one / p)

    away = np.minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return np.maximum(0, distance(anchor, positive) - away + margin)


triplet_margin_with_distance_loss = triplet_margin_loss


def npair_loss(anchor, positive, labels, l2_reg=0.002):
    same = (labels[:, None] == labels) * mp.one
    penalty = ((anchor**2).sum(1).mean() + (positive**2).sum(1).mean()) * l2_reg / 4
    return np.array(cross_entropy(anchor @ positive.T, same / same.sum(1, keepdims=True)).mean() + penalty)


def info_nce_loss(query, positive_key, temperature):
    return cross_entropy(_directions(query) @ _directions(positive_key).T / temperature, np.arange(len(query)))


def supervised_contrastive_loss(embeddings, labels, temperature):
    scores = _directions(embeddings) @ _directions(embeddings).T / temperature
    return np.array(
        [-log_softmax(np.delete(row, i))[np.delete(labels, i) == labels[i]].mean() for i, row in enumerate(scores)]
    )


def sigmoid_focal_loss(inputs, targets, gamma, alpha=0.25):
    miss = _sigmoid(inputs) * (1 - targets) + _sigmoid(-inputs) * targets
    balance = targets * alpha + (1 - targets) * (1 - alpha)
    return balance * miss**gamma * binary_cross_entropy_with_logits(inputs, targets)


def focal_loss(pred, target, gamma):
    logs = log_softmax(pred)
    return -np.eye(pred.shape[1], dtype=int)[target] * (1 - exp(logs)) ** gamma * logs


def _regions(input, sigmoid, softmax):
    return _sigmoid(input) if sigmoid else exp(log_softmax(input, 1)) if softmax else input


def dice_loss(input, target, sigmoid=False, softmax=False, squared_pred=False, smooth_nr=1e-5, smooth_dr=1e-5):
    p, power = _regions(input, sigmoid, softmax), 2 if squared_pred else 1
    total = (p**power + target**power).sum(2, keepdims=True)
    return 1 - (2 * (p * target).sum(2, keepdims=True) + smooth_nr) / (total + smooth_dr)


def tversky_loss(input, target, alpha, beta, sigmoid=False, softmax=False):
    p = _regions(input, sigmoid, softmax)
    hits = (p * target).sum(2) + 1e-5
    return 1 - hits / (hits + (p * (1 - target)).sum(2) * alpha + ((1 - p) * target).sum(2) * beta)


def dpo_loss(chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps, beta, label_smoothing=0):
    z = ((chosen_logps - rejected_logps) - (ref_chosen_logps - ref_rejected_logps)) * beta
    return _softplus(-z) * (1 - label_smoothing) + _softplus(z) * label_smoothing


def _sides(boxes):
    return boxes[:, 2:] - boxes[:, :2]


def _intersection_union_hull(a, b):
    inner = np.maximum(0, np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).prod(1)
    hull = np.maximum(a[:, 2:], b[:, 2:]) - np.minimum(a[:, :2], b[:, :2])
    return inner, _sides(a).prod(1) + _sides(b).prod(1) - inner, hull


def box_iou_loss(boxes1, boxes2, eps):
    inner, union, _ = _intersection_union_hull(boxes1, boxes2)
    return 1 - inner / (union + eps)


def generalized_box_iou_loss(boxes1, boxes2, eps):
    _, union, hull = _intersection_union_hull(boxes1, boxes2)
    return box_iou_loss(boxes1, boxes2, eps) + (hull.prod(1) - union) / (hull.prod(1) + eps)


def distance_box_iou_loss(boxes1, boxes2, eps):
    apart = (boxes1[:, :2] + boxes1[:, 2:]) / 2 - (boxes2[:, :2] + boxes2[:, 2:]) / 2
    hull = _intersection_union_hull(boxes1, boxes2)[2]
    return box_iou_loss(boxes1, boxes2, eps) + (apart**2).sum(1) / ((hull**2).sum(1) + eps)


def complete_box_iou_loss(boxes1, boxes2, eps):
    first, second = (np.array([mp.atan(w / h) for w, h in _sides(boxes)]) for boxes in (boxes1, boxes2))
    v = (second - first) ** 2 * 4 / mp.pi**2
    return distance_box_iou_loss(boxes1, boxes2, eps) + v * v / (box_iou_loss(boxes1, boxes2, eps) + v + eps)
