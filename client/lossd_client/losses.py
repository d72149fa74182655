"""Computing a loss, reading the catalogue, and waiting for the server."""

import sys
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from lossd_client._arguments import request_of
from lossd_client._calls import ApiCall, Timeout, awaitable, blocking, whole_reply
from lossd_client.errors import LossdWarning, warn
from lossd_client.results import Result
from lossd_client.wire import safetensors
from lossd_client.wire.json_form import Document


def compute(
    name: str,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    hessian: Sequence[str] | bool = False,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
    timeout: Timeout = ...,
) -> ApiCall[Result]:
    """Compute a loss, its gradients by the inputs named in `grad`, and its second derivatives by those in `hessian`.

    Inputs are numbers, lists or anything array-like, and results are numpy's; `functional` is for autograd.
    `row_totals` adds the outputs `row_sum` and `row_weight`.
    """
    request = request_of(
        inputs=inputs,
        params=params,
        grad=grad,
        grad_outputs=grad_outputs,
        hessian=hessian,
        dtype=dtype,
        device=device,
        row_totals=row_totals,
    )
    if "grad" not in request and "hessian" not in request:
        _warn_of_detaching(inputs or {})
    return ApiCall("POST /v1/losses/{name}", Result._of, timeout, name, request, accept=safetensors.MEDIA_TYPE)


def _warn_of_detaching(inputs: Mapping[str, Any]) -> None:
    """A numpy loss plus a torch term runs, and trains that term alone."""
    for name, value in inputs.items():
        if getattr(value, "requires_grad", None) is True and sys.modules["torch"].is_grad_enabled():
            message = f"{name} requires grad, but autograd cannot go through compute; use functional, or detach it"
            return warn(LossdWarning(message, "detached"))
    return None


def losses(*, timeout: Timeout = ...) -> ApiCall[list[Document]]:
    """The name and summary of every loss."""
    return ApiCall("GET /v1/losses", itemgetter("losses"), timeout)


def describe(name: str, *, timeout: Timeout = ...) -> ApiCall[Document]:
    """A loss's formula, inputs, parameters and example."""
    return ApiCall("GET /v1/losses/{name}", whole_reply, timeout, name)


def wait_until_ready(timeout: float | None = 60) -> ApiCall[None]:
    """Return once the server takes requests, or raise an `UnavailableError` after `timeout` seconds."""
    return ApiCall("GET /readyz", lambda _: None, timeout, waits_for_server=True)


class LossMethods:
    compute = blocking(compute)
    losses = blocking(losses)
    describe = blocking(describe)
    wait_until_ready = blocking(wait_until_ready)


class AsyncLossMethods:
    compute = awaitable(compute)
    losses = awaitable(losses)
    describe = awaitable(describe)
    wait_until_ready = awaitable(wait_until_ready)
