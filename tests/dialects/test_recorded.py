"""Random calls, against what the frameworks themselves answered."""

import json
import lzma
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest

from lossd import LossdError
from tests.dialects.draws import DRAWS, draw
from tests.dialects.judging import disagreement
from tests.dialects.record import record
from tests.losses.calls import NAMES, compute

RECORDED = defaultdict(list)
for file in sorted((Path(__file__).parent / "recorded").glob("*.jsonl.xz")):
    for answer in map(json.loads, lzma.decompress(file.read_bytes()).splitlines()):
        RECORDED[answer["name"]].append(answer)


def hold_to(answers):
    """A few odd shapes are refused though the framework answers, but a number is never another than its own."""
    refusals, due = [], [answer for answer in answers if "refused" not in answer]
    for answer in answers:
        if "refused" in answer:
            with suppress(LossdError):
                compute(answer["name"], *draw(answer["name"], answer["seed"]), grad=True)
            continue
        try:
            assert not (found := disagreement(answer)), f"seed {answer['seed']}: {found}"
        except LossdError as error:
            refusals.append(str(error))
    assert len(refusals) < len(due) / 6, refusals


def test_every_framework_function_that_installs_is_drawn():
    assert DRAWS.keys() == {name for name in NAMES if "." in name} - {"singa.SoftmaxCrossEntropy"}
    assert len(DRAWS) == 88


@pytest.mark.parametrize("name", sorted(DRAWS))
def test_gives_the_recorded_answers(name):
    hold_to(RECORDED[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name in sorted(DRAWS) if name.startswith("torch.")])
def test_gives_the_installed_torch_s_answers(name):
    hold_to([record(name, seed) for seed in range(100, 400)])
