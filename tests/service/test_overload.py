"""Admission, deadlines, and clients that stall or leave."""

import gzip
import json
import logging
import re
import select
import threading
from contextlib import ExitStack

import httpx
import pytest
import torch

from lossd.server.admission import scheduler
from lossd_client import Client
from tests.service.calls import (
    BINARY,
    MSE,
    SMALL,
    binary_head,
    connection,
    eventually,
    head,
    loss,
    metric,
    ones_against_zeros,
    refused,
    response_on,
)

LARGE = ones_against_zeros(50_000)  # too large for the event loop
MANY_BLOCKS = ones_against_zeros(3_000_000)


def sent(http, rigged, body=LARGE):
    return connection(http, binary_head(len(body), path=rigged.path) + body)


def idle(http):
    return metric(http, "lossd_in_flight_calls") == metric(http, "lossd_in_flight_bytes") == 0


def fill(stack, http, rigged, count):
    """Sends calls that stay until the rigged loss is set free, each after the one before was admitted."""
    rigged.free.clear()
    calls = []
    for number in range(1, count + 1):
        calls.append(stack.enter_context(sent(http, rigged)))
        eventually(lambda number=number: metric(http, "lossd_in_flight_calls") == number)
    return calls


def test_a_full_queue_turns_calls_away_while_health_and_small_calls_are_answered(start, rigged):
    http = start(max_queue=2)
    rigged.free.clear()
    with ExitStack() as stack:
        calls = [stack.enter_context(sent(http, rigged)) for _ in range(12)]
        eventually(lambda: len(select.select(calls, [], [], 0)[0]) + metric(http, "lossd_in_flight_calls") == 12)
        assert metric(http, "lossd_in_flight_calls") - len(rigged.blocks) == 2
        assert http.get("/healthz").status_code == http.get("/readyz").status_code == 200
        assert loss(http.post(MSE, json=SMALL)) == 2.5
        rigged.free.set()
        responses = [response_on(call) for call in calls]
    assert {response.status_code for response in responses} == {200, 503}
    for response in responses:
        if response.is_success:
            assert loss(response) == 1
        else:
            refused(response, 503, "LOSSD_MAX_QUEUE", code="overloaded")
            assert int(response.headers["retry-after"]) > 0
    eventually(lambda: idle(http))


def test_a_compressed_body_counts_as_inflated(start, rigged):
    http, packed = start(max_in_flight=len(MANY_BLOCKS) * 3 // 2), gzip.compress(MANY_BLOCKS)
    headers = BINARY | {"content-encoding": "gzip"}
    rigged.free.clear()
    with connection(http, head(len(packed), *map(": ".join, headers.items()), path=rigged.path) + packed) as first:
        eventually(lambda: rigged.blocks)
        assert metric(http, "lossd_in_flight_bytes") == len(MANY_BLOCKS)
        refused(http.post(MSE, content=packed, headers=headers), 503, "LOSSD_MAX_IN_FLIGHT")
        rigged.free.set()
        assert loss(response_on(first)) == 1
    eventually(lambda: idle(http))


def test_trailers_are_bounded_as_headers_are(start):
    http = start()
    with connection(http, head(None) + b"1\r\n{\r\n0\r\n") as opened:
        eventually(lambda: metric(http, "lossd_in_flight_bytes") > 0)
        opened.sendall(b"Note: " + b"a" * (2**16 - 5))
        refused(response_on(opened), 413, "headers")


def test_bytes_are_admitted_before_they_are_read(start):
    http = start(max_in_flight=len(LARGE) * 3 // 2)
    with connection(http, binary_head(len(LARGE)) + LARGE[:10]) as first:
        eventually(lambda: metric(http, "lossd_in_flight_bytes") >= len(LARGE))
        with connection(http, binary_head(len(LARGE))) as second:
            refused(response_on(second), 503, "LOSSD_MAX_IN_FLIGHT")
        refused(http.post(MSE, content=iter([LARGE]), headers=BINARY), 503, "LOSSD_MAX_IN_FLIGHT")
        first.sendall(LARGE[10:])
        assert loss(response_on(first)) == 1
    eventually(lambda: idle(http))
    assert loss(http.post(MSE, content=LARGE, headers=BINARY)) == 1


def test_the_client_waits_as_long_as_it_is_told_and_tries_again(start, monkeypatch):
    http, pauses = start(max_in_flight=len(LARGE)), []
    with connection(http, binary_head(len(LARGE))) as blocker, Client(str(http.base_url)) as client:
        eventually(lambda: not idle(http))
        asked = float(http.post(MSE, content=LARGE, headers=BINARY).headers["retry-after"])

        def pause(seconds):
            monkeypatch.undo()
            pauses.append(seconds)
            blocker.close()
            eventually(lambda: idle(http))

        monkeypatch.setattr("time.sleep", pause)
        assert client.compute("mse_loss", {"input": torch.ones(50_000), "target": torch.zeros(50_000)}).loss == 1
    assert len(pauses) == 1 and pauses[0] >= asked


def small_request_for_a_large_reply():
    inputs = {"input": [[1]] * 2500, "label": [0] * 2500}
    body = json.dumps({"inputs": inputs, "params": {"reduction": "none"}}).encode()
    return head(len(body), f"Accept: {BINARY['content-type']}", path="/v1/losses/paddle.mse_loss") + body


def test_replies_that_nobody_reads_count_against_admission(start):
    http, request = start(max_in_flight="20MB"), small_request_for_a_large_reply()
    with connection(http, request):
        eventually(lambda: metric(http, "lossd_in_flight_bytes") >= 25e6)
        with connection(http, request) as second:
            assert response_on(second).status_code == 503
    eventually(lambda: idle(http))


@pytest.mark.parametrize("accept", ["application/json", BINARY["content-type"]])
def test_fetched_weights_count_against_admission(start, accept):
    http = start(max_in_flight="20MB")
    definition = {"inputs": {"x": {"shape": [2000]}}, "layers": [{"name": "dense", "type": "dense", "units": 2000}]}
    http.put("/v1/networks/wide", json=definition).raise_for_status()
    request = f"GET /v1/networks/wide/weights HTTP/1.1\r\nHost: localhost\r\nAccept: {accept}\r\n\r\n".encode()
    with ExitStack() as stack:
        calls = [stack.enter_context(connection(http, request)) for _ in range(4)]
        assert sorted(call.recv(12)[9:] for call in calls) == [b"200", b"503", b"503", b"503"]
    eventually(lambda: idle(http))


def test_health_fails_while_every_thread_is_stuck_past_its_deadline(start, rigged, monkeypatch):
    http = start(compute_timeout=30)
    monkeypatch.setattr(scheduler, "_STUCK_SECONDS", -30)
    with ExitStack() as stack:
        fill(stack, http, rigged, 2)
        assert http.get("/healthz").status_code == 200
        stack.enter_context(sent(http, rigged))
        eventually(lambda: len(rigged.blocks) == 3)
        refused(http.get("/healthz"), 503, code="stuck")
        rigged.free.set()
        eventually(lambda: http.get("/healthz").status_code == 200)


def test_a_reply_that_nobody_reads_is_dropped(start):
    http = start(upload_timeout=0.3)
    with connection(http, small_request_for_a_large_reply()) as opened:
        assert opened.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: idle(http))


@pytest.mark.parametrize(
    "beginning",
    [b"POST /v1/los", head(100) + b"{", binary_head(10**6) + bytes(1000), head(None) + b"1\r\n{\r\n"],
    ids=["headers", "small body", "large body", "chunks"],
)
def test_a_stalled_request_gets_408(start, beginning):
    http = start(upload_timeout=0.2)
    with connection(http, beginning) as opened:
        refused(response_on(opened), 408, "LOSSD_UPLOAD_TIMEOUT", code="stalled")
        assert opened.recv(1) == b""
    with httpx.Client(base_url=http.base_url, headers={"connection": "close"}) as fresh:
        eventually(lambda: idle(fresh))


def test_a_silent_connection_is_closed(start):
    with connection(start(upload_timeout=0.2)) as opened:
        assert opened.recv(1) == b""


def test_a_trickle_does_not_hold_its_place_for_ever(start):
    with connection(start(upload_timeout=0.3), binary_head(10**6)) as opened:
        eventually(lambda: select.select([opened], [], [], 0.02)[0] or not opened.send(b"\0"))
        refused(response_on(opened), 408)


def test_a_long_computation_is_not_taken_for_a_stall(start, rigged):
    http = start(upload_timeout=0.5)
    rigged.free.clear()
    with sent(http, rigged) as call:
        eventually(lambda: rigged.blocks)
        with connection(http) as silent:
            assert silent.recv(1) == b""  # so the timeout has passed
        rigged.free.set()
        assert loss(response_on(call)) == 1


@pytest.mark.parametrize("beginning", [head(100) + b"{", binary_head(10**6) + bytes(1000), head(None) + b"1\r\n{\r\n"])
def test_an_aborted_upload_is_quiet(start, caplog, beginning):
    http = start()
    before = metric(http, "lossd_requests_total", status="499")
    with connection(http, beginning):
        pass
    eventually(lambda: metric(http, "lossd_requests_total", status="499") == before + 1)
    assert idle(http)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_queued_work_is_dropped_when_its_client_leaves(start, rigged):
    http = start()
    with ExitStack() as stack:
        *staying, leaving = fill(stack, http, rigged, 6)
        assert len(rigged.blocks) < 6
        leaving.close()
        for _ in range(3):  # turns of the server's event loop, in which it sees that
            http.get("/healthz")
        rigged.free.set()
        assert [loss(response_on(call)) for call in staying] == [1] * 5
    eventually(lambda: idle(http))
    assert len(rigged.blocks) == 5


@pytest.mark.parametrize("pipelined", [0, 1, 2200])
def test_running_work_stops_at_its_next_block_when_its_client_leaves(start, rigged, pipelined):
    http = start()
    rigged.free.clear()
    with sent(http, rigged, MANY_BLOCKS) as opened:
        eventually(lambda: rigged.blocks)
        opened.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * pipelined)
        peer = opened.getsockname()
    eventually(lambda: peer not in [each.client for each in list(http.connections)])
    http.get("/healthz")  # a turn of the server's event loop
    rigged.free.set()
    eventually(lambda: idle(http))
    assert len(rigged.blocks) == 1
    assert loss(http.post(rigged.path, content=MANY_BLOCKS, headers=BINARY)) == 1
    assert len(rigged.blocks) > 3


def test_a_call_stops_at_its_deadline(start, rigged):
    http = start(compute_timeout=0.5)
    rigged.free.clear()
    with sent(http, rigged, MANY_BLOCKS) as call:
        eventually(lambda: rigged.blocks)
        threading.Timer(0.5, rigged.free.set).start()
        refused(response_on(call), 413, "LOSSD_COMPUTE_TIMEOUT")
    assert len(rigged.blocks) == 1


def test_a_call_that_waited_out_its_deadline_is_told_to_come_back(start, rigged):
    http = start(compute_timeout=1)
    with ExitStack() as stack:
        last = fill(stack, http, rigged, 6)[-1]
        threading.Timer(1, rigged.free.set).start()
        refused(response_on(last), 503, "LOSSD_COMPUTE_TIMEOUT", code="overloaded")


@pytest.mark.parametrize(
    "behind", [b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n", head(30_000) + bytes(30_000)], ids=["tiny", "small"]
)
def test_a_pipeline_is_read_only_a_little_ahead_of_its_turn(start, rigged, behind):
    http, flood = start(), behind * (100_000 // len(behind))
    rigged.free.clear()
    with sent(http, rigged) as opened:
        opened.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(1000):
                opened.sendall(flood)
        [served] = http.connections
        assert len(served.pipeline) < 500 and len(served._unparsed) < 400_000


def test_a_long_pipeline_is_answered_whole_and_in_order(start):
    bodies = [json.dumps({"inputs": {"input": [step], "target": [0]}}).encode().ljust(1500) for step in range(400)]
    requests = b"".join(head(len(body)) + body for body in bodies) + head(0, "Connection: close")
    with connection(start()) as opened:
        threading.Thread(target=opened.sendall, args=(requests,)).start()
        replies = opened.makefile("rb").read()
    assert re.findall(rb'"sum":(\d+)', replies) == [b"%d" % step**2 for step in range(400)]


def test_one_connection_serves_large_refused_and_pipelined_requests_in_turn(server):
    text = json.dumps(SMALL).encode()
    with connection(server) as opened:
        for _ in range(2):
            opened.sendall(binary_head(len(MANY_BLOCKS)) + MANY_BLOCKS)
            assert loss(response_on(opened)) == 1
            opened.sendall(binary_head(len(LARGE), path="/v1/losses/none") + LARGE)
            refused(response_on(opened), 404)
        opened.sendall(binary_head(len(MANY_BLOCKS)) + MANY_BLOCKS + head(len(text), "Connection: close") + text)
        both = opened.makefile("rb").read()
    assert both.count(b"HTTP/1.1 200") == 2
    assert json.loads(both.rpartition(b"\r\n\r\n")[2])["outputs"]["loss"]["data"] == [2.5]
