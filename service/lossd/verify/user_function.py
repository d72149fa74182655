"""A user's own torch function as a `Loss`, so that it is judged against and searched like any other."""

import copy
import inspect
import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from lossd.devices import to_torch
from lossd.numerics.backward import gradients
from lossd.spec import Kind, Params, Role, Terms
from lossd.spec.declaration import Loss
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import FLOATS, Array
from lossd_client.wire.tensors import UntypedTensor, read_tensor

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_COMPARISONS = {getattr(torch.ops.aten, name).Scalar for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclass(eq=False)
class FunctionLoss(Loss):
    original: Callable[..., Any] = print  # as the user wrote it
    constants: Params = field(default_factory=dict)  # its keywords that are not numbers, flags or words
    differentiable: bool = True

    def options(self, params: Params) -> dict[str, Any]:
        return {name: value for name, value in params.items() if name not in self.constants}

    def require_gradients(self) -> None:
        if not self.differentiable:
            raise InvalidError(f"autograd cannot go through the reference {self.name}, so it has no gradient", "grad")


def as_loss(function: Callable[..., Any], inputs: Mapping[str, Any], params: Params) -> FunctionLoss:
    """The function gets `inputs` in order and `params` by keyword. The inputs' roles are read off their values."""
    name = getattr(function, "__name__", type(function).__name__)
    arrays = {key: example_array(key, value, first=not index) for index, (key, value) in enumerate(inputs.items())}
    if not any(array.dtype in FLOATS for array in arrays.values()):
        raise InvalidError("inputs must hold a float tensor, which shows how to call the reference", "inputs", "input")
    for key in (*arrays, *params):
        if not _is_name(key) or key in arrays.keys() & params:
            raise InvalidError(f"{clip(key)!r} cannot name an input or a parameter; use a Python name, once", "inputs")
    constants = {key: value for key, value in params.items() if not _is_option(value)}
    options = _default_options(function, len(arrays)) | dict(params)
    options = {
        key: value for key, value in options.items() if _is_option(value) and _is_name(key) and key not in arrays
    }
    wide = copy.deepcopy(function).to("cpu", torch.float64) if isinstance(function, torch.nn.Module) else function
    wide_constants = {key: _widened(value) for key, value in constants.items()}
    types = {np.dtype(np.float32)} | {array.dtype for array in arrays.values() if array.dtype in FLOATS}

    def run(**arguments: Any) -> list[Tensor]:
        tensors = [_widened(arguments.pop(key)).clone() for key in arrays]
        with _InFloat64(types), saved_tensors_hooks(_saved, _saved):
            return _outputs(wide(*tensors, **wide_constants, **arguments))

    count = _count_outputs(name, run, arrays, options)
    kinds, differentiable = _kinds(run, arrays, options)
    outputs = ("loss", *(f"output_{index}" for index in range(1, count)))

    def formula(**arguments: Any) -> Terms:
        try:
            main, *others = run(**arguments)
        except (AssertionError, ArithmeticError, LookupError, TypeError) as error:
            raise ValueError(f"{name} raised {type(error).__name__}: {clip(error, 200)}") from error
        return Terms(main, extras=dict(zip(outputs[1:], others, strict=True)) or None)

    vars(formula).update(__signature__=_signature(kinds, options), __wrapped__=function)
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


def _count_outputs(name: str, run: Callable[..., list[Tensor]], arrays: Mapping[str, Array], options: Params) -> int:
    tensors = {key: to_torch(array) for key, array in arrays.items()}
    try:
        with torch.no_grad():
            once, again = run(**tensors, **options), run(**tensors, **options)
    except Exception as error:
        message = f"the reference {name} raised {type(error).__name__} on these inputs in float64: {clip(error, 200)}"
        raise InvalidError(message, "inputs", "input") from error
    if not torch.allclose(once[0].double(), again[0].double(), rtol=1e-9, atol=1e-12, equal_nan=True):
        message = f"the reference {name} gives other numbers each time; pass its random draws in as inputs"
        raise InvalidError(message, "inputs", "input")
    return len(once)


def _kinds(
    run: Callable[..., list[Tensor]], arrays: Mapping[str, Array], options: Params
) -> tuple[dict[str, Kind], bool]:
    """What each input is, and whether autograd reaches any. Whole numbers after the first input are labels."""
    tensors = {key: to_torch(array) for key, array in arrays.items()}
    floats = [key for key, array in arrays.items() if array.dtype in FLOATS]

    def reaches(*keys: str) -> bool | None:
        """None where torch refuses, as it does for the `weight` of its own losses."""
        leaves = {key: tensors[key].double().requires_grad_() for key in keys}
        try:
            with torch.enable_grad():
                main = run(**tensors | leaves, **options)[0]
            gradients([(main, None)], leaves)
        except RuntimeError:
            return None
        return main.requires_grad

    together = reaches(*floats)
    reached = {key: reaches(key) if together is None else together for key in floats}
    differentiable = any(reached.values())

    def kind(key: str) -> Kind:
        if key not in floats:
            return Kind.MASK if arrays[key].dtype == np.bool_ else Kind.INTEGER
        if differentiable and reached[key] is None:
            return Kind.CONSTANT
        first = next(each for each in floats if reached[each] or not differentiable)
        return Kind.TARGET if key != first and tensors[key].equal(tensors[key].round()) else Kind.PREDICTION

    return {key: kind(key) for key in arrays}, differentiable


def _signature(kinds: Mapping[str, Kind], options: Params) -> inspect.Signature:
    parameter = inspect.Parameter
    tensors = (
        parameter(name, parameter.POSITIONAL_OR_KEYWORD, annotation=Annotated[Tensor, Role(kind, "")])
        for name, kind in kinds.items()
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


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not key.startswith("_") and not keyword.iskeyword(key)


def _is_option(value: object) -> bool:
    return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _saved(tensor: Tensor) -> Tensor:
    """What the backward pass is given of a tensor, which may be a float32 one that the function holds itself."""
    with torch._C.DisableTorchFunction():  # this is no step of the formula
        return tensor.detach().double() if tensor.dtype in _NARROW else tensor.detach()


def _outputs(result: Any) -> list[Tensor]:
    parts = result if isinstance(result, tuple) else (result,)
    if odd := [
        type(part).__name__ for part in parts if not isinstance(part, Tensor | np.ndarray | np.number | float | int)
    ]:
        raise TypeError(f"it returned a {odd[0]}, where a tensor or a tuple of tensors is due")
    return [part if isinstance(part, Tensor) else torch.as_tensor(part, dtype=torch.float64) for part in parts]


class _InFloat64(TorchDispatchMode):
    """References hold float32 weights, and say `logits.float()`, which is meant to add digits and would drop them."""

    def __init__(self, types: set[np.dtype[Any]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._types = types  # in which the inputs come

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        if func in _COMPARISONS and args[0].is_floating_point() and isinstance(args[1], float):
            # In its own type, the nearest number to 0.9 equals 0.9.
            values, number = _widened(args[0]), args[1]
            with np.errstate(all="ignore"):
                rounded = {float(dtype.type(number)) for dtype in self._types}
            for nearest in filter(math.isfinite, rounded - {0, number}):
                values = values.masked_fill(values == nearest, number)
            return func(values, number)
        wider = {"dtype": torch.float64} if kwargs.get("dtype") in _NARROW else {}
        return _widened(func(*map(_widened, args), **kwargs | wider))
