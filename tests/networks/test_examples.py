"""The programs in examples/ that use networks or a real model. Each checks its own numbers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("program", "last_words"),
    [
        ("language_model_loss.py", "largest difference from torch"),
        ("train_through_server.py", "last loss: lossd"),
        ("digits_from_torch.py", "gradient of dense.bias"),
        ("digits_from_scratch.py", "pruned 8 older ones"),
    ],
)
def test_an_example_runs_against_a_server(server, program, last_words):
    environment = os.environ | {"LOSSD_URL": server.url}
    ran = subprocess.run([sys.executable, EXAMPLES / program], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    print(ran.stdout)
    assert last_words in ran.stdout.splitlines()[-1]
