"""The hard cases, and those recorded from frameworks and libraries."""

import json
from pathlib import Path

import pytest

from tests.losses.calls import assert_close, compute

FILES = ["hard", "libraries", "training", "torch", "paddle", "megengine", "keras", "optax", "pml"]


def cases():
    for file in FILES:
        for case in map(json.loads, (Path(__file__).parents[1] / f"cases/{file}.jsonl").read_text().splitlines()):
            yield pytest.param(case["loss"], case, id=case["id"])
            if case.get("plain"):
                yield pytest.param(case["loss"].partition(".")[2], case, id=f"{case['id']}/plain")


@pytest.mark.parametrize(("name", "case"), list(cases()))
def test_gives_the_expected_numbers(name, case):
    reply = compute(name, **case["request"])
    for section, expected in case["expect"].items():
        for key, want in expected.items():
            got = reply[section][key]
            assert list(got.shape) == want["shape"], key
            assert_close(got.ravel(), list(map(float, want["data"])), case["rtol"], case["atol"], f"{section}.{key}")
