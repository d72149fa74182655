"""A plug-in's losses get all that a built-in one has, and a bad plug-in stops the start."""

import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import httpx
import numpy as np
import pytest
from torch import Tensor

import lossd
from lossd.engine import catalogue, plan, plugins
from lossd.spec import (
    ClassIds,
    Domain,
    Groups,
    IgnoreIndex,
    Kind,
    Logits,
    Mask,
    Prediction,
    Reduction,
    Role,
    SampleWeight,
    Target,
    Terms,
    label_weights,
    loss,
    pick,
    weigh,
)
from lossd.spec.declaration import LOSSES
from lossd_client import Client, LossdError
from tests.servers import free_port, serving

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
PAIR = {"formula": "x", "shapes": "x: *S, y: *S", "example": {"x": [0.5, 3.0], "y": [0.0, 1.0]}}


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(EXAMPLE), prepend=os.pathsep)
        with serving(tmp_path_factory.mktemp("acme"), plugins="acme_losses", workers=2) as server:
            yield server


@pytest.fixture
def declared():
    """Losses that a test declares are gone after it."""
    before = dict(catalogue.losses())
    yield
    for name in LOSSES.keys() - before.keys():
        del LOSSES[name]


def test_every_worker_computes_it_as_a_plain_loss(acme):
    request = {"inputs": {"input": [5], "target": [3]}, "params": {"scale": 2}, "grad": ["input"], "hessian": ["input"]}
    for _ in range(8):
        reply = httpx.post(f"{acme.url}/v1/losses/acme.cauchy", json=request).json()
        assert reply["outputs"]["loss"] == {"dtype": "float64", "shape": [], "data": [math.log(2)]}
        assert (reply["grads"]["input"]["data"], reply["hessians"]["input"]["data"]) == ([0.5], [0])
        assert reply["totals"] == {"sum": math.log(2), "weight": 1}


def test_it_is_listed_described_and_in_the_schema(acme):
    assert httpx.get(f"{acme.url}/v1/losses/acme.poly1").json()["framework"] is None
    assert "/v1/losses/acme.poly1" in httpx.get(f"{acme.url}/openapi.json").json()["paths"]


def test_its_inputs_are_checked_whatever_its_letters(acme):
    with Client(acme.url) as client:
        with pytest.raises(ValueError, match=r"labels\[1\] is 3, but logits has 3 classes") as refusal:
            client.compute("acme.poly1", {"logits": np.zeros((2, 3)), "labels": [0, 3]})
        assert refusal.value.index == (1,)
        with pytest.raises(ValueError, match="scale"):
            client.compute("acme.cauchy", {"input": [1], "target": [0]}, {"scale": 0})


def test_it_gets_verdicts_causes_and_vectors(acme):
    request = {"inputs": {"input": [0.5, 3, -1], "target": [0, 1.5, 1]}}
    total = math.log(1.25) + math.log(3.25) + math.log(5)
    right, wrong = (
        httpx.post(
            f"{acme.url}/v1/losses/acme.cauchy/verify",
            json=request | {"candidate": {"outputs": {"loss": got}}},
            timeout=60,
        ).json()
        for got in (total / 3, total)
    )
    assert right["verdict"] == "pass" and wrong["causes"][0]["slug"] == "sum-for-mean"
    assert len(httpx.get(f"{acme.url}/v1/losses/acme.cauchy/vectors", timeout=120).text.splitlines()) > 10


HEADER = "from lossd.spec import *\n" + f"pair = {PAIR!r}\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        ("@loss('mse_loss', **pair)\ndef f(x: Prediction, y: Target): return x - y", "mse_loss is taken"),
        ("@loss('bad.f', **pair)\ndef f(x: Prediction, y: Target): return x.nope()", "nope"),
    ],
    ids=["import", "name", "example"],
)
def test_a_bad_plug_in_is_named_with_the_cause(source, cause, declared, tmp_path, monkeypatch):
    (tmp_path / "bad_plugin.py").write_text(HEADER + source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(plugins.PluginError, match=f"bad_plugin.*{cause}"):
        plugins.import_plugins(["bad_plugin"])
        del sys.modules["bad_plugin"]
        catalogue.losses()


@pytest.mark.extended
def test_a_bad_plug_in_stops_the_start_with_one_sentence(tmp_path):
    (tmp_path / "bad_plugin.py").write_text(HEADER + "@loss('bad.f', **pair)\ndef f(x: Prediction, y: Target): x.nope")
    settings = {"PYTHONPATH": str(tmp_path), "LOSSD_PLUGINS": "bad_plugin", "LOSSD_STORE": str(tmp_path / "store")}
    command = [sys.executable, "-m", "lossd", "serve", "--port", str(free_port()), "--workers", "2"]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    [line] = [each for each in ended.stderr.splitlines() if '"level":"info"' not in each]
    assert ended.returncode == 2 and "bad_plugin" in line and "nope" in line


def test_a_declaration_that_cannot_work_says_why(declared):
    @loss("test.unmarked", **PAIR)
    def unmarked(x, y: Target):
        return x - y

    with pytest.raises(LossdError, match="x has no role"):
        catalogue.losses()


def test_marked_options_and_axes_work_under_any_names(declared):
    @loss("test.nll", formula="x", shapes="z: B V T, y: B T", example={"z": [[[1.0], [2.0]]], "y": [[0]]})
    def nll(z: Logits, y: ClassIds, *, skip: IgnoreIndex = 9, how: Reduction = "mean"):
        ids, kept = label_weights(y, None, skip)
        return Terms(weigh(-pick(z, ids, 1), kept), how, kept)

    inputs = {"z": [[[1, 2, 3], [4, 5, 6]]], "y": [[1, 9, 0]]}
    assert lossd.compute("test.nll", inputs).loss == -3.5
    with pytest.raises(ValueError, match="has 2 classes"):
        lossd.compute("test.nll", inputs | {"y": [[1, 2, 0]]})


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (lambda x, y, pooled: Terms((x - x.mean() - y) ** 2, "mean"), lambda x: x.var()),
        (lambda x, y, pooled: (x - y).square().mean().sqrt(), lambda x: np.sqrt(np.mean(x**2))),
        (lambda x, y, pooled: Terms(x / x.amax() if pooled else x - y, "sum"), lambda x: x.sum() / x.max()),
        (lambda x, y, pooled: Terms(x.topk(min(len(x), 30)).values, "mean"), lambda x: x[-30:].mean()),
        (lambda x, y, pooled: Terms(x.cumsum(0), "sum"), lambda x: x.cumsum().sum()),
    ],
    ids=["centred", "reduced-by-itself", "behind-an-option", "hardest-rows", "running"],
)
def test_rows_that_interact_are_never_split_into_blocks(body, want, declared, monkeypatch):
    @loss("test.batch", **PAIR)
    def batch(x: Prediction, y: Target, *, pooled: float = 0):
        return body(x, y, pooled)

    catalogue.losses()
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "cpu", 8)
    x = np.arange(40.0)
    result = lossd.compute("test.batch", {"x": x, "y": np.zeros(40)}, {"pooled": 0.5}, device="cpu")
    assert result.loss == pytest.approx(want(x), rel=1e-14) and result.totals is None


@pytest.mark.extended
def test_the_example_installs_and_passes_its_own_tests(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, EXAMPLE], check=True)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--import-mode=importlib", EXAMPLE]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, cwd=tmp_path, check=True)


@pytest.mark.parametrize("floor", [0.0, 2.0])
def test_rows_that_stand_alone_have_totals_in_any_domain(floor, declared):
    above = Role(Kind.PREDICTION, "Rates.", Domain(f"{floor} or more", lambda x: x < floor))

    @loss("test.alone", formula="x", shapes="x: B T, y: B T", example={"x": [[2.0, 3.0]], "y": [[0.0, 1.0]]})
    def alone(x: Annotated[Tensor, above], y: Target):
        return Terms((x - y).flatten(), "mean")

    assert lossd.compute("test.alone", {"x": [[4, 5]], "y": [[1, 1]]}).totals == {"sum": 7, "weight": 2}


@pytest.mark.parametrize(
    ("scale", "coupled"),
    [
        (lambda y, ids, weight, mask: y.abs().mean(), True),
        (lambda y, ids, weight, mask: ids.double().mean() + 1, True),
        (lambda y, ids, weight, mask: 1 if weight is None else weight.mean(), True),
        (lambda y, ids, weight, mask: 1 if mask is None else mask.double().mean(), True),
        (lambda y, ids, weight, mask: y.abs() + 1 + sum(each for each in (weight, mask) if each is not None), False),
    ],
    ids=["targets", "shares of the labels", "optional weights", "an optional mask", "the row's own"],
)
def test_rows_may_interact_through_any_input(scale, coupled, declared):
    example = {"x": [0.5, 3.0], "y": [2.0, 2.0], "ids": [0, 1]}

    @loss("scaled", formula="x", shapes="x: N, y: N, ids: N, weight: N, mask: N", example=example)
    def scaled(x: Prediction, y: Target, ids: Groups, weight: SampleWeight = None, mask: Mask = None) -> Terms:
        return Terms((x - y).square() / scale(y, ids, weight, mask), "mean")

    assert bool(catalogue.find("scaled").coupling({})) == coupled
