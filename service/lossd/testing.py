"""Checking a loss or a network written in Python, in one line of a test."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias, get_args

from lossd.limits import default_limits
from lossd.local.ports import assert_network, verify_network
from lossd.spec.declaration import Loss
from lossd.verify import vectors
from lossd.verify.grading import AnswerError, candidate_of, worst_miss
from lossd.verify.in_process import LossOrFunction, judge, loss_of
from lossd.verify.python_function import STRIDED, PythonFunction
from lossd.verify.suite import SuiteResult, size_of
from lossd.verify.user_function import FunctionLoss
from lossd_client._arguments import option, request_of
from lossd_client.errors import InvalidError, LossdWarning, clip, warn
from lossd_client.hooks import layer_values
from lossd_client.verify import Verdict
from lossd_client.wire.json_form import Document

__all__ = ["assert_loss", "assert_network", "layer_values", "verify", "verify_network"]

Arrays: TypeAlias = Literal["torch", "numpy", "jax"]

_MOST_STRIDED = 1 << 10  # elements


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
    _check_arguments(function, name, inputs, params, arrays, device, strict)
    loss, dtype = loss_of(name, inputs, params), option(dtype)
    own = loss if isinstance(loss, FunctionLoss) else None
    checked = _checked(grad, inputs if own else None)

    chosen: list[Document] = []
    if inputs:
        chosen += vectors.of_call(loss, inputs, params or {}, default_limits(), dtype=dtype, seed=seed, grad=checked)
    if not own:
        dtype = dtype or next((option(each["request"]["inputs"][loss.prediction].dtype) for each in chosen), "float32")
        vectors.check_choices(loss, dtype, seed, checked)
        chosen += _declared(loss, dtype, seed, strict, checked)

    result = SuiteResult()
    tested = PythonFunction(function, loss, arrays, device, own.constants if own else {}, not isinstance(grad, bool))
    result.run(chosen, tested.answer, partial(judge, loss))
    if result.ok and arrays == "torch":
        _try_strides(tested, chosen, result)
    title = getattr(function, "__name__", type(function).__name__)
    if not result.ok:
        message = f"{title} is not {loss.name}\n{result}{_gradient_hint(result, own, checked)}"
        raise AssertionError(message) from tested.first_error
    reason = "\nautograd cannot go through the reference" * bool(own and grad and not own.differentiable)
    print(f"{title} against {loss.name}\n{result}{reason}")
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
    loss = loss_of(reference, inputs, params)
    request = request_of(
        inputs=inputs,
        params=loss.options(params or {}) if isinstance(loss, FunctionLoss) else params,
        candidate=candidate,
        grad=grad,
        grad_outputs=grad_outputs,
        hessian=hessian,
        dtype=dtype,
        device=device,
        decimals=decimals,
        input_decimals=input_decimals,
    )
    verdict = judge(loss, request, request.get("candidate", {}))
    for warning in verdict.warnings:
        warn(LossdWarning(warning["message"], warning["code"]))
    return verdict


def _check_arguments(
    function: object, name: object, inputs: object, params: object, arrays: str, device: str, strict: bool
) -> None:
    problems = {
        "the function to test comes first, and then its reference": not callable(function),
        f"arrays is {clip(arrays)!r}, but must be 'torch', 'numpy' or 'jax'": arrays not in get_args(Arrays),
        "params belong to the call that inputs give; pass inputs too": params and inputs is None,
        "device has no effect unless arrays is 'torch'": arrays != "torch" and device != "cpu",
        "strict has no effect with a function as the reference": strict and callable(name),
    }
    for message in (message for message, found in problems.items() if found):
        raise InvalidError(message, code="param")


def _try_strides(tested: PythonFunction, chosen: list[Document], result: SuiteResult) -> None:
    """A kernel may refuse an input that is not contiguous, but must not misread it."""
    small = [each for each in chosen if each["group"] == "given" or size_of(each["request"]) <= _MOST_STRIDED]
    for words, layout in STRIDED.items():
        strided = replace(tested, layout=layout)
        for vector in small:
            with suppress(AnswerError):
                if (answer := strided.answer(vector)) and worst_miss(vector, candidate_of(vector, answer)).excess > 1:
                    problem = (
                        f"it is wrong on {words}, and right on contiguous copies; use the strides, or .contiguous()"
                    )
                    result.errors.setdefault(problem, []).append(vector["id"])
                    result.passed -= 1
        if not result.ok:
            return


@lru_cache(maxsize=4)
def _declared(loss: Loss, dtype: str, seed: int, strict: bool, grad: tuple[str, ...] | None) -> list[Document]:
    """Tests often try several kernels against one loss."""
    task = vectors.prepare(loss.name, dtype, seed, default_limits(), strict=strict, grad=grad)
    return list(task.run()["vectors"])


def _checked(grad: bool | str | Sequence[str], inputs: Mapping[str, Any] | None) -> tuple[str, ...] | None:
    """The inputs whose gradients are checked, or None for the usual ones. A user's own inputs may say which."""
    if not isinstance(grad, bool):
        return (grad,) if isinstance(grad, str) else tuple(grad or ())
    marked = [name for name, value in (inputs or {}).items() if getattr(value, "requires_grad", False)]
    return (tuple(marked) or None) if grad else ()


def _gradient_hint(result: SuiteResult, own: FunctionLoss | None, checked: Collection[str] | None) -> str:
    several = own and checked is None and any(len(failure.request["grad"]) > 1 for failure in result.failures)
    return "\nthe gradient by every float input was checked; grad=[...] names those that matter" if several else ""
