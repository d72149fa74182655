"""Four losses through every door, against their formulas in numpy and finite differences of those."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

WIDE_GAPS = [[0, 50], [0, -150]]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def slopes(function, x, step=1e-6):
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([np.sum(function(x + by) - function(x - by)) / (2 * step) for by in nudges], x.shape)


def test_the_first_example_of_the_reference(http):
    request = {"inputs": {"input": WIDE_GAPS, "target": [0, 1]}, "params": {"reduction": "mean"}, "grad": ["input"]}
    assert http.post("/v1/losses/cross_entropy", json=request | {"device": "cpu"}).json() == {
        "outputs": {"loss": {"dtype": "float64", "shape": [], "data": [100.0]}},
        "grads": {"input": {"dtype": "float64", "shape": [2, 2], "data": [-0.5, 0.5, 0.5, -0.5]}},
        "totals": {"sum": 200.0, "weight": 2.0},
        "device": "cpu",
        "warnings": [],
    }


def test_totals_add_up_to_the_mean_of_the_whole(compute):
    logits, labels, weight = normal(7, 3), np.array([0, 1, 2, 2, 1, 0, 2]), np.array([1.0, 2.0, 5.0])
    parts = [
        compute("cross_entropy", {"input": logits[rows], "target": labels[rows], "weight": weight}).totals
        for rows in (slice(2), slice(2, None))
    ]
    whole = np.average(-log_softmax(logits)[range(7), labels], weights=weight[labels])
    assert sum(part["sum"] for part in parts) / sum(part["weight"] for part in parts) == pytest.approx(whole, 1e-14)


def test_an_upstream_gradient_is_carried_back(compute):
    x, upstream = normal(2, 3), normal(2, 3, seed=1)
    result = compute("log_softmax", {"input": x}, grad=True, grad_outputs={"output": upstream})
    assert_allclose(result.grads["input"], slopes(lambda x: upstream * log_softmax(x), x), atol=1e-8)


class TestMegEngineCrossEntropy:
    LOGITS, LABELS = normal(8, 5).astype(np.float32), np.array([0, 4, 2, 1, 3, 3, 0, 2], np.int32)

    def loss(self, compute, pred, label, **params):
        return compute("megengine.cross_entropy", {"pred": pred, "label": label}, params).outputs["loss"]

    @pytest.mark.parametrize(("labels", "want"), [([1, 0], 0), ([0, 1], 100)])
    def test_wide_gaps_are_exact(self, compute, labels, want):
        assert_array_equal(self.loss(compute, WIDE_GAPS, labels), np.array(want, np.float32), strict=True)

    def test_probabilities_give_what_their_logits_do(self, compute):
        logs = log_softmax(self.LOGITS)
        got = self.loss(compute, np.exp(logs), self.LABELS, with_logits=False)
        assert_allclose(got, -logs[range(8), self.LABELS].mean(), rtol=1e-6)

    @pytest.mark.parametrize("smooth", [0, 0.1])
    def test_the_reductions_agree(self, compute, smooth):
        rows, mean, total = (
            self.loss(compute, self.LOGITS, self.LABELS, label_smooth=smooth, reduction=reduction)
            for reduction in ("none", "mean", "sum")
        )
        targets = (1 - smooth) * np.eye(5)[self.LABELS] + smooth / 5
        assert_allclose(rows, -(targets * log_softmax(self.LOGITS)).sum(1), rtol=1e-6)
        assert_allclose([mean, total], [rows.mean(dtype=np.float64), rows.sum(dtype=np.float64)], rtol=2e-7)

    def test_permuting_the_rows_permutes_the_losses(self, compute):
        order = np.random.default_rng(0).permutation(8)
        rows = self.loss(compute, self.LOGITS, self.LABELS, reduction="none")
        assert_array_equal(self.loss(compute, self.LOGITS[order], self.LABELS[order], reduction="none"), rows[order])

    @pytest.mark.parametrize("reduction", ["MEAN", "max"])
    def test_other_reductions_are_refused(self, compute, reduction):
        with pytest.raises(ValueError, match="reduction"):
            self.loss(compute, WIDE_GAPS, [0, 1], reduction=reduction)


class TestPaddleHuberLoss:
    @pytest.mark.parametrize("shape", [(100, 1), (64,), (6, 6), (6, 6, 1)])
    def test_loss_residual_and_each_gradient(self, compute, shape):
        inputs = {"input": normal(*shape).astype(np.float32), "label": normal(*shape, seed=1).astype(np.float32)}
        residual = inputs["label"] - inputs["input"]
        loss = np.where(abs(residual) <= 0.8, residual**2 / 2, 0.8 * (abs(residual) - 0.4))
        grads = {"input": -residual.clip(-0.8, 0.8), "label": residual.clip(-0.8, 0.8)}
        for names in (["input"], ["label"], ["input", "label"]):
            result = compute("paddle.huber_loss", inputs, {"delta": 0.8}, grad=names)
            assert_allclose(result.outputs["loss"], loss, rtol=1e-6, strict=True)
            assert_array_equal(result.outputs["residual"], residual, strict=True)
            assert sorted(result.grads) == names
            for name in names:
                assert_allclose(result.grads[name], grads[name], rtol=1e-6, strict=True)

    @pytest.mark.parametrize("name", ["input", "label"])
    @pytest.mark.parametrize("value", [np.ones((6, 6), np.int32), "text", None], ids=["int32", "text", "null"])
    def test_what_is_no_float_tensor_is_a_type_error(self, compute, name, value):
        inputs = dict.fromkeys(["input", "label"], np.ones((6, 6), np.float32))
        with pytest.raises(TypeError, match=name):
            compute("paddle.huber_loss", inputs | {name: value}, {"delta": 1.0})


@pytest.mark.parametrize("name", ["npair_loss", "paddle.npair_loss"])
def test_npair_loss_takes_labels_as_floats(compute, name):
    anchor, positive, labels = normal(5, 3), normal(5, 3, seed=1), np.array([0.0, 1.0, 0.0, 2.0, 1.0])
    same = labels[:, None] == labels

    def npair(anchor, positive):
        entropy = -(same / same.sum(1, keepdims=True) * log_softmax(anchor @ positive.T)).sum(1).mean()
        return entropy + 0.25 * 0.1 * ((anchor**2).sum(1).mean() + (positive**2).sum(1).mean())

    inputs = {"anchor": anchor, "positive": positive, "labels": labels}
    result = compute(name, inputs, {"l2_reg": 0.1}, grad=["anchor", "positive"])
    assert_allclose(result.outputs["loss"], npair(anchor, positive), rtol=1e-6)
    assert_allclose(result.grads["anchor"], slopes(lambda x: npair(x, positive), anchor), atol=1e-6)
    assert_allclose(result.grads["positive"], slopes(lambda x: npair(anchor, x), positive), atol=1e-6)
    assert not getattr(result, "totals", None)


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -4, None])
def test_paddle_log_softmax_on_any_axis_in_either_type(compute, axis):
    x = normal(2, 3, 4, 5).astype(np.float32)
    along = -1 if axis is None else axis
    want = log_softmax(x.astype(np.float64), along)
    narrow = compute("paddle.log_softmax", {"x": x}, {"axis": axis})
    assert_allclose(narrow.outputs["output"], want.astype(np.float32), atol=1e-6, strict=True)
    wide = compute("paddle.log_softmax", {"x": x}, {"axis": axis, "dtype": "float64"}, grad=["x"])
    assert_allclose(wide.outputs["output"], want, rtol=1e-13, strict=True)
    assert_allclose(wide.grads["x"], 1 - x.shape[along] * np.exp(want), atol=1e-6)
