"""What many connections can hold between them."""

import json
import resource
import select
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.servers import serving
from tests.service.calls import (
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

LARGE = ones_against_zeros(50_000)
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.mark.parametrize("end", [b"", b"\r\n"], ids=["unfinished", "whole"])
def test_many_short_headers_are_refused(server, end):
    with connection(server, HEALTH[:-2] + b"a: b\r\n" * 300 + end) as opened:
        refused(response_on(opened), 413, "headers", "256")


def test_a_new_connection_takes_the_place_of_the_quietest_and_never_of_one_that_is_being_served(start, rigged):
    http, text = start(max_connections=3), json.dumps(SMALL).encode()
    rigged.free.clear()
    with ExitStack() as stack:
        computing = stack.enter_context(connection(http, binary_head(len(LARGE), path=rigged.path) + LARGE))
        eventually(lambda: rigged.blocks)
        stalled = stack.enter_context(connection(http, head(100, "Expect: 100-continue")))
        assert stalled.recv(100).startswith(b"HTTP/1.1 100")
        idle = stack.enter_context(connection(http, HEALTH))
        assert response_on(idle).status_code == 200

        assert loss(response_on(stack.enter_context(connection(http, head(len(text)) + text)))) == 2.5
        refused(response_on(stalled), 503, "LOSSD_MAX_CONNECTIONS")
        assert not select.select([idle], [], [], 0)[0]
        assert http.get("/healthz").status_code == 200
        assert idle.recv(1) == b""
        rigged.free.set()
        assert loss(response_on(computing)) == 1


def test_pipelines_are_counted_and_together_take_only_a_share_of_the_limit(start, rigged):
    http = start(max_in_flight="8MB")
    rigged.free.clear()
    with ExitStack() as stack:
        for count in range(1, 13):
            opened = stack.enter_context(connection(http, binary_head(len(LARGE), path=rigged.path) + LARGE))
            eventually(lambda count=count: metric(http, "lossd_in_flight_calls") == count or count > 3)
            with suppress(ConnectionError):
                opened.sendall(HEALTH * 1000)
        eventually(lambda: 2 < len(http.connections) < 6)
        assert metric(http, "lossd_in_flight_bytes") > 3 * len(LARGE) + 1e6
        assert loss(http.post(MSE, json=SMALL)) == 2.5
    rigged.free.set()
    eventually(lambda: metric(http, "lossd_in_flight_bytes") == 0)


@pytest.mark.extended
def test_idle_connections_do_not_use_up_the_files_that_a_worker_may_open(tmp_path):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 700
    limited = ("sh", "-c", 'ulimit -Sn 100; ulimit -Hn 400; exec "$@"', "sh", sys.executable, "-m", "lossd")
    with serving(tmp_path, lossd=limited) as server, ExitStack() as stack:
        for _ in range(600):
            assert response_on(stack.enter_context(connection(server, HEALTH))).status_code == 200
        assert httpx.get(f"{server.url}/v1/networks", timeout=60).status_code == 200
    assert json.loads(server.log.read_text().splitlines()[0])["limits"]["max_connections"] == 200
