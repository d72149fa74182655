import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import lossd
from lossd.engine.catalogue import example, find, losses
from lossd.limits import Limits
from lossd.verify import diagnosis
from lossd_client import LimitError, LossdError
from tests.verify.helpers import every_loss, slugs, verify
from tests.verify.named_faults import problems, trials

FILES = [Path(__file__).parent / name for name in ("diagnose.jsonl", "reports.jsonl")]
RECORDED = [json.loads(line) for file in FILES for line in file.read_text().splitlines()]
# The file has no cause for this one, but its numbers are those of log(1 + p) in place of log(1 - p).
FOUND_SINCE = {"unexplained": "one-edit"}
TWO_ROWS = {"inputs": {"input": [[0, 50], [0, -150]], "target": [0, 1]}}


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randn(9, 5, generator=generator), torch.randint(5, (9,), generator=generator)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["id"])
def test_recorded_candidates(case):
    reply = verify(case["loss"], case["request"], case["request"]["candidate"])
    assert (reply["verdict"] == "pass") == case["expect"]["ok"]
    if not case["expect"]["ok"]:
        assert set(slugs(reply)[:2]) & set(np.atleast_1d(FOUND_SINCE.get(case["id"], case["expect"]["cause"])))


@pytest.mark.parametrize("seed", range(5, 7))
def test_one_number_computed_in_bfloat16_is_not_blamed_on_a_lucky_pair(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, labels = 3 * torch.randn(37, 11, generator=generator), torch.randint(11, (37,), generator=generator)
    loss = functional.cross_entropy(logits.bfloat16(), labels).float()
    request = {"inputs": {"input": logits.numpy(), "target": labels.numpy()}}
    named = slugs(verify("cross_entropy", request, {"outputs": {"loss": loss.numpy()}}))
    assert named and set(named) <= {"lower-precision", "half-precision-accumulation"}


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(len(problems.FAULTS)), ids=list(problems.FAULTS))
def test_each_fault_is_named_in_a_kernel_written_apart(seed):
    trial = trials.trial(seed, torch.float32)
    assert trial.verdict == "fail" and trial.explained


@pytest.mark.parametrize("seed", [23, 363])
def test_an_overflow_is_named_though_an_underflow_would_spoil_more(seed):
    trial = trials.trial(seed, torch.float64)
    assert (trial.loss, trial.faults, trial.explained) == ("npair_loss", ("exp-overflow",), True)


def test_two_causes_at_once(batch):
    logits, target = batch
    loss = functional.cross_entropy(logits.softmax(1), target, reduction="sum")
    reply = verify("cross_entropy", {"inputs": {"input": logits, "target": target}}, {"outputs": {"loss": loss}})
    assert sorted(slugs(reply)) == ["softmax-twice", "sum-for-mean"]


def test_forward_and_backward_are_judged_separately(batch):
    logits, target = batch
    loss = functional.cross_entropy(logits.requires_grad_(), target)
    candidate = {"outputs": {"loss": loss}, "grads": {"input": -torch.autograd.grad(loss, logits)[0]}}
    reply = verify("cross_entropy", {"inputs": {"input": logits, "target": target}}, candidate)
    assert {path: check["ok"] for path, check in reply["checks"].items()} == {
        "outputs.loss": True,
        "grads.input": False,
    }
    assert slugs(reply)[0] == "grad-sign-flipped"


def test_the_worst_element_is_shown():
    request = {"inputs": {"input": [[1, 2], [3, 4]], "target": [[0, 0], [0, 0]]}, "params": {"reduction": "none"}}
    reply = verify("mse_loss", request, {"outputs": {"loss": np.array([[1, 4.001], [9.5, 16]])}})
    check = reply["checks"]["outputs.loss"]
    assert (check["index"], check["got"], check["want"], check["wrong"]) == ([1, 0], 9.5, 9, 2)
    assert 0 < check["allowed"] < 1e-13
    assert slugs(reply) == ["unexplained"]


def test_arbitrary_numbers_are_not_given_a_cause(batch):
    inputs = dict(zip(("input", "target"), batch, strict=True))
    for factor in np.random.default_rng(0).uniform(0.3, 3, 2):
        loss = functional.cross_entropy(**inputs) * factor
        assert slugs(verify("cross_entropy", {"inputs": inputs}, {"outputs": {"loss": loss}})) == ["unexplained"]


def test_the_claimed_type_sets_the_tolerance():
    request = {"inputs": {"input": [[0.0, 1.0]], "target": [0]}}
    narrow = np.float32(math.log1p(math.e))
    assert verify("cross_entropy", request, {"outputs": {"loss": narrow}})["verdict"] == "pass"
    assert slugs(verify("cross_entropy", request, {"outputs": {"loss": np.float64(narrow)}})) == ["lower-precision"]


def test_a_fault_within_tolerance_is_suspect():
    """One ignored row in 47 changes the mean by less than bfloat16's tolerance."""
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(47, 4, generator=generator).bfloat16()
    target = torch.randint(4, (47,), generator=generator).index_fill(0, torch.tensor([3]), -100)
    loss = functional.cross_entropy(logits.double().requires_grad_(), target, reduction="none").mean()
    reply = verify(
        "cross_entropy", {"inputs": {"input": logits, "target": target}}, {"outputs": {"loss": loss.bfloat16()}}
    )
    assert (reply["verdict"], reply["checks"]["outputs.loss"]["ok"]) == ("suspect", True)
    assert "ignored-counted-in-mean" in slugs(reply)


def test_a_pass_lists_what_it_could_not_have_shown(batch):
    def undetectable(logits, target):
        loss = functional.cross_entropy(logits.requires_grad_(), target)
        candidate = {"outputs": {"loss": loss}, "grads": {"input": torch.autograd.grad(loss, logits)[0]}}
        return set(verify("cross_entropy", {"inputs": {"input": logits, "target": target}}, candidate)["undetectable"])

    logits, target = batch
    plain, ignoring = undetectable(logits, target), undetectable(logits, target.index_fill(0, torch.tensor([2]), -100))
    assert {"grad-on-ignored", "ignored-counted-in-mean"} <= plain - ignoring
    assert "exp-overflow" in ignoring and "sum-for-mean" not in plain


def test_another_framework_is_named():
    """Keras clips p to 1 - 1e-7 in float32 and averages the last axis before it sums."""
    request = {"inputs": {"input": [[1.0, 0.5, 0.25]], "target": [[0, 1, 1]]}, "params": {"reduction": "sum"}}
    keras = (-math.log(1 - float(np.float32(1 - 1e-7))) + math.log(8)) / 3
    reply = verify("binary_cross_entropy", request | {"dtype": "float32"}, {"outputs": {"loss": keras}})
    assert {"slug": "framework", "detail": "keras.BinaryCrossentropy"}.items() <= reply["causes"][-1].items()


def test_a_prefixed_name_is_held_to_its_own_convention():
    request = {"inputs": {"input": [3.0], "label": [0.0]}, "params": {"delta": 3.5}}
    assert verify("paddle.smooth_l1_loss", request, {"outputs": {"loss": 4.5}})["verdict"] == "pass"
    assert slugs(verify("paddle.smooth_l1_loss", request, {"outputs": {"loss": 4.5 / 3.5}}))[0] == "huber-vs-smooth-l1"


@pytest.mark.parametrize("name", every_loss("keras.Huber", "torch.triplet_margin_loss"))
def test_every_name_has_a_verdict(name):
    """The types take turns. The search for a cause is slow, so it runs for one name in five."""
    turn = list(losses()).index(name)
    dtype = ("float64", "float32", "float16", "bfloat16")[turn % 4]
    request = example(find(name)) | {"dtype": dtype}
    if find(name).outputs[0] == "output":  # the gradient of a softmax's plain sum is 0
        request["grad_outputs"] = {"output": next(iter(request["inputs"].values()))}
    result = lossd.compute(name, **request)
    assert verify(name, request, {"outputs": result.outputs, "grads": result.grads})["verdict"] == "pass"
    if turn % 5 == 0:
        flipped = {role: -grad for role, grad in result.grads.items()}
        reply = verify(name, request, {"outputs": result.outputs, "grads": flipped})
        assert reply["verdict"] != "pass" and ("grad-sign-flipped" in slugs(reply) or "16" in dtype)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (None, "candidate must be an object"),
        ({}, "nothing to check"),
        ({"output": {"loss": 1}}, "did you mean outputs"),
        ({"outputs": {"los": 1}}, "did you mean loss"),
        ({"outputs": {"loss": None}}, "is null"),
        ({"outputs": {"loss": "many"}}, "the text 'many'"),
        ({"outputs": {"loss": np.int64(100)}}, "must be of a float type"),
        ({"grads": {"target": [0, 0]}}, "not differentiable"),
    ],
)
def test_a_bad_candidate_is_refused(candidate, message):
    with pytest.raises(LossdError, match=message):
        verify("cross_entropy", TWO_ROWS, candidate)


@pytest.mark.parametrize("loss", [[100.0, 100.0], "NaN", "Infinity", []])
def test_a_wrong_shape_or_a_non_finite_number_fails(loss):
    assert verify("cross_entropy", TWO_ROWS, {"outputs": {"loss": loss}})["verdict"] == "fail"


def test_a_gradient_that_was_asked_for_but_not_given_is_pointed_out():
    reply = verify("cross_entropy", TWO_ROWS | {"grad": ["input"]}, {"outputs": {"loss": 100}})
    assert "unchecked" in [warning["code"] for warning in reply["warnings"]]


def test_a_diagnosis_is_priced_before_it_runs():
    request = {
        "inputs": {"input": np.zeros((256, 1000)), "target": np.zeros(256)},
        "candidate": {"outputs": {"loss": 1}},
    }
    with pytest.raises(LimitError, match="LOSSD_MAX_WORK"):
        diagnosis.prepare("cross_entropy", request, Limits(max_work=1e10))
    with pytest.raises(LimitError, match="LOSSD_MAX_MEMORY"):
        diagnosis.prepare("cross_entropy", request, Limits(max_memory="40MB"))
