"""Write the signatures that editors and type checkers see in `functional`: python -m scripts.stubs"""

import ast
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from lossd.engine import catalogue
from lossd_client.functional import declaration_of

ROOT = Path(__file__).parents[1]
CLIENT = ROOT / "client/lossd_client/_stubs.py"
MODULE = ROOT / "service/lossd/functional.pyi"

NOTICE = '"""The built-in losses\' signatures. Written by scripts/stubs.py from their declarations; do not edit."""\n'
PREAMBLE = """
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias

TensorLike: TypeAlias = Any  # a number, nested lists, a torch tensor or anything array-like
DTypeLike: TypeAlias = Any  # a float type's name, or numpy's or torch's own
Number: TypeAlias = SupportsFloat
Integer: TypeAlias = SupportsIndex
"""


def sources() -> dict[Path, str]:
    by_prefix = defaultdict(list)
    for loss in catalogue.losses().values():
        if loss.function.__module__.startswith("lossd."):  # not a plug-in's
            by_prefix[loss.name.rpartition(".")[0]].append(catalogue.describe(loss))
    plain = by_prefix.pop("")
    classes = [f"class _{prefix.title()}:\n" + "".join(map(method, group)) for prefix, group in by_prefix.items()]
    prefixes = "".join(f"    {prefix} = _{prefix.title()}()\n" for prefix in by_prefix)
    classes.append(f"class Losses:\n{prefixes}" + "".join(map(method, plain)))
    names = [*by_prefix, *(each["name"] for each in plain)]
    module = "from lossd_client._stubs import Losses\n\n_losses: Losses\n\n"
    module += "".join(f"{name} = _losses.{name}\n" for name in names)
    return {CLIENT: NOTICE + PREAMBLE + "\n".join(classes), MODULE: f"{NOTICE}\n{module}"}


def method(description: dict[str, object]) -> str:
    declaration = declaration_of(description)
    arguments = ["self"]
    for each in declaration.signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        default = "" if each.default is each.empty else f" = {ast.unparse(ast.Constant(each.default))}"
        arguments.append(f"{each.name}: {each.annotation}{default}")
    summary = textwrap.fill(declaration.summary.replace("\\", "\\\\"), 106, subsequent_indent=" " * 8)
    name = str(description["name"]).rpartition(".")[2]
    return f'    def {name}({", ".join(arguments)}) -> Any:\n        """{summary}"""\n'


if __name__ == "__main__":
    for path, source in sources().items():
        path.write_text(source, encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", CLIENT, MODULE], check=True)
