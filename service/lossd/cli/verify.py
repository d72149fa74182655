"""`lossd verify`, `lossd compare`, `lossd vectors` and `lossd check`."""

import os
import runpy
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lossd import local
from lossd.cli import common
from lossd.cli.common import AsJson, Force, Url
from lossd.verify.program import ChildProgram
from lossd.verify.suite import BreakdownError, Judge, SuiteResult
from lossd_client.client import Methods
from lossd_client.errors import InvalidError, clip, suggest
from lossd_client.output_files import output_file
from lossd_client.verify import Verdict
from lossd_client.wire import binary_form, json_form
from lossd_client.wire.dtypes import NAMES
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values

commands = typer.Typer()

Name = Annotated[str, typer.Argument(help="The loss.")]
NameOrFunction = Annotated[str, typer.Argument(help="The loss, or your own torch function as FILE.py:FUNCTION.")]
Case = Annotated[
    typer.FileBinaryRead, typer.Argument(help="A request, as JSON or .safetensors; - reads JSON from stdin.")
]
VectorType = Annotated[str | None, typer.Option("--dtype", help="float64, float32 (the default), float16 or bfloat16.")]
Seed = Annotated[int, typer.Option(help="Another seed gives other numbers in the same cases.")]
Grad = Annotated[list[str] | None, typer.Option(help="An input whose gradient is checked, in place of the usual ones.")]
Inputs = Annotated[
    typer.FileBinaryRead | None, typer.Option(help="A request of your own to run too. A function needs one.")
]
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
def verify(name: NameOrFunction, case: Case, url: Url = None, as_json: AsJson = False) -> None:
    """Judge another implementation's numbers, and name the cause if they are wrong.

    The case holds `inputs`, `params` and your `candidate`, with its `outputs` and `grads`.

    \b
    Example:
      lossd verify cross_entropy case.json
    """
    request = _read(case, required=("inputs", "candidate"))
    if function := _function(name, url):
        from lossd.verify.in_process import judge, loss_of

        verdict = judge(loss_of(function, request["inputs"], request.get("params")), request, request["candidate"])
        common.print_warnings(verdict.warnings)
    else:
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
    fields = [field for field in _FIELDS if field not in ("grad_outputs", "hessian")]
    request = _read(case, required=("inputs",), fields=fields)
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
    name: NameOrFunction,
    dtype: VectorType = None,
    seed: Seed = 0,
    strict: Strict = False,
    grad: Grad = None,
    inputs: Inputs = None,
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

    def lines() -> list[bytes]:
        with common.connect(url) as client:
            chosen, _ = _suite(client, name, _function(name, url), inputs, dtype, seed, strict, grad)
        return [json_form.encode(vector) + b"\n" for vector in chosen]

    if not out:
        sys.stdout.writelines(line.decode() for line in lines())
        return
    sources = [name.rpartition(":")[0], str(getattr(inputs, "name", ""))]
    with output_file(out, is_ours=_is_vectors, inputs=filter(None, sources), force=force) as draft:
        draft.write_bytes(b"".join(written := lines()))
    common.print_written(out, {"vectors": len(written)}, f"wrote {len(written)} vectors to {out}", as_json)


@commands.command()
def check(
    name: NameOrFunction,
    command: Annotated[list[str], typer.Argument(metavar="-- PROGRAM [ARGUMENT]...", help="Your implementation.")],
    dtype: VectorType = None,
    seed: Seed = 0,
    strict: Strict = False,
    grad: Grad = None,
    inputs: Inputs = None,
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
      lossd check reference.py:my_loss --inputs case.json -- ./my-kernel
    """
    result = SuiteResult()
    # The vectors are unusual on purpose, so warnings about them say nothing of the program.
    with local.connect(url, on_warning=lambda _: None) as client:
        chosen, judge = _suite(client, name, _function(name, url), inputs, dtype, seed, strict, grad)
        with ChildProgram(command, timeout) as program:
            result.run(chosen, program.answer, judge)
            try:
                if not result.breakdown:
                    program.finish()
            except BreakdownError as error:
                result.breakdown = f"it {error}"
    common.print_json(result.document()) if as_json else print(result)
    raise typer.Exit(0 if result.ok else 1)


def _suite(
    client: Methods,
    name: str,
    function: Callable[..., Any] | None,
    case: typer.FileBinaryRead | None,
    dtype: str | None,
    seed: int,
    strict: bool,
    grad: list[str] | None,
) -> tuple[list[Document], Judge]:
    """The vectors of a loss or of the user's function, and what gives verdicts on them."""

    def ask(request: Document, candidate: Document) -> Verdict:
        return client.verify(name, **request, candidate=candidate)

    if function and not case:
        raise InvalidError("a function as the reference needs --inputs, which show how to call it")
    if function and strict:
        raise InvalidError("--strict has no effect with a function as the reference")
    given: list[Document] = []
    if case:
        from lossd.limits import default_limits
        from lossd.verify.in_process import judge, loss_of
        from lossd.verify.vectors import of_call

        request = _read(case, required=("inputs",), fields=("inputs", "params", "grad", "dtype"))
        inputs, params, dtype = request["inputs"], request.get("params") or {}, dtype or request.get("dtype")
        if not grad and request.get("grad", True) is not True:
            grad = request["grad"] or []
        loss = loss_of(function or name, inputs, params)
        given += of_call(loss, inputs, params, default_limits(), dtype=dtype, seed=seed, grad=grad)
        if function:  # the program is told every parameter, also those that the search leaves alone
            return [each | {"request": each["request"] | {"params": params}} for each in given], partial(judge, loss)
        dtype = dtype or NAMES[given[0]["request"]["inputs"][loss.prediction].dtype] if given else dtype
    return given + client.vectors(name, dtype=dtype or "float32", seed=seed, strict=strict, grad=grad), ask


def _function(name: str, url: str | None) -> Callable[..., Any] | None:
    """The function that FILE.py:FUNCTION names. It runs in this process, never on a server."""
    file, colon, attribute = name.rpartition(":")
    if not colon:
        return None
    if url not in (None, os.environ.get("LOSSD_URL")):
        raise InvalidError("--url has no effect with a function as the reference, which runs in this process")
    if not Path(file).is_file():
        raise InvalidError(f"there is no file {clip(file)}; name a function as FILE.py:FUNCTION")
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise InvalidError(f"{clip(file)} raised {type(error).__name__}: {clip(error, 200)}") from None
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in names.items() if callable(value)}
    if attribute not in functions:
        raise InvalidError(f"{clip(file)} has no function {clip(attribute)}; {suggest(attribute, functions)}")
    return functions[attribute]


def _is_vectors(path: Path) -> bool:
    with path.open("rb") as file:
        return {"id", "request", "expect", "allowed"} <= json_form.decode(file.readline(_LONGEST_VECTOR)).keys()


def _read(case: typer.FileBinaryRead, required: Collection[str], fields: Collection[str] = _FIELDS) -> Document:
    source, content = str(getattr(case, "name", "the case")), case.read()
    document = (
        binary_form.decode(content) if source.lower().endswith(".safetensors") else json_form.decode(content, source)
    )
    # A line of test vectors holds its request under this key.
    request = document["request"] if isinstance(document.get("request"), dict) else document
    for field in request:
        if field not in _FIELDS:
            raise InvalidError(f"{source} has the unknown field {clip(field)}; {suggest(field, _FIELDS)}")
        if field not in fields:
            raise InvalidError(f"{source} has {field}, which would have no effect on this command")
    for field in required:
        if field not in request:
            raise InvalidError(f"{source} has no {field}")
    for field in ("inputs", "params"):
        if not isinstance(request.get(field) or {}, dict):
            raise InvalidError(f"the {field} in {source} must be an object")
    return request


def _print_result(result: Document) -> None:
    array = values(read_tensor(next(iter(result["outputs"].values())), "outputs"))
    shown = ", ".join(f"{value:.7g}" for value in array.ravel()[:_VALUES_SHOWN].astype(np.float64))
    if array.ndim:
        shown = f"[{shown}{', ...' * (array.size > _VALUES_SHOWN)}] of shape {list(array.shape)}"
    marks = "  DIFFERS" * (not result["agrees"]) + "  (your result)" * bool(result.get("matches"))
    print(f"{result['name']}: {shown}{marks}")
    print(f"  {result['call']['text']}")
    for reason in result["reasons"]:
        print(f"  because: {reason}")
