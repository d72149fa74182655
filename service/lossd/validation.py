"""Pydantic as every request uses it: strict, with tensors checked in bulk and errors one sentence long."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails, core_schema

from lossd_client.errors import DTypeError, InvalidError, LimitError, LossdError, clip, suggest
from lossd_client.wire.dtypes import name_of
from lossd_client.wire.tensors import REQUEST_SECTIONS, WireTensor, read_tensor

# `read_tensors` checks these in bulk before Pydantic runs, which would take them an element at a time.
TensorField = Annotated[
    WireTensor,
    GetPydanticSchema(lambda _type, _handler: core_schema.any_schema()),
    # The OpenAPI document defines these components, and turns each mention into a reference.
    WithJsonSchema({"x-component": "Tensor"}, mode="validation"),
    WithJsonSchema({"x-component": "TypedTensor"}, mode="serialization"),
]


class Model(BaseModel):
    """The base of every request model: no coercion, and no unknown fields."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True, protected_namespaces=())


M = TypeVar("M", bound=BaseModel)

MAX_OPTION_VALUES = 1 << 18
_MOST_SLIPS = 1000
_SPELT = {"Infinity": math.inf, "-Infinity": -math.inf}
_CODES = {
    "params": "param",
    "inputs": "input",
    "targets": "input",
    "grad": "grad",
    "hessian": "hessian",
    "device": "device",
}


def parse(model: type[M], document: Mapping[str, Any], at: str = "") -> M:
    """Validate a document, or the part of one at the dotted path `at`."""
    _check_size(document)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        if error.error_count() <= _MOST_SLIPS:
            document = _as_meant(model, document)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        # A misspelt name also leaves the right one missing; the misspelling is the cause.
        raise _explain(model, min(problems, key=lambda each: each["type"] != "extra_forbidden"), at) from None


def read_tensors(
    document: Mapping[str, Any], sections: tuple[str, ...] = REQUEST_SECTIONS, at: str = ""
) -> dict[str, Any]:
    """A copy of a request with the tensors of its `sections` decoded. Null, and R's `{}` for it, mean absent."""
    decoded = dict(document)
    for section in sections:
        if isinstance(tensors := document.get(section), Mapping) and len(tensors) <= MAX_OPTION_VALUES:
            decoded[section] = {
                name: None
                if value is None or (type(value) is dict and not value)
                else read_tensor(value, f"{at}{section}.{name}")
                for name, value in tensors.items()
            }
    return decoded


def _check_size(document: Mapping[str, Any]) -> None:
    """Pydantic keeps an error for every bad value, and a body can hold millions."""
    pending: list[Any] = [document]
    count = 0
    for parent in pending:
        if (count := count + len(parent)) > MAX_OPTION_VALUES:
            raise LimitError(f"the request holds over {MAX_OPTION_VALUES} values besides those in its tensors")
        for child in parent if type(parent) is list else parent.values():
            if type(child) is dict or type(child) is list:
                pending.append(child)


def _as_meant(model: type[BaseModel], document: Any) -> Any:
    """Undo what languages do to options: null or "" for unset, R's boxed scalars, 1.0 for 1, numpy's types."""
    if not isinstance(document, Mapping):
        return document
    meant = {}
    for name, value in document.items():
        field = model.model_fields.get(name)
        if field is None or _accepts(model, name, value):
            meant[name] = value
        elif value is None or (isinstance(value, str | dict | list) and not value):
            if field.is_required():
                meant[name] = {} if value == [] and _inner_model(field.annotation) else value
        elif inner := _inner_model(field.annotation):
            meant[name] = _as_meant(inner, value)
        else:
            meant[name] = next((reading for reading in _readings(value) if _accepts(model, name, reading)), value)
    return meant


def _readings(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic) and value.size <= 64:
        value = value.tolist()
    if isinstance(value, list | tuple):
        unboxed = _readings(value[0]) if len(value) == 1 and np.isscalar(value[0]) else []
        return [[_whole(item) for item in value], *unboxed]
    if isinstance(value, str):
        return [value, _SPELT.get(value, value), [value]]
    return [value, name_of(value) or _whole(value)]


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float | np.integer) and float(value).is_integer() else value


def _accepts(model: type[BaseModel], name: str, value: Any) -> bool:
    try:
        model.model_validate({name: value})
    except ValidationError as error:
        return not any(each["loc"][:1] == (name,) for each in error.errors(include_url=False, include_input=False))
    return True


def _inner_model(annotation: Any) -> type[BaseModel] | None:
    options = (annotation,) if type(None) not in get_args(annotation) else get_args(annotation)
    return next((each for each in options if isinstance(each, type) and issubclass(each, BaseModel)), None)


def _section_with(model: type[BaseModel], name: str) -> str | None:
    sections = {key: _inner_model(field.annotation) for key, field in model.model_fields.items()}
    return next((key for key, inner in sections.items() if inner and name in inner.model_fields), None)


def _explain(model: type[BaseModel], problem: ErrorDetails, at: str) -> LossdError:
    path: list[str] = at.split(".") if at else []
    owner: type[BaseModel] | None = model
    known: list[str] = []
    for step in problem["loc"]:
        if owner is not None:
            known = list(owner.model_fields)
            field = owner.model_fields.get(str(step))
            owner = _inner_model(field.annotation) if field else None
        elif isinstance(step, str) and (step in ("bool", "int", "float", "str") or "[" in step or "-" in step):
            break  # the name of a union's branch, not of a field
        else:
            known = []
        path.append(clip(step))
    where = ".".join(path) or "the request"
    code = next((_CODES[step] for step in path if step in _CODES), "invalid")
    match problem["type"]:
        case "extra_forbidden":
            hint = f"; {suggest(path[-1], known)}" if owner is None and known else ""
            home = _section_with(model, path[-1])
            message = f"{where} belongs under {home}" if home else f"{where} is unknown{hint}"
        case "missing":
            message = f"{where} is required"
        case "model_type" | "dict_type":
            message = f"{where} should be an object"
        case _:
            reason = clip(problem["msg"], 200).removeprefix("Value error, ")
            message = where + reason.removeprefix("Input") if reason.startswith("Input") else f"{where}: {reason}"
    if path[-1:] == ["dtype"] and problem["type"] != "extra_forbidden":
        return DTypeError(message, where)
    return InvalidError(message, where if path else None, code)
