"""Checking another implementation's numbers, comparing frameworks, and fetching test vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from operator import itemgetter
from typing import Any, Literal, Self

from lossd_client._arguments import option, request_of
from lossd_client._calls import ApiCall, Timeout, awaitable, blocking, whole_reply
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document

_NUMBERS = ("got", "want", "allowed")


@dataclass(frozen=True)
class Verdict:
    """True only for a pass. As text, it is the diagnosis."""

    verdict: Literal["pass", "suspect", "fail"]
    checks: dict[str, Document]  # by dotted path; each has `ok`, and the worst `index`, `got`, `want` and `allowed`
    causes: list[dict[str, str]]  # best first; each has a `slug`, an `explanation`, a `fix` and a `detail`
    undetectable: list[str]
    device: str
    warnings: list[dict[str, str]]
    tiebreak: Document | None = None  # where different causes fit: a small `request`, and their `results` on it

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        wrong = [path for path, check in self.checks.items() if not check["ok"]]
        return f"Verdict({self.verdict!r}, wrong={wrong}, causes={[cause['slug'] for cause in self.causes]})"

    def __str__(self) -> str:
        lines = [self.verdict, *(f"  {path}: {_finding(check)}" for path, check in self.checks.items())]
        for cause in self.causes:
            detail = f" ({cause['detail']})" if cause["detail"] else ""
            lines += [f"cause: {cause['slug']}{detail}", f"  {cause['explanation']}", f"  Fix: {cause['fix']}"]
        if self.tiebreak:
            lines.append("different causes fit; tiebreak has a small call that tells them apart")
        if self.undetectable:
            lines.append(f"this input could not have shown: {', '.join(self.undetectable)}")
        return "\n".join(lines)

    @classmethod
    def _of(cls, reply: Document) -> Self:
        checks = {
            path: check | {name: float(check[name]) for name in _NUMBERS if name in check}
            for path, check in reply["checks"].items()
        }
        whole: Document = reply | {"checks": checks}
        return cls(**{field.name: whole[field.name] for field in fields(cls) if field.name in whole})


def _finding(check: Document) -> str:
    if check["shape"] != check["want_shape"]:
        return f"has shape {check['shape']}, but should have {check['want_shape']}"
    state = "ok" if check["ok"] else f"{check['wrong']} of {check['count']} wrong" if check["shape"] else "wrong"
    if "index" not in check:
        return state
    digits = {"float64": 17, "float32": 9}.get(check["dtype"], 5)
    where = f"worst at {check['index']} " if check["index"] else ""
    got, want, allowed = (check[name] for name in _NUMBERS)
    text = f"{state}; {where}got {got:.{digits}g}, want {want:.{digits}g}, allowed {allowed:.2g}"
    if "sum" not in check:
        return text
    got, want, allowed = (float(check["sum"][name]) for name in _NUMBERS)
    return f"{text}; its sum along axis {check['sum']['axis']} is {got:.5g}, want {want:.5g}, allowed {allowed:.2g}"


def verify(
    name: str,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    candidate: Mapping[str, Mapping[str, Any]],
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    hessian: Sequence[str] | bool = False,
    dtype: Any = None,
    device: str | None = None,
    decimals: int | None = None,
    input_decimals: int | None = None,
    timeout: Timeout = ...,
) -> ApiCall[Verdict]:
    """Judge the `outputs`, `grads` and `hessians` in `candidate`, whose dtype is the precision that they claim.

    `decimals` says that the candidate was printed with that many, and `input_decimals` that the inputs were.
    """
    request = request_of(
        inputs=inputs,
        params=params,
        candidate=candidate,
        grad=grad,
        grad_outputs=grad_outputs,
        hessian=hessian,
        dtype=dtype,
        device=device,
        decimals=decimals,
        input_decimals=input_decimals,
    )
    return ApiCall("POST /v1/losses/{name}/verify", Verdict._of, timeout, name, request)


def compare(
    name: str,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    candidate: Mapping[str, Mapping[str, Any]] | None = None,
    grad: Sequence[str] | bool = False,
    dtype: Any = None,
    device: str | None = None,
    decimals: int | None = None,
    input_decimals: int | None = None,
    timeout: Timeout = ...,
) -> ApiCall[Document]:
    """The same loss in every framework that has it: the translated call, its value and why that differs.

    With a `candidate`, as `verify` takes it, each result says whether it `matches`.
    """
    request = request_of(
        inputs=inputs,
        params=params,
        candidate=candidate,
        grad=grad,
        dtype=dtype,
        device=device,
        decimals=decimals,
        input_decimals=input_decimals,
    )
    return ApiCall("POST /v1/losses/{name}/compare", whole_reply, timeout, name, request)


def vectors(
    name: str,
    *,
    dtype: Any = "float32",
    seed: int = 0,
    strict: bool = False,
    grad: Sequence[str] | None = None,
    timeout: Timeout = ...,
) -> ApiCall[list[Document]]:
    """Test vectors, as JSON values. Each has a `request`, the numbers to `expect`, and the error `allowed`.

    `strict` adds kinks, a mean over nothing, and inputs on which common kernels lose their accuracy. `grad`
    names the inputs whose gradients are asked for, if not the predictions that training changes.
    """
    query = option({"dtype": dtype, "seed": seed, "strict": strict}) | ({"grad": list(grad)} if grad else {})
    return ApiCall(
        "GET /v1/losses/{name}/vectors", itemgetter("vectors"), timeout, name, query=query, decode=_decode_lines
    )


def _decode_lines(content: memoryview, _media_type: str) -> Document:
    return {"vectors": [json_form.decode(line, "the reply") for line in bytes(content).splitlines()]}


class VerifyMethods:
    verify = blocking(verify)
    compare = blocking(compare)
    vectors = blocking(vectors)


class AsyncVerifyMethods:
    verify = awaitable(verify)
    compare = awaitable(compare)
    vectors = awaitable(vectors)
