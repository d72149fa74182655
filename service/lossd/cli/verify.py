"""`lossd verify`, `lossd compare`, `lossd vectors` and `lossd check`."""

import sys
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from lossd import local
from lossd.cli import common
from lossd.cli.common import AsJson, Force, Url
from lossd.verify.program import Program
from lossd.verify.suite import BreakdownError, SuiteResult
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.output_files import output_file
from lossd_client.verify import Verdict
from lossd_client.wire import binary_form, json_form
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values

commands = typer.Typer()

Name = Annotated[str, typer.Argument(help="The loss.")]
Case = Annotated[
    typer.FileBinaryRead, typer.Argument(help="A request, as JSON or .safetensors; - reads JSON from stdin.")
]
VectorType = Annotated[str, typer.Option("--dtype", help="float64, float32, float16 or bfloat16.")]
Seed = Annotated[int, typer.Option(help="Another seed gives other numbers in the same cases.")]
Strict = Annotated[bool, typer.Option("--strict", help="Add kinks, empty means, and inputs on which torch is wrong.")]

_FIELDS = (
    "inputs",
    "params",
    "candidate",
    "grad",
    "grad_outputs",
    "hessian",
    "dtype",
    "device",
    "decimals",
    "input_decimals",
)
_VALUES_SHOWN = 4
_LONGEST_VECTOR = 16 << 20  # bytes


@commands.command()
def verify(name: Name, case: Case, url: Url = None, as_json: AsJson = False) -> None:
    """Judge another implementation's numbers, and name the cause if they are wrong.

    The case holds `inputs`, `params` and your `candidate`, with its `outputs` and `grads`.

    \b
    Example:
      lossd verify cross_entropy case.json
    """
    request = _read(case, required=("inputs", "candidate"))
    with common.connect(url) as client:
        verdict = client.verify(name, **request)
    if as_json:
        common.print_json(asdict(verdict))
    else:
        print(verdict)
    raise typer.Exit(0 if verdict else 1)


@commands.command()
def compare(name: Name, case: Case, url: Url = None, as_json: AsJson = False) -> None:
    """Compute the same loss in every framework that has it, and say why they differ.

    \b
    Example:
      lossd compare cross_entropy case.json
    """
    request = _read(case, required=("inputs",))
    # So that a case written for `verify` serves here too.
    request = {field: value for field, value in request.items() if field not in ("candidate", "grad_outputs")}
    with common.connect(url) as client:
        reply = client.compare(name, **request)
    if as_json:
        return common.print_json(reply)
    for result in reply["results"]:
        _print_result(result)
    for skipped in reply["skipped"]:
        print(f"skipped {skipped['name']}: {skipped['reason']}")
    return None


@commands.command()
def vectors(
    name: Name,
    dtype: VectorType = "float32",
    seed: Seed = 0,
    strict: Strict = False,
    out: Annotated[Path | None, typer.Option(help="A file to write, instead of standard output.")] = None,
    force: Force = False,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Write test vectors as JSON Lines: requests, the right numbers, and the error that each is allowed.

    \b
    Example:
      lossd vectors cross_entropy --dtype float32 --out vectors.jsonl
    """
    common.check_force(force, out)
    with common.connect(url) as client:
        lines = [
            json_form.encode(vector) + b"\n" for vector in client.vectors(name, dtype=dtype, seed=seed, strict=strict)
        ]
    if out:
        with output_file(out, is_ours=_is_vectors, force=force) as draft:
            draft.write_bytes(b"".join(lines))
        common.print_written(out, {"vectors": len(lines)}, f"wrote {len(lines)} vectors to {out}", as_json)
    else:
        sys.stdout.writelines(line.decode() for line in lines)


@commands.command()
def check(
    name: Name,
    command: Annotated[list[str], typer.Argument(metavar="-- PROGRAM [ARGUMENT]...", help="Your implementation.")],
    dtype: VectorType = "float32",
    seed: Seed = 0,
    strict: Strict = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for each answer.")] = 20,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run the test vectors through a program in any language, and report its faults by cause.

    The program reads one compute request a line, and prints one line for each: {"outputs": ..., "grads": ...}, or
    {"skip": true} if it does not support that request.

    \b
    Example:
      lossd check cross_entropy --dtype float32 -- node examples/kernel.js
    """
    result = SuiteResult()
    # The vectors are unusual on purpose, so warnings about them say nothing of the program.
    with local.connect(url, on_warning=lambda _: None) as client:

        def judge(request: Document, candidate: Document) -> Verdict:
            return client.verify(name, **request, candidate=candidate)

        chosen = client.vectors(name, dtype=dtype, seed=seed, strict=strict)
        with Program(command, timeout) as program:
            result.run(chosen, program.answer, judge)
            try:
                if not result.breakdown:
                    program.finish()
            except BreakdownError as error:
                result.breakdown = f"it {error}"
    common.print_json(result.document()) if as_json else print(result)
    raise typer.Exit(0 if result.ok else 1)


def _is_vectors(path: Path) -> bool:
    with path.open("rb") as file:
        return {"id", "request", "expect", "allowed"} <= json_form.decode(file.readline(_LONGEST_VECTOR)).keys()


def _read(case: typer.FileBinaryRead, required: Collection[str]) -> Document:
    source, content = str(getattr(case, "name", "the case")), case.read()
    document = (
        binary_form.decode(content) if source.lower().endswith(".safetensors") else json_form.decode(content, source)
    )
    # A line of test vectors holds its request under this key.
    request = document["request"] if isinstance(document.get("request"), dict) else document
    for field in request:
        if field not in _FIELDS:
            raise InvalidError(f"{source} has the unknown field {clip(field)}; {suggest(field, _FIELDS)}")
    for field in required:
        if field not in request:
            raise InvalidError(f"{source} has no {field}")
    if not isinstance(request.get("params") or {}, dict):
        raise InvalidError(f"the params in {source} must be an object")
    return request


def _print_result(result: Document) -> None:
    array = values(read_tensor(next(iter(result["outputs"].values())), "outputs"))
    shown = ", ".join(f"{value:.7g}" for value in array.ravel()[:_VALUES_SHOWN].astype(np.float64))
    if array.ndim:
        shown = f"[{shown}{', ...' * (array.size > _VALUES_SHOWN)}] of shape {list(array.shape)}"
    print(f"{result['name']}: {shown}{'' if result['agrees'] else '  DIFFERS'}")
    print(f"  {result['call']['text']}")
    for reason in result["reasons"]:
        print(f"  because: {reason}")
