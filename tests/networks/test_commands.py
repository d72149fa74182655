"""`lossd network ...`."""

import json

import pytest

from tests.networks.test_onnxruntime import DET

DEFINITION = {"inputs": {"x": {"shape": [2]}}, "layers": [{"name": "dense", "type": "dense", "units": 3}]}


@pytest.fixture
def definition(tmp_path):
    (tmp_path / "net.json").write_text(json.dumps(DEFINITION), encoding="utf-8-sig")
    return tmp_path / "net.json"


@pytest.mark.parametrize("remote", [False, True], ids=["in process", "by url"])
def test_a_network_from_put_to_delete(cli, server, name, definition, tmp_path, remote):
    def network(*arguments):
        ran = cli("network", *arguments, *(["--url", server.url] if remote else []))
        assert ran.status == 0, ran.err
        return ran.out

    assert network("put", name, definition) == f"stored {name} as version 1, with 9 parameters\n"
    assert "saved version 1" in network("save", name, tmp_path / "w.pickle")
    assert json.loads(network("load", name, tmp_path / "w.pickle", "--json")) == {"version": 2, "warnings": []}
    assert name in [each["name"] for each in json.loads(network("list", "--json"))["networks"]]
    assert "parameters" in network("list")
    shown = [line.split() for line in network("show", name).splitlines()]
    assert ["dense", "dense", "x", "[batch,", "3]"] in shown
    assert ["dense.weight", "parameter", "float32", "[3,", "2]"] in shown
    assert network("prune", name, "--keep", 1) == f"removed version 1 of {name}\n"
    assert json.loads(network("show", name, "--json"))["versions"] == [2]
    network("delete", name)
    assert name not in network("list", "--json")


def test_a_model_is_known_by_its_contents_and_shown_with_its_runtime(cli, tmp_path):
    (tmp_path / "det.model").write_bytes(DET)
    for arguments in (["put", "det", tmp_path / "det.model"], ["show", "det"]):
        assert "onnxruntime runs it, forward only" in cli("network", *arguments).out


def test_show_spells_out_a_list_of_losses(cli, definition):
    losses = [{"name": "mse_loss", "output": "dense", "weight": 0.5}, {"name": "l1_loss"}]
    definition.write_text(json.dumps(DEFINITION | {"loss": losses}))
    assert cli("network", "put", "heads", definition).status == 0
    assert "loss: 0.5 * mse_loss of dense + 1 * l1_loss\n" in cli("network", "show", "heads").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["show", "nets"], "did you mean net"),
        (["put", "net", "absent.json"], "absent.json: No such file"),
        (["put", "net", "net.json", "--base-version", "5"], "newest version of net is 1"),
        (["load", "net", "net.json"], "neither safetensors nor a pickle"),
        (["save", "net", "absent/w.safetensors"], "absent/w.safetensors cannot be written"),
        (["save", "net", "w.pt"], "name the file .safetensors"),
        (["list", "--store", "folder", "--url", "http://127.0.0.1"], "not both"),
    ],
)
def test_bad_input_exits_2_with_its_cause(cli, definition, monkeypatch, arguments, cause):
    monkeypatch.chdir(definition.parent)
    cli("network", "put", "net", definition)
    ran = cli("network", *arguments)
    assert ran.status == 2
    assert cause in ran.err


@pytest.mark.parametrize("command", ["put", "list", "show", "save", "load", "prune", "delete"])
def test_help_has_an_example(cli, command):
    assert f"  lossd network {command}" in cli("network", command, "--help").out
