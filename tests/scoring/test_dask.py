import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.servers import free_port

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as running:
        yield running


@pytest.fixture
def parts(save, prices):
    for place, rows in enumerate(np.split(np.arange(500), 10)):
        save(f"part-{place}.parquet", rows, **prices)


def test_a_cluster_gives_the_same(score, parts, cluster):
    words = "mse_loss part-*.parquet input=pred target=price weight=w --by region --worst 9"
    here = score(words, "--out", "here.csv", "--report", "here.html")
    assert score(words, "--out", "there.csv", "--report", "there.html", "--dask", cluster.scheduler_address) == here
    for ending in ("csv", "html"):
        assert Path(f"there.{ending}").read_text() == Path(f"here.{ending}").read_text()
    with cluster.get_client() as client:
        ran = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert len(ran) == 2
    assert min(ran.values()) > 0


def test_a_cluster_compares_joins_and_weighs(score, save, prices, parts, cluster):
    save("new.csv", id=np.arange(500), **prices)
    save("old.parquet", slice(None, None, -1), id=np.arange(500), old=prices["price"] + 9)
    for words in (
        "l1_loss part-*.parquet input=pred target=price --against input=w --weight w --by region --by w --worst 3",
        "l1_loss new.csv input=pred target=price --against input=old.parquet:old --join id --fail-above 99",
    ):
        assert score(words, "--out", "there.csv", "--dask", cluster.scheduler_address) == score(
            words, "--out", "here.csv"
        )
        assert Path("there.csv").read_text() == Path("here.csv").read_text()


def test_workers_run_a_stored_network(cli, score, parts, cluster):
    Path("n.json").write_text(
        json.dumps({"inputs": {"x": {"shape": [1]}}, "layers": [{"type": "dense", "name": "d", "units": 1}]})
    )
    assert cli("network", "put", "line", "n.json").status == 0
    words = "mse_loss part-*.parquet x=pred target=price --network line"
    assert score(words, "--dask", cluster.scheduler_address) == score(words)


PLUGIN = """
from lossd.spec import Prediction, Target, Terms, loss

@loss("acme.cubed", formula="|x - y|^3", shapes="guess: *S, truth: *S", example={"guess": [1.0], "truth": [0.0]})
def cubed(guess: Prediction, truth: Target) -> Terms:
    "The cube of the error."
    return Terms((guess - truth).abs() ** 3, "mean")
"""


def test_workers_load_the_commands_plug_in(save, cluster, tmp_path):
    save("d.npz", guess=[1, 2], truth=[0, 0])
    Path("acme_cubed.py").write_text(PLUGIN)
    with cluster.get_client() as client:
        client.run(lambda folder: __import__("sys").path.append(folder), str(tmp_path))
    command = [sys.executable, "-m", "lossd", "score", "acme.cubed", "d.npz", "--dask", cluster.scheduler_address]
    variables = os.environ | {"LOSSD_PLUGINS": "acme_cubed"}
    assert json.loads(subprocess.check_output([*command, "--json"], env=variables))["loss"] == 4.5


def test_a_bad_row_on_a_worker_is_named(refusal, save, cluster):
    save("d.npz", input=[1, math.nan], target=[0, 0])
    assert "d.npz, row 2, column input" in refusal("mse_loss d.npz --dask", cluster.scheduler_address)


def test_no_scheduler(refusal, save, monkeypatch):
    monkeypatch.setattr("lossd.scoring.executors._CONNECT_SECONDS", 0.5)
    save("d.npz", input=[1], target=[0])
    assert "no Dask scheduler answers" in refusal("mse_loss d.npz --dask", f"tcp://127.0.0.1:{free_port()}")
