"""Operators that make tensors, or change their type."""

from collections.abc import Sequence
from functools import partial

import torch

from lossd.engine.backends.compiled import functions
from lossd.engine.backends.compiled.formulas import Formula, Space
from lossd.engine.backends.compiled.graph import Index, Scalar
from lossd.engine.backends.compiled.operators.tables import FACTORIES, OTHERS, VIEWS, named, refuse


@named(FACTORIES, "full")
def full(space: Space, size: Sequence[int], value: float, dtype: torch.dtype | None = None) -> Formula:
    default = torch.bool if isinstance(value, bool) else torch.int64 if isinstance(value, int) else None
    return Formula(space, tuple(size), dtype or default or torch.get_default_dtype(), lambda _: space.number(value))


@named(FACTORIES, "scalar_tensor")
def _scalar_tensor(space: Space, value: float, dtype: torch.dtype | None = None) -> Formula:
    return full(space, (), value, dtype or torch.get_default_dtype())


@named(FACTORIES, "arange")
def _arange(space: Space, *ends: int, dtype: torch.dtype | None = None) -> Formula:
    numbers = range(*ends)

    def element(index: Index) -> Scalar:
        place = space.literal(index[0]) * space.number(numbers.step)
        return place + space.number(numbers.start) if numbers.start else place

    return Formula(space, (len(numbers),), dtype or torch.int64, element)


@named(OTHERS, "new_full")
def new_full(x: Formula, size: Sequence[int], value: float, dtype: torch.dtype | None = None) -> Formula:
    return full(x.space, size, value, dtype or x.dtype)


@named(OTHERS, "full_like")
def _full_like(x: Formula, value: float, dtype: torch.dtype | None = None) -> Formula:
    return new_full(x, x.shape, value, dtype)


for _name, _value in (("zeros", 0.0), ("ones", 1.0)):
    FACTORIES[_name] = partial(full, value=_value)
    OTHERS[f"new_{_name}"] = partial(new_full, value=_value)
    OTHERS[f"{_name}_like"] = partial(_full_like, value=_value)


@named(VIEWS, "detach", "alias")
@named(OTHERS, "clone", "lift_fresh", "_to_copy", "convert_element_type")
def converted(x: Formula, dtype: torch.dtype | None = None) -> Formula:
    return x if dtype in (None, x.dtype) else x.derive(x.shape, x.at, dtype)


@named(OTHERS, "frexp")
def _frexp(x: Formula) -> tuple[Formula, Formula]:
    exponents = x.derive(x.shape, lambda index: functions.exponent(x.at(index)), torch.int32)
    return x.derive(x.shape, lambda _: refuse("the mantissa of frexp")), exponents
