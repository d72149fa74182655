"""`lossd check`, with programs that work and programs that do not."""

import json
import sys
from pathlib import Path

import pytest

from lossd.verify.program import ChildProgram
from lossd.verify.suite import BreakdownError, SuiteResult
from lossd_client.verify import Verdict
from tests.programs import program
from tests.verify.helpers import vectors_of, verify

KERNEL = Path(__file__).parents[2] / "examples/kernel.js"
# The mean absolute error, of vectors with no options or gradients. BODY ends each turn of the loop.
SCRIPT = """
import json, os, sys, time
for line in sys.stdin:
    request = json.loads(line)
    x, t, *others = (tensor["data"] for tensor in request["inputs"].values())
    if others or request["params"] or request["grad"]:
        print('{"skip": true}', flush=True)
        continue
    loss = sum(abs(a - b) for a, b in zip(x, t)) / len(x)
    BODY
"""
ANSWER = 'print(json.dumps({"outputs": {"loss": loss}}), flush=True)'


def python(body):
    return [sys.executable, "-S", "-c", SCRIPT.replace("BODY", body)]


def run_suite(command, timeout=60):
    result = SuiteResult()
    with ChildProgram(command, timeout) as running:
        result.run(
            vectors_of("l1_loss").values(), running.answer, lambda *given: Verdict._of(verify("l1_loss", *given))
        )
    return result


def test_a_program_that_supports_little_passes_and_is_told_what_was_not_shown(cli, server):
    ran = cli("check", "l1_loss", "--url", server.url, "--", *python(ANSWER))
    assert ran.status == 0 and "0 failed" in ran.out and "grad-sign-flipped" in ran.out


def test_the_program_gets_no_secret(monkeypatch):
    for name in ("LOSSD_TOKEN", "lossd_token", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    for name in ("LOSSD_URL", "https_proxy"):
        monkeypatch.setenv(name, "http://me:hunter2@127.0.0.1:1")
    monkeypatch.setenv("LOSSD_DEVICE", "cpu")
    script = "import json, os; input(); print(json.dumps({'outputs': dict(os.environ)}))"
    with ChildProgram([sys.executable, "-S", "-c", script], 60) as running:
        seen = running.answer({"request": {}})["outputs"]
    assert "hunter2" not in str(seen) and seen["LOSSD_DEVICE"] == "cpu"


@pytest.mark.extended
def test_faults_are_reported_by_cause_with_the_smallest_case(cli, server, tmp_path):
    ran = cli("check", "l1_loss", "--json", "--url", server.url, "--", *python(f"loss *= len(x); {ANSWER}"))
    [cause] = json.loads(ran.out)["causes"]
    assert (ran.status, cause["slug"], cause["smallest"]["id"]) == (1, "sum-for-mean", "l1_loss/wide/forward")
    (tmp_path / "case.json").write_text(json.dumps(cause["smallest"]))
    assert "sum-for-mean" in cli("verify", "l1_loss", tmp_path / "case.json", "--url", server.url).out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("os.kill(os.getpid(), 9)", "crashed (Killed) without answering"),
        ("raise KeyError('weights')", "KeyError: 'weights'"),
        ("sys.exit()", "exited with status 0 without answering"),
        ("print('starting up', flush=True)", "printed 'starting up'"),
        ("os.write(1, bytes([255, 10]))", "not UTF-8"),
        ("print('[1]', flush=True)", "must be a JSON object"),
        ("print('{}', flush=True)", 'neither "outputs" nor "skip"'),
        ("""print('{"outputs": {}}', flush=True)""", "answered without outputs.loss"),
        ("""print('{"outputs": {"loss": "big"}}', flush=True)""", "bad tensor"),
        ("""print('{"skip": true}', flush=True)""", "skipped every vector"),
        ("while True: os.write(1, b'x' * 65536)", "without ending the line"),
    ],
)
def test_a_program_that_gives_no_answer_fails(body, message):
    result = run_suite(python(body))
    assert not result.ok and message in str(result)


@pytest.mark.parametrize("code", ["import time; time.sleep(600)", "import os\nwhile True: os.write(2, b'x' * 999)"])
def test_a_hang_ends_even_if_the_request_is_never_read(code):
    with (
        ChildProgram([sys.executable, "-S", "-c", code], 0.3) as running,
        pytest.raises(BreakdownError, match="no answer within"),
    ):
        running.answer({"request": {"padding": "x" * 1_000_000}})


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("exit(3)", 60, "exited with status 3"),
        ("print('{}')", 60, "after its last answer"),
        ("import time; time.sleep(600)", 0.3, "still running"),
    ],
)
def test_a_program_must_end_well(code, timeout, message):
    with ChildProgram([sys.executable, "-c", code], timeout) as running, pytest.raises(BreakdownError, match=message):
        running.finish()


def test_a_missing_gradient_is_not_a_pass():
    always = """import sys\nfor _ in sys.stdin: print('{"outputs": {"loss": 1}}', flush=True)"""
    assert "answered without grads.input" in str(run_suite([sys.executable, "-S", "-c", always]))


@pytest.mark.extended
def test_an_answer_cannot_claim_a_coarser_type():
    coarse = 'loss = {"dtype": "bfloat16", "shape": [], "data": [loss]}'
    assert "lower-precision" in str(run_suite(python(f"{coarse}; {ANSWER}")))


def test_a_program_that_does_not_exist(cli, server, tmp_path):
    ran = cli("check", "l1_loss", "--url", server.url, "--", tmp_path / "kernel")
    assert ran.status == 2 and "No such file" in ran.err


@pytest.mark.extended
def test_the_example_kernel_passes_the_strict_set(cli):
    ran = cli("check", "cross_entropy", "--strict", "--json", "--", program("node"), KERNEL)
    assert ran.status == 0 and json.loads(ran.out)["passed"] >= 40
