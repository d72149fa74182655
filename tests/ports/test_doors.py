"""The route, the command, the limits and the manual's page."""

import json
import re
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

from lossd.local import LocalClient
from lossd_client import LimitError
from tests.ports.numpy_ports import CNN, cnn, cnn_weights

WEIGHTS = cnn_weights()
X = np.random.default_rng(0).normal(size=(2, 3, 12, 12)).astype(np.float32)
PAGE = (Path(__file__).parents[2] / "docs" / "porting.md").read_text()


def store(client, name="cnn"):
    client.put_network(name, CNN)
    client.set_weights(name, WEIGHTS)
    return name


def test_the_route_and_both_clients(either_client, http):
    name, values = store(either_client, f"net-{uuid4().hex}"), cnn(X, WEIGHTS, "transposed")
    assert either_client.verify_network(name, {"x": X}, candidate={"outputs": values}).first == "fc2"
    assert either_client.verify_network(name, {"x": X}, candidate={"outputs": values}, version=1).first == "conv1"
    request = {"inputs": {"x": X.tolist()}, "candidate": {"outputs": {k: v.tolist() for k, v in values.items()}}}
    reply = http.post(f"/v1/networks/{name}/verify", json=request).json()
    assert (reply["verdict"], reply["first"], reply["causes"][0]["slug"]) == ("fail", "fc2", "layout")
    for spoilt in ({"candidate": []}, {"candidate": {"hessians": {}}}, {"params": {"a": 1}}, {"inputs": {}}):
        assert http.post(f"/v1/networks/{name}/verify", json=request | spoilt).status_code == 422


def test_the_command(cli, tmp_path):
    store(LocalClient(store=str(tmp_path / "store")))
    np.savez(tmp_path / "right.npz", x=X, **cnn(X, WEIGHTS))
    assert cli("network", "verify", "cnn", tmp_path / "right.npz").status == 0
    outputs = {name: each.tolist() for name, each in cnn(X, WEIGHTS, "no relu").items()}
    (tmp_path / "case.json").write_text(json.dumps({"inputs": {"x": X.tolist()}, "candidate": {"outputs": outputs}}))
    ran = cli("network", "verify", "cnn", tmp_path / "case.json", "--json")
    assert (ran.status, json.loads(ran.out)["first"]) == (1, "relu")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "right.npz").read_bytes()[:999])
    assert cli("network", "verify", "cnn", tmp_path / "cut.npz").status == 2


def test_a_call_over_the_limits_is_refused(tmp_path):
    store(LocalClient(store=str(tmp_path)))
    for limit, variable in (({"max_work": 1e8}, "LOSSD_MAX_WORK"), ({"max_memory": 150_000}, "LOSSD_MAX_MEMORY")):
        limited = LocalClient(store=str(tmp_path), **limit)
        limited.forward("cnn", {"x": X})
        with pytest.raises(LimitError, match=variable):
            limited.verify_network("cnn", {"x": X}, candidate={"outputs": cnn(X, WEIGHTS)})


@pytest.mark.extended
def test_the_manual_takes_a_port_from_mismatch_to_fix(capsys):
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, scope)
    printed = capsys.readouterr().out
    for line in "".join(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        assert line.removesuffix("...") in printed
