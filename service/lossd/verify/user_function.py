"""A user's own torch function as a `Loss`, so that it is judged against and searched like any other."""

import copy
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lossd.devices import to_torch
from lossd.numerics.backward import gradients
from lossd.spec import Kind, Params, Role, Terms
from lossd.spec.declaration import Loss
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.tensors import UntypedTensor, read_tensor

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(eq=False)
class FunctionLoss(Loss):
    original: Callable[..., Any] = print  # as the user wrote it
    constants: Params = field(default_factory=dict)  # its keywords that are not numbers, flags or words
    differentiable: bool = True

    def options(self, params: Params) -> dict[str, Any]:
        return {name: value for name, value in params.items() if name not in self.constants}

    def copes_with(self, inputs: Mapping[str, Array], params: Params, grad: Collection[str]) -> bool:
        """Whether the function stays finite in the inputs' own types. No candidate need do better than that."""
        tensors = {name: to_torch(array.copy()).requires_grad_(name in grad) for name, array in inputs.items()}
        try:
            with torch.enable_grad():
                outputs = _outputs(self.original(*map(torch.clone, tensors.values()), **self.constants, **params))
            grads = gradients([(outputs[0], None)], {name: tensors[name] for name in grad})
        except Exception:  # it need only run in float64
            return True
        return all(bool(each.isfinite().all()) for each in (*outputs, *grads.values()))


def as_loss(function: Callable[..., Any], inputs: Mapping[str, Any], params: Params) -> FunctionLoss:
    """The function gets `inputs` in order and `params` by keyword. The inputs' roles are read off their values."""
    name = getattr(function, "__name__", type(function).__name__)
    arrays = {key: example_array(key, value, first=not index) for index, (key, value) in enumerate(inputs.items())}
    if not any(array.dtype in FLOATS for array in arrays.values()):
        raise InvalidError("inputs must hold a float tensor, which shows how to call the reference", "inputs", "input")
    for key in (*arrays, *params):
        if not isinstance(key, str) or not key.isidentifier() or key.startswith("_") or key in arrays.keys() & params:
            raise InvalidError(f"{clip(key)!r} cannot name an input or a parameter; use a Python name, once", "inputs")
    constants = {key: value for key, value in params.items() if not _is_option(value)}
    options = _default_options(function, len(arrays)) | dict(params)
    options = {key: value for key, value in options.items() if _is_option(value) and key not in arrays}
    wide = copy.deepcopy(function).to("cpu", torch.float64) if isinstance(function, torch.nn.Module) else function
    wide_constants = {key: _widened(value) for key, value in constants.items()}

    def run(**arguments: Any) -> list[Tensor]:
        tensors = [_widened(arguments.pop(key)).clone() for key in arrays]
        with _InFloat64():
            return _outputs(wide(*tensors, **wide_constants, **arguments))

    count, differentiable = _probe(name, run, arrays, options)
    outputs = ("loss", *(f"output_{index}" for index in range(1, count)))

    def formula(**arguments: Any) -> Terms:
        try:
            main, *others = run(**arguments)
        except (AssertionError, ArithmeticError, LookupError, TypeError) as error:
            raise ValueError(f"{name} raised {type(error).__name__}: {clip(error, 200)}") from error
        return Terms(main, extras=dict(zip(outputs[1:], others, strict=True)) or None)

    vars(formula).update(__signature__=_signature(arrays, options), __wrapped__=function)
    return FunctionLoss(
        name,
        formula,
        formula="",
        shapes=", ".join(f"{key}: *{key}_" for key in arrays),
        example=arrays,
        coupled="nothing is known of how the function treats its rows",
        outputs=outputs,
        original=function,
        constants=constants,
        differentiable=differentiable,
    )


def example_array(name: str, value: Any, *, first: bool = False) -> Array:
    """Lists of Python integers are taken for labels, except as the first input."""
    tensor = read_tensor(value, f"inputs.{name}")
    if not isinstance(tensor, UntypedTensor):
        return tensor
    return tensor.array if first or np.asarray(value).dtype.kind not in "iu" else tensor.array.astype(np.int64)


def _probe(
    name: str, run: Callable[..., list[Tensor]], arrays: Mapping[str, Array], options: Params
) -> tuple[int, bool]:
    """How many outputs the function has, and whether autograd can go through it."""
    tensors = {key: to_torch(array) for key, array in arrays.items()}
    try:
        count = len(run(**tensors, **options))
    except Exception as error:
        message = f"the reference {name} raised {type(error).__name__} on these inputs in float64: {clip(error, 200)}"
        raise InvalidError(message, "inputs", "input") from error
    leaves = {
        key: tensors[key].double().requires_grad_() for key, kind in _kinds(arrays).items() if kind is Kind.PREDICTION
    }
    try:
        with torch.enable_grad():
            main = run(**tensors | leaves, **options)[0]
        gradients([(main, None)], leaves)
    except RuntimeError:
        return count, False
    return count, main.requires_grad


def _kinds(arrays: Mapping[str, Array]) -> dict[str, Kind]:
    first = next(name for name, array in arrays.items() if array.dtype in FLOATS)

    def kind(name: str, array: Array) -> Kind:
        if array.dtype not in FLOATS:
            return Kind.MASK if array.dtype == np.bool_ else Kind.INTEGER
        labels = name != first and (np.round(array.astype(np.float64)) == array.astype(np.float64)).all()
        return Kind.TARGET if labels else Kind.PREDICTION

    return {name: kind(name, array) for name, array in arrays.items()}


def _signature(arrays: Mapping[str, Array], options: Params) -> inspect.Signature:
    parameter = inspect.Parameter
    tensors = (
        parameter(name, parameter.POSITIONAL_OR_KEYWORD, annotation=Annotated[Tensor, Role(kind, "")])
        for name, kind in _kinds(arrays).items()
    )
    keywords = (
        parameter(name, parameter.KEYWORD_ONLY, default=value, annotation=type(value))
        for name, value in options.items()
    )
    return inspect.Signature([*tensors, *keywords])


def _default_options(function: Callable[..., Any], inputs: int) -> dict[str, Any]:
    try:
        parameters = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        ).parameters
    except ValueError:  # written in C
        return {}
    return {each.name: each.default for each in list(parameters.values())[inputs:] if each.kind != each.POSITIONAL_ONLY}


def _is_option(value: object) -> bool:
    return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _outputs(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, tuple) else (result,)
    return [part if isinstance(part, Tensor) else torch.as_tensor(part, dtype=torch.float64) for part in parts]


class _InFloat64(TorchDispatchMode):
    """References often say `logits.float()`, which is meant to add digits and here would drop them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs | ({"dtype": torch.float64} if kwargs.get("dtype") in _NARROW else {}))
        fresh = not func.is_view and not func._schema.is_mutable
        return result.double() if fresh and isinstance(result, Tensor) and result.dtype in _NARROW else result
