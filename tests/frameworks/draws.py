"""Random calls to every framework function: any mix of options, awkward values, and now and then a wrong shape.

This needs only numpy, since it also runs where the frameworks are installed and lossd is not.
"""

import random
from typing import NamedTuple

import numpy as np

# Few enough shapes that jax's compiled operations are reused.
SHAPES = [(3,), (1,), (3, 4), (3, 4), (4, 4), (1, 3), (3, 1), (2, 3, 4), (2, 3, 4), (3, 2, 1), (2, 3, 2, 2)]
REDUCTIONS = ["mean", "sum", "none"]
KERAS_REDUCTIONS = ["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None]
DRAWS = {}


class Maybe(NamedTuple):
    """An argument that half of the calls leave out. A list is a choice of values."""

    value: object


class Dice(random.Random):
    def roll(self, dtypes):
        self.dtype = self.choice(dtypes)
        self.shape = self.choice(SHAPES)
        self.mood = self.choice(["ordinary"] * 6 + ["extreme", "extreme", "ties", "infinite"])

    def of_rank(self, *ranks):
        self.shape = self.choice([shape for shape in SHAPES if len(shape) in ranks])
        return self.shape

    def fill(self, draw, shape=None, dtype=None):
        shape = self.shape if shape is None else tuple(shape)
        return np.array([draw() for _ in range(int(np.prod(shape)))], dtype or self.dtype).reshape(shape)

    def reals(self, shape=None, scale=2):
        if self.mood == "ties":
            return self.fill(lambda: self.randint(-1, 2), shape)
        return self.fill(lambda: round(self.gauss(0, scale * (30 if self.mood == "extreme" else 1)), 3), shape)

    def logits(self, shape=None):
        values = self.reals(shape)
        return np.where(self.mask(values.shape, 0.2 * (self.mood == "infinite")), -np.inf, values).astype(self.dtype)

    def units(self, shape=None):
        share = 0.4 * (self.mood != "ordinary")
        return self.fill(lambda: self.randint(0, 1) if self.random() < share else self.randint(1, 999) / 1000, shape)

    def labels(self, shape=None):
        return self.units(shape) if self.random() < 0.5 else self.fill(lambda: self.randint(0, 1), shape)

    def distributions(self, axis=-1, shape=None):
        values = self.units(shape)
        totals = values.sum(axis, keepdims=True)
        return values / totals if totals.all() and self.random() < 0.8 else values

    def logs(self, axis=-1, shape=None):
        with np.errstate(divide="ignore"):
            return np.log(self.distributions(axis, shape))

    def weights(self, shape=None):
        return self.units(shape) * 2 * (self.random() > 0.05)

    def signs(self, shape=None):
        values = self.choice([[-1, 1]] * 6 + [[0, 1], [-1, 0, 1]])
        return self.fill(lambda: self.choice(values), shape)

    def mask(self, shape=None, share=0.7):
        return self.fill(lambda: self.random() < share, shape, bool)

    def ids(self, classes, shape, *strays, dtype="int64"):
        share = self.choice([0, 0, 0.3, 0.3, 1]) if strays else 0
        return self.fill(
            lambda: self.choice(strays) if self.random() < share else self.randrange(classes), shape, dtype
        )

    def axis(self):
        return self.choice([-1, self.randrange(-len(self.shape), len(self.shape))])

    def axes(self):
        return [self.axis(), self.axis(), None, sorted(self.sample(range(len(self.shape)), min(len(self.shape), 2)))]

    def without(self, axis):
        return tuple(np.delete(self.shape, axis))

    def near(self, shape=None, share=0.25):
        """The shape, or sometimes one that may broadcast with it."""
        shape = self.shape if shape is None else shape
        others = [shape[1:], shape[:-1], (*shape, 1), (*shape[:-1], 1), (1, *shape[1:]), shape[-1:], ()]
        return self.choice(others) if self.random() < share else shape

    def weight(self, shape=None):
        return Maybe(self.weights(self.near(shape, 0.4)))

    def transcripts(self):
        """Logits with time first, padded labels, frame counts, label counts and the blank."""
        frames, rows, classes, room = self.choice([(5, 3, 4, 3), (4, 1, 3, 2), (3, 2, 2, 3)])
        blank = self.choice([0, classes - 1])
        labels = self.ids(classes - 1, (rows, room)) + (blank == 0)
        counts = self.ids(frames, (rows,), frames - 1) + 1, self.ids(room + 1, (rows,))
        return self.reals((frames, rows, classes), 1), labels, *counts, blank


def draws(*names):
    return lambda function: DRAWS.update(dict.fromkeys(names, function)) or function


def draw(name, seed):
    """The inputs and the parameters of one call."""
    framework, _, function = name.partition(".")
    narrow = framework in ("keras", "megengine") or name in ("paddle.npair_loss", "paddle.log_loss")
    dice = Dice(f"{name} {seed}")
    dice.roll(["float32"] if narrow else ["float32", "float64"])
    dice.framework, dice.function = framework, function
    arguments = DRAWS[name](dice)
    if framework == "keras":
        arguments.setdefault("sample_weight", dice.weight(dice.shape[:-1]))
        arguments["reduction"] = Maybe(KERAS_REDUCTIONS)
    elif framework in ("torch", "paddle", "megengine") and arguments.pop("reduces", True):
        arguments.setdefault("reduction", Maybe(REDUCTIONS))
    inputs, params = {}, {}
    for key, value in arguments.items():
        if isinstance(value, Maybe):
            if dice.random() < 0.5:
                continue
            value = dice.choice(value.value) if isinstance(value.value, list) else value.value
        if isinstance(value, (np.ndarray, np.generic)):
            inputs[key] = np.asarray(value, dice.dtype if value.dtype.kind == "f" else None)
        else:
            params[key] = value
    return inputs, params


MARGIN, SMOOTHING, FLAG = Maybe([0.0, 0.5, 2.0, -0.5]), Maybe([0.0, 0.1, 1.0]), Maybe([True, True, False])
DELTA, GAMMA, ALPHA = Maybe([0.3, 1.0, 2.5, 0.0]), Maybe([0.0, 0.5, 1.0, 3.0]), Maybe([0.0, 0.6, 1.0])
PAIR = {"torch": ("input", "target"), "paddle": ("input", "label"), "megengine": ("pred", "label")}
PAIR |= {"keras": ("y_pred", "y_true"), "optax": ("predictions", "targets")}


def pair(d, prediction, target, **rest):
    return dict(zip(PAIR[d.framework], (prediction, target), strict=True)) | rest


@draws("paddle.mse_loss", "paddle.l1_loss", "megengine.l1_loss", "megengine.square_loss", "keras.LogCosh")
@draws(*(f"keras.Mean{kind}Error" for kind in ("Squared", "Absolute", "AbsolutePercentage", "SquaredLogarithmic")))
def regression(d, **rest):
    return pair(d, d.reals(), d.reals(d.near()), **rest)


@draws("optax.l2_loss", "optax.squared_error", "optax.log_cosh")
def optional_targets(d):
    return pair(d, d.reals(), Maybe(d.reals(d.near())))


def scores_and_classes(d, scores, dense=False):
    axis = min(len(d.shape) - 1, 1)
    classes, ignored = d.shape[axis], d.choice([-100, -100, 0, -1])
    target = d.distributions(axis) if dense else d.ids(classes, d.near(d.without(axis), 0.1), ignored)
    return pair(d, scores(axis), target, weight=Maybe(d.weights([classes])), ignore_index=ignored)


@draws("torch.cross_entropy")
def torch_cross_entropy(d):
    return scores_and_classes(d, lambda _: d.logits(), d.random() < 0.4) | {"label_smoothing": SMOOTHING}


@draws("torch.linear_cross_entropy")
def linear_cross_entropy(d):
    arguments, rows = torch_cross_entropy(d), min(len(d.shape) - 1, 1)
    layer = {"linear_weight": d.reals((*d.shape[rows:], 3), 0.5), "linear_bias": Maybe(d.logits(d.shape[rows:]))}
    return (
        arguments | layer | {"input": d.reals((*d.shape[:rows], 3)), "ignore_index": Maybe(arguments["ignore_index"])}
    )


@draws("paddle.cross_entropy")
def paddle_cross_entropy(d):
    axis, ignored, soft, softmax = d.axis(), d.choice([-100, -100, 0, 1]), d.random() < 0.35, d.random() < 0.75
    ids = d.ids(d.shape[axis], d.without(axis), ignored)
    label = d.distributions(axis) if soft else d.choice([ids, np.expand_dims(ids, axis)])
    return pair(
        d, d.logits() if softmax else d.distributions(axis), label, weight=Maybe(d.weights([d.shape[axis]]))
    ) | {
        "ignore_index": ignored,
        "soft_label": soft,
        "axis": axis,
        "use_softmax": softmax,
        "label_smoothing": SMOOTHING,
    }


@draws("paddle.nll_loss")
def paddle_nll_loss(d):
    arguments = scores_and_classes(d, d.logs)
    ignores = (arguments["label"] == arguments["ignore_index"]).any()  # reducing those corrupts the heap
    return arguments | ({"reduction": "none"} if ignores else {})


@draws("megengine.cross_entropy")
def megengine_cross_entropy(d):
    axis, logits = d.axis(), d.random() < 0.7
    scores, ids = d.logits() if logits else d.distributions(axis), d.ids(d.shape[axis], d.without(axis), dtype="int32")
    return pair(d, scores, ids, axis=axis, with_logits=logits, label_smooth=SMOOTHING)


def keras_scores(d, axis, binary=False):
    logits = d.random() < 0.5
    scores = d.logits() if logits else d.units() if binary else d.distributions(axis)
    return {"y_pred": scores, "from_logits": logits, "axis": axis, "sample_weight": d.weight(d.without(axis))}


@draws("keras.CategoricalCrossentropy", "keras.CategoricalFocalCrossentropy")
@draws("keras.SparseCategoricalCrossentropy", "keras.SparseCategoricalFocalCrossentropy")
def keras_categorical(d):
    axis, sparse, focal = d.axis(), "Sparse" in d.function, "Focal" in d.function
    arguments, classes = keras_scores(d, axis), d.shape[axis]
    if sparse:
        ids = d.ids(classes, d.near(d.without(axis)), 0, -1, classes)
        arguments |= {"y_true": ids, "ignore_class": Maybe([0, -1])}
    else:
        arguments["y_true"] = d.distributions(axis) if d.random() < 0.8 else d.labels(d.near(share=1))
    if focal:
        arguments |= {"alpha": Maybe([0.6, d.units([classes]).tolist()]), "gamma": GAMMA}
    return arguments if sparse and focal else arguments | {"label_smoothing": SMOOTHING}


@draws("keras.BinaryCrossentropy", "keras.BinaryFocalCrossentropy")
def keras_binary(d):
    focal = {"apply_class_balancing": FLAG, "alpha": ALPHA, "gamma": GAMMA} if "Focal" in d.function else {}
    return keras_scores(d, d.axis(), True) | {"y_true": d.labels(d.near()), "label_smoothing": SMOOTHING} | focal


@draws("keras.Dice", "keras.Tversky", "keras.CosineSimilarity")
def keras_along_axes(d):
    values = d.reals if d.function == "CosineSimilarity" else d.units
    weights = {"alpha": ALPHA, "beta": ALPHA} if d.function == "Tversky" else {}
    return pair(d, values(), values(d.near()), axis=Maybe(d.axes()), **weights)


@draws("optax.softmax_cross_entropy", "optax.softmax_cross_entropy_with_integer_labels")
def optax_cross_entropy(d):
    axis = d.choice([each for each in d.axes() if each is not None or "integer" not in d.function])
    along = tuple(axis) if isinstance(axis, list) else axis
    samples = () if axis is None else d.without(axis)
    classes = int(np.prod(d.shape) / np.prod(samples))
    if "integer" in d.function:
        labels = d.ids(classes, d.near(samples, 0.1), -1, classes)
    else:
        labels = d.distributions(along) if d.random() < 0.8 else d.labels(d.near(share=1))
    return {"logits": d.logits(), "labels": labels, "axis": axis, "where": Maybe([d.mask(d.near()), d.mask(samples)])}


@draws("torch.ctc_loss")
def torch_ctc(d):
    logits, labels, frames, lengths, blank = d.transcripts()
    logs = logits - np.logaddexp.reduce(logits, -1, keepdims=True) * (d.random() < 0.8)
    if d.random() < 0.4:
        labels = labels[np.arange(labels.shape[1]) < lengths[:, None]]
        if len(frames) == 1:
            logs, frames, lengths = logs[:, 0], frames[0], lengths[0]
    return {"log_probs": logs, "targets": labels, "input_lengths": frames, "target_lengths": lengths} | {
        "blank": blank,
        "zero_infinity": FLAG,
    }


@draws("paddle.ctc_loss")
def paddle_ctc(d):
    logits, labels, frames, lengths, blank = d.transcripts()
    lengths[0] = max(lengths[0], 1)  # a batch with no label crashes Paddle
    inputs = {"log_probs": logits, "labels": labels.astype("int32"), "input_lengths": frames, "label_lengths": lengths}
    return inputs | {"blank": blank, "zero_infinity": FLAG, "norm_by_times": FLAG}


@draws("optax.ctc_loss")
def optax_ctc(d):
    logits, labels, frames, lengths, blank = d.transcripts()
    return {"logits": logits.swapaxes(0, 1), "labels": labels, "blank_id": blank} | {
        "logit_paddings": (np.arange(len(logits)) >= frames[:, None]).astype(d.dtype),
        "label_paddings": (np.arange(labels.shape[1]) >= lengths[:, None]).astype(d.dtype),
    }


def triplet(d, *names, **rest):
    return {name: d.reals(d.near(share=0.1)) for name in names} | {"margin": MARGIN} | rest


def labelled(d, **rest):
    rows = d.choice([1, 2, 4, 7, 7])
    return {"embeddings": d.reals((rows, 3)), "labels": d.ids(d.choice([1, 2, 3, 3, 9]), (rows,))} | rest


def ranking(d, *names):
    return dict(zip(names, (d.reals(), d.reals(d.near()), d.signs(d.near())), strict=True)) | {"margin": MARGIN}


def binary(d, logits, **rest):
    return pair(d, d.logits() if logits else d.units(), d.labels(d.near(share=0.15)), **rest)


def kl_div(d):
    logs = d.random() < 0.4
    target = d.logs() if logs else d.distributions() if d.random() < 0.8 else d.units(d.near(share=1))
    return pair(d, d.logs(), target, log_target=logs, reduction=Maybe([*REDUCTIONS, "batchmean", "batchmean"]))


def logit_and_label(d, **rest):
    return {"logit": d.logits(), "label": d.labels(d.near(share=0.1))} | rest


NORM, TEMPERATURE = Maybe([1, 3, 0.5, float("inf")]), Maybe([0.01, 0.5, 2.0])
CAST = Maybe(["float64", "float32"])
DRAWS |= {
    "torch.nll_loss": lambda d: scores_and_classes(d, d.logs),
    "torch.mse_loss": lambda d: regression(d, weight=d.weight()),
    "torch.l1_loss": lambda d: regression(d, weight=d.weight()),
    "torch.huber_loss": lambda d: regression(d, weight=d.weight(), delta=DELTA),
    "torch.smooth_l1_loss": lambda d: regression(d, beta=DELTA),
    "torch.binary_cross_entropy": lambda d: binary(d, False, weight=d.weight()),
    "torch.binary_cross_entropy_with_logits": lambda d: binary(d, True, weight=d.weight(), pos_weight=d.weight()),
    "torch.multilabel_soft_margin_loss": lambda d: binary(d, True, weight=d.weight()),
    "torch.kl_div": kl_div,
    "torch.poisson_nll_loss": lambda d: pair(d, d.weights(), 3 * d.weights(d.near()), log_input=FLAG, full=FLAG),
    "torch.gaussian_nll_loss": lambda d: regression(d, var=d.weights(d.near(share=0.6)), full=FLAG, eps=Maybe(0.5)),
    "torch.margin_ranking_loss": lambda d: ranking(d, "input1", "input2", "target"),
    "torch.cosine_embedding_loss": lambda d: (
        d.of_rank(1, 2) and ranking(d, "input1", "input2", "target") | {"target": d.signs(d.near(d.shape[:-1]))}
    ),
    "torch.hinge_embedding_loss": lambda d: pair(d, d.reals(), d.signs(d.near()), margin=MARGIN),
    "torch.soft_margin_loss": lambda d: pair(d, d.reals(), d.signs(d.near())),
    "torch.multilabel_margin_loss": lambda d: pair(d, d.reals(d.of_rank(1, 2)), d.ids(d.shape[-1], d.shape, -1)),
    "torch.multi_margin_loss": lambda d: (
        pair(d, d.reals(d.of_rank(1, 2)), d.ids(d.shape[-1], d.near(d.shape[:-1], 0.1)))
        | {"weight": Maybe(d.weights(d.shape[-1:])), "p": Maybe(2), "margin": MARGIN}
    ),
    "torch.triplet_margin_loss": lambda d: triplet(d, "anchor", "positive", "negative", p=NORM, eps=ALPHA, swap=FLAG),
    "torch.triplet_margin_with_distance_loss": lambda d: triplet(d, "anchor", "positive", "negative", swap=FLAG),
    "torch.log_softmax": lambda d: {"input": d.logits(), "dim": Maybe(d.axis()), "dtype": CAST, "reduces": False},
    "torch.softmax": lambda d: {"input": d.logits(), "dim": Maybe(d.axis()), "dtype": CAST, "reduces": False},
    "paddle.npair_loss": lambda d: (
        {"anchor": d.reals(d.of_rank(2)), "positive": d.reals(), "l2_reg": ALPHA, "reduces": False}
        | {"labels": d.ids(2, d.near(d.shape[:1]), dtype=d.dtype)}
    ),
    "paddle.log_softmax": lambda d: {"x": d.logits(d.near()), "axis": Maybe(d.axis()), "dtype": CAST, "reduces": False},
    "paddle.huber_loss": lambda d: regression(d, delta=d.choice(DELTA.value), reduces=False),
    "paddle.smooth_l1_loss": lambda d: regression(d, delta=DELTA, is_huber=Maybe(False)),
    "paddle.kl_div": kl_div,
    "paddle.binary_cross_entropy": lambda d: binary(d, False, weight=d.weight()),
    "paddle.binary_cross_entropy_with_logits": lambda d: logit_and_label(d, weight=d.weight(), pos_weight=d.weight()),
    "paddle.log_loss": lambda d: pair(
        d, d.units(shape := d.near((3, 1))), d.labels(shape), epsilon=ALPHA, reduces=False
    ),
    "paddle.dice_loss": lambda d: pair(
        d, d.distributions(), d.ids(d.shape[-1], (*d.shape[:-1], 1)), epsilon=ALPHA, reduces=False
    ),
    "paddle.sigmoid_focal_loss": lambda d: logit_and_label(d, normalizer=d.weight((1,)), alpha=ALPHA, gamma=GAMMA),
    "paddle.margin_ranking_loss": lambda d: ranking(d, "input", "other", "label"),
    "paddle.triplet_margin_loss": lambda d: triplet(
        d, "input", "positive", "negative", p=NORM, epsilon=ALPHA, swap=FLAG
    ),
    "megengine.binary_cross_entropy": lambda d: binary(d, logits := d.random() < 0.5, with_logits=logits),
    "megengine.hinge_loss": lambda d: pair(d, d.reals(), d.signs(d.near()), norm=Maybe(["L1", "L2", "l2"])),
    "megengine.logsoftmax": lambda d: {"inp": d.logits(), "axis": d.choice(d.axes()), "reduces": False},
    "keras.Huber": lambda d: regression(d, delta=DELTA),
    "keras.Hinge": lambda d: pair(d, d.reals(), d.signs(d.near())),
    "keras.SquaredHinge": lambda d: pair(d, d.reals(), d.signs(d.near())),
    "keras.CategoricalHinge": lambda d: pair(d, d.reals(), d.labels(d.near())),
    "keras.KLDivergence": lambda d: pair(d, d.distributions(), d.units(d.near())),
    "keras.Poisson": lambda d: pair(d, d.weights(), d.weights(d.near())),
    "optax.sigmoid_binary_cross_entropy": lambda d: {"logits": d.logits(), "labels": d.labels(d.near())},
    "optax.sigmoid_focal_loss": lambda d: {
        "logits": d.logits(),
        "labels": d.labels(d.near()),
        "alpha": ALPHA,
        "gamma": GAMMA,
    },
    "optax.huber_loss": lambda d: optional_targets(d) | {"delta": DELTA},
    "optax.cosine_distance": lambda d: regression(
        d, epsilon=ALPHA, axis=Maybe(d.axes()), where=Maybe(d.mask(d.near()))
    ),
    "optax.kl_divergence": lambda d: (
        {"log_predictions": d.logs(), "targets": d.units(d.near()), "axis": Maybe(d.axes())}
        | {"where": Maybe(d.mask(d.near()))}
    ),
    "optax.hinge_loss": lambda d: {"predictor_outputs": d.reals(), "targets": d.signs(d.near())},
    "optax.ntxent": lambda d: labelled(d, temperature=TEMPERATURE),
    "optax.triplet_margin_loss": lambda d: triplet(
        d, "anchors", "positives", "negatives", axis=Maybe(d.axes()), norm_degree=Maybe([1, 3, 4]), eps=ALPHA
    ),
    "pml.NTXentLoss": lambda d: labelled(d, temperature=TEMPERATURE),
    "pml.SupConLoss": lambda d: labelled(d, temperature=TEMPERATURE),
    "pml.NPairsLoss": labelled,
    "pml.MultiSimilarityLoss": lambda d: labelled(d, alpha=Maybe([0.5, 5.0]), beta=Maybe([1.0, 200.0]), base=MARGIN),
    "pml.ContrastiveLoss": lambda d: labelled(d, pos_margin=MARGIN, neg_margin=MARGIN),
    "pml.TripletMarginLoss": lambda d: labelled(d, margin=MARGIN, swap=FLAG, smooth_loss=FLAG),
    "pml.CircleLoss": lambda d: labelled(d, m=MARGIN, gamma=Maybe([1.0, 256.0])),
}
