"""`lossd serve` as a process: its log, its signals and its workers."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import pytest

from tests.servers import serving
from tests.service.calls import (
    MSE,
    SMALL,
    connection,
    eventually,
    head,
    loss,
    metric,
    refused,
    response_on,
)

TOKEN = "correct-horse"
BEARER = f"Authorization: Bearer {TOKEN}"
TEXT = json.dumps(SMALL).encode()
ONE_USE = {"connection": "close"}


def log_of(server):
    return [json.loads(line) for line in server.log.read_text().splitlines()]


def listens(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def ready_workers(server):
    return [entry["pid"] for entry in log_of(server) if entry["message"] == "ready"]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_sigterm_finishes_what_began_gives_up_on_a_stalled_upload_and_leaves_a_clean_log(tmp_path, workers):
    settings = {"token": TOKEN, "shutdown_timeout": 1 + workers, "upload_timeout": 600, "workers": workers}
    with serving(tmp_path, "--access-log", **settings) as server:
        guessed = httpx.get(f"{server.url}/metrics?token={TOKEN}", headers={"authorization": f"Bearer {TOKEN}x"})
        refused(guessed, 401)
        waiting = head(len(TEXT), BEARER, "X-Request-Id: last-call", "Expect: 100-continue")
        with connection(server, waiting) as begun, connection(server, waiting.replace(b"last", b"lost")) as stalled:
            assert begun.recv(100).startswith(b"HTTP/1.1 100") and stalled.recv(100).startswith(b"HTTP/1.1 100")
            server.process.terminate()
            eventually(lambda: not listens(server))
            begun.sendall(TEXT)
            assert loss(response_on(begun)) == 2.5
            refused(response_on(stalled), 503, "shutting down")
            assert server.process.wait(60) == 0

    [entry] = [entry for entry in log_of(server) if entry.get("request_id") == "last-call"]
    assert {"level": "info", "method": "POST", "path": MSE, "status": 200}.items() <= entry.items()
    assert entry["seconds"] > 0 and entry["time"].endswith("+00:00")
    first, *_, last = log_of(server)
    assert (first["version"], first["device"], first["store"]) == (version("lossd"), "auto", str(tmp_path / "store"))
    assert (first["limits"]["max_body"], first["limits"]["upload_timeout"]) == (2**30, 600)
    assert (last["message"], last["signal"]) == ("stopped", "SIGTERM")
    assert "stopping on SIGTERM" in [entry["message"] for entry in log_of(server)]
    assert TOKEN not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.extended
def test_sigterm_does_not_wait_for_a_long_computation(tmp_path):
    definition = {"inputs": {"x": {"shape": [1]}}, "layers": [{"name": "d", "type": "dense", "units": 2}]}
    batch = {"inputs": {"x": [[1]]}, "targets": {"target": [0]}, "loss": "cross_entropy"}
    body = json.dumps(batch | {"optimizer": {"name": "sgd", "lr": 0.1}, "epochs": 10**6}).encode()
    with serving(tmp_path, shutdown_timeout=1, max_work=1e18) as server, httpx.Client(base_url=server.url) as http:
        http.put("/v1/networks/slow", json=definition, timeout=60).raise_for_status()
        with connection(server, head(len(body), path="/v1/networks/slow/train") + body) as call:
            eventually(lambda: metric(http, "lossd_in_flight_calls") == 1)
            server.process.terminate()
            refused(response_on(call), 503, "shutting down")
        assert server.process.wait(60) == 0


@pytest.mark.extended
def test_metrics_add_up_over_workers_and_a_dead_worker_is_replaced(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with (
        serving(tmp_path, workers=2) as server,
        httpx.Client(base_url=server.url, headers=ONE_USE, timeout=120) as http,
    ):

        def call(_):
            response = http.post(MSE, json=SMALL)
            assert loss(response) == 2.5
            return response.headers["x-request-id"].partition("-")[0]

        eventually(lambda: len(ready_workers(server)) == 2)
        assert not list(temporary.iterdir())  # so a full temp folder cannot hurt
        shutil.rmtree(temporary)
        assert http.get("/v1/networks").is_success
        answered_by = []
        with ThreadPoolExecutor(8) as pool:
            eventually(lambda: answered_by.extend(pool.map(call, range(40))) or len(set(answered_by)) == 2)
        eventually(lambda: metric(http, "lossd_requests_total", loss="mse_loss") == len(answered_by))

        with connection(server, head(10**6)):
            eventually(lambda: metric(http, "lossd_in_flight_bytes") > 0)
            for worker in ready_workers(server):
                os.kill(worker, signal.SIGKILL)
            eventually(lambda: len(ready_workers(server)) == 4)
        assert {metric(http, "lossd_requests_total", loss="mse_loss") for _ in range(10)} == {len(answered_by)}
        assert metric(http, "lossd_in_flight_bytes") == 0
        deaths = {entry["worker_pid"]: entry["signal"] for entry in log_of(server) if "worker_pid" in entry}
        assert deaths == dict.fromkeys(ready_workers(server)[:2], "SIGKILL")
        assert all(metric(http, "process_resident_memory_bytes", worker=worker) > 1e8 for worker in "01")

        server.process.kill()
        eventually(lambda: not listens(server))


def test_a_store_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    ran = start_and_fail("--store", tmp_path / "file/store")
    assert ran.returncode == 2 and "\nlossd: the store" in f"\n{ran.stderr}" and "starting" not in ran.stderr


@pytest.mark.extended
@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_plug_in_stops_the_start_with_one_sentence(tmp_path, monkeypatch, workers):
    monkeypatch.setenv("LOSSD_PLUGINS", "no_such_plug_in")
    ran = start_and_fail("--store", tmp_path, "--workers", workers, "--log-level", "warning")
    [sentence] = ran.stderr.splitlines()
    assert ran.returncode == 2 and sentence.startswith("lossd: ") and "no_such_plug_in" in sentence


def start_and_fail(*flags):
    command = [sys.executable, "-m", "lossd", "serve", "--port", "0", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)
