"""Verdicts in the caller's own process, where the reference may be a loss's name or a torch function."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from lossd.engine.catalogue import find
from lossd.limits import default_limits
from lossd.spec.declaration import Loss
from lossd.verify import diagnosis
from lossd.verify.user_function import FunctionLoss, as_loss
from lossd_client.errors import InvalidError
from lossd_client.verify import Verdict
from lossd_client.wire.json_form import Document

LossOrFunction: TypeAlias = str | Callable[..., Any]


def loss_of(reference: LossOrFunction, inputs: Mapping[str, Any] | None, params: Mapping[str, Any] | None) -> Loss:
    if inputs is not None and not (isinstance(inputs, Mapping) and inputs):
        raise InvalidError("inputs must be a dict of tensors by name, in the order of the arguments", "inputs", "input")
    if params is not None and not isinstance(params, Mapping):
        raise InvalidError("params must be a dict of values by name", "params", "param")
    if isinstance(reference, str):
        return find(reference)
    if not callable(reference):
        raise InvalidError("the reference must be the name of a loss or a torch function", "name", "param")
    if not inputs:
        raise InvalidError("a function as the reference needs inputs, which show how to call it", "inputs", "input")
    return as_loss(reference, inputs, params or {})


def judge(loss: Loss, request: Document, candidate: Mapping[str, Any]) -> Verdict:
    if isinstance(loss, FunctionLoss):
        request = request | {"params": loss.options(request.get("params") or {})}
        if isinstance(candidate, Mapping) and (candidate.get("grads") or candidate.get("hessians")):
            loss.require_gradients()
    return Verdict._of(diagnosis.prepare(loss, request | {"candidate": candidate}, default_limits(), "cpu").run())
