"""Holding each input to its role: element type, domain, class range and warnings."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from lossd.engine.plan import CallPlan
from lossd.spec import Content, Domain, InputWarning, Kind, Layout, Option, Params, Role, refuse_where
from lossd.spec.declaration import Loss
from lossd.spec.input_warnings import labels_from_one
from lossd_client.errors import DTypeError, InvalidError
from lossd_client.wire.dtypes import DTYPES, FLOATS, NAMES, Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, convert, first, values

_BOOL, _INT64 = DTYPES["bool"], DTYPES["int64"]
_EXACT_INTEGERS = 2**53


def as_role(tensor: WireTensor, role: Role, plan: CallPlan, name: str) -> Array:
    array, field, kind = values(tensor), f"inputs.{name}", role.kind
    if kind is Kind.PREDICTION and array.dtype not in FLOATS:
        raise DTypeError(f"{name} is {NAMES[array.dtype]}, but must be of a float type", field)
    if kind is Kind.INTEGER:
        if array.dtype == _BOOL:
            raise DTypeError(f"{name} is bool, but must hold whole numbers", field)
        return convert(array, _INT64, field)
    if kind is Kind.KEY:
        if isinstance(tensor, UntypedTensor):  # read as float64, in which larger whole numbers run together
            refuse_where(
                np.isfinite(array) & (abs(array) >= _EXACT_INTEGERS), array, name, "below 2^53, or declared as int64"
            )
        return array
    if kind is Kind.MASK:
        return convert(array, _BOOL, field)
    return as_float(array, plan.dtype, field, exact=not plan.rounds_inputs)


def as_float(array: Array, dtype: np.dtype[Any], field: str, *, exact: bool) -> Array:
    """In `dtype` or, if that would change a value that has to stay `exact`, in float64."""
    if (
        array.dtype == dtype
        or not exact
        or array.dtype == _BOOL
        or (array.dtype in FLOATS and array.itemsize < dtype.itemsize)
    ):
        return convert(array, dtype, field)
    with np.errstate(all="ignore"):
        if array.dtype == _INT64 and array.size and max(int(array.max()), -int(array.min())) > _EXACT_INTEGERS:
            rounded = array.astype(np.float64).astype(_INT64) != array
            refuse_where(rounded, array, field.removeprefix("inputs."), "exact in float64; set dtype to round it")
        converted = array.astype(dtype)
        return converted if dtype == np.float64 or (converted == array).all() else array.astype(np.float64, copy=False)


def traceable_domains(inputs: dict[str, Array], roles: dict[str, Role]) -> dict[str, Domain]:
    """Those that a kernel checks."""
    return {
        name: role.domain
        for name, role in roles.items()
        if role.domain and role.domain.traceable and inputs[name].dtype in FLOATS
    }


def check_domain(loss: Loss, role: Role, name: str, array: Array) -> list[InputWarning]:
    if not role.domain:
        return []
    with np.errstate(invalid="ignore"):
        outside = role.domain.outside(array)
    if not outside.any():
        return []
    place, value, index = first(outside, array, name)
    return [_refuse_or_warn(loss, role, name, f"{place} is {value}, but must be {role.domain.description}", index)]


def check_values(plan: CallPlan, inputs: dict[str, Array], unchecked: Collection[str]) -> list[InputWarning]:
    """Refuse what is illegal, but for the domains of the `unchecked`, and return warnings about the rest."""
    loss, params, layout = plan.loss, plan.params, plan.layout
    warnings: list[InputWarning] = []
    for name, array in inputs.items():
        role = plan.roles[name]
        if name not in unchecked:
            warnings += check_domain(loss, role, name, array)
        if role.content is Content.CLASS_IDS and array.size:
            warnings += _check_class_ids(loss, role, name, array, params, layout)
        if role.warning_check and (warning := role.warning_check(name, array, layout.class_axes.get(name))):
            warnings.append(warning)
    for name in loss.ignores(inputs, params) if loss.ignores else ():
        if name in inputs or (name in params and params[name] != loss.params[name].default):
            warnings.append(InputWarning("no_effect", f"{name} has no effect on a call with these inputs and options"))
    if layout.broadcast:
        shapes = " against ".join(f"{name} {list(inputs[name].shape)}" for name in layout.broadcast)
        warnings.append(
            InputWarning("broadcast", f"{shapes}: the shapes differ, so they were broadcast as the framework does")
        )
    return warnings


def _check_class_ids(
    loss: Loss, role: Role, name: str, ids: Array, params: Params, layout: Layout
) -> Iterator[InputWarning]:
    classes, ignored = (
        layout.classes if layout.class_axes or not loss.plain else 2,
        loss.option(Option.IGNORE_INDEX, params),
    )
    kept = ids if ignored is None or (counted := ids != ignored).all() else ids[counted]
    if not kept.size:
        return
    lowest, highest = kept.item(kept.argmin()), kept.item(kept.argmax())
    if lowest < 0 or highest >= classes:
        place, value, index = first(((ids < 0) | (ids >= classes)) & (ids != ignored), ids, name)
        owner = next(iter(layout.class_axes), "the prediction")
        span = f" (0 to {classes - 1})" if classes else ""
        hint = "; class ids start at 0" if value == highest == classes and not (ids == 0).any() else ""
        yield _refuse_or_warn(
            loss, role, name, f"{place} is {value}, but {owner} has {classes} classes{span}{hint}", index
        )
    elif ignored != 0 and (warning := labels_from_one(name, kept.size, lowest, classes)):
        yield warning


def _refuse_or_warn(loss: Loss, role: Role, name: str, complaint: str, index: tuple[int, ...]) -> InputWarning:
    if loss.plain or role.enforced:
        raise InvalidError(complaint, f"inputs.{name}", "out_of_range", index)
    return InputWarning("out_of_range", f"{complaint}; this is what the framework answers all the same")
