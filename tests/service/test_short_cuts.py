"""What a connection does around the short cuts that tiny requests and large bodies take."""

import hashlib
import inspect
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numpy as np
import pytest
from safetensors.numpy import save
from uvicorn.protocols.http import flow_control, httptools_impl

from lossd.server.transport import bulk_json
from tests.service import calls


def request(difference, count, *headers):
    body = save({"input": np.full(count, difference, np.float32), "target": np.zeros(count, np.float32)})
    lines = ["POST /v1/losses/mse_loss HTTP/1.1", "Host: localhost", "Content-Type: application/x-safetensors"]
    lines += ["Accept: application/json", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode(), body


class Unbuffered:
    def __init__(self, connection):
        self.makefile = lambda mode: connection.makefile(mode, buffering=0)


def loss_from(connection):
    response = HTTPResponse(Unbuffered(connection))
    response.begin()
    return json.loads(response.read())["outputs"]["loss"]["data"][0]


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as opened:
        yield opened


def test_pipelined_requests_keep_their_own_bytes(connection):
    sent = b"".join(b"".join(request(step, count)) for step, count in enumerate([500_000, 3, 90_000, 500_000, 1]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(connection.sendall, sent)
        assert [loss_from(connection) for _ in range(5)] == [0, 1, 4, 9, 16]


def test_a_client_may_wait_for_leave_to_send(connection):
    head, body = request(2, 500_000, "Expect: 100-continue")
    connection.sendall(head)
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body)
    assert loss_from(connection) == 4


@pytest.mark.parametrize("count", [3, 500_000])
def test_an_offer_of_http2_is_passed_over(connection, count):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    for difference in (2, 3):
        connection.sendall(b"".join(request(difference, count, *offer)))
        assert loss_from(connection) == difference**2


@pytest.mark.parametrize(
    "sent", [b"\x16\x03\x01 hello\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
def test_what_is_not_a_request_gets_an_error_of_ours(connection, sent):
    connection.sendall(sent)
    response = HTTPResponse(connection)
    response.begin()
    assert (response.status, json.loads(response.read())["code"]) == (400, "unreadable")


def test_a_body_cut_short_is_never_completed_from_an_earlier_one(server, connection):
    connection.sendall(b"".join(request(7, 5_000_000)))
    assert loss_from(connection) == 49
    head, body = request(1, 5_000_000)
    connection.sendall(head + body[:-1_000_000])
    connection.shutdown(socket.SHUT_WR)
    assert connection.recv(100) == b""


def test_results_stay_whole_while_later_calls_reuse_memory(client):
    def gradient(difference):
        inputs = {"input": np.full(9_000_000, difference, np.float32), "target": np.zeros(9_000_000, np.float32)}
        return client.compute("mse_loss", inputs, {"reduction": "sum"}, grad=["input"]).grads["input"][::2]

    with ThreadPoolExecutor(3) as pool:
        kept = list(pool.map(gradient, range(7)))
    assert [(each.min(), each.max()) for each in kept] == [(2 * step, 2 * step) for step in range(7)]


@pytest.mark.parametrize("pieces", [1, 2, 5])
def test_a_small_request_gets_the_same_reply_however_it_arrives(connection, pieces):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sent = b"".join(request(3, 4, "X-Request-Id: mine"))
    for piece in np.array_split(np.frombuffer(sent, np.uint8), pieces):
        connection.sendall(piece)
        time.sleep(0.02)
    response = HTTPResponse(connection)
    response.begin()
    body = response.read()
    assert dict(response.getheaders()) == {
        "content-type": "application/json",
        "content-length": str(len(body)),
        "x-request-id": "mine",
    }
    assert json.loads(body)["totals"] == {"sum": 36, "weight": 4}


def test_a_small_request_for_much_work_is_decoded_once(start, monkeypatch):
    decoded, decode = [], bulk_json.decode
    monkeypatch.setattr(bulk_json, "decode", lambda body: decoded.append(1) or decode(body))
    body = json.dumps({"inputs": {"input": [[1]] * 1000, "label": [0] * 1000}}).encode()
    with calls.connection(start(), calls.head(len(body), path="/v1/losses/paddle.mse_loss") + body) as opened:
        assert loss_from(opened) == 1
    assert len(decoded) == 1


def test_uvicorn_is_capped_at_a_release_whose_private_parts_the_protocol_was_read_against():
    """`Protocol` overrides and sets what uvicorn does not promise to keep, and a change could fail in silence.

    To raise the cap, read what has changed in these two modules, run tests/service, and put the new digest here.
    """
    code = [
        line.strip()
        for module in (httptools_impl, flow_control)
        for line in inspect.getsource(module).splitlines()
        if line.strip() and not line.strip().startswith("#")
    ]
    assert hashlib.sha256("".join(code).encode()).hexdigest()[:16] == "bc9ce63cc085ed2b"


def test_a_whole_small_request_still_passes_the_access_checks(connection):
    connection.sendall(b"".join(request(3, 4, "Origin: http://elsewhere.invalid")))
    response = HTTPResponse(connection)
    response.begin()
    assert response.status == 403


def test_a_client_that_asks_to_close_is_closed_on(connection):
    connection.sendall(b"".join(request(3, 4, "Connection: close")))
    assert loss_from(connection) == 9
    assert connection.recv(1) == b""
