import numpy as np

from tests.losses.oracles import exp, one_hot, oracle, reduce, sigmoid
from tests.losses.oracles.binary import binary_cross_entropy_with_logits
from tests.losses.oracles.softmax import log_softmax


def _draw_sigmoid(d):
    inputs = {"inputs": d.real(3), "targets": d.choice(d.bits(3), d.uniform(3))}
    return inputs | d.maybe(gamma=[0.5, 0.0], alpha=[0.6, -1])


@oracle(_draw_sigmoid)
def sigmoid_focal_loss(inputs, targets, alpha=0.25, gamma=2.0, reduction="none"):
    miss = sigmoid(inputs) * (1 - targets) + sigmoid(-inputs) * targets
    balance = 1 if alpha == -1 else targets * alpha + (1 - targets) * (1 - alpha)
    entropy = binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    return reduce(balance * miss**gamma * entropy, reduction)


def _draw_softmax(d):
    options = d.maybe(weight=d.uniform(3), alpha=0.25, gamma=[0.5, 0.0])
    return {"pred": d.real((3, 3))} | d.ids_with_one_ignored() | options


@oracle(_draw_softmax)
def focal_loss(pred, target, weight=1, alpha=None, gamma=2.0, ignore_index=-100, reduction="none"):
    logs, classes = log_softmax(pred), pred.shape[1]
    balance = 1 if alpha is None else np.array([1 - alpha] + [alpha] * (classes - 1))
    truth = one_hot(np.where(target == ignore_index, -1, target), classes)
    return reduce(-truth * balance * weight * (1 - exp(logs)) ** gamma * logs, reduction)
