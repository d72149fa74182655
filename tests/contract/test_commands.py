"""`lossd serve`, `lossd losses` and `lossd compute`, and what all commands have in common."""

import json
import shlex
import socket
import subprocess
import sys
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from typer.main import get_command

from lossd.cli import app
from tests.conftest import Ran

HUBER = ["compute", "huber_loss", "input=pred.npy", "target=y.csv"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("pred.npy", np.array([1, 2, 5], np.float32))
    Path("y.csv").write_text("0\n0\n1\n")


@pytest.fixture
def remote(server, monkeypatch):
    monkeypatch.setenv("LOSSD_URL", server.url)


def command_paths(command, *path):
    if not hasattr(command, "commands"):
        yield path
    for name, each in getattr(command, "commands", {}).items():
        yield from command_paths(each, *path, name)


@pytest.mark.parametrize("path", [(), *command_paths(get_command(app))], ids=" ".join)
def test_every_help_has_an_example(cli, path):
    ran = cli(*path, "--help")
    assert ran.status == 0
    assert " ".join(["lossd", *path]) in ran.out.partition("Example")[2]


def test_the_version(cli):
    assert cli("--version").out == f"lossd {version('lossd')}\n"


def test_asking_a_server_does_not_import_torch(server):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lossd", *HUBER, "--url", server.url], capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout) == (0, "loss: 1.8333334\n")
    assert "numpy" in ran.stderr and "torch" not in ran.stderr


def test_compute_prints_for_people(cli):
    ran = cli(*HUBER, "-p", "delta=2", "-p", "reduction=sum", "--grad", "input")
    assert (ran.status, ran.out, ran.err) == (0, "loss: 8.5\ngradient of input: float32 [3]\n[1. 2. 2.]\n", "")


def test_json_is_the_servers_own_reply(cli, server, http):
    inputs = {"input": {"dtype": "float32", "shape": [3], "data": [1, 2, 5]}, "target": [0, 0, 1]}
    reply = http.post("/v1/losses/huber_loss", json={"inputs": inputs, "grad": True}).json()
    for where in ([], ["--url", server.url]):
        assert json.loads(cli(*HUBER, "--grad", "input,target", "--json", *where).out) == reply


@pytest.mark.usefixtures("remote")
class TestCompute:
    def test_the_reply_can_be_saved(self, cli):
        assert cli(*HUBER, "-p", "reduction=sum", "--grad", "target", "--out", "reply.safetensors").status == 0
        saved = safetensors.numpy.load_file("reply.safetensors")
        assert {key: array.tolist() for key, array in saved.items()} == {"outputs.loss": 5.5, "grads.target": [-1] * 3}

    def test_warnings_stay_out_of_the_result(self, cli):
        ran = cli("compute", "cross_entropy", "input=[[0.5, 0.5]]", "target=[1]")
        assert (ran.status, ran.out) == (0, f"loss: {np.log(2)}\n")
        assert ran.err.startswith("warning: input sums to 1")

    @pytest.mark.parametrize("word", ["true", "True", "TRUE"])
    def test_booleans_in_any_languages_spelling(self, cli, word):
        ran = cli("compute", "kl_div", "input=[0]", "target=[1]", "-p", f"log_target={word}")
        assert ran.out == f"loss: {np.e}\n"

    @pytest.mark.parametrize(
        ("source", "content"),
        [
            ("y.csv", "price\n0\n0.5\n1\n"),
            ("Y.CSV:price", "\ufeffId,Price\r\n7,0\r\n8,0.5\r\n9,1\r\n"),
            ("y.csv:price", "Prices of May\n\nid;price\n7;0\n\n8;0,5\n9;1\n\n"),
            ("my prices.tsv:net price", "id\tnet price\n7\t0\n8\t0.5\n9\t1\n"),
            ("y.jsonl:price", '{"price": 0}\n{"price": 0.5}\n{"price": 1}\n'),
            ("[1].json", "[0, 0.5, 1]"),
            ("y.txt", "0\n0.5\n1"),
        ],
    )
    def test_files_as_people_have_them(self, cli, source, content):
        Path(source.partition(":")[0]).write_bytes(content.encode())
        ran = cli("compute", "l1_loss", "input=pred.npy", f"target={source}", "-p", "reduction=sum")
        assert (ran.out, ran.err) == ("loss: 6.5\n", "")

    def test_an_example_from_the_catalogue_runs_as_printed(self, cli, client):
        _, *words = shlex.split(cli("losses", "huber_loss").out.splitlines()[-1])
        want = client.compute("huber_loss", **client.describe("huber_loss")["example"]).loss
        assert cli(*words).out == f"loss: {want}\n"


@pytest.mark.usefixtures("remote")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("losses hubber_loss", "did you mean huber_loss"),
        ("compute mse_loss pred.npy y.csv", "NAME=VALUE"),
        ("compute mse_loss input=pred.npy", "target is required"),
        ("compute mse_loss input=pred.npy input=y.csv", "input is given twice"),
        ("compute mse_loss input=pred.npy target=z.csv", "no file z.csv"),
        ("compute mse_loss input=pred.npy target=.", "is a folder"),
        ("compute mse_loss input=pred.npy target=0,0,1", "neither a file nor JSON"),
        ("compute mse_loss input=pred.npy target=[0,1]", "shape [2]"),
        ("compute mse_loss input=1 target=1e999", "overflows"),
        ("compute mse_loss input=1 target=1 -p reduction=None", "'none'"),
        ("compute mse_loss input=1 target=1 --dtype int32 --json", "dtype"),
        ("compute mse_loss input=1 target=1 --out pred.npy", "pred.safetensors"),
        ("compute mse_loss input=1 target=1 --out no/such.safetensors", "a folder that exists"),
        ("losses --url localhost", "should look like http://"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, arguments, cause):
    ran = cli(*arguments.split())
    assert (ran.status, ran.out) == (2, "")
    assert ran.err.startswith("lossd: ") and cause in ran.err and ran.err.count("\n") == 1


@pytest.mark.parametrize("arguments", ["compute", "compote", "losses --jsno", "serve --port eighty"])
def test_bad_usage_is_status_2(cli, arguments):
    ran = cli(*arguments.split())
    assert ran.status == 2 and "Usage: lossd" in ran.err


@pytest.mark.usefixtures("remote")
def test_losses_lists_and_describes(cli, http):
    listing = http.get("/v1/losses").json()
    assert json.loads(cli("losses", "--json").out) == listing
    assert [line.split()[0] for line in cli("losses").out.splitlines()] == [each["name"] for each in listing["losses"]]
    assert json.loads(cli("losses", "ctc_loss", "--json").out) == http.get("/v1/losses/ctc_loss").json()
    assert "Quirk: " in cli("losses", "megengine.cross_entropy").out


@pytest.mark.parametrize(("flags", "cause"), [([], "in use"), (["--workers", "0"], "LOSSD_WORKERS")])
def test_a_server_that_cannot_start_says_why(flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "lossd", "serve", "--port", str(taken.getsockname()[1]), *flags]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 2 and cause in ran.stderr and "Traceback" not in ran.stderr


def options_with_values():
    for path in command_paths(root := get_command(app)):
        command = reduce(lambda group, name: group.commands[name], path, root)
        yield from ((path, each) for each in command.params if each.opts[0][0] == "-" and not each.is_flag)


def test_every_option_refuses_an_empty_value_and_a_dropped_one(cli):
    tried = list(options_with_values())
    assert len(tried) > 40
    for path, option in tried:
        flag = option.opts[0]
        assert cli(*path, flag, "") == Ran(2, "", f"lossd: {flag} is empty\n")
        if not option.multiple:
            assert cli(*path, flag, "1", flag, "2") == Ran(2, "", f"lossd: {flag} is given twice\n")


COMPLETE = {
    "compute": HUBER,
    "vectors": ["vectors", "l1_loss"],
    "score": ["score", "l1_loss", "input=pred.npy", "target=y.csv"],
    "network put": ["network", "put", "net", "net.json"],
    "network verify": ["network", "verify", "net", "net.json"],
    "network list": ["network", "list"],
    "network prune": ["network", "prune", "net", "--keep", "1"],
    **{f"network {name}": ["network", name, "net"] for name in ("show", "delete")},
    **{f"network {name}": ["network", name, "net", "w.safetensors"] for name in ("save", "load")},
}


def test_no_command_takes_a_store_beside_a_url(cli, server):
    Path("net.json").write_text("{}")
    for path in [path for path, option in options_with_values() if option.name == "store" and path != ("serve",)]:
        ran = cli(*COMPLETE[" ".join(path)], "--store", "here", "--url", server.url)
        assert ran.status == 2 and "not both" in ran.err, path


@pytest.mark.parametrize("command", ["compute", "vectors", "score"])
def test_force_needs_a_file(cli, command):
    ran = cli(*COMPLETE[command], "--force")
    assert ran.status == 2 and "--force" in ran.err


@pytest.fixture
def network(cli):
    definition = {"inputs": {"x": {"shape": [1]}}, "layers": [{"name": "dense", "type": "dense", "units": 1}]}
    Path("net.json").write_text(json.dumps(definition))
    assert cli(*COMPLETE["network put"]).status == 0


@pytest.mark.usefixtures("network")
def test_a_command_replaces_only_its_own_output(cli):
    out = Path("out.safetensors")
    commands = [[*HUBER, "--out"], ["vectors", "l1_loss", "--out"], ["network", "save", "net"]]
    safetensors.numpy.save_file({"input": np.ones(1)}, out)
    out.chmod(0o600)
    for command in commands:  # each finds the output of the one before
        before = out.read_bytes()
        assert "--force" in cli(*command, out).err and out.read_bytes() == before
        assert cli(*command, out, "--force").status == cli(*command, out).status == 0
        assert out.read_bytes() != before and out.stat().st_mode & 0o777 == 0o600


def test_compute_never_writes_over_its_input(cli):
    assert cli(*HUBER, "--grad", "input", "--out", "a.safetensors").status == 0
    Path("b.safetensors").symlink_to("a.safetensors")
    ran = cli(
        "compute", "l1_loss", "input=a.safetensors:grads.input", "target=y.csv", "--out", "b.safetensors", "--force"
    )
    assert ran.status == 2 and "already an input" in ran.err


@pytest.mark.usefixtures("network")
def test_loading_weights_passes_on_a_warning(cli):
    safetensors.numpy.save_file(
        {"dense.weight": np.float32([[np.nan]]), "dense.bias": np.float32([0])}, "w.safetensors"
    )
    ran = cli(*COMPLETE["network load"], "--json")
    assert ran.err.startswith("warning: ") and json.loads(ran.out)["warnings"][0]["code"] == "not_finite"


def test_second_derivatives_are_printed(cli):
    ran = cli("compute", "mse_loss", "input=[1, 2]", "target=[0, 0]", "--hessian", "input")
    assert ran.out == "loss: 2.5\nsecond derivative by input: float64 [2]\n[1. 1.]\n"
