"""Legal but suspicious calls get a warning, and sound ones get none."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.losses.calls import call, codes, example

random = np.random.default_rng(0)
LOGITS = random.normal(size=(40, 4))
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
LOGS, IDS = np.log(PROBABILITIES), np.arange(40) % 4
BITS = (LOGITS > 0).astype(int)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("name", "key", "sound", "suspicious", "others", "code"),
    [
        ("cross_entropy", "input", LOGITS, PROBABILITIES, {"target": IDS}, "logits_sum_to_one"),
        ("softmax", "input", LOGITS.T, PROBABILITIES.T, {"dim": 0}, "logits_sum_to_one"),
        ("focal_loss", "pred", LOGITS, PROBABILITIES, {"target": IDS}, "logits_sum_to_one"),
        ("distillation_loss", "teacher_logits", LOGS, PROBABILITIES, {"student_logits": LOGITS}, "logits_sum_to_one"),
        (
            "binary_cross_entropy_with_logits",
            "input",
            LOGITS,
            PROBABILITIES,
            {"target": BITS},
            "logits_in_unit_interval",
        ),
        ("nll_loss", "input", LOGS, LOGITS, {"target": IDS}, "not_normalised"),
        ("kl_div", "input", LOGS, PROBABILITIES, {"target": PROBABILITIES}, "not_normalised"),
        ("kl_div", "target", PROBABILITIES, PROBABILITIES * 3, {"input": LOGS}, "not_normalised"),
        ("kl_div", "target", LOGS, PROBABILITIES, {"input": LOGS, "log_target": True}, "not_normalised"),
        ("cross_entropy", "target", PROBABILITIES, PROBABILITIES / 2, {"input": LOGITS}, "not_normalised"),
        ("js_div", "pred", PROBABILITIES, PROBABILITIES / 2, {"target": PROBABILITIES}, "not_normalised"),
        ("cross_entropy", "target", IDS, IDS.clip(1), {"input": LOGITS}, "labels_start_at_one"),
        (
            "cross_entropy",
            "target",
            np.append(IDS[1:], -100),
            np.append(IDS[1:].clip(1), -100),
            {"input": LOGITS},
            "labels_start_at_one",
        ),
        ("dpo_loss", "chosen_logps", -np.ones(2), np.ones(2), example("dpo_loss")[0], "positive_log_probability"),
    ],
)
def test_warns_of_the_suspicious_input_alone(name, key, sound, suspicious, others, code, dtype):
    assert codes(call(name, False, **others | {key: sound.astype(dtype)})) == []
    [warning] = call(name, False, **others | {key: suspicious.astype(dtype)})["warnings"]
    assert warning["code"] == code and key in warning["message"]


def test_a_few_labels_without_a_zero_are_no_cause_for_a_warning():
    assert codes(call("cross_entropy", input=LOGITS[:3], target=[1, 2, 3])) == []


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("mse_loss", {"input": [1, math.nan], "target": [0, 0]}, "input[1] is NaN"),
        ("cross_entropy", {"input": [[0, -math.inf]], "target": [1]}, "is infinite"),
        ("binary_cross_entropy", {"input": [0], "target": [1]}, "logarithm of 0"),
        ("mse_loss", {"input": np.float16([300]), "target": [0]}, "float16"),
        (
            "ctc_loss",
            {"log_probs": np.log([[[0.5, 0.5]]] * 2), "targets": [[1, 1]], "input_lengths": [2], "target_lengths": [2]},
            "frames",
        ),
    ],
)
def test_says_why_a_result_is_not_finite(name, arguments, cause):
    assert any(cause in warning["message"] for warning in call(name, **arguments)["warnings"])


@pytest.mark.parametrize(
    ("name", "changes", "unused"),
    [
        ("poisson_nll_loss", {"eps": 0.1}, "eps"),
        ("dpo_loss", {"loss_type": "hinge", "label_smoothing": 0.1}, "label_smoothing"),
        ("grpo_loss", {"beta": 0.0}, "ref_per_token_logps"),
        ("dice_loss", {"softmax": True}, "softmax"),
        ("cross_entropy", {"target": [[1, 0, 0], [0, 0, 1]], "ignore_index": 0}, "ignore_index"),
    ],
)
def test_an_argument_without_effect_is_named(name, changes, unused):
    inputs, params = example(name)
    [warning] = call(name, **inputs | params | changes)["warnings"]
    assert warning["code"] == "no_effect" and warning["message"].startswith(unused)
