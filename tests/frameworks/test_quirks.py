"""What no recording can show: SINGA, calls that crash a framework, and totals."""

import math
from itertools import product

import numpy as np
import pytest

from lossd import LossdError
from tests.frameworks.judging import assert_same_answers
from tests.frameworks.record import answer_to
from tests.losses.calls import assert_close, call, compute, main_output

LN2 = math.log(2)


@pytest.mark.parametrize("y", [[0, 1], [0.0, 1.0], [[0], [1]], [[1, 0], [0, 1]], [[5.0, 0], [0, 0.5]]])
def test_singa_reads_ids_by_value_and_divides_class_weights_by_their_sum(y):
    reply = call("singa.SoftmaxCrossEntropy", ["x"], x=[[0, 0], [math.log(3), 0]], y=y)
    assert_close(main_output(reply), [LN2, 2 * LN2], 1e-6)
    assert_close(reply["grads"]["x"], [[-0.5, 0.5], [0.75, -0.75]], 1e-6)


def test_singa_floors_the_loss_but_not_its_gradient():
    reply = call("singa.SoftmaxCrossEntropy", ["x"], x=[[0, -200]], y=[1])
    assert_close(main_output(reply), [126 * LN2], 1e-6)
    assert_close(reply["grads"]["x"], [[1, -1]], 1e-6)


FRAMES = {"log_probs": np.full((3, 1, 2), -LN2), "input_lengths": [3]}


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("singa.SoftmaxCrossEntropy", {"x": np.zeros((4, 4)), "y": np.eye(4)[:, :3]}, "y has shape"),
        ("paddle.nll_loss", {"input": [[-LN2, -LN2]] * 2, "label": [0, -100]}, "corrupts"),
        ("paddle.nll_loss", {"input": [[-LN2, -LN2]] * 2, "label": [0, -100], "reduction": "sum"}, "corrupts"),
        ("paddle.ctc_loss", FRAMES | {"labels": [[1]], "label_lengths": [0]}, "crashes"),
        ("paddle.ctc_loss", FRAMES | {"labels": [[7]], "label_lengths": [1]}, "below 2"),
        ("torch.ctc_loss", FRAMES | {"targets": [[10**9]], "target_lengths": [1]}, "below 2"),
        ("torch.ctc_loss", FRAMES | {"targets": [[1]], "target_lengths": [2]}, "at most"),
        ("megengine.cross_entropy", {"pred": [[0, 1]], "label": [2]}, "2 classes"),
        ("megengine.cross_entropy", {"pred": [[0, 1]], "label": [0], "reduction": "MEAN"}, "reduction"),
        ("megengine.cross_entropy", {"pred": [[0, 1]], "label": [0], "reduction": "max"}, "reduction"),
        ("megengine.cross_entropy", {"pred": np.zeros((2, 3, 1)), "label": [[0], [1]], "reduction": "sum"}, "repeats"),
    ],
)
def test_refuses_what_the_framework_would_mishandle(name, arguments, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        call(name, **arguments)
    assert isinstance(refusal.value, LossdError)


@pytest.mark.parametrize("wrong", [np.zeros(2, np.int32), "text", None])
@pytest.mark.parametrize("which", ["input", "label"])
def test_paddle_huber_takes_only_float_tensors(which, wrong):
    with pytest.raises(TypeError, match=which):
        call("paddle.huber_loss", **{"input": np.zeros(2), "label": np.zeros(2), "delta": 1.0, which: wrong})


def test_paddle_huber_differentiates_its_residual_too():
    inputs = {"input": [1.0], "label": [4.0]}
    reply = compute("paddle.huber_loss", inputs, {"delta": 2.0}, grad=True, grad_outputs={"residual": [1.0]})
    assert {key: array.item() for key, array in (reply["outputs"] | reply["grads"]).items()} == {
        "loss": 4,
        "residual": 3,
        "input": -1,
        "label": 1,
    }


def test_a_transcript_far_longer_than_the_frames_costs_no_more_memory():
    frames, labels = np.full((2000, 1, 2), -LN2), np.ones((1, 5_000_000), np.int64)
    reply = call(
        "torch.ctc_loss", False, log_probs=frames, targets=labels, input_lengths=[1], target_lengths=[labels.size]
    )
    assert main_output(reply) == math.inf


@pytest.mark.parametrize(
    ("name", "arguments", "adds_up"),
    [
        ("keras.Hinge", {"y_true": [[0], [1]]}, True),
        ("keras.Hinge", {"y_true": [[0], [-1]]}, False),
        ("keras.Dice", {"y_true": [[0], [1]], "axis": -1}, True),
        ("keras.Dice", {"y_true": [[0], [1]], "axis": -2}, False),
        ("keras.Dice", {"y_true": [[0], [1]]}, False),
    ],
)
def test_totals_are_absent_where_rows_interact(name, arguments, adds_up):
    assert ("totals" in call(name, y_pred=[[0.25], [0.5]], **arguments)) == adds_up


@pytest.mark.parametrize("params", [{}, {"ignore_index": None}])
def test_torch_s_linear_head_ignores_minus_100_unless_told_otherwise(params):
    layer = {"input": [[1], [1]], "linear_weight": [[0], [0]]}
    assert_close(main_output(call("torch.linear_cross_entropy", target=[0, -100], **layer, **params)), LN2, 1e-6)


def test_torch_s_unbatched_nll_loss_has_a_gradient_with_a_boxed_target():
    assert_close(call("torch.nll_loss", input=[-LN2, -LN2], target=[1])["grads"]["input"], [0, -1])


@pytest.mark.parametrize(
    ("name", "weights"),
    [("torch.multi_margin_loss", [{}, {"weight": np.ones(1)}]), ("torch.multilabel_margin_loss", [{}])],
)
def test_torch_s_margin_losses_take_a_single_score_in_the_shapes_that_torch_does(name, weights):
    shapes = [(), (1,), (1, 1)]
    calls = [
        ({"input": np.full(scores, 0.5), "target": np.zeros(ids, np.int64), **weight}, {"reduction": reduction})
        for scores, ids, weight, reduction in product(shapes, shapes, weights, ["none", "mean"])
    ]
    assert_same_answers(name, [(*call, answer_to(name, *call)) for call in calls])
