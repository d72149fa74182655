"""`lossd serve`, `lossd losses` and `lossd compute`, and what all commands have in common."""

import json
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from typer.main import get_command

from lossd.cli import app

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
