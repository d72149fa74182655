"""The kinds of input that break naive formulas, in every plain loss where they can occur.

Tiny results, cancellation and overflow at each magnitude are in `test_magnitudes`.
"""

import math

import numpy as np
import pytest

from lossd import LossdError
from tests.losses.calls import assert_close, assert_same_reply, call, codes, example, main_output

INF, NAN = math.inf, math.nan


def masked(mask):
    """Calls in which the right answer is finite, with `mask` standing where a class is ruled out."""
    logits, ids, soft = [[0.5, mask, 2.0], [mask, 1.0, -1.0]], [0, 2], [[0.75, 0, 0.25], [0, 0.5, 0.5]]
    binary, bits = [[mask, -mask, 1.5]], [[0, 1, 1]]
    head = {"input": [[1.0, 0.5], [-0.5, 1.0]], "linear_weight": [[1, 2], [3, -1], [0.5, 0]], "linear_bias": logits[0]}
    frames = [[[-0.5, -1.0, mask]], [[mask, -0.2, -2.0]], [[-1.0, mask, -0.7]]]
    return [
        ("softmax", {"input": logits}),
        ("cross_entropy", {"input": logits, "target": ids}),
        ("cross_entropy", {"input": logits, "target": soft}),
        ("cross_entropy", {"input": logits, "target": [2, 2], "weight": [0, 0, 1], "label_smoothing": 0.1}),
        ("cross_entropy", {"input": logits, "target": [1, 2], "weight": [1, 0, 1]}),
        ("cross_entropy", {"input": [[0.5, -mask, 2.0]], "target": [1]}),
        ("linear_cross_entropy", head | {"target": ids}),
        ("linear_cross_entropy", head | {"target": [soft[0], soft[0]]}),
        ("nll_loss", {"input": logits, "target": [1, 2], "weight": [1, 0, 1]}),
        ("focal_loss", {"pred": logits, "target": ids, "gamma": 0.5}),
        ("kl_div", {"input": logits, "target": soft}),
        ("kl_div", {"input": logits, "target": [[-1, mask, -0.5], [mask, mask, 0]], "log_target": True}),
        ("distillation_loss", {"student_logits": logits, "teacher_logits": [[1, mask, 0], [mask, mask, 3]]}),
        ("distillation_loss", {"student_logits": [[0.5, 1.0, 2.0]], "teacher_logits": [[mask, 1.0, 2.1]]}),
        ("multi_margin_loss", {"input": logits, "target": ids, "p": 2}),
        ("multilabel_margin_loss", {"input": logits, "target": [[0, -1, 0], [2, -1, 0]]}),
        ("multilabel_margin_loss", {"input": [[0.5, -mask, 2.0, -mask]], "target": [[0, 1, 3, -1]]}),
        ("binary_cross_entropy_with_logits", {"input": binary, "target": bits, "pos_weight": [2, 2, 2]}),
        ("binary_cross_entropy_with_logits", {"input": binary, "target": [[1, 1, 1]], "pos_weight": [0, 1, 1]}),
        ("multilabel_soft_margin_loss", {"input": binary, "target": bits}),
        ("sigmoid_focal_loss", {"inputs": binary, "targets": bits, "gamma": 0.5}),
        ("sigmoid_focal_loss", {"inputs": binary, "targets": [[1, 1, 0]], "alpha": 0.0}),
        ("soft_margin_loss", {"input": binary, "target": [[-1, 1, 1]]}),
        ("hinge_embedding_loss", {"input": [-mask, 0.5], "target": [-1, -1]}),
        ("margin_ranking_loss", {"input1": [0.5, 0.5], "input2": [mask, 1.0], "target": [1, 1]}),
        ("poisson_nll_loss", {"input": [mask, 0.5], "target": [0, 2], "full": True}),
        ("dice_loss", {"input": [binary], "target": [[[1, 1, 0]]], "sigmoid": True}),
        (
            "tversky_loss",
            {"input": [np.transpose(logits).tolist()], "target": [[ids]], "softmax": True, "to_onehot_y": True},
        ),
        ("ctc_loss", {"log_probs": frames, "targets": [[1]], "input_lengths": [3], "target_lengths": [1]}),
        ("causal_lm_loss", {"logits": [[*logits, logits[0]]], "labels": [[1, 0, 2]], "lse_square_scale": 0.1}),
        ("causal_lm_loss", {"logits": [[*logits, logits[0]]], "labels": [[1, 1, 0]], "softcap": 30.0}),
        *(
            (
                "generalized_jsd_loss",
                {
                    "student_logits": logits,
                    "teacher_logits": [[1, mask, 0], [mask, 2, 3]],
                    "beta": beta,
                    "reduction": way,
                },
            )
            for beta in (0.0, 0.3, 1.0)
            for way in ("sum", "none")
        ),
        ("generalized_jsd_loss", {"student_logits": logits, "teacher_logits": [[1, 2, mask], [mask, mask, 3]]}),
        ("tweedie_deviance", {"y_pred": [mask, 0.5], "y_true": [0, 2], "power": 1.5, "log_input": True}),
        ("dpo_loss", example("dpo_loss")[0] | {"rejected_logps": [mask, -27.5]}),
    ]


@pytest.mark.parametrize(
    ("at_limit", "near"), [*zip(masked(-INF), masked(-1e5), strict=True)], ids=lambda case: case[0]
)
def test_an_infinite_logit_gives_the_limit(at_limit, near):
    name, arguments = at_limit
    grad = [
        key
        for key in arguments
        if key.startswith(("input", "pred", "linear_", "log_p", "logits", "y_pred")) and "len" not in key
    ]
    grad += [key for key in arguments if key.endswith(("_logits", "_logps"))]
    reply = call(name, grad, **arguments)
    assert "not_finite" not in codes(reply)
    assert_same_reply(reply, call(name, grad, **near[1]), 1e-10)


ROWS = [[0.2, 0.7, 0.1], [0.5, 0.4, 0.9]]
LAYER = {"linear_weight": [[1, 2, 0], [3, -1, 1], [0.5, 0, 2]], "linear_bias": [0.1, 0.2, 0.3]}
UNUSED_SECOND_ROW = [
    *((name, "input", {"target": [1, -100]}) for name in ("cross_entropy", "nll_loss")),
    *((name, "input", {"target": [1, 2], "weight": [1, 2, 0]}) for name in ("cross_entropy", "nll_loss")),
    ("multi_margin_loss", "input", {"target": [1, 2], "weight": [1, 2, 0]}),
    ("cross_entropy", "input", {"target": [1, -100], "label_smoothing": 0.1}),
    ("cross_entropy", "input", {"target": [[0, 1, 0], [0, 0, 0]]}),
    ("linear_cross_entropy", "input", LAYER | {"target": [1, -100], "label_smoothing": 0.1}),
    ("linear_cross_entropy", "input", LAYER | {"target": [1, 2], "weight": [1, 2, 0]}),
    ("linear_cross_entropy", "input", LAYER | {"target": np.array([[0, 1, 0], [0, 0, 0]])}),
    ("focal_loss", "pred", {"target": [1, -100]}),
    ("causal_lm_loss", "logits", {"labels": [0, 1], "softcap": 30.0, "lse_square_scale": 0.1}),
    ("generalized_jsd_loss", "student_logits", {"teacher_logits": ROWS[::-1], "labels": [1, -100]}),
    ("linear_cross_entropy", "input", LAYER | {"target": [1, -100], "softcap": 30.0, "lse_square_scale": 0.1}),
    (
        "grpo_loss",
        "per_token_logps",
        {"advantages": [1, -1], "completion_mask": [[1] * 3, [0] * 3], "ref_per_token_logps": ROWS[::-1], "beta": 0.1},
    ),
    ("tweedie_deviance", "y_pred", {"y_true": ROWS[::-1], "sample_weight": [2, 0], "power": 1.5, "log_input": True}),
    ("quantile_loss", "y_pred", {"y_true": [[1, 0, 1], [0, 1, 0]], "sample_weight": [2, 0]}),
    *(
        (name, "input", {"target": [[1, 0, 1], [0, 1, 0]], "weight": [[2], [0]]})
        for name in (
            "mse_loss",
            "l1_loss",
            "huber_loss",
            "binary_cross_entropy_with_logits",
            "multilabel_soft_margin_loss",
        )
    ),
]


@pytest.mark.parametrize("junk", [NAN, INF, -INF])
@pytest.mark.parametrize(("name", "key", "arguments"), UNUSED_SECOND_ROW)
def test_an_unused_row_leaks_nothing(name, key, arguments, junk):
    grad = [key, *(other for other in arguments if other.startswith("linear_"))]
    reply = call(name, grad, **{key: [ROWS[0], [junk] * 3]}, **arguments)
    assert_same_reply(reply, call(name, grad, **{key: ROWS}, **arguments))
    assert not reply["grads"][key][1].any()


def test_ctc_reads_no_padding():
    inputs = {"targets": [[1, 10**7]], "input_lengths": [2], "target_lengths": [1]}
    reply = call("ctc_loss", log_probs=[[[-1.0, -0.5]], [[-0.2, -2.0]], [[NAN, INF]]], **inputs)
    assert_close(main_output(reply), -math.log(math.exp(-3) + math.exp(-0.7) + math.exp(-2.5)))
    assert_close(reply["grads"]["log_probs"].sum(-1), [[-1], [-1], [0]])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cross_entropy", {"input": ROWS, "target": [-100, -100]}),
        ("cross_entropy", {"input": ROWS, "target": [0, 0], "weight": [0, 1, 1], "label_smoothing": 0.1}),
        ("nll_loss", {"input": ROWS, "target": [0, 0], "weight": [0, 1, 1]}),
        ("linear_cross_entropy", LAYER | {"input": ROWS, "target": [-100, -100]}),
        ("mse_loss", {"input": [1.0], "target": [0.0], "weight": [0]}),
        ("supervised_contrastive_loss", {"embeddings": ROWS, "labels": [0, 1]}),
    ],
)
def test_a_mean_over_nothing_is_nan_with_no_gradient(name, arguments):
    reply = call(name, **arguments)
    assert np.isnan(main_output(reply)) and "empty_mean" in codes(reply)
    assert not any(grad.any() for grad in reply["grads"].values())


POINT, ORIGIN, BOX = [[1.0, 2.0]], [[0.0, 0.0]], [[0.0, 1.0, 2.0, 4.0]]


@pytest.mark.parametrize(
    ("name", "arguments", "value"),
    [
        *((name, {"input": POINT, "target": POINT}, 0) for name in ("l1_loss", "log_cosh_loss", "huber_loss")),
        ("smooth_l1_loss", {"input": POINT, "target": POINT, "beta": 0}, 0),
        ("quantile_loss", {"y_true": POINT, "y_pred": POINT}, 0),
        *(
            ("triplet_margin_loss", {"anchor": POINT, "positive": POINT, "negative": POINT, "eps": 0, "p": p}, 1)
            for p in (0.5, 1, 2, 3, INF)
        ),
        ("cosine_embedding_loss", {"input1": POINT, "input2": POINT, "target": [1]}, 0),
        ("cosine_embedding_loss", {"input1": ORIGIN, "input2": POINT, "target": [1]}, 1),
        ("info_nce_loss", {"query": ORIGIN, "positive_key": POINT, "negative_keys": ORIGIN}, math.log(2)),
        ("js_div", {"pred": [[0.25, 0.75]], "target": [[0.25, 0.75]]}, 0),
        ("distillation_loss", {"student_logits": POINT, "teacher_logits": POINT}, 0),
        ("complete_box_iou_loss", {"boxes1": BOX, "boxes2": BOX, "eps": 0, "reduction": "sum"}, 0),
    ],
)
def test_the_gradient_at_zero_distance_is_zero(name, arguments, value):
    reply = call(name, **arguments)
    assert_close(main_output(reply), value)
    assert not any(grad.any() for grad in reply["grads"].values())


@pytest.mark.parametrize("name", ["box_iou_loss", "generalized_box_iou_loss", "complete_box_iou_loss"])
@pytest.mark.parametrize("flat", [[1.0, 2.0, 1.0, 2.0], [1.0, 2.0, 5.0, 2.0]])
def test_a_box_without_area_has_a_finite_gradient(name, flat):
    assert codes(call(name, boxes1=[flat, flat], boxes2=[*BOX, flat])) == []


@pytest.mark.parametrize(
    ("name", "arguments", "key", "value", "slope"),
    [
        ("binary_cross_entropy", {"input": 1e-200, "target": 1}, "input", 200 * math.log(10), -1e200),
        ("binary_cross_entropy", {"input": 0, "target": 0}, "input", 0, 1),
        ("gaussian_nll_loss", {"input": 0, "target": 0, "var": 1e-9}, "var", math.log(1e-3), 0),
        ("smooth_l1_loss", {"input": 1e-200, "target": 0, "beta": 2e-200}, "input", 2.5e-201, 0.5),
        ("log_loss", {"y_true": [1], "y_pred": [1e-30]}, "y_pred", 30 * math.log(10), [-1e30]),
        ("log_loss", {"y_true": [0], "y_pred": [[1, 0]]}, "y_pred", 0, [[-1, 0]]),
        ("log_cosh_loss", {"input": 1e300, "target": 0}, "input", 1e300, 1),
        ("sigmoid_focal_loss", {"inputs": 800, "targets": 1, "alpha": -1, "gamma": -1}, "inputs", 1, 0),
        (
            "sigmoid_focal_loss",
            {"inputs": 1000, "targets": 1, "alpha": -1, "gamma": 0.01},
            "targets",
            0,
            -1000.01 * math.exp(-10),
        ),
    ],
)
def test_no_clamp_or_underflow_falsifies_a_slope(name, arguments, key, value, slope):
    reply = call(name, **arguments)
    assert_close(main_output(reply), value)
    assert_close(reply["grads"][key], slope)


@pytest.mark.parametrize(
    ("name", "arguments", "slopes"),
    [
        ("log_softmax", {}, [-3, 0, 3]),
        ("cross_entropy", {"target": [[0.25, 0.25, 0.25]]}, [0.75, 0, -0.75]),
        ("cross_entropy", {"target": [0], "label_smoothing": 1}, [1, 0, -1]),
    ],
)
def test_nearly_equal_logits_keep_their_gradient(name, arguments, slopes):
    reply = call(name, ["input"], input=[[3e-30, 0, -3e-30]], **arguments)
    assert_close(reply["grads"]["input"] * 1e30, [slopes], atol=1e-14)


def test_ctc_shares_its_gradient_among_equal_paths_however_unlikely():
    reply = call("ctc_loss", log_probs=np.full((2, 2), -1e30), targets=[1], input_lengths=2, target_lengths=1)
    assert_close(main_output(reply), 2e30)
    assert_close(reply["grads"]["log_probs"], [[-1 / 3, -2 / 3]] * 2)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("name", ["cosine_embedding_loss", "info_nce_loss", "supervised_contrastive_loss"])
def test_a_cosine_is_the_same_where_squares_leave_float64(name, scale):
    inputs, params = example(name)
    usual = call(name, **inputs, **params)
    scaled = call(name, **inputs | {key: inputs[key] * scale for key in usual["grads"]}, **params)
    assert_close(main_output(scaled), main_output(usual))
    for key, grad in usual["grads"].items():
        assert_close(scaled["grads"][key] * scale, grad)


@pytest.mark.parametrize(
    ("name", "arguments", "value"),
    [
        ("mse_loss", {"input": 200.0, "target": 0.0, "weight": 100.0}, 40000),
        ("l1_loss", {"input": 200.0, "target": 0.0}, 200),
        ("binary_cross_entropy_with_logits", {"input": 200.0, "target": 0.0}, 200),
        ("dice_loss", {"input": 0.5, "target": 1.0}, 1 / 3),
    ],
)
def test_a_16_bit_sum_does_not_overflow(name, arguments, value):
    inputs = {key: np.full((1, 1, 70_000), number, np.float16) for key, number in arguments.items()}
    assert main_output(call(name, False, **inputs)) == np.float16(value)


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("cross_entropy", {"target": [0, 3]}, "inputs.target"),
        ("cross_entropy", {"target": [0, -1]}, "inputs.target"),
        ("cross_entropy", {"target": [0, 1.5]}, "inputs.target"),
        ("cross_entropy", {"weight": [1, 1]}, "inputs.weight"),
        ("cross_entropy", {"label_smoothing": 1.5}, "params.label_smoothing"),
        ("linear_cross_entropy", {"target": [0, 3]}, "inputs.target"),
        ("multi_margin_loss", {"target": [0, -100]}, "inputs.target"),
        ("multilabel_margin_loss", {"target": [[4, -1, 0, 0], [0, -1, 0, 0]]}, "inputs.target"),
        ("mse_loss", {"target": [[0.0], [0.0], [1.5]]}, "inputs.target"),
        ("binary_cross_entropy", {"input": [0.5, 0.5, 1.5]}, "inputs.input"),
        ("binary_cross_entropy_with_logits", {"target": [7, 0, 0]}, "inputs.target"),
        ("cosine_embedding_loss", {"target": [1, 0]}, "inputs.target"),
        ("kl_div", {"target": [[-0.5, -1, -2], [-1, -1, -1]]}, "inputs.target"),
        ("poisson_nll_loss", {"log_input": False}, "inputs.input"),
        ("gaussian_nll_loss", {"var": [1, -1, 1]}, "inputs.var"),
        ("ctc_loss", {"targets": [[1, 10**7]]}, "inputs.targets"),
        ("ctc_loss", {"targets": [[1, 0]]}, "inputs.targets"),
        ("ctc_loss", {"input_lengths": [4]}, "inputs.input_lengths"),
        ("ctc_loss", {"target_lengths": [3]}, "inputs.target_lengths"),
        ("ctc_loss", {"blank": 3}, "params.blank"),
        ("box_iou_loss", {"boxes1": [[4, 0, 0, 3], [1, 1, 2, 2]]}, "inputs.boxes1"),
        ("dice_loss", {"sigmoid": True, "softmax": True}, "params.softmax"),
        ("info_nce_loss", {"temperature": 0}, "params.temperature"),
        ("dpo_loss", {"beta": 0, "loss_type": "ipo"}, "params.beta"),
    ],
)
def test_what_is_outside_the_domain_is_refused_by_name(name, changes, field):
    inputs, params = example(name)
    with pytest.raises(LossdError) as refusal:
        call(name, **inputs | params | changes)
    assert refusal.value.field == field
