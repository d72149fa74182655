"""The examples in the README and the manual run as they are printed.

Each `sh` and `python` block runs, unless the line above it is `<!-- not run -->`. A `text` or `json` block right after
one is its output, in which white space is free and `...` stands for anything.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
EXAMPLE = re.compile(
    r"^(?<!<!-- not run -->\n)```(sh|python)\n(.*?)^```\n(?:\n*```(?:text|json)\n(.*?)^```$)?", re.MULTILINE | re.DOTALL
)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/client.md",
        "docs/cli.md",
        "docs/plugins.md",
        *(pytest.param(f"docs/{name}.md", marks=pytest.mark.extended) for name in ("networks", "onnx", "explaining")),
    ],
)
def test_the_examples_print_what_the_page_says(page, server, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY / "examples")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("LOSSD_URL", server.url)
    monkeypatch.setenv("LOSSD_STORE", str(tmp_path / "store"))
    text = re.sub(r"(127\.0\.0\.1|localhost):8000", f"127.0.0.1:{server.port}", (REPOSITORY / page).read_text())
    examples, namespace = EXAMPLE.findall(text), {}
    assert examples
    for language, code, want in examples:
        if language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True, timeout=300)
        else:
            exec(code, namespace)
        got = capfd.readouterr().out
        if want:
            squeezed = ("".join(each.split()) for each in (want, got))
            assert doctest.OutputChecker().check_output(*squeezed, doctest.ELLIPSIS), f"{code}\nprinted\n{got}"
