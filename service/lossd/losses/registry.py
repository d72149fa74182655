"""A loss is one decorated function. Its request model, catalogue entry, reference page and tests derive from that."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack, get_args

from torch import Tensor

from lossd.limits import ELEMENT_WORK, Cost
from lossd.losses.roles import Role
from lossd.losses.shapes import Layout
from lossd.losses.suspicions import Notice
from lossd.losses.terms import Fused, Terms
from lossd_client.wire.dtypes import Array

Params: TypeAlias = Mapping[str, Any]
Function = TypeVar("Function", bound=Callable[..., Terms | Tensor])
Check: TypeAlias = Callable[[Mapping[str, Array], Params], Notice | None]
Kernel: TypeAlias = Callable[..., Fused | None]

# Autograd keeps about this many float64 copies of an input alive.
_BYTES_PER_ELEMENT = 12 * 8


def elementwise(elements: float) -> Cost:
    """The price of a formula that passes over this many elements."""
    return Cost(memory=_BYTES_PER_ELEMENT * elements, work=ELEMENT_WORK * elements)


def pairwise(rows: int, columns: int, depth: int) -> Cost:
    """The price of a matrix product of (rows, depth) by (depth, columns), and of a formula on its result."""
    return elementwise(rows * columns + (rows + columns) * depth) + Cost(work=6 * rows * columns * depth)


@dataclass(frozen=True)
class Input:
    role: Role
    required: bool


@dataclass(eq=False)
class Loss:
    """Positional arguments of `function` are tensors, annotated with a role; keyword-only ones are parameters."""

    name: str
    function: Callable[..., Terms | Tensor]
    formula: str  # LaTeX
    # Signatures (see `shapes`), tried in order; or a function of the parameters and the inputs' shapes that gives them.
    shapes: str | Sequence[str] | Callable[[Params, Mapping[str, tuple[int, ...]]], str | Sequence[str]]
    example: Mapping[str, Any]  # inputs and parameters of a call, by name
    axis: str | None = None  # the parameter that places C in `*A C *B`; null or several axes mean the last
    check: Check | None = None  # refuses, or warns of, what roles and shapes cannot express
    cost: Callable[[Layout], Cost] | None = None  # default: elementwise
    # Why rows interact, where they do, perhaps depending on the parameters. Such a loss has no totals.
    coupled: str | Callable[[Params], str | None] | None = None
    outputs: tuple[str, ...] = ("loss",)  # the main one first
    source: str | None = None  # the library or paper whose arguments it takes
    like: str | None = None  # for a prefixed name, the plain name of the same loss
    quirks: Sequence[str] = ()  # where a framework's answer departs from the plain one, a sentence each
    true_gradient: bool = True  # false where a framework's gradient is not the derivative of its value
    # A plain loss is handed float64, a block of rows at a time. One that sets this gets the whole call in its own type.
    widens_itself: bool = False
    kernel: Kernel | None = field(default=None, init=False)

    @cached_property
    def plain(self) -> bool:
        return "." not in self.name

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
            name: Input(_role(argument.annotation), argument.default is argument.empty)
            for name, argument in inspect.signature(self.function).parameters.items()
            if argument.kind is not argument.KEYWORD_ONLY
        }

    @cached_property
    def params(self) -> dict[str, inspect.Parameter]:
        arguments = inspect.signature(self.function).parameters
        return {name: argument for name, argument in arguments.items() if argument.kind is argument.KEYWORD_ONLY}

    def coupling(self, params: Params) -> str | None:
        return self.coupled(params) if callable(self.coupled) else self.coupled


class Options(TypedDict, total=False):
    """The optional fields of `Loss`."""

    axis: str
    check: Check
    cost: Callable[[Layout], Cost]
    coupled: str | Callable[[Params], str | None]
    outputs: tuple[str, ...]
    source: str
    like: str
    quirks: Sequence[str]
    true_gradient: bool
    widens_itself: bool


LOSSES: dict[str, Loss] = {}


def loss(
    name: str | None = None,
    *,
    formula: str,
    shapes: str | Sequence[str] | Callable[[Params, Mapping[str, tuple[int, ...]]], str | Sequence[str]],
    example: Mapping[str, Any],
    **options: Unpack[Options],
) -> Callable[[Function], Function]:
    """Declare a loss, under the function's own name unless another is given. The function stays callable."""

    def declare(function: Function) -> Function:
        declared = Loss(name or function.__name__, function, formula, shapes, example, **options)
        if LOSSES.setdefault(declared.name, declared) is not declared:
            raise RuntimeError(f"{declared.name} is declared twice")
        return function

    return declare


def kernel(plain: Callable[..., Terms | Tensor]) -> Callable[[Kernel], Kernel]:
    """Declare a faster implementation of a plain loss, with the same arguments.

    It runs on the CPU, on a block of rows in contiguous numpy arrays of float32 or float64, and returns None for any
    block on which it would be less accurate.
    """

    def declare(function: Kernel) -> Kernel:
        LOSSES[plain.__name__].kernel = function
        return function

    return declare


def _role(annotation: Any) -> Role:
    """The last role in `Annotated[Tensor, ...]`, which may be optional."""
    annotated = annotation if hasattr(annotation, "__metadata__") else get_args(annotation)[0]
    return next(note for note in reversed(annotated.__metadata__) if isinstance(note, Role))
