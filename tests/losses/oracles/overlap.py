import numpy as np
from mpmath import mp

from tests.losses import oracles
from tests.losses.oracles import one_hot, oracle, reduce
from tests.losses.oracles import softmax as softmaxes


def _draw(d):
    options = d.maybe(include_background=False, smooth_nr=[0.0, 1e-3], smooth_dr=1e-3, batch=True, soft_label=True)
    shape = d.choice((1, 2, 3), (2, 3, 2))
    if d.choice(True, False, False):
        ids = d.random.integers(shape[1], size=(shape[0], 1, shape[2]))
        masks, target = _masks(ids, shape[1]), {"target": ids, "to_onehot_y": True}
    else:
        masks = d.bits(shape)
        target = {"target": d.choice(masks, masks, d.uniform(shape))}
    if activation := d.choice("sigmoid", "softmax", None):
        return {"input": d.positive(shape) * (2 * masks - 1), activation: True} | target | options
    return {"input": abs(masks - d.uniform(shape) * min(d.scale, 1 / d.scale))} | target | options


def _draw_dice(d):
    arguments = _draw(d)
    included = arguments["input"].shape[1] - ("include_background" in arguments)
    return arguments | d.maybe(squared_pred=True, jaccard=True, weight=d.uniform(included))


def _masks(ids, classes):
    return np.moveaxis(one_hot(ids[:, 0], classes), -1, 1)


def _regions(input, target, include_background, to_onehot_y, sigmoid, softmax):
    p = oracles.sigmoid(input) if sigmoid else softmaxes.softmax(input, 1) if softmax else input
    y = _masks(target, input.shape[1]) if to_onehot_y else target
    return (p, y) if include_background else (p[:, 1:], y[:, 1:])


@oracle(_draw_dice, interacts=True)
def dice_loss(
    input,
    target,
    weight=1,
    include_background=True,
    to_onehot_y=False,
    sigmoid=False,
    softmax=False,
    squared_pred=False,
    jaccard=False,
    smooth_nr=1e-5,
    smooth_dr=1e-5,
    batch=False,
    soft_label=False,
    reduction="mean",
):
    p, y = _regions(input, target, include_background, to_onehot_y, sigmoid, softmax)
    axes, power = (0, 2) if batch else 2, 2 if squared_pred else 1
    both = (np.minimum(p, y) if soft_label and not squared_pred else p * y).sum(axes)
    total = (p**power + y**power).sum(axes)
    losses = 1 - (2 * both + smooth_nr) / ((2 * (total - both) if jaccard else total) + smooth_dr)
    # MONAI applies no weight to a single class.
    return reduce((losses * weight if p.shape[1] > 1 else losses)[..., None], reduction)


@oracle(lambda d: _draw(d) | d.maybe(alpha=0.3, beta=0.7), interacts=True)
def tversky_loss(
    input,
    target,
    include_background=True,
    to_onehot_y=False,
    sigmoid=False,
    softmax=False,
    alpha=0.5,
    beta=0.5,
    smooth_nr=1e-5,
    smooth_dr=1e-5,
    batch=False,
    soft_label=False,
    reduction="mean",
):
    p, y = _regions(input, target, include_background, to_onehot_y, sigmoid, softmax)
    axes = (0, 2) if batch else 2
    hits = (np.minimum(p, y) if soft_label else p * y).sum(axes)
    misses = (p.sum(axes) - hits) * alpha + (y.sum(axes) - hits) * beta
    return reduce(1 - (hits + smooth_nr) / (hits + misses + smooth_dr), reduction)


@oracle(lambda d: _draw(d) | d.maybe(w_type=["simple", "uniform"]), cancels=True, interacts=True)
def generalized_dice_loss(
    input,
    target,
    include_background=True,
    to_onehot_y=False,
    sigmoid=False,
    softmax=False,
    w_type="square",
    smooth_nr=1e-5,
    smooth_dr=1e-5,
    batch=False,
    soft_label=False,
    reduction="mean",
):
    p, y = _regions(input, target, include_background, to_onehot_y, sigmoid, softmax)
    axes, power = (0, 2) if batch else 2, {"square": 2, "simple": 1, "uniform": 0}[w_type]
    weights = np.frompyfunc(lambda volume: mp.one / volume**power if volume or not power else mp.zero, 1, 1)(
        y.sum(axes)
    )
    weights = np.where(weights == 0, weights.max(-1, keepdims=True), weights)
    both = ((np.minimum(p, y) if soft_label else p * y).sum(axes) * weights).sum(-1, keepdims=True)
    total = ((p + y).sum(axes) * weights).sum(-1, keepdims=True)
    return reduce((1 - (2 * both + smooth_nr) / (total + smooth_dr))[..., None], reduction)
