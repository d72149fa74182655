"""One client among processes, event loops and copies: every call gets its own answer."""

import asyncio
import copy
import multiprocessing
import os
import pickle
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

import lossd
import lossd_client
from lossd.local import LocalClient
from lossd_client import AsyncClient, Client, InvalidError, NetworkBuilder, NotFoundError


def echo(client, number):
    return client.compute("l1_loss", {"input": [number], "target": [0]})


def local_port(client):
    """Of the connection that the client's next call would take."""
    with client._pool.lease() as http:
        return http.get("/readyz").extensions["network_stream"].get_extra_info("client_addr")[1]


@pytest.mark.parametrize("transport", [lambda: None, httpx.HTTPTransport], ids=["ours", "the caller's"])
def test_forked_processes_never_share_a_connection(server, transport):
    context = multiprocessing.get_context("fork")
    with Client(server.url, transport=transport()) as client:
        port, found = local_port(client), context.SimpleQueue()

        def child(start):
            found.put((local_port(client), [echo(client, start + step).loss - start for step in range(20)]))

        children = [context.Process(target=child, args=[100 * place]) for place in range(3)]
        for each in children:
            each.start()
        for each in children:
            each.join(60)
            assert each.exitcode == 0
            childs_port, losses = found.get()
            assert childs_port != port and losses == list(range(20))
        assert local_port(client) == port


def test_an_async_client_serves_loop_after_loop_and_several_at_once(server):
    client = AsyncClient(server.url)

    async def gathered(start):
        return [each.loss - start for each in await asyncio.gather(*(echo(client, start + n) for n in range(40)))]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda start: asyncio.run(gathered(start)), range(4))) == [list(range(40))] * 4
    assert not client._pool._by_loop  # each loop closed its own connections


def test_gathered_calls_take_turns_on_a_few_connections():
    inside = []

    async def answer(request):
        inside.append(inside[-1] + 1 if inside else 1)
        await asyncio.sleep(0)
        inside.append(inside[-1] - 1)
        return httpx.Response(200, json={"losses": []})

    async def gathered():
        async with AsyncClient(transport=httpx.MockTransport(answer)) as client:
            await asyncio.gather(*(client.losses() for _ in range(200)))

    asyncio.run(gathered())
    assert len(inside) == 400 and 1 < max(inside) <= 32


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda client: pickle.loads(pickle.dumps(client))])
def test_a_copy_outlives_its_original(server, duplicate):
    with Client(server.url) as client:
        echo(client, 1)
        twin = duplicate(client)
    with twin:
        assert twin.functional.l1_loss([2], [0]) == 2
    with pytest.raises(RuntimeError, match="closed"):
        echo(client, 1)
    assert asyncio.run(echo(duplicate(AsyncClient(server.url)), 3)).loss == 3


def test_a_pickle_holds_no_token_from_the_environment(monkeypatch):
    monkeypatch.setenv("LOSSD_TOKEN", "hunter2")
    assert b"hunter2" not in pickle.dumps(Client())


def test_an_error_names_its_request(server):
    with Client(server.url, headers={"X-Request-ID": "step-7"}) as client, pytest.raises(NotFoundError) as caught:
        client.describe("nothing")
    assert pickle.loads(pickle.dumps(caught.value)).request_id == "step-7"


@pytest.mark.skipif(os.name != "posix", reason="elsewhere an AsyncClient leaves the reading to httpx")
def test_a_large_reply_is_read_from_the_socket_and_whole(either_client, monkeypatch):
    """Fails when httpx or anyio changes what `_socket_reads` relies on."""
    filled = []
    original = lossd_client.client.Download.mark_full
    monkeypatch.setattr(lossd_client.client.Download, "mark_full", lambda self: filled.append(original(self)))
    x = np.random.default_rng(0).random(1_200_000)
    for _ in range(2):
        result = either_client.compute("l1_loss", {"input": x, "target": np.zeros(len(x), bool)}, {"reduction": "none"})
        np.testing.assert_array_equal(result.loss, x)
    assert len(filled) == 2


def test_a_call_in_process_takes_a_timeout_too():
    inputs = {"input": np.ones((64, 1 << 14)), "target": np.zeros((64, 1 << 14))}
    with pytest.raises(lossd_client.UnavailableError, match="took over"):
        lossd.compute("l1_loss", inputs, timeout=1e-9)
    with pytest.raises(InvalidError, match="above 0"):
        lossd.compute("l1_loss", inputs, timeout=0)


def test_both_packages_have_their_projects_version():
    for project, package in [("pyproject.toml", lossd), ("client/pyproject.toml", lossd_client)]:
        declared = tomllib.loads((Path(__file__).parents[2] / project).read_text())["project"]["version"]
        assert package.__version__ == declared


def test_every_call_has_a_route_in_process(tmp_path):
    local = LocalClient(store=str(tmp_path / "store"))
    pair, batch = {"input": [3.0], "target": [1]}, ({"x": [[1.0]]}, {"target": [[0]]})
    definition = NetworkBuilder({"x": [1]}, loss="mse_loss").add("dense", "dense", units=1)
    calls = {
        "wait_until_ready": lambda call: call() is None,
        "losses": lambda call: call()[0]["name"],
        "describe": lambda call: call("l1_loss")["name"] == "l1_loss",
        "compute": lambda call: call("l1_loss", pair).loss == 2,
        "verify": lambda call: call("l1_loss", pair, candidate={"outputs": {"loss": 2}}),
        "compare": lambda call: call("l1_loss", pair)["results"],
        "vectors": lambda call: call("l1_loss")[0]["id"],
        "put_network": lambda call: call("net", definition)["version"] == 1,
        "set_weights": lambda call: call("net", {"dense.weight": [[2]], "dense.bias": [1]}, base_version=1) == 2,
        "weights": lambda call: call("net")["dense.bias"] == 1,
        "forward": lambda call: call("net", batch[0]).outputs["dense"] == 3,
        "evaluate": lambda call: call("net", *batch).loss == 9,
        "verify_network": lambda call: call("net", batch[0], candidate={"outputs": {"dense": [[3.0]]}}),
        "save_weights": lambda call: call("net", tmp_path / "w.pkl") == 2,
        "train": lambda call: call("net", *batch, optimizer={"name": "sgd", "lr": 0.1}).losses == 9,
        "load_weights": lambda call: call("net", tmp_path / "w.pkl") == 4,
        "prune": lambda call: call("net", 3) == [1],
        "describe_network": lambda call: call("net", version=2)["versions"] == [2, 3, 4],
        "delete_network": lambda call: call("net") is None,
        "networks": lambda call: call() == [],
    }
    assert calls.keys() == {name for name in dir(Client) if name[0] != "_"} - {"close"}
    for name, check in calls.items():
        assert check(getattr(local, name)), name
