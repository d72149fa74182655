"""Two servers on one S3 store, behind nginx with the configuration that the project ships."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.programs import BUCKET, free_ports, nginx, seaweedfs, use_only
from tests.servers import serving

pytestmark = pytest.mark.extended

NGINX_CONFIG = Path(__file__).parents[2] / "deploy/nginx.conf"
DEFINITION = {
    "inputs": {"x": {"shape": [1]}},
    "layers": [{"name": "line", "type": "dense", "units": 1}],
    "loss": {"name": "mse_loss"},
}


def client(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


def balancer(ports, folder):
    config = NGINX_CONFIG.read_text()
    for shipped, port in zip((8000, 8001, 8002), ports, strict=True):
        config = config.replace(f":{shipped};", f":{port};")
    return nginx(config, folder, f"http://127.0.0.1:{ports[0]}/readyz")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with ExitStack() as stack:
        s3 = stack.enter_context(seaweedfs(tmp_path_factory.mktemp("seaweedfs")))
        use_only(stack.enter_context(pytest.MonkeyPatch.context()), s3)
        servers = [stack.enter_context(serving(folder, store=f"s3://{BUCKET}/replicas")) for _ in range(2)]
        ports = [*free_ports(1), *(server.port for server in servers)]
        stack.enter_context(balancer(ports, folder))
        front, *replicas = (stack.enter_context(client(port)) for port in ports)
        yield SimpleNamespace(front=front, replicas=replicas, processes=[server.process for server in servers])


def set_line(server, name, slope):
    weights = {"line.weight": [[slope]], "line.bias": [0]}
    return server.put(f"/v1/networks/{name}/weights", json={"weights": weights})


def at_one(server, name, **query):
    reply = server.post(f"/v1/networks/{name}/forward", params=query, json={"inputs": {"x": [[1]]}})
    return reply.raise_for_status().json()["outputs"]["line"]["data"][0]


def test_a_write_through_one_replica_is_read_through_the_other(cluster):
    cluster.front.put("/v1/networks/seen", json=DEFINITION).raise_for_status()
    for slope, (writer, reader) in enumerate([cluster.replicas, cluster.replicas[::-1]] * 2):
        set_line(writer, "seen", slope).raise_for_status()
        assert [at_one(server, "seen") for server in (reader, cluster.front, cluster.front)] == [slope] * 3
    cluster.replicas[0].delete("/v1/networks/seen").raise_for_status()
    assert cluster.replicas[1].get("/v1/networks/seen").status_code == 404


@pytest.mark.parametrize("route", ["nginx", "one to each"])
def test_of_two_racing_train_calls_exactly_one_wins(cluster, route):
    cluster.front.put("/v1/networks/raced", json=DEFINITION).raise_for_status()
    servers, together = [cluster.front] * 2 if route == "nginx" else cluster.replicas, threading.Barrier(2)

    def train(server, target, base):
        request = {"inputs": {"x": [[1]]}, "targets": {"target": [[target]]}, "base_version": base}
        together.wait()
        return server.post("/v1/networks/raced/train", json={**request, "optimizer": {"name": "sgd", "lr": 0.25}})

    with ThreadPoolExecutor(2) as pool:
        for _ in range(4):
            base, targets = set_line(cluster.front, "raced", 0).json()["version"], (3, 5)
            replies = list(pool.map(train, servers, targets, [base] * 2))
            statuses = [reply.status_code for reply in replies]
            assert sorted(statuses) == [200, 409]
            assert replies[statuses.index(200)].json()["version"] == base + 1
            # From 0, one step at this rate moves the slope and the bias each halfway to the target.
            assert at_one(cluster.front, "raced") == targets[statuses.index(200)]


def test_killing_a_replica_under_load_loses_no_acknowledged_write(cluster):
    """Last in the file, since it leaves one replica."""
    names, slopes, acknowledged, stop = ["a", "a", "b", "c"], itertools.count(), [], threading.Event()
    for name in set(names):
        cluster.front.put(f"/v1/networks/{name}", json=DEFINITION).raise_for_status()

    def keep_writing(name):
        while not stop.is_set():
            reply = set_line(cluster.front, name, slope := next(slopes))
            assert reply.status_code in (200, 502), reply.text
            if reply.is_success:
                acknowledged.append((name, reply.json()["version"], slope))

    def wait_for_writes(count):
        goal, deadline = len(acknowledged) + count, time.monotonic() + 120
        while len(acknowledged) < goal:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with ThreadPoolExecutor(len(names)) as pool:
        writers = [pool.submit(keep_writing, name) for name in names]
        try:
            wait_for_writes(40)
            cluster.processes[0].kill()
            wait_for_writes(40)
        finally:
            stop.set()
    for writer in writers:
        writer.result()
    for name, version, slope in acknowledged:
        assert at_one(cluster.front, name, version=version) == slope
