"""A loss is one decorated function. Its request model, catalogue entry, test vectors and plots derive from that."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, get_args

from torch import Tensor

from lossd.limits import Cost
from lossd.spec.input_warnings import InputWarning
from lossd.spec.options import Option, Params
from lossd.spec.roles import Content, Kind, Role
from lossd.spec.shapes import AxisNames, Layout, Shape, fit, named_axes
from lossd.spec.terms import Terms
from lossd_client.wire.dtypes import Array

LossFunction = TypeVar("LossFunction", bound=Callable[..., Terms | Tensor])
Check: TypeAlias = Callable[[Mapping[str, Array], Params], InputWarning | None]
Ignores: TypeAlias = Callable[[Mapping[str, Array], Params], Iterable[str]]
# Signatures (see `shapes`), tried in order; or a function of the options and the inputs' shapes that gives them.
Signatures: TypeAlias = str | Sequence[str] | Callable[[Params, Mapping[str, Shape]], str | Sequence[str]]


@dataclass(frozen=True)
class Input:
    role: Role
    required: bool


@dataclass(eq=False)
class Loss:
    """Positional arguments of `function` are tensors, annotated with a role; keyword-only ones are options."""

    name: str
    function: Callable[..., Terms | Tensor]
    formula: str  # LaTeX
    shapes: Signatures
    example: Mapping[str, Any]  # inputs and options of a call, by name
    rows: str | None = None  # the axis along which a batch can be split; default: the first
    classes: str | None = None  # the axis of the classes or features; default: see `class_axis`
    axis: str | None = None  # the option that says where the class axis is in `*A C *B`; null means last
    check: Check | None = None  # refuses, or warns of, what roles and shapes cannot express
    ignores: Ignores | None = None  # the arguments that have no effect on a call; giving one raises a warning
    cost: Callable[[Layout], Cost] | None = None  # default: elementwise
    # Why rows interact, where they do, perhaps depending on the options. Such a loss has no totals.
    coupled: str | Callable[[Params], str | None] | None = None
    outputs: tuple[str, ...] = ("loss",)  # the main one first
    signed: bool = False  # it can be negative
    log_likelihood: bool = False  # its mean is a token's negative log-likelihood, whose exponential is the perplexity
    # By symbol of the formula: an argument's name, or a few words. `symbols.py` has those that need no mention.
    symbols: Mapping[str, str] = field(default_factory=dict)
    aliases: Sequence[str] = ()  # other names that people search for
    source: str | None = None  # the library or paper whose arguments it takes
    # A plain loss is handed float64, a block of rows at a time. One that sets this gets the whole call as it came.
    widens_itself: bool = False

    framework: str | None = None  # whose answer it gives; None for a plain loss
    like: str | None = None  # for a framework's loss, the name of the plain one
    quirks: Sequence[str] = ()  # where a framework's answer departs from the plain one, a sentence each
    true_gradient: bool = True  # false where a framework's gradient is not the derivative of its value

    @cached_property
    def plain(self) -> bool:
        return self.framework is None

    @cached_property
    def built_in(self) -> bool:
        return self.function.__module__.startswith("lossd.")

    @cached_property
    def widened(self) -> bool:
        return self.plain and not self.widens_itself

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return {
            name: Input(_role(name, argument.annotation), argument.default is argument.empty)
            for name, argument in self._arguments.items()
            if argument.kind is not argument.KEYWORD_ONLY
        }

    @cached_property
    def params(self) -> dict[str, inspect.Parameter]:
        return {name: each for name, each in self._arguments.items() if each.kind is each.KEYWORD_ONLY}

    @property
    def example_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.example.items() if name in self.inputs}

    @property
    def example_params(self) -> dict[str, Any]:
        return {name: value for name, value in self.example.items() if name not in self.inputs}

    @cached_property
    def prediction(self) -> str:
        """The first input that a model produces."""
        return next(name for name, declared in self.inputs.items() if declared.role.kind is Kind.PREDICTION)

    @cached_property
    def option_names(self) -> dict[Option, str]:
        """This loss's names for the options that lossd itself reads."""
        unmarked = {option: option.value for option in Option if option.value in self.params}
        marks = {name: _marks(param.annotation, Option) for name, param in self.params.items()}
        return unmarked | {option: name for name, options in marks.items() for option in options}

    def option(self, option: Option, params: Params, default: Any = None) -> Any:
        return params.get(self.option_names.get(option, ""), default)

    @cached_property
    def class_axis(self) -> str | None:
        """As declared, or else the prediction's axis that the class ids lack, or else its last after the rows."""
        if self.classes or callable(self.shapes):
            return self.classes
        signature = self.shapes if isinstance(self.shapes, str) else self.shapes[0]
        axes = named_axes(signature, self.prediction)
        if ids := [name for name, declared in self.inputs.items() if declared.role.content is Content.CLASS_IDS]:
            lacking = [axis for axis in axes if axis and axis not in named_axes(signature, ids[0])]
            if len(lacking) != 1:
                raise TypeError(f"its shapes do not show which axis {ids[0]} indexes; name it with classes=")
            return lacking[0]
        if self.inputs[self.prediction].role.content in (Content.REAL, Content.POSITIVE):
            return None
        return next((axis for axis in reversed(axes[1:]) if axis), None)

    def layout(self, params: Params, shapes: Mapping[str, Shape]) -> Layout:
        signatures = self.shapes(params, shapes) if callable(self.shapes) else self.shapes
        placed = (self.axis, params[self.axis] if isinstance(params[self.axis], int) else -1) if self.axis else None
        return fit(
            (signatures,) if isinstance(signatures, str) else tuple(signatures),
            tuple(shapes.items()),
            AxisNames(self.rows, self.class_axis, placed),
        )

    def roles(self, params: Params, layout: Layout) -> dict[str, Role]:
        """The roles of the inputs given in one call, in the order of their declaration."""
        return {
            name: declared.role.resolved(params, name in layout.class_axes)
            for name, declared in self.inputs.items()
            if name in layout.axes
        }

    def coupling(self, params: Params) -> str | None:
        return self.coupled(params) if callable(self.coupled) else self.coupled

    def terms(self, inputs: Mapping[str, Tensor], params: Params) -> Terms:
        result = self.function(**inputs, **params)
        return result if isinstance(result, Terms) else Terms(result)

    @cached_property
    def _arguments(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters


class LossTraits(TypedDict, total=False):
    """The optional fields of `Loss`."""

    rows: str
    classes: str
    axis: str
    check: Check
    ignores: Ignores
    signed: bool
    log_likelihood: bool
    cost: Callable[[Layout], Cost]
    coupled: str | Callable[[Params], str | None]
    outputs: tuple[str, ...]
    symbols: Mapping[str, str]
    aliases: Sequence[str]
    source: str
    widens_itself: bool
    framework: str
    like: str
    quirks: Sequence[str]
    true_gradient: bool


LOSSES: dict[str, Loss] = {}


def loss(
    name: str | None = None,
    *,
    formula: str,
    shapes: Signatures,
    example: Mapping[str, Any],
    **traits: Unpack[LossTraits],
) -> Callable[[LossFunction], LossFunction]:
    """Declare a loss, under the function's own name unless another is given. The function stays callable."""

    def declare(function: LossFunction) -> LossFunction:
        declared = Loss(name or function.__name__, function, formula, shapes, example, **traits)
        owner = LOSSES.get(declared.name, declared).function
        if (owner.__module__, owner.__qualname__) != (function.__module__, function.__qualname__):  # not a reload
            raise ValueError(f"the name {declared.name} is taken by both {owner.__module__} and {function.__module__}")
        LOSSES[declared.name] = declared
        return function

    return declare


Mark = TypeVar("Mark")


def _marks(annotation: Any, kind: type[Mark]) -> list[Mark]:
    """The values of this kind in `Annotated[...]`, which may be optional."""
    branches = (annotation,) if hasattr(annotation, "__metadata__") else get_args(annotation)
    return [mark for branch in branches for mark in getattr(branch, "__metadata__", ()) if isinstance(mark, kind)]


def _role(name: str, annotation: Any) -> Role:
    if roles := _marks(annotation, Role):
        return roles[-1]
    raise TypeError(f"{name} has no role; annotate it with one such as Prediction, or put it after * as an option")
