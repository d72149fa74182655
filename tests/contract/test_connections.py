"""What the clients send, and when they send it again, seen from a scripted server on a real socket."""

import asyncio
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from lossd_client import AccessError, AsyncClient, Client, InvalidError, LossdError, UnavailableError
from lossd_client._endpoint import Endpoint
from tests.conftest import Awaited

PAIR = {"input": [3], "target": [1]}
ANSWER = {"outputs": {"loss": {"dtype": "float64", "shape": [], "data": [4]}}, "device": "cpu", "version": 2}


def reply(status, body, headers=(), *, missing=0):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    def send(handler):
        handler.send_response(status)
        for header in (*headers, ("Content-Length", len(content) + missing)):
            handler.send_header(*header)
        handler.end_headers()
        handler.wfile.write(content)

    return send


def keep_silent(handler):
    handler.rfile.read(1)  # until the client leaves


FINE = reply(200, ANSWER)
OVERLOADED = reply(503, {"error": "busy", "code": "overloaded"}, [("Retry-After", 7)])
# After any of these, the server may or may not have acted.
BREAKS = {"hung up": lambda _: None, "cut short": reply(200, ANSWER, missing=9), "proxy": reply(502, b"<h1>Bad</h1>")}


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.server.script.pop(0)(self)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def stage():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.script, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The clients' waits, which are noted and skipped."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr("lossd_client.client.time", SimpleNamespace(sleep=noted.append))
    monkeypatch.setattr("lossd_client.client.asyncio", SimpleNamespace(sleep=note))
    return noted


@pytest.fixture(params=["sync", "async"])
def connect(request, pauses):
    with asyncio.Runner() as runner:
        closers = []

        def connect(*url, **options):
            client = (
                Client(*url, **options) if request.param == "sync" else Awaited(AsyncClient(*url, **options), runner)
            )
            closers.append(client.close if request.param == "sync" else client.aclose)
            return client

        yield connect
        for close in closers:
            close()


def test_large_tensors_go_as_binary_without_being_asked(stage, connect):
    stage.script += [FINE, FINE]
    client, large = connect(stage.url), np.arange(300_000, dtype=np.float32)
    client.compute("mse_loss", PAIR)
    client.compute("mse_loss", {"input": large, "target": large})
    small, big = stage.seen
    assert (small.headers["Content-Type"], json.loads(small.body)) == ("application/json", {"inputs": PAIR})
    assert big.headers["Content-Type"] == "application/x-safetensors"
    assert big.body.endswith(large.tobytes() * 2)


def test_an_overloaded_server_is_given_the_time_that_it_asks_for(stage, connect, pauses):
    stage.script += [OVERLOADED, OVERLOADED, FINE]
    assert connect(stage.url).set_weights("net", {"weight": np.ones(300_000)}) == 2
    assert len(pauses) == 2 and all(7 <= pause < 14 for pause in pauses)
    assert stage.seen[0].body == stage.seen[2].body


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_run_out(stage, connect, retries):
    stage.script += [OVERLOADED] * 5
    with pytest.raises(UnavailableError, match="busy") as caught:
        connect(stage.url, retries=retries).compute("mse_loss", PAIR)
    assert (len(stage.seen), caught.value.retry_after) == (retries + 1, 7)


@pytest.mark.parametrize("failure", BREAKS)
def test_a_broken_call_is_repeated_only_if_it_cannot_write_twice(stage, connect, failure):
    client = connect(stage.url)
    stage.script += [BREAKS[failure], FINE] * 3
    assert client.compute("mse_loss", PAIR).loss == 4
    assert client.set_weights("net", {"weight": [1]}, base_version=1) == 2
    with pytest.raises(UnavailableError):
        client.set_weights("net", {"weight": [1]})
    assert len(stage.seen) == 5


@pytest.mark.parametrize(("status", "kind"), [(401, AccessError), (413, ValueError), (500, LossdError)])
def test_a_refusal_is_final(stage, connect, status, kind):
    stage.script += [reply(status, b"<h1>No</h1>"), FINE]
    with pytest.raises(kind, match=f"the server answered {status}"):
        connect(stage.url).compute("mse_loss", PAIR)


def test_silence_times_out_and_the_work_is_not_asked_for_again(stage, connect, pauses):
    stage.script += [keep_silent, FINE]
    with pytest.raises(UnavailableError, match="did not answer in time") as caught:
        connect(stage.url, timeout=0.2).compute("mse_loss", PAIR)
    assert (caught.value.code, pauses) == ("timeout", [])


def test_a_write_that_was_never_sent_is_tried_again(connect, pauses):
    with socket.socket() as closed, pytest.raises(UnavailableError, match=r"no answer from http://127\.0") as caught:
        closed.bind(("127.0.0.1", 0))
        connect(f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}").set_weights("net", {"weight": [1]})
    assert caught.value.code == "unreachable" and "secret" not in str(caught.value)
    assert len(pauses) == 3 and pauses == sorted(pauses)


def test_the_address_and_the_token_come_from_the_environment(stage, connect, monkeypatch):
    stage.script += [FINE, FINE]
    monkeypatch.setenv("LOSSD_URL", f"{stage.url}/behind/a/proxy/")
    monkeypatch.setenv("LOSSD_TOKEN", "from a file\n")
    connect().compute("mse_loss", PAIR)
    connect(stage.url, token="given").compute("mse_loss", PAIR)
    assert [(each.path, each.headers["Authorization"]) for each in stage.seen] == [
        ("/behind/a/proxy/v1/losses/mse_loss", "Bearer from a file"),
        ("/v1/losses/mse_loss", "Bearer given"),
    ]


@pytest.mark.parametrize("url", ["localhost:8000", "http://", "http://localhost:port", "http://localhost:99999"])
def test_a_mistyped_address_is_refused_before_any_call(connect, url):
    with pytest.raises(InvalidError, match="should look like http://"):
        connect(url)


def test_a_malformed_token_is_not_quoted(stage, connect):
    with pytest.raises(InvalidError, match="line break") as caught:
        connect(stage.url, token="two\nsecrets")
    assert "secrets" not in str(caught.value)


def test_one_client_serves_many_threads_or_tasks(server, client):
    def call(client, number):
        return client.compute("l1_loss", {"input": np.full(300, float(number)), "target": np.zeros(300)})

    async def together():
        async with AsyncClient(server.url) as client:
            return await asyncio.gather(*(call(client, number) for number in range(16)))

    with ThreadPoolExecutor(8) as pool:
        assert [result.loss for result in pool.map(call, [client] * 16, range(16))] == list(range(16))
    assert [result.loss for result in asyncio.run(together())] == list(range(16))


@pytest.fixture
def proxy(monkeypatch):
    """A second scripted server, named as the proxy for everything."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.script = [], [FINE]
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "LOCALHOST", "127.1"])
def test_loopback_is_never_reached_through_a_proxy(stage, proxy, connect, monkeypatch, host):
    stage.script += [FINE, FINE]
    connect(f"http://{host}:{stage.server_port}").compute("mse_loss", PAIR)
    monkeypatch.setenv("ALL_PROXY", os.environ["ALL_PROXY"].replace("http", "socks5"))
    connect(f"http://{host}:{stage.server_port}").compute("mse_loss", PAIR)
    assert (len(stage.seen), proxy.seen) == (2, [])


def test_which_hosts_are_loopback():
    for host in ("127.8.9.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0", "localhost.", "lossd.localhost"):
        assert Endpoint(f"http://{host}", "", None).on_loopback, host
    for host in ("lossd.test", "localhost.test", "127.0.0.1.test", "192.0.2.1"):
        assert not Endpoint(f"http://{host}", "", None).on_loopback, host


def test_another_host_is_reached_through_the_proxy(proxy, connect, monkeypatch):
    connect("http://lossd.test").compute("mse_loss", PAIR)
    assert proxy.seen[0].path == "http://lossd.test/v1/losses/mse_loss"
    monkeypatch.setenv("ALL_PROXY", "ftp://me:hunter2@127.0.0.1")
    with pytest.raises(InvalidError, match="ALL_PROXY") as caught:
        connect("http://lossd.test").compute("mse_loss", PAIR)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["", "htp://me:hunter2@a", "me:hunter2@a", "http://me:hunter2", "http://me:1/hunter2@a", "http://a?t=hunter2"],
)
def test_a_mistyped_address_is_not_quoted(url):
    with pytest.raises(InvalidError) as caught:
        Client(url)
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


def test_a_password_is_sent_but_never_shown(stage, connect, caplog):
    stage.script += [FINE]
    url = stage.url.replace("//", "//me:hunter2@")
    with caplog.at_level("DEBUG"):
        connect(url, headers={"X-Team": "vision"}).compute("mse_loss", PAIR)
    assert (stage.seen[0].headers["Authorization"], stage.seen[0].headers["X-Team"]) == (
        "Basic bWU6aHVudGVyMg==",
        "vision",
    )
    assert stage.url in caplog.text and "hunter2" not in caplog.text
    assert repr(Client(url, token="secret")) == f"Client('{stage.url}')"


def test_a_call_may_have_a_timeout_of_its_own(stage, connect):
    stage.script += [keep_silent]
    with pytest.raises(UnavailableError, match="did not answer in time"):
        connect(stage.url).compute("mse_loss", PAIR, timeout=0.1)


@pytest.fixture
def restarting(pauses):
    """A server that answers once, and is then down for `seconds` of the client's pauses."""

    def transport(seconds):
        answered = []

        def answer(request):
            if answered and sum(pauses) < seconds:
                raise httpx.ConnectError("refused", request=request)
            answered.append(request)
            return httpx.Response(200, json=ANSWER)

        return httpx.MockTransport(answer)

    return transport


def test_default_retries_outlast_a_restart(connect, restarting, pauses):
    client = connect(transport=restarting(40))
    client.compute("mse_loss", PAIR)
    assert client.set_weights("net", {"weight": [1]}) == 2
    assert 40 <= sum(pauses) < 42


@pytest.mark.parametrize(
    ("options", "least", "most"), [({}, 59, 61), ({"timeout": 5}, 4, 6), ({"retries": 1}, 0.1, 0.2)]
)
def test_a_server_that_stays_down_is_given_up(connect, restarting, pauses, options, least, most):
    client = connect(transport=restarting(1000), **options)
    client.compute("mse_loss", PAIR)
    with pytest.raises(UnavailableError, match="no answer"):
        client.compute("mse_loss", PAIR)
    assert least <= sum(pauses) <= most


def test_waiting_until_the_server_is_ready(connect, restarting, pauses):
    client = connect(transport=restarting(20), retries=0)
    client.wait_until_ready()
    with pytest.raises(UnavailableError):
        client.wait_until_ready(5)
    client.wait_until_ready()
    assert 20 <= sum(pauses) < 22
