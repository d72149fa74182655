"""Seeded inputs for every plain loss, at a given magnitude."""

from dataclasses import dataclass

import numpy as np

ROWS = (2, 3)


@dataclass
class Draw:
    random: np.random.Generator
    scale: float
    gap: float  # how far apart the two of a pair are, relative to their size
    resolution: float  # the spacing of the float type at 1

    def real(self, shape=ROWS):
        return self.random.normal(size=shape) * self.scale

    def positive(self, shape=ROWS):
        return abs(self.real(shape))

    def near(self, values):
        return values * (1 + self.gap * self.random.normal(size=values.shape))

    def pair(self, first, second, shape=ROWS):
        values = self.real(shape)
        return {first: values, second: self.near(values)}

    def choice(self, *options, shape=None):
        return self.random.choice(options, shape) if shape else options[self.random.integers(len(options))]

    def uniform(self, shape=ROWS):
        return self.random.uniform(0.1, 0.9, shape)

    def probabilities(self, shape=ROWS):
        """Within the magnitude of 0 or, for a large one, within its inverse of 1."""
        if self.scale < 1:
            return self.uniform(shape) * self.scale
        return 1 - self.uniform(shape) * max(1 / self.scale, 10 * self.resolution)

    def ids(self):
        return self.random.integers(3, size=2)

    def bits(self, shape=ROWS):
        return self.random.integers(2, size=shape)

    def signs(self, shape=ROWS):
        return 2 * self.bits(shape) - 1


def _js(d):
    pred = d.uniform() * [1, 0.1, min(d.scale, 1 / d.scale)]
    return {"pred": pred, "target": abs(d.near(pred)).clip(max=1)}


def _poisson(d):
    rates, log_input = d.positive(3), d.choice(True, False)
    inputs = {"input": np.log(rates) if log_input else rates, "target": rates * d.uniform(3) * 5}
    return inputs | {"log_input": log_input, "full": d.choice(True, False)}


def _triplets(d):
    moved, *pair = d.random.permutation(["anchor", "positive", "negative"]).tolist()
    return {moved: d.real() * d.choice(1, 1, min(1e20, 1e30 / d.scale) if d.resolution < 1e-4 else 1), **d.pair(*pair)}


def _regions(d):
    target, activation = d.bits((1, 2, 3)), d.choice("sigmoid", "softmax", None)
    if activation:
        return {"input": d.positive(target.shape) * (2 * target - 1), "target": target, activation: True}
    return {"input": abs(target - d.uniform(target.shape) * min(d.scale, 1 / d.scale)), "target": target}


def _boxes(d):
    corners = np.sort(d.real((2, 2, 2)), 1)
    moved = np.sort(d.near(corners), 1)
    return {"boxes1": corners.reshape(2, 4), "boxes2": moved.reshape(2, 4), "eps": d.choice(1e-7, 1e-100)}


def _dpo(d):
    logs = d.pair("chosen_logps", "ref_chosen_logps", 2) | d.pair("rejected_logps", "ref_rejected_logps", 2)
    return {name: -abs(values) for name, values in logs.items()} | {"beta": 0.1, "label_smoothing": d.choice(0.0, 0.1)}


DRAWS = {
    "log_softmax": lambda d: {"input": d.real()},
    "softmax": lambda d: {"input": d.real()},
    "cross_entropy": lambda d: {
        "input": d.real(),
        "target": d.choice(d.ids(), d.uniform()),
        "weight": d.uniform(3),
        "label_smoothing": d.choice(0.0, 0.0, 0.1),
    },
    "linear_cross_entropy": lambda d: {
        "input": d.real((2, 2)),
        "linear_weight": d.uniform((3, 2)),
        "target": d.ids(),
        "linear_bias": d.real(3),
    },
    "nll_loss": lambda d: {"input": -d.positive(), "target": d.ids(), "weight": d.uniform(3)},
    "binary_cross_entropy": lambda d: {"input": d.probabilities(3), "target": d.choice(d.bits(3), d.uniform(3))},
    "binary_cross_entropy_with_logits": lambda d: {
        "input": d.real(4),
        "target": d.choice(0.0, 1.0, 0.5, 0.3, shape=4),
        **d.choice({}, {"pos_weight": d.uniform(4) * 4, "weight": d.uniform(4)}),
    },
    "multilabel_soft_margin_loss": lambda d: {"input": d.real(), "target": d.bits()},
    "soft_margin_loss": lambda d: {"input": d.real(3), "target": d.signs(3)},
    "mse_loss": lambda d: d.pair("input", "target") | {"weight": d.uniform()},
    "l1_loss": lambda d: d.pair("input", "target"),
    "huber_loss": lambda d: d.pair("input", "target") | {"delta": d.choice(1.0, d.scale * d.gap)},
    "smooth_l1_loss": lambda d: d.pair("input", "target") | {"beta": d.choice(1.0, d.scale * d.gap)},
    "log_cosh_loss": lambda d: d.pair("input", "target", 3),
    "quantile_loss": lambda d: d.pair("y_true", "y_pred") | {"alpha": 0.9},
    "kl_div": lambda d: d.choice(
        {"input": -d.positive(3), "target": d.probabilities(3)},
        {name: -abs(logs) for name, logs in d.pair("input", "target", 3).items()} | {"log_target": True},
    ),
    "js_div": _js,
    "distillation_loss": lambda d: d.pair("student_logits", "teacher_logits") | {"temperature": d.choice(1.0, 3.0)},
    "poisson_nll_loss": _poisson,
    "gaussian_nll_loss": lambda d: d.pair("input", "target", 3) | {"var": d.positive(3), "eps": d.choice(1e-6, 0.0)},
    "ctc_loss": lambda d: {
        "log_probs": -d.positive((3, 2, 3)),
        "targets": np.array([[1, 2], [2, 0]]),
        "input_lengths": np.array([3, 2]),
        "target_lengths": np.array([2, 1]),
    },
    "margin_ranking_loss": lambda d: d.pair("input1", "input2") | {"target": d.signs(), "margin": d.choice(0.0, 1.0)},
    "hinge_embedding_loss": lambda d: {"input": d.real(), "target": d.signs()},
    "multi_margin_loss": lambda d: {
        "input": d.near(d.real((2, 1)).repeat(3, 1)),
        "target": d.ids(),
        "p": d.choice(1, 2),
    },
    "multilabel_margin_loss": lambda d: {
        "input": d.near(d.real((2, 1)).repeat(5, 1)),
        "target": np.array([[3, 0, 4, -1, 1], [2, 2, -1, 0, 0]]),
    },
    "cosine_embedding_loss": lambda d: d.pair("input1", "input2") | {"target": np.array([1, -1])},
    "triplet_margin_loss": lambda d: (
        _triplets(d)
        | {
            "margin": d.choice(0.0, 1.0),
            "eps": d.choice(0.0, 1e-6),
            "p": d.choice(2, 2, 1, 3),
            "swap": d.choice(True, False),
        }
    ),
    "triplet_margin_with_distance_loss": _triplets,
    "npair_loss": lambda d: {"anchor": d.real((3, 2)), "positive": d.real((3, 2)), "labels": np.array([0, 1, 0])},
    "info_nce_loss": lambda d: {"query": d.real(), "positive_key": d.real(), "temperature": d.choice(0.1, 0.02)},
    "supervised_contrastive_loss": lambda d: {
        "embeddings": d.real((4, 3)),
        "labels": np.array([0, 1, 0, 1]),
        "temperature": 0.1,
    },
    "sigmoid_focal_loss": lambda d: {
        "inputs": d.real(3),
        "targets": d.choice(d.bits(3), d.uniform(3)),
        "gamma": d.choice(2.0, 0.5, 0.0),
    },
    "focal_loss": lambda d: {"pred": d.real(), "target": d.ids(), "gamma": d.choice(2.0, 0.5, 0.0)},
    "dice_loss": lambda d: _regions(d) | {"squared_pred": d.choice(True, False)},
    "tversky_loss": lambda d: _regions(d) | {"alpha": 0.3, "beta": 0.7},
    "dpo_loss": _dpo,
    "box_iou_loss": _boxes,
    "generalized_box_iou_loss": _boxes,
    "distance_box_iou_loss": _boxes,
    "complete_box_iou_loss": _boxes,
}
