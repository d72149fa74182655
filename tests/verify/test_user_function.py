"""The user's own torch function as the reference."""

import inspect
import json
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.testing import assert_loss, verify
from lossd_client import LossdError

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, LABELS = 3 * torch.randn(6, 7, generator=GENERATOR), torch.tensor([0, 6, 2, -100, 3, 3])
CALL = {"inputs": {"logits": LOGITS, "labels": LABELS}, "params": {"softcap": 5.0}}


def capped(logits, labels, softcap=30.0):
    logits = softcap * torch.tanh(logits.float() / softcap)
    return functional.cross_entropy(logits, labels)


def in_numpy(logits, labels, softcap, fault=False):
    slopes, kept = 1 - np.tanh(logits / softcap) ** 2, labels >= 0
    logs = softcap * np.tanh(logits / softcap)
    logs -= np.logaddexp.reduce(logs, 1, keepdims=True)
    hot = np.arange(logits.shape[1]) == labels[:, None]
    gradient = (np.exp(logs) * kept[:, None] - hot) * (1 if fault else slopes) / kept.sum()
    return -logs[hot].sum() / kept.sum(), gradient


def test_a_right_port_passes_on_the_call_and_on_variations():
    result = assert_loss(in_numpy, capped, arrays="numpy", **CALL)
    assert result.passed > 10 and result.gradients == {"logits"}


def test_a_wrong_gradient_fails(no_search):
    with pytest.raises(AssertionError, match=r"grads\.logits at"):
        assert_loss(lambda x, y, softcap: in_numpy(x, y, softcap, fault=True), capped, arrays="numpy", **CALL)


def test_the_cause_points_at_the_line():
    got = functional.cross_entropy(5 * torch.tanh(LOGITS), LABELS, reduction="mean")
    verdict = verify(capped, **CALL, candidate={"outputs": {"loss": got}})
    line = inspect.getsourcelines(capped)[1] + 1
    assert verdict.verdict == "fail" and f"test_user_function.py:{line}" in str(verdict)


def test_the_reference_runs_in_float64_though_it_says_float():
    exact = functional.cross_entropy(5 * torch.tanh(LOGITS.double() / 5), LABELS)
    assert verify(capped, **CALL, candidate={"outputs": {"loss": exact}})
    assert not verify(capped, **CALL, candidate={"outputs": {"loss": exact.float().double()}})


def test_a_larger_scale_shows_an_overflow_that_the_example_does_not(no_search):
    def naive(x, y):
        return (x.exp().sum(1).log() - x[range(len(y)), y]).mean()

    with pytest.raises(AssertionError, match="scale-"):
        assert_loss(naive, functional.cross_entropy, inputs={"x": LOGITS, "y": LABELS.abs() % 7})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_function_passes_against_itself_though_it_depends_on_the_type(dtype):
    def clipped(x, y):
        return functional.nll_loss(x.softmax(1).clamp(min=torch.finfo(x.dtype).eps ** 2).log(), y)

    assert_loss(clipped, clipped, inputs={"x": LOGITS / 3, "y": LABELS}, dtype=dtype)


def test_counts_and_labels_held_as_floats_do_not_widen_the_tolerance(no_search):
    def last_token(scores, mask, label):
        return scores[range(len(scores)), mask.sum(1).long() - 1].sum() + scores[0, label.long()]

    inputs = {"scores": LOGITS, "mask": torch.ones(6, 7).tril(1), "label": torch.tensor(3.0)}
    loss = last_token(**inputs)
    assert verify(last_token, inputs, candidate={"outputs": {"loss": loss}})
    assert not verify(last_token, inputs, candidate={"outputs": {"loss": loss + 1e-3}})


def test_a_reference_may_hold_float32_weights():
    head = torch.nn.Linear(7, 7)

    def reference(hidden, labels):
        return functional.cross_entropy(head(hidden), labels)

    assert assert_loss(reference, reference, inputs={"hidden": LOGITS, "labels": LABELS}).gradients == {"hidden"}
    assert head.weight.dtype == torch.float32 and head.weight.grad is None


def test_an_input_that_torch_cannot_differentiate_by_leaves_the_others_checked():
    inputs = {"input": LOGITS, "target": LABELS, "weight": torch.linspace(0.5, 2, 7)}
    assert assert_loss(functional.cross_entropy, functional.cross_entropy, inputs=inputs).gradients == {"input"}


def test_requires_grad_or_grad_says_which_gradients_matter(no_search):
    def reference(student, teacher):
        return functional.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="sum")

    def kernel(student, teacher):
        return reference(student, teacher.detach())

    inputs = {"student": LOGITS, "teacher": LOGITS.flip(0)}
    assert_loss(kernel, reference, inputs=inputs, grad=["student"])
    assert_loss(kernel, reference, inputs=inputs | {"student": LOGITS.clone().requires_grad_()})
    with pytest.raises(AssertionError, match=r"grad=\[\.\.\.\] names"):
        assert_loss(kernel, reference, inputs=inputs)


def test_a_reference_that_leaves_torch_still_gives_verdicts(capsys, no_search):
    def reference(x, y):
        return np.abs(x.numpy() - y.numpy()).mean()

    inputs = {"x": LOGITS, "y": LOGITS.flip(0)}
    assert_loss(functional.l1_loss, reference, inputs=inputs)
    assert "gradients checked: none" in capsys.readouterr().out
    doubled = verify(reference, inputs, candidate={"outputs": {"loss": 2 * functional.l1_loss(*inputs.values())}})
    assert doubled.verdict == "fail"
    with pytest.raises(LossdError, match="has no gradient"):
        verify(reference, inputs, candidate={"grads": {"x": LOGITS}})


def test_every_value_that_the_reference_returns_is_checked(no_search):
    def reference(x):
        return x.logsumexp(1).mean(), x.logsumexp(1).square()

    with pytest.raises(AssertionError, match="output_1"):
        assert_loss(lambda x: (x.logsumexp(1).mean(), x.logsumexp(1)), reference, inputs={"x": LOGITS})


@pytest.mark.parametrize(
    ("reference", "arguments", "message"),
    [
        (capped, {}, "needs inputs"),
        (capped, {"inputs": [LOGITS, LABELS]}, "must be a dict"),
        (capped, {"inputs": {"logits": LOGITS}}, "raised TypeError"),
        (capped, {"inputs": {"lambda": LOGITS, "y": LABELS}}, "cannot name an input"),
        (capped, CALL | {"grad": ["logit"]}, "did you mean logits"),
        (capped, CALL | {"strict": True}, "no effect"),
        (lambda x: functional.dropout(x).sum(), {"inputs": {"x": LOGITS}}, "other numbers each time"),
        (lambda x: {"loss": x.sum()}, {"inputs": {"x": LOGITS}}, "returned a dict"),
    ],
)
def test_a_bad_call_is_refused(reference, arguments, message):
    with pytest.raises(LossdError, match=message):
        assert_loss(capped, reference, **arguments)


@pytest.mark.extended
def test_a_jax_candidate(no_search):
    import jax

    def port(logits, labels, softcap, mean=True):
        logs = jax.nn.log_softmax(softcap * jax.numpy.tanh(logits / softcap))
        return -(jax.nn.one_hot(labels, 7) * logs).sum() / ((labels >= 0).sum() if mean else len(labels))

    assert assert_loss(port, capped, arrays="jax", **CALL).gradients == {"logits"}
    with pytest.raises(AssertionError, match="0 passed"):
        assert_loss(lambda x, y, softcap: port(x, y, softcap, False), capped, arrays="jax", **CALL)


PROGRAM = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    x, y = (request["inputs"][name]["data"] for name in "xy")
    loss = sum(abs(a - b) ** request["params"]["power"] for a, b in zip(x, y)) / (len(x) - int(sys.argv[1]))
    print(json.dumps({"skip": True} if request["grad"] else {"outputs": {"loss": loss}}), flush=True)
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    case = {"inputs": {"x": [0.5, -1.25, 2.75, 0.3], "y": [1.5, 0.25, -0.5, 0.9]}, "params": {"power": 1.5}}
    (tmp_path / "mine.py").write_text("def loss(x, y, power):\n    return (x - y).abs().pow(power).mean()\n")
    (tmp_path / "call.json").write_text(json.dumps(case))
    (tmp_path / "case.json").write_text(json.dumps(case | {"candidate": {"outputs": {"loss": 1.0}}}))
    return tmp_path


@pytest.mark.parametrize("short", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_a_program_is_checked_against_a_function(cli, files, short):
    ran = cli("check", "mine.py:loss", "--inputs", "call.json", "--", sys.executable, "-S", "-c", PROGRAM, short)
    assert ran.status == short and ("0 failed" in ran.out) != short


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vectors", "mine.py:loss"], "needs --inputs"),
        (["vectors", "mine.py:los", "--inputs", "call.json"], "did you mean loss"),
        (["vectors", "mine.py:loss", "--inputs", "case.json"], "candidate, which would have no effect"),
        (["vectors", "mine.py:loss", "--inputs", "call.json", "--strict"], "no effect"),
        (["vectors", "mine.py:loss", "--inputs", "call.json", "--out", "call.json", "--force"], "input"),
        (["vectors", "mine.py:loss", "--inputs", "call.json", "--out", "mine.py", "--force"], "input"),
        (["vectors", "mse_loss", "--out", "mine.py"], "--force"),
        (["verify", "mine.py:loss", "case.json", "--url", "http://127.0.0.1:1"], "no effect"),
    ],
)
def test_a_bad_command_is_refused_and_leaves_the_files_alone(cli, files, arguments, message):
    before = {path: path.read_bytes() for path in files.glob("*.*")}
    ran = cli(*arguments)
    assert ran.status == 2 and message in ran.err
    assert before == {path: path.read_bytes() for path in files.glob("*.*")}


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, y: ((x - y).square() * (y != -100)).mean(),
        lambda x, y: torch.where(y < 1, y * x.exp(), (x - 9).square()).mean(),
        lambda x, y: functional.cross_entropy(x, y[:, 0].long()) + (x - y)[:, 1].abs().mean(),
        lambda x, y: ((x - y).square() * (y != 0.9)).mean(),
        lambda x, y: ((x - y).square() * (y >= 0.9)).mean(),
    ],
    ids=["a mark for ignoring", "a heatmap's peaks", "ids beside real targets", "an inexact mark", "a threshold"],
)
@pytest.mark.parametrize("section", ["outputs", "grads"])
def test_codes_among_real_numbers_do_not_widen_the_tolerance(reference, section, no_search):
    x, y = LOGITS.clone().requires_grad_(), LOGITS.flip(0).sigmoid()
    y[:, 0], y[::2, 3], y[1::2, 4], y[:, 5] = torch.arange(1, 7), 1, -100, 0.9
    value = reference(x, y)
    name, right = {"outputs": ("loss", value.detach()), "grads": ("x", *torch.autograd.grad(value, x))}[section]
    right_one, wrong_one = (
        verify(reference, {"x": LOGITS, "y": y}, candidate={section: {name: right * factor}}) for factor in (1, 1.001)
    )
    assert (right_one.verdict, wrong_one.verdict) == ("pass", "fail")
    assert wrong_one.checks[f"{section}.{name}"]["wrong"] >= 0.8 * right.count_nonzero()


def test_a_reference_that_jumps_does_not_pass_every_number():
    def at_the_peak(x):
        return (x * (x.exp() / x.exp().max() == 1)).sum()

    inputs = {"x": torch.tensor([0.31, 1.72, -0.43])}
    right, wrong = (verify(at_the_peak, inputs, candidate={"outputs": {"loss": torch.tensor(x)}}) for x in (1.72, 1.1))
    assert right and not wrong
