"""Random calls, against what the frameworks themselves answered."""

import fnmatch
import json
import lzma
from collections import defaultdict
from itertools import chain
from pathlib import Path

import pytest

from lossd import LossdError
from tests.frameworks.departures import ANSWERED, REFUSED, listed
from tests.frameworks.draws import DRAWS, draw
from tests.frameworks.judging import disagreement
from tests.frameworks.record import record
from tests.losses.calls import NAMES, PLAIN, compute

LIVE_SEEDS = range(100, 400)
RECORDED = defaultdict(list)
for file in sorted((Path(__file__).parent / "recorded").glob("*.jsonl.xz")):
    for answer in map(json.loads, lzma.decompress(file.read_bytes()).splitlines()):
        RECORDED[answer["name"]].append(answer)


def refusal(name, inputs, params):
    try:
        compute(name, inputs, params, grad=True)
    except LossdError as error:
        return error
    return None


def hold_to(answers):
    """lossd refuses what the framework refused and gives its numbers otherwise, but for the listed departures."""
    compared = 0
    for answer in answers:
        name, seed = answer["name"], answer["seed"]
        inputs, params = draw(name, seed)
        if "refused" in answer:
            assert refusal(name, inputs, params) or listed(ANSWERED, name, inputs | params), f"seed {seed} is answered"
        elif not (listed(REFUSED, name, inputs | params) and refusal(name, inputs, params)):
            assert not (found := disagreement(answer)), f"seed {seed}: {found}"
            compared += 1
    assert compared >= len(answers) / 3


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
    hold_to(RECORDED[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name in sorted(DRAWS) if name.startswith("torch.")])
def test_gives_the_installed_torch_s_answers(name):
    hold_to([record(name, seed) for seed in LIVE_SEEDS])
