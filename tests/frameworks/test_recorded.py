"""Random calls, against what the frameworks themselves answered."""

import fnmatch
import json
import lzma
import pickle
import subprocess
import sys
from collections import defaultdict
from itertools import chain
from pathlib import Path

import pytest

from tests.frameworks.departures import ANSWERED, REFUSED, listed
from tests.frameworks.draws import DRAWS, draw
from tests.frameworks.judging import assert_same_answers, refusal
from tests.frameworks.record import record
from tests.losses.calls import NAMES, PLAIN

LIVE_SEEDS = range(100, 400)
TORCH = [name for name in sorted(DRAWS) if name.startswith("torch.")]
RECORDED = defaultdict(list)
for file in sorted((Path(__file__).parent / "recorded").glob("*.jsonl.xz")):
    for answer in map(json.loads, lzma.decompress(file.read_bytes()).splitlines()):
        RECORDED[answer["name"]].append(answer)


def hold_to(name, answers):
    assert_same_answers(name, [(*draw(name, answer["seed"]), answer) for answer in answers])


def test_every_framework_function_that_installs_is_drawn():
    assert (
        DRAWS.keys() == RECORDED.keys() == {name for name in NAMES if name not in PLAIN} - {"singa.SoftmaxCrossEntropy"}
    )


@pytest.mark.parametrize("departure", REFUSED + ANSWERED, ids=lambda departure: departure.reason)
def test_each_listed_departure_is_still_one(departure):
    def departs(answer):
        inputs, params = draw(answer["name"], answer["seed"])
        return listed([departure], answer["name"], inputs | params) and (
            bool(refusal(answer["name"], inputs, params)) == (departure in REFUSED) != ("refused" in answer)
        )

    names = fnmatch.filter(DRAWS, departure.names)
    live = (record(name, seed) for seed in LIVE_SEEDS for name in names if name.startswith("torch."))
    assert any(map(departs, chain(*(RECORDED[name] for name in names), live)))


@pytest.mark.parametrize("name", sorted(DRAWS))
def test_gives_the_recorded_answers(name):
    hold_to(name, RECORDED[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", TORCH)
def test_gives_the_installed_torch_s_answers(name):
    hold_to(name, [record(name, seed) for seed in LIVE_SEEDS])


@pytest.fixture(scope="module")
def opinfo_calls(tmp_path_factory):
    file = tmp_path_factory.mktemp("opinfo") / "calls.pickle"
    subprocess.run([sys.executable, "-m", "tests.frameworks.opinfo", file], cwd=Path(__file__).parents[2], check=True)
    return pickle.loads(file.read_bytes())


@pytest.mark.extended
@pytest.mark.parametrize("name", TORCH)
def test_answers_the_samples_of_torch_s_own_tests_as_torch_does(name, opinfo_calls):
    assert_same_answers(name, opinfo_calls[name])
