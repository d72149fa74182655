"""Checking a loss or a network written in Python, in one line of a test."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, TypeAlias, get_args

from lossd.engine.catalogue import find
from lossd.limits import default_limits
from lossd.local.ports import assert_network, verify_network
from lossd.spec.declaration import Loss
from lossd.verify import diagnosis, vectors
from lossd.verify.python_function import PythonFunction
from lossd.verify.suite import SuiteResult
from lossd.verify.user_function import FunctionLoss, as_loss
from lossd_client.errors import InvalidError, clip
from lossd_client.hooks import layer_values
from lossd_client.verify import Verdict
from lossd_client.wire.dtypes import name_of
from lossd_client.wire.json_form import Document

__all__ = ["assert_loss", "assert_network", "layer_values", "verify", "verify_network"]

Arrays: TypeAlias = Literal["torch", "numpy", "jax"]
LossOrFunction: TypeAlias = str | Callable[..., Any]


def assert_loss(
    function: Callable[..., Any],
    name: LossOrFunction,
    *,
    inputs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    arrays: Arrays = "torch",
    dtype: Any = None,
    device: str = "cpu",
    grad: bool | str | Sequence[str] = True,
    strict: bool = False,
    seed: int = 0,
) -> SuiteResult:
    """Run test vectors through `function`, and fail with a diagnosis if any answer is wrong.

    `name` is a loss's name, whose vectors are run, and the call of `inputs` and `params` too if they are given. Or it
    is your own torch function, which is run in float64 on `inputs` and on variations of them.

    `function` gets the required inputs in order, and optional inputs and parameters by keyword. A vector is skipped
    if it needs a keyword that `function` lacks, or if `function` raises NotImplementedError. A pass prints and returns
    how many were.

    `grad` is true, false or the names of the inputs to check. With torch and JAX, gradients come from autograd. With
    numpy, `function` returns the loss, or the loss and the gradients of its sum: an array for the first prediction, or
    a dict by input name. `dtype` is by default that of `inputs`, or float32.
    """
    __tracebackhide__ = True
    if arrays not in get_args(Arrays):
        raise InvalidError(f"arrays is {clip(arrays)!r}, but must be 'torch', 'numpy' or 'jax'", "arrays", "param")
    if params and not inputs:
        raise InvalidError("params belong to the call that inputs give; pass inputs too", "params", "param")
    loss, limits = _loss_of(name, inputs, params), default_limits()
    own = loss if isinstance(loss, FunctionLoss) else None
    dtype, checked = dtype and (name_of(dtype) or dtype), _checked(grad, inputs if own else None)

    chosen: Iterable[Document] = ()
    if inputs:
        chosen = list(vectors.of_call(loss, inputs, params or {}, limits, dtype=dtype, seed=seed, grad=checked))
    if not own:
        dtype = dtype or next((name_of(each["request"]["inputs"][loss.prediction].dtype) for each in chosen), "float32")
        vectors.check_choices(loss, dtype, seed, checked)
        chosen = chain(chosen, _declared(loss, dtype, seed, strict, checked))

    def judge(request: Document, candidate: Document) -> Verdict:
        return Verdict._of(diagnosis.prepare(loss, request | {"candidate": candidate}, limits, "cpu").run())

    result = SuiteResult()
    tested = PythonFunction(function, loss, arrays, device, own.constants if own else {}, not isinstance(grad, bool))
    result.run(chosen, tested.answer, judge)
    title = getattr(function, "__name__", "the function")
    if not result.ok:
        raise AssertionError(
            f"{title} is not {loss.name}\n{result}{_gradient_hint(result, own, checked)}"
        ) from tested.first_error
    values_only = "; autograd cannot go through the reference, so only values were checked"
    print(f"{title} against {loss.name}{values_only * bool(own and grad and not own.differentiable)}\n{result}")
    return result


def verify(
    reference: LossOrFunction,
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
) -> Verdict:
    """`Client.verify` in this process, where the reference may also be your own torch function."""
    loss = _loss_of(reference, inputs, params)
    if isinstance(loss, FunctionLoss):
        params = loss.options(params or {})
        if not loss.differentiable and isinstance(candidate, Mapping) and candidate.get("grads"):
            message = f"autograd cannot go through the reference {loss.name}, so it has no gradient to compare with"
            raise InvalidError(message, "candidate.grads", "candidate")
    request = {
        "inputs": dict(inputs),
        "params": dict(params or {}),
        "candidate": candidate,
        "grad": grad,
        "grad_outputs": grad_outputs,
        "hessian": hessian,
        "dtype": dtype,
        "device": device,
        "decimals": decimals,
        "input_decimals": input_decimals,
    }
    return Verdict._of(diagnosis.prepare(loss, request, default_limits(), "cpu").run())


@lru_cache(maxsize=4)
def _declared(loss: Loss, dtype: str, seed: int, strict: bool, grad: tuple[str, ...] | None) -> list[Document]:
    """Tests often try several kernels against one loss."""
    task = vectors.prepare(loss.name, dtype, seed, default_limits(), strict=strict, grad=grad)
    return list(task.run()["vectors"])


def _loss_of(reference: LossOrFunction, inputs: Mapping[str, Any] | None, params: Mapping[str, Any] | None) -> Loss:
    if inputs is not None and not isinstance(inputs, Mapping):
        raise InvalidError("inputs must be a dict of tensors by name, in the order of the arguments", "inputs", "input")
    if not callable(reference):
        return find(reference)
    if not inputs:
        raise InvalidError("a function as the reference needs inputs, which show how to call it", "inputs", "input")
    return as_loss(reference, inputs, params or {})


def _checked(grad: bool | str | Sequence[str], inputs: Mapping[str, Any] | None) -> tuple[str, ...] | None:
    """The inputs whose gradients are checked, or None for the usual ones. A user's own inputs may say which."""
    if not isinstance(grad, bool):
        return (grad,) if isinstance(grad, str) else tuple(grad or ())
    marked = [name for name, value in (inputs or {}).items() if getattr(value, "requires_grad", False)]
    return (tuple(marked) or None) if grad else ()


def _gradient_hint(result: SuiteResult, own: FunctionLoss | None, checked: Collection[str] | None) -> str:
    several = own and checked is None and any(len(failure.request["grad"]) > 1 for failure in result.failures)
    return "\nthe gradient by every float input was checked; grad=[...] names those that matter" if several else ""
