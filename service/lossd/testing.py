"""Checking a loss written in Python, in one line of a test."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch

from lossd.devices import to_torch
from lossd.engine.catalogue import find
from lossd.limits import default_limits
from lossd.spec.declaration import Loss
from lossd.verify import diagnosis, vectors
from lossd.verify.suite import BreakdownError, SuiteResult
from lossd_client.errors import InvalidError, clip
from lossd_client.verify import Verdict
from lossd_client.wire.dtypes import name_of
from lossd_client.wire.json_form import Document

__all__ = ["assert_loss"]


def assert_loss(
    function: Callable[..., Any],
    name: str,
    *,
    arrays: Literal["torch", "numpy"] = "torch",
    dtype: Any = "float32",
    device: str = "cpu",
    grad: bool = True,
    strict: bool = False,
    seed: int = 0,
) -> None:
    """Run the test vectors of the loss `name` through `function`, and fail with a diagnosis if any answer is wrong.

    `function` gets the required inputs in order, and optional inputs and parameters by keyword. A vector is skipped
    if it needs a keyword that `function` lacks, or if `function` raises NotImplementedError.

    With torch, the tensors are on `device` and gradients come from autograd. With numpy, `function` returns the loss,
    or the loss and the gradients of its sum: an array for the first prediction, or a dict by input name.
    """
    __tracebackhide__ = True
    if arrays not in ("torch", "numpy"):
        raise InvalidError(f"arrays is {clip(arrays)!r}, but must be 'torch' or 'numpy'", "arrays", "param")
    loss, limits = find(name), default_limits()
    chosen = vectors.prepare(name, name_of(dtype) or dtype, seed, limits, strict=strict).run()["vectors"]
    caller = _Caller(function, loss)

    def judge(request: Document, candidate: Document) -> Verdict:
        return Verdict._of(diagnosis.prepare(name, request | {"candidate": candidate}, limits, "cpu").run())

    result = SuiteResult()
    implementation = partial(_with_torch, caller, device) if arrays == "torch" else partial(_with_numpy, caller)
    result.run((vector for vector in chosen if grad or not vector["request"]["grad"]), implementation, judge)
    if not result.ok:
        raise AssertionError(
            f"{getattr(function, '__name__', 'the function')} is not {name}\n{result}"
        ) from caller.error


class _Caller:
    def __init__(self, function: Callable[..., Any], loss: Loss) -> None:
        self.function, self.loss = function, loss
        self.error: Exception | None = None
        # A module's own signature takes any keyword, whatever its forward does.
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        try:
            self.takes = dict(inspect.signature(signed).parameters)
        except ValueError:  # written in C
            self.takes = {"": inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)}

    def __call__(self, inputs: dict[str, Any], keywords: dict[str, Any], hint: str = "") -> Any:
        """The function's result, or NotImplemented."""
        required = [inputs[name] for name, declared in self.loss.inputs.items() if declared.required]
        keywords = keywords | {name: value for name, value in inputs.items() if not self.loss.inputs[name].required}
        if not (keywords.keys() <= self.takes.keys() or any(p.kind is p.VAR_KEYWORD for p in self.takes.values())):
            return NotImplemented
        # Where the function has a default of its own, that is under test too.
        defaults = {name: None for name, declared in self.loss.inputs.items() if not declared.required}
        defaults |= {name: param.default for name, param in self.loss.params.items()}
        unset = list(self.takes.values())[len(required) :]
        keywords = {p.name: defaults[p.name] for p in unset if p.default is p.empty and p.name in defaults} | keywords
        try:
            return self.function(*required, **keywords)
        except NotImplementedError:
            return NotImplemented
        except Exception as error:
            self.error = error
            raise BreakdownError(f"raised {type(error).__name__}: {clip(error, 200)}{hint}") from None


def _with_torch(call: _Caller, device: str, vector: Document) -> Document | None:
    request = vector["request"]
    inputs = {name: to_torch(array.copy()).to(device) for name, array in request["inputs"].items()}
    leaves = {name: inputs[name].requires_grad_() for name in request["grad"]}
    with torch.enable_grad():
        # Copies, since fused kernels often write the gradient over their input.
        result = call({name: tensor.clone() for name, tensor in inputs.items()}, request["params"], _NUMPY_HINT)
    if result is NotImplemented:
        return None
    outputs = dict(zip(call.loss.outputs, result if isinstance(result, tuple) else (result,), strict=False))
    main = outputs.get(call.loss.outputs[0])
    if not isinstance(main, torch.Tensor):
        raise BreakdownError(f"returned a {type(main).__name__}, not a torch tensor{_NUMPY_HINT}")
    if not leaves:
        return {"outputs": outputs}
    if not main.requires_grad:
        raise BreakdownError("returned a loss that autograd cannot differentiate; grad=False checks values alone")
    upstream = torch.ones_like(main)
    for array in request.get("grad_outputs", {}).values():
        if array.size == main.numel():  # otherwise the output's shape is wrong, and will be reported
            upstream = to_torch(array).to(main).reshape(main.shape)
    grads = torch.autograd.grad(main, list(leaves.values()), upstream, materialize_grads=True)
    return {"outputs": outputs, "grads": dict(zip(leaves, grads, strict=True))}


_NUMPY_HINT = '; for a numpy function, pass arrays="numpy"'


def _with_numpy(call: _Caller, vector: Document) -> Document | None:
    request = vector["request"]
    upstream = {"grad_outputs": request["grad_outputs"][call.loss.outputs[0]]} if "grad_outputs" in request else {}
    result = call({name: array.copy() for name, array in request["inputs"].items()}, request["params"] | upstream)
    if result is NotImplemented:
        return None
    parts, count = result if isinstance(result, tuple) else (result,), len(call.loss.outputs)
    outputs = dict(zip(call.loss.outputs, parts, strict=False))
    if not request["grad"]:
        return {"outputs": outputs}
    if len(parts) <= count:
        return None
    grads = parts[count] if isinstance(parts[count], dict) else {request["grad"][0]: parts[count]}
    return {"outputs": outputs, "grads": grads}
