"""A way in which a call could have been computed differently."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

from lossd.spec import Params, Terms
from lossd.verify.edits.steps import Edit
from lossd.verify.printing import Printing

Result = TypeVar("Result")
Tensors: TypeAlias = dict[str, Tensor]
Numbers: TypeAlias = dict[str, Tensor]  # float64, by dotted path: `outputs.loss`, `grads.input`
Formula: TypeAlias = Callable[[Tensors, Params], Terms]


@dataclass(frozen=True, eq=False)
class Variant:
    """The fields from `on_inputs` to `offset` are the stages of a computation, in order. Adding two applies both."""

    detail: str = ""
    on_inputs: tuple[Callable[[Tensors], Tensors], ...] = ()
    params: Params = field(default_factory=dict)
    formula: Formula | None = None
    edits: tuple[Edit, ...] = ()
    on_terms: tuple[Callable[[Terms, Tensors], Terms], ...] = ()
    on_upstream: tuple[Callable[[Tensor, Terms], Tensor], ...] = ()
    on_grads: tuple[Callable[[Tensors], Tensors], ...] = ()
    factor: float = 1
    offset: float = 0

    explanation: str = ""  # in place of its fault's
    # One of the less usual members of a sweep. It needs more evidence, and has no say in what is undetectable.
    rare: bool = False
    # It is known to give nothing but NaN, infinity or 0. Other variants give those by accident, which proves nothing.
    degenerate: bool = False
    # The type that its results are accurate to, where that is not the claimed one.
    precision: np.dtype[Any] | None = None
    # For a fault that cannot be reproduced digit by digit: whether the candidate, beside the right numbers, shows it.
    symptom: Callable[[Numbers, Numbers], bool] | None = None

    def __add__(self, other: "Variant") -> "Variant":
        return Variant(
            on_inputs=self.on_inputs + other.on_inputs,
            params={**self.params, **other.params},
            formula=self.formula or other.formula,
            edits=self.edits + other.edits,
            on_terms=self.on_terms + other.on_terms,
            on_upstream=self.on_upstream + other.on_upstream,
            on_grads=self.on_grads + other.on_grads,
            factor=self.factor * other.factor,
            offset=self.offset * other.factor + other.offset,
            rare=self.rare or other.rare,
            precision=self.precision or other.precision,
        )

    def combines_with(self, other: "Variant") -> bool:
        """Edits are to the call's own formula, and a step or an option can be changed in only one way at a time."""
        if (self.formula or other.formula) and all(each.formula or each.edits or each.params for each in (self, other)):
            return False
        steps = [{step for edit in each.edits for step in edit.steps} for each in (self, other)]
        return not steps[0] & steps[1] and not self.params.keys() & other.params.keys()

    @property
    def forward(self) -> tuple[object, ...]:
        """What decides the formula's result. Variants that agree in this share one forward pass."""
        return self.on_inputs, self.params, self.formula, self.edits

    @property
    def identity(self) -> tuple[object, ...]:
        """The same for the same variant of a fault on another input."""
        return self.detail, self.rare and not self.detail, *(edit.identity for edit in self.edits if edit.steps)

    @cached_property
    def only_rescales(self) -> bool:
        """Its numbers follow from the right ones, with no pass."""
        return not any((*self.forward, self.on_terms, self.on_upstream, self.on_grads, self.symptom))


RIGHT = Variant()


class Searchable(Protocol):
    """What a search needs of the right computation, be it a loss's or that of a network's layers."""

    @property
    def precisions(self) -> Mapping[str, np.dtype[Any]]: ...  # the type that each of the candidate's tensors claims
    @property
    def printing(self) -> Printing: ...
    @property
    def main(self) -> str: ...  # the output that a factor or an offset acts on
    @property
    def differentiates(self) -> bool: ...
    @property
    def empty(self) -> bool: ...
    @property
    def built_in(self) -> bool: ...  # its source is not the user's own, so a line of it adds little to a known fault
    @property
    def work(self) -> float: ...  # done so far

    def on_cpu(self) -> Self: ...
    def attempt(self, function: Callable[..., Result], *arguments: Any) -> Result | None: ...
    def outputs(self, variant: Variant) -> Numbers: ...
    def numbers(self, variant: Variant) -> Numbers: ...
