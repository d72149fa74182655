"""The examples that use second derivatives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.extended


def run(example, server):
    path = Path(__file__).parents[2] / "examples" / example
    return subprocess.check_output([sys.executable, path], env=os.environ | {"LOSSD_URL": server.url}, text=True)


def test_a_custom_objectives_wrong_hessian_is_caught(server):
    lines = run("check_boosting_objective.py", server).splitlines()
    assert lines == ["log_cosh pass", "log_cosh_with_a_slip fail hessians.input"]


def test_lightgbm_trains_the_same_model_with_lossd_as_its_objective(server):
    assert float(run("boost_with_lossd.py", server).split()[-1]) < 1e-6
