"""Clients that others wrote or generate. `make test-all` installs them apart, since they pin libraries of ours."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.programs import program

pytestmark = pytest.mark.extended

SOURCES = Path(__file__).with_name("other_clients")
INSTALLED = Path(__file__).parents[2] / ".venv/clients"
# Each script sends the README's request in two ways, and prints the loss and the gradient of each.
ANSWERS = [[100, [-0.5, 0.5, 0.5, -0.5]]] * 2


@pytest.fixture
def run(tmp_path):
    def output_of(name, *arguments):
        command = [program(name if name == "node" else INSTALLED / name), *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600)
        assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-3000:]
        return ran.stdout + ran.stderr

    return output_of


@pytest.fixture
def document(http, tmp_path):
    (tmp_path / "openapi.json").write_bytes(http.get("/openapi.json").content)
    return "openapi.json"


def test_kserves_client(server, run):
    assert json.loads(run("bin/python", SOURCES / "with_kserve.py", server.url)) == ANSWERS


def test_a_generated_python_client(server, run, document, tmp_path):
    (tmp_path / "config.json").write_text('{"post_hooks": []}')  # which only format the code
    options = ["--meta=none", "--output-path=generated_client", "--config=config.json"]
    report = run("bin/openapi-python-client", "generate", f"--path={document}", *options)
    assert not re.findall(r"^WARNING.*\n\n(?!.*Unsupported content.type).*", report, re.MULTILINE)
    assert json.loads(run("bin/python", SOURCES / "generated.py", server.url)) == ANSWERS


def test_a_generated_typescript_client(server, run, document, tmp_path):
    (tmp_path / "node_modules").symlink_to(INSTALLED / "node_modules")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    shutil.copy(SOURCES / "generated.ts", tmp_path)
    run("node_modules/.bin/openapi-typescript", document, "--output", "schema.ts")
    run("node_modules/.bin/tsc", "--strict", "--skipLibCheck", "--module", "nodenext", "generated.ts")
    script = f"import {{ losses }} from './generated.js'; console.log(JSON.stringify(await losses('{server.url}')))"
    assert json.loads(run("node", "--input-type=module", "--eval", script)) == ANSWERS
