from itertools import groupby, product

import numpy as np
from mpmath import mp

from tests.losses.oracles import oracle, reduce


def _draw(d):
    """With `zero_infinity`, the second row has too few frames for its repeated label."""
    options = d.maybe(blank=[1, 2], zero_infinity=True)
    return options | {
        "log_probs": -d.positive((3, 2, 3)),
        "targets": (np.array([[1, 2], [2, 2]]) + options.get("blank", 0)) % 3,
        "input_lengths": np.array([3, 2]),
        "target_lengths": np.array([2, 2 if "zero_infinity" in options else 1]),
    }


@oracle(_draw, interacts=True)
def ctc_loss(log_probs, targets, input_lengths, target_lengths, blank=0, zero_infinity=False, reduction="mean"):
    """Every path, one by one."""
    losses = []
    for row, (labels, frames, length) in enumerate(zip(targets, input_lengths, target_lengths, strict=True)):
        scores = [
            sum(log_probs[frame, row, symbol] for frame, symbol in enumerate(path))
            for path in product(range(log_probs.shape[2]), repeat=frames)
            if [symbol for symbol, _ in groupby(path) if symbol != blank] == list(labels[:length])
        ]
        if scores:
            losses.append(-max(scores) - mp.log(sum(mp.exp(score - max(scores)) for score in scores)))
        else:
            losses.append(mp.zero if zero_infinity else mp.inf)
    return reduce(np.array(losses) / (target_lengths if reduction == "mean" else 1), reduction)
