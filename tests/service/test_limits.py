"""Each limit refuses before the work or the memory is spent, and names its setting."""

import gzip
import json

import numpy as np
import pytest
import safetensors.numpy

from lossd.engine import catalogue, compute
from lossd.limits import Limits
from lossd.spec import Option
from tests.service.calls import (
    BINARY,
    MSE,
    SMALL,
    binary_head,
    connection,
    head,
    loss,
    ones_against_zeros,
    post,
    refused,
    response_on,
    saved,
)


@pytest.mark.parametrize(("start_of", "setting"), [(head, "LOSSD_MAX_JSON"), (binary_head, "LOSSD_MAX_BODY")])
def test_a_body_announced_as_100_gb_is_refused_before_it_is_sent(server, start_of, setting):
    with connection(server, start_of(100 * 10**9)) as opened:
        refused(response_on(opened), 413, setting, code="limit")


def test_a_chunked_body_is_refused_as_it_passes_the_limit(start):
    with connection(start(max_body="1MB"), binary_head(None)) as opened:
        opened.sendall((b"10000\r\n" + bytes(0x10000) + b"\r\n") * 16)  # and no last chunk
        refused(response_on(opened), 413, "LOSSD_MAX_BODY")


def test_a_body_may_be_as_large_as_the_limit_however_it_is_sent(start):
    http = start(max_json=1000)
    for size, fits in [(1000, True), (1001, False), (10**7, False)]:
        body = json.dumps(SMALL).encode().ljust(size)
        for response in (
            http.post(MSE, content=body),
            http.post(MSE, content=iter([body])),
            http.post(MSE, content=gzip.compress(body, 1), headers={"content-encoding": "gzip"}),
        ):
            if fits:
                assert loss(response) == 2.5
            else:
                refused(response, 413, "LOSSD_MAX_JSON")


def test_no_header_lets_json_past_its_limit(start):
    http, body = start(max_json="50kB"), json.dumps(SMALL).encode().ljust(60_000)
    for headers in ({"content-type": "application/x-onnx"}, {"inference-header-content-length": "1"}):
        refused(http.post(MSE, content=body, headers=headers), 413, "LOSSD_MAX_JSON")
    refused(http.post("/v2/models/mse_loss/infer", content=body, headers=BINARY), 413, "LOSSD_MAX_JSON")


def test_endless_headers_are_refused(server):
    with connection(server, b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nX: " + b"x" * 70_000) as opened:
        refused(response_on(opened), 413, "headers")


def test_rank_is_limited(http):
    deep = np.zeros([1] * 13).tolist()
    refused(post(http, "mse_loss", {"input": deep, "target": deep}), 413, "LOSSD_MAX_RANK", field="inputs.input")


COLUMN = np.zeros((200_000, 1), np.float32)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("npair_loss", {"anchor": COLUMN, "positive": COLUMN, "labels": COLUMN[:, 0]}),
        ("supervised_contrastive_loss", {"embeddings": COLUMN, "labels": COLUMN[:, 0]}),
        ("pml.TripletMarginLoss", {"embeddings": COLUMN[:5000], "labels": COLUMN[:5000, 0]}),
        ("paddle.mse_loss", {"input": COLUMN, "label": COLUMN[:, 0]}),
        ("torch.mse_loss", {"input": COLUMN, "target": COLUMN[:, 0]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pairs_and_broadcasts_are_priced_from_their_shapes(http, name, inputs):
    response = http.post(f"/v1/losses/{name}", content=saved(**inputs), headers=BINARY)
    refused(response, 413, "LOSSD_MAX_", code="limit")


@pytest.mark.parametrize("setting", [{"max_memory": "100kB"}, {"max_work": 1e7}, {"max_reply": "100kB"}], ids=str)
def test_a_call_over_its_price_never_runs(start, rigged, setting):
    http, [name] = start(**setting), setting
    response = http.post(rigged.path, content=ones_against_zeros(100_000, grad=True), headers=BINARY)
    refused(response, 413, f"LOSSD_{name.upper()}")
    assert not rigged.blocks
    assert loss(http.post(rigged.path, json=SMALL)) == 1.5


def test_every_unreduced_loss_is_priced_at_no_less_than_its_reply():
    tried = 0
    for each in catalogue.losses().values():
        if option := each.option_names.get(Option.REDUCTION):
            request = {"inputs": each.example_inputs, "params": each.example_params | {option: "none"}}
            task, tried = compute.prepare(each.name, request, Limits()), tried + 1
            assert sum(array.nbytes for array in task.run()["outputs"].values()) <= task.cost.reply, each.name
    assert tried > 50


def test_a_reply_is_priced_in_the_format_asked_for(start):
    http, body = start(max_reply="1MB"), ones_against_zeros(100_000, grad=["input"])
    assert loss(http.post(MSE, content=body, headers=BINARY)) == 1
    refused(http.post(MSE, content=body, headers=BINARY | {"accept": "application/json"}), 413, "LOSSD_MAX_REPLY")


@pytest.mark.parametrize(("setting", "size"), [("max_nodes", 1), ("max_stored", "10kB")])
def test_networks_are_limited_in_size(start, setting, size):
    layers = [{"name": name, "type": "dense", "units": 100} for name in "ab"]
    http = start(**{setting: size})
    response = http.put("/v1/networks/large", json={"inputs": {"x": {"shape": [2]}}, "layers": layers})
    refused(response, 413, f"LOSSD_{setting.upper()}")
    refused(http.get("/v1/networks/large"), 404)


@pytest.mark.extended
def test_a_65_mb_batch_just_works(http):
    body = saved({"grad": True}, input=np.zeros((512, 32_000), np.float32), target=np.arange(512))
    reply = safetensors.numpy.load(http.post("/v1/losses/cross_entropy", content=body, headers=BINARY).content)
    assert reply["outputs.loss"] == pytest.approx(np.log(32_000))
    assert reply["grads.input"][511, 510:512] == pytest.approx(np.array([1, 1 - 32_000]) / 32_000 / 512)
