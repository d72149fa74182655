import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import SEEDS


@pytest.mark.extended
@pytest.mark.parametrize("target", [target.__name__ for target in SEEDS])
def test_a_short_seeded_fuzz_finds_nothing(tmp_path, target):
    command = [sys.executable, "-m", "tests.fuzz.run", target, "-runs=5000", "-seed=1", f"-artifact_prefix={tmp_path}/"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, errors="replace")
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
    assert "Done 5000 runs" in ran.stderr
