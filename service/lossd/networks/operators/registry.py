"""How an operator is declared.

An operator is one function, called once for each set of input shapes. Its positional arguments are the node's inputs
and its keyword arguments the node's attributes. It checks them, and returns an `Operation`: the kernel, the shapes
and types that the kernel will give, and its price.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor

from lossd.networks.operators import pieces
from lossd.networks.operators.spec import Spec, require, type_name
from lossd_client.errors import DTypeError, InvalidError, clip

_MOST_SIZES = 1 << 16


@dataclass(frozen=True)
class InputRule:
    """What an input may hold. With `read`, its values decide shapes: the operator gets them, not the kernel."""

    kind: str = "anything"
    accepts: Callable[[torch.dtype], bool] = lambda _: True
    read: Callable[[Tensor], Any] | None = None

    def check(self, spec: Spec, name: str) -> None:
        if not self.accepts(spec.dtype):
            raise DTypeError(f"its input {name} is {type_name(spec.dtype)}, but must be {self.kind}")


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point


def _is_number(dtype: torch.dtype) -> bool:
    return dtype != torch.bool


def _is_integer(dtype: torch.dtype) -> bool:
    return _is_number(dtype) and not _is_float(dtype)


def as_list(tensor: Tensor) -> list[Any]:
    require(tensor.numel() <= _MOST_SIZES, f"{tensor.numel()} numbers stand where a few sizes or axes belong")
    return tensor.flatten().tolist()


def _as_number(tensor: Tensor) -> float:
    require(tensor.numel() == 1, f"{tensor.numel()} numbers stand where one belongs")
    return tensor.item()


Floats = Annotated[Spec, InputRule("a float type", _is_float)]
Numbers = Annotated[Spec, InputRule("a number type", _is_number)]
Indices = Annotated[Spec, InputRule("an integer type", _is_integer)]
Bools = Annotated[Spec, InputRule("bool", lambda dtype: dtype == torch.bool)]
Known = Annotated[Tensor, InputRule(read=lambda tensor: tensor)]
KnownInts = Annotated[list[int], InputRule("an integer type", _is_integer, as_list)]
KnownFloats = Annotated[list[float], InputRule("a float type", _is_float, as_list)]
KnownInt = Annotated[int, InputRule("an integer type", _is_integer, _as_number)]
KnownNumber = Annotated[float, InputRule(read=_as_number)]

# Attributes. The bounds keep every integer within what torch's kernels index with.
Flag = Literal[0, 1]
Positive = Annotated[int, Field(ge=1, lt=1 << 30)]
NonNegative = Annotated[int, Field(ge=0, lt=1 << 30)]


@dataclass(frozen=True, slots=True)
class RunContext:
    """What differs from run to run, for the few kernels that make tensors out of nothing."""

    device: torch.device
    generator: torch.Generator | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator applied to given shapes."""

    kernel: Callable[..., Any]  # takes the tensor inputs, None for those left out; gives a tensor for each output
    outputs: Spec | Sequence[Spec]
    work: float = 0  # multiply-adds, beyond one pass over the inputs and outputs
    scratch: float = 0  # bytes allocated besides the outputs
    keeps_scratch: bool = True  # autograd may hold on to them
    view: bool = False  # the outputs share the first input's memory
    sparse: bool = False  # the kernel reads no more of its inputs than it writes
    takes_context: bool = False  # the kernel's first argument is the RunContext
    random: bool = False
    reads: int | None = None  # the kernel takes only so many tensors: of the others, shape and type were enough
    updates: tuple[int, ...] = ()  # inputs whose new values the kernel gives after the outputs
    free_axes: Sequence[pieces.FreeAxis] = ()  # due wherever work can grow faster than memory

    @property
    def specs(self) -> tuple[Spec, ...]:
        return (self.outputs,) if isinstance(self.outputs, Spec) else tuple(self.outputs)


class PlanningContext(NamedTuple):
    """The keyword arguments that the planner fills in, for the operators that ask for them."""

    output_count: int
    training: bool = False
    float_type: torch.dtype | None = None  # stands for any float type that the node names


@dataclass
class Operator:
    rule: Callable[..., Operation]
    most_outputs: float

    @cached_property
    def _arguments(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.rule).parameters

    @cached_property
    def _inputs(self) -> list[tuple[inspect.Parameter, InputRule]]:
        positional = (each for each in self._arguments.values() if each.kind != each.KEYWORD_ONLY)
        return [(each, _input_rule(each.annotation)) for each in positional]

    @cached_property
    def _attributes(self) -> dict[str, TypeAdapter[Any]]:
        return {
            name: TypeAdapter(each.annotation, config=ConfigDict(strict=True, allow_inf_nan=False))
            for name, each in self._arguments.items()
            if each.kind == each.KEYWORD_ONLY and name not in PlanningContext._fields
        }

    def slots(self, count: int) -> list[tuple[inspect.Parameter, InputRule]]:
        """The argument and rule for each of a node's `count` inputs, and for the optional ones after them."""
        last, _ = self._inputs[-1]
        repeats = count - len(self._inputs) if last.kind == last.VAR_POSITIONAL else 0
        return self._inputs + self._inputs[-1:] * repeats

    def check(self, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        slots = self.slots(len(inputs))
        too_many = f"it has {len(inputs)} inputs, but only the first {len(slots)} are supported"
        require(len(inputs) <= len(slots), too_many, "unsupported")
        for (argument, _), name in zip(slots, [*inputs, *[""] * len(slots)], strict=False):
            require(name or argument.default is None, f"its input {argument.name} is missing", "graph")
        require(any(outputs), "it has no output", "graph")
        too_many = f"it has {len(outputs)} outputs, but only the first {self.most_outputs} can be computed"
        require(len(outputs) <= self.most_outputs, too_many, "unsupported")
        for name in attributes:
            require(name in self._attributes, f"its attribute {clip(name)} is not supported", "unsupported")
        for name, adapter in self._attributes.items():
            if name in attributes:
                _check_attribute(name, adapter, attributes[name])
            else:
                has_default = self._arguments[name].default is not inspect.Parameter.empty
                require(has_default, f"its attribute {name} is missing", "param")

    def apply(self, inputs: Sequence[Any], attributes: Mapping[str, Any], context: PlanningContext) -> Operation:
        asked = {name: value for name, value in context._asdict().items() if name in self._arguments}
        operation = self.rule(*inputs, **attributes, **asked)
        if operation.work <= pieces.PIECE_WORK or not operation.free_axes:
            return operation
        kernel = pieces.in_pieces(operation.kernel, operation.free_axes, operation.work)
        return replace(operation, kernel=kernel, scratch=operation.scratch + operation.specs[0].nbytes)


def _input_rule(annotation: Any) -> InputRule:
    for option in (annotation, *get_args(annotation)):
        if get_origin(option) is Annotated:
            rule: InputRule = get_args(option)[1]
            return rule
    return InputRule()


def _check_attribute(name: str, adapter: TypeAdapter[Any], value: object) -> None:
    try:
        adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors(include_url=False, include_input=False)[0]["msg"].removeprefix("Input ")
        raise InvalidError(f"its attribute {name} is {clip(value)}, but {reason}", code="param") from None


OPERATORS: dict[str, Operator] = {}
Rule = TypeVar("Rule", bound=Callable[..., Operation])


def operator(name: str, outputs: float = 1) -> Callable[[Rule], Rule]:
    """Declare the ONNX operator of that name, of which the first `outputs` outputs can be computed."""

    def register(rule: Rule) -> Rule:
        OPERATORS[name] = Operator(rule, outputs)
        return rule

    return register
