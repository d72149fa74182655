"""Pydantic as every request uses it: strict, with tensors checked in bulk and errors one sentence long."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails, core_schema

from lossd_client.errors import DTypeError, InvalidError, LossdError, clip, suggest
from lossd_client.wire.dtypes import DTYPES, name_of
from lossd_client.wire.tensors import WireTensor, read_tensor

_NUMBER = {"anyOf": [{"type": "number"}, {"type": "boolean"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]}
TENSOR_SCHEMA: dict[str, Any] = {
    "description": "A number, nested lists of numbers, or an object with flat row-major or nested data.",
    "anyOf": [
        *_NUMBER["anyOf"],
        {"type": "array", "items": {"anyOf": [*_NUMBER["anyOf"], {"type": "array", "items": {}}]}},
        {
            "type": "object",
            "properties": {
                "dtype": {"enum": list(DTYPES)},
                "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "data": {"type": "array", "items": {}},
            },
            "required": ["dtype", "shape", "data"],
            "additionalProperties": False,
        },
    ],
}

# `read_tensors` checks these in bulk before Pydantic runs, which would take them an element at a time.
TensorField = Annotated[
    WireTensor,
    GetPydanticSchema(lambda _type, _handler: core_schema.any_schema()),
    WithJsonSchema({"title": "Tensor", **TENSOR_SCHEMA}),
]


class Model(BaseModel):
    """The base of every request model: no coercion, and no unknown fields."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True, protected_namespaces=())


M = TypeVar("M", bound=BaseModel)

_TENSOR_SECTIONS = ("inputs", "targets", "grad_outputs", "weights")
_SPELT = {"Infinity": math.inf, "-Infinity": -math.inf}
_CODES = {"params": "param", "inputs": "input", "targets": "input", "grad": "grad", "device": "device"}


def parse(model: type[M], document: Mapping[str, Any], at: str = "") -> M:
    """Validate a document, or the part of one at the dotted path `at`."""
    try:
        return model.model_validate(document)
    except ValidationError:
        pass
    try:
        return model.model_validate(_as_meant(model, document))
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        # A misspelt name also leaves the right one missing; the misspelling is the cause.
        raise _explain(model, min(problems, key=lambda each: each["type"] != "extra_forbidden"), at) from None


def read_tensors(
    document: Mapping[str, Any], sections: tuple[str, ...] = _TENSOR_SECTIONS, at: str = ""
) -> dict[str, Any]:
    """A copy of a request with the tensors of its `sections` decoded. A null tensor stays None, meaning absent."""
    decoded = dict(document)
    for section in sections:
        if isinstance(tensors := document.get(section), Mapping):
            decoded[section] = {
                name: None if value is None else read_tensor(value, f"{at}{section}.{name}")
                for name, value in tensors.items()
            }
    return decoded


def _as_meant(model: type[BaseModel], document: Any) -> Any:
    """Undo what languages do to options: null or "" for unset, R's boxed scalars, 1.0 for 1, numpy's types."""
    if not isinstance(document, Mapping):
        return document
    meant = {}
    for name, value in document.items():
        field = model.model_fields.get(name)
        if field is None:
            meant[name] = value
        elif inner := _inner_model(field.annotation):
            if value is not None or field.is_required():
                meant[name] = _as_meant(inner, {} if isinstance(value, list) and not value else value)
        else:
            readings = (reading for reading in _readings(value) if _accepts(model, name, reading))
            unset = value is None or (isinstance(value, str | dict | list) and not value)
            if (reading := next(readings, value)) is not value or not unset or _accepts(model, name, value):
                meant[name] = reading
    return meant


def _readings(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic) and value.size <= 64:
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = [_whole(item) for item in value]
        return [list(value), items, *(_readings(value[0]) if len(value) == 1 and np.isscalar(value[0]) else ())]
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
            message = f"{where} is unknown" + (f"; {suggest(path[-1], known)}" if owner is None and known else "")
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
