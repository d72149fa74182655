"""However a request ends, what it held is freed, and without waiting for the garbage collector."""

import gc
import gzip
import json
import logging
import tracemalloc
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.service.calls import (
    BINARY,
    MSE,
    answer,
    binary_head,
    connection,
    eventually,
    head,
    metric,
    refused,
    saved,
)

ROWS = 250_000
ONES, LABELS = np.ones((ROWS, 4), np.float32), np.zeros(ROWS, np.int64)
GOOD = saved(input=ONES, target=ONES)
NETWORK = "/v1/networks/net"
DEFINITION = {
    "inputs": {"x": {"shape": [4]}},
    "layers": [{"name": "dense", "type": "dense", "units": 3}],
    "loss": {"name": "cross_entropy"},
}
BATCH = {"x": ONES, "targets.target": LABELS}
TRAINING = {"optimizer": {"name": "sgd", "lr": 0.1}}
V2 = json.dumps(
    {
        "inputs": [
            {"name": "input", "shape": [ROWS, 4], "datatype": "FP32", "parameters": {"binary_data_size": ONES.nbytes}}
        ]
    }
).encode()


def requests():
    """Each with the status that it gets. Every body takes megabytes, as sent or as decoded."""
    yield 200, MSE, GOOD, BINARY
    yield 200, MSE, saved({"grad": True}, input=ONES, target=ONES), BINARY
    yield 200, "/v1/losses/cross_entropy", saved(input=ONES, target=ONES / 4), BINARY  # fits its second signature
    yield 200, f"{NETWORK}/evaluate", saved({"grad": True}, **BATCH), BINARY
    yield 400, MSE, GOOD[:-1], BINARY
    yield 400, MSE, GOOD, {}
    yield 400, MSE, gzip.compress(GOOD, 1)[:-9], BINARY | {"content-encoding": "gzip"}
    yield 400, MSE, GOOD, BINARY | {"lossd-options": "{"}
    yield 403, MSE, GOOD, BINARY | {"origin": "http://other.test"}
    yield 404, "/v1/networks/none/forward", GOOD, BINARY
    yield 404, "/v1/losses/none", GOOD, BINARY
    yield 409, f"{NETWORK}/train", saved(TRAINING | {"base_version": 9}, **BATCH), BINARY
    yield 413, MSE, gzip.compress(bytes(30_000_000), 1), BINARY | {"content-encoding": "gzip"}
    yield 413, MSE, [GOOD] * 3, BINARY
    yield 413, "/v1/losses/npair_loss", saved(anchor=ONES, positive=ONES, labels=LABELS), BINARY
    yield 422, f"{MSE}?delta=1", GOOD, BINARY
    yield 422, MSE, saved(input=ONES, target=ONES[1:]), BINARY
    yield 422, MSE, saved(input=LABELS, target=ONES), BINARY
    yield 422, MSE, saved({"params": {"reduction": "most"}}, input=ONES, target=ONES), BINARY
    yield 422, MSE, saved({"device": "cuda:99"}, input=ONES, target=ONES), BINARY
    yield 422, MSE, json.dumps({"inputs": {"input": [0.5] * ROWS + [None], "target": 1}}).encode(), {}
    yield 422, "/v1/losses/cross_entropy", saved(input=ONES, target=LABELS + 4), BINARY
    yield 422, f"{MSE}/verify", GOOD, BINARY
    yield 422, f"{MSE}/compare", saved(input=ONES, target=ONES[1:]), BINARY
    yield 422, f"{NETWORK}/forward", saved(x=ONES.T.copy()), BINARY
    yield 422, f"{NETWORK}/evaluate", saved(**BATCH | {"targets.target": LABELS + 3}), BINARY
    yield 422, "/v2/models/mse_loss/infer", V2 + ONES.tobytes(), {"inference-header-content-length": str(len(V2))}


@pytest.fixture
def frees():
    """`frees(send)` calls `send` twice, and sees the memory that the second call took come back."""

    def check(send):
        send()  # imports, and fills caches
        gc.collect()
        tracemalloc.start()
        try:
            send()
            eventually(lambda: tracemalloc.get_traced_memory()[0] < 400_000, seconds=20)
        finally:
            tracemalloc.stop()

    gc.freeze()  # so that collecting is quick
    gc.disable()
    yield check
    gc.enable()
    gc.unfreeze()


def status_of(http, path, body, headers):
    """On a bare socket, since an HTTP client has cycles of its own."""
    lines = [f"{name}: {value}" for name, value in headers.items()]
    if isinstance(body, list):
        sent = [head(None, *lines, path=path), *(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in body)]
    else:
        sent = [head(len(body), *lines, path=path), body]
    with connection(http) as opened:
        for piece in sent:
            opened.sendall(piece)
        reply = HTTPResponse(opened)
        reply.begin()
        reply.read()
        return reply.status


def test_every_kind_of_answer_and_refusal(start, frees, subtests):
    http = start(max_body="20MB")
    answer(http.put(NETWORK, json=DEFINITION))
    for index, (status, *request) in enumerate(requests()):
        with subtests.test(index=index, path=request[0]):
            frees(lambda status=status, request=request: status_of(http, *request) == status or pytest.fail("status"))
    assert metric(http, "lossd_in_flight_bytes") == 0


@pytest.mark.parametrize("fault", [MemoryError, KeyError])
def test_a_failure_of_the_servers_own(start, frees, rigged, monkeypatch, fault):
    http, rigged.fault = start(), fault
    monkeypatch.setattr(logging.getLogger("lossd"), "disabled", True)  # pytest would keep the record
    frees(lambda: status_of(http, rigged.path, GOOD, BINARY) >= 500 or pytest.fail("status"))


@pytest.mark.parametrize("stage", ["uploading", "stalling", "downloading"])
def test_a_client_that_goes_away(start, frees, stage):
    http, body = (
        start(upload_timeout=0.3 if stage == "stalling" else 60),
        saved({"grad": True}, input=ONES, target=ONES),
    )

    def leave():
        with connection(http, binary_head(len(body))) as opened:
            opened.sendall(memoryview(body)[: None if stage == "downloading" else -1])
            if stage != "uploading":
                assert opened.recv(12)[9:] == (b"408" if stage == "stalling" else b"200")
        eventually(lambda: not http.connections)

    frees(leave)


@pytest.mark.parametrize(
    ("place", "item"),
    [
        *(("inputs", item) for item in ("[" * 100 + "]" * 100, "[" * 10 + "]" * 10, "[" * 30 + "0" + "]" * 30)),
        *(("params", item) for item in ("{}", "[]", '{"a":0.5}')),
    ],
    ids=lambda value: value[:12],
)
def test_json_that_would_cost_far_more_than_its_size_is_refused_before_it_is_built(http, place, item):
    items = ",".join([item] * (4_000_000 // len(item)))
    response = http.post(MSE, content=f'{{"{place}": {{"input": [{items}]}}}}')
    refused(response, 422, "nested too deeply for its size")
