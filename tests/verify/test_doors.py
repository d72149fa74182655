"""The routes, the client's methods and the commands."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

INPUTS = {"input": [[0, 50], [0, -150]], "target": [0, 1]}


@pytest.fixture
def case(tmp_path):
    def write(**fields):
        (tmp_path / "case.json").write_text(json.dumps(fields))
        return tmp_path / "case.json"

    return write


def test_verify(either_client):
    assert either_client.verify("cross_entropy", INPUTS, candidate={"outputs": {"loss": np.float32(100)}})
    verdict = either_client.verify("cross_entropy", INPUTS, candidate={"outputs": {"loss": math.inf}}, dtype="float32")
    assert not verdict and verdict.checks["outputs.loss"]["got"] == math.inf
    assert verdict.causes[0]["slug"] == "log-underflow" and verdict.causes[0]["fix"] in str(verdict)


def test_a_large_candidate_travels_as_binary(client):
    x = np.linspace(-1, 1, 1000, dtype=np.float32)
    verdict = client.verify("mse_loss", {"input": x, "target": 0 * x}, candidate={"grads": {"input": 2 * x}})
    assert [cause["slug"] for cause in verdict.causes][:2] == ["sum-for-mean", "grad-not-scaled"]


def test_compare(either_client):
    reply = either_client.compare("smooth_l1_loss", {"input": [3.0], "target": [0.0]}, {"beta": 2})
    assert reply["results"][0]["outputs"]["loss"]["data"] == [2]
    assert "paddle.smooth_l1_loss" in [result["name"] for result in reply["results"]]


def test_vectors_replay_against_the_server(either_client, http):
    vectors = either_client.vectors("log_softmax", dtype=np.float16, strict=True)
    assert len(vectors) > 20
    for vector in vectors[::7]:
        reply = http.post("/v1/losses/log_softmax", json=vector["request"]).json()
        for section, named in vector["expect"].items():
            for name, want in named.items():
                assert (reply[section][name]["dtype"], reply[section][name]["shape"]) == ("float16", want["shape"])
                got, due = (np.array(tensor["data"], float) for tensor in (reply[section][name], want))
                np.testing.assert_allclose(got, due, vector["rtol"], vector["atol"])


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("mse_los/vectors", 404, "did you mean mse_loss"),
        ("mse_loss/vectors?dtype=int8", 422, "float32"),
        ("mse_loss/vectors?seed=-1", 422, "seed"),
        ("mse_loss/vectors?sed=1", 422, "sed"),
    ],
)
def test_a_bad_query_is_refused(http, path, status, message):
    reply = http.get(f"/v1/losses/{path}")
    assert reply.status_code == status and message in reply.json()["error"]


def test_the_verify_command(cli, case):
    right = cli("verify", "cross_entropy", case(inputs=INPUTS, candidate={"outputs": {"loss": 100}}))
    assert right.status == 0 and right.out.startswith("pass")
    wrong = cli("verify", "cross_entropy", case(inputs=INPUTS, candidate={"outputs": {"loss": 200}}), "--json")
    assert wrong.status == 1 and json.loads(wrong.out)["causes"][0]["slug"] == "sum-for-mean"


def test_a_case_saved_as_safetensors(cli, tmp_path):
    tensors = {"input": np.array([3.0]), "target": np.array([1.0]), "candidate.outputs.loss": np.array(2.0)}
    save_file(tensors, tmp_path / "case.safetensors")
    assert "half-factor" in cli("verify", "mse_loss", tmp_path / "case.safetensors").out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": INPUTS}, "has no candidate"),
        ({"inputs": INPUTS, "candidates": {}}, "did you mean candidate"),
        ({"inputs": INPUTS, "candidate": 100}, "candidate must be"),
        ({"inputs": INPUTS, "candidate": {"loss": 100}}, "outputs"),
        ({"inputs": INPUTS, "candidate": {"outputs": {"loss": 1}}, "params": "sum"}, "must be an object"),
    ],
)
def test_a_bad_case(cli, case, server, fields, message):
    ran = cli("verify", "cross_entropy", case(**fields), "--url", server.url)
    assert ran.status == 2 and message in ran.err


def test_the_compare_command(cli, case):
    ran = cli("compare", "cross_entropy", case(inputs=INPUTS, candidate={"outputs": {"loss": 1}}))
    assert ran.status == 0 and "cross_entropy: 100\n" in ran.out
    assert "paddle.cross_entropy: 57  DIFFERS" in ran.out and "because: " in ran.out


def test_the_vectors_command(cli, server, tmp_path):
    ran = cli("vectors", "softmax", "--dtype", "bfloat16", "--out", tmp_path / "vectors.jsonl", "--url", server.url)
    lines = [json.loads(line) for line in (tmp_path / "vectors.jsonl").read_text().splitlines()]
    assert ran.status == 0 and f"wrote {len(lines)} vectors" in ran.out
    assert {line["request"]["inputs"]["input"]["dtype"] for line in lines} == {"bfloat16"}
