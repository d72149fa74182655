"""The examples of the manual's page on verifying."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "verifying.md").read_text()


def test_the_python_examples_pass(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert capsys.readouterr().out.count("\npass: ") == 2


def test_the_case_passes(cli, tmp_path):
    [(case, name)] = re.findall(r"echo '(.*?)' \| lossd verify (\w+) -", PAGE, re.DOTALL)
    (tmp_path / "case.json").write_text(case)
    ran = cli("verify", name, tmp_path / "case.json")
    assert ran.status == 0 and "rounded print" in ran.err
