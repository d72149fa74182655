"""The OpenAPI document. Routes read their own bodies, so their schemas are declared here rather than inferred."""

import json
import threading
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from lossd.engine import catalogue
from lossd.engine.requests import request_model
from lossd.validation import TensorField
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import DTYPES

_REF = "#/components/schemas/{model}"
BINARY = {"schema": {"type": "string", "format": "binary"}}

_NOT_FINITE = {"$ref": _REF.format(model="NotFinite")}
_TENSORS = {
    "NotFinite": {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]},
    "Tensor": {
        "description": "A number, nested lists of numbers, or a typed tensor.",
        "anyOf": [
            {"type": "array", "items": {}},
            {"$ref": _REF.format(model="TypedTensor")},
            {"type": "number"},
            {"type": "boolean"},
            _NOT_FINITE,
        ],
    },
    "TypedTensor": {
        "type": "object",
        "properties": {
            "dtype": {"type": "string", "enum": list(DTYPES)},
            "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
            "data": {
                "description": "Flat and row-major.",
                "type": "array",
                "items": {"anyOf": [{"type": "number"}, {"type": "boolean"}, _NOT_FINITE]},
            },
        },
        "required": ["dtype", "shape", "data"],
        "additionalProperties": False,
    },
}

_models: dict[tuple[type[BaseModel], JsonSchemaMode], None] = {}
_making = threading.Lock()

router = APIRouter(include_in_schema=False)


class Error(BaseModel):
    error: str
    code: str
    field: str | None
    index: list[int] | None = Field(None, description="The element of that field, where one is at fault.")


class CallWarning(BaseModel):
    code: str
    message: str


class Totals(BaseModel):
    sum: float | str
    weight: float | str


class ComputeReply(BaseModel):
    outputs: dict[str, TensorField]
    grads: dict[str, TensorField]
    hessians: dict[str, TensorField] | None = None
    totals: Totals | None = None
    device: str
    warnings: list[CallWarning]


def schemas(
    request: type[BaseModel] | None = None,
    reply: type[BaseModel] | None = None,
    *,
    binary: bool = True,
    example: Any = None,
) -> dict[str, Any]:
    """A route's `openapi_extra`. With `binary`, request and reply may also be safetensors."""
    also = {safetensors.MEDIA_TYPE: BINARY} if binary else {}
    extra: dict[str, Any] = {}
    if request:
        shown = {"example": example} if example else {}
        extra["requestBody"] = {
            "required": True,
            "content": {json_form.MEDIA_TYPE: _json(request, "validation") | shown, **also},
        }
    if reply:
        extra["responses"] = {
            "200": {
                "description": "The answer",
                "content": {json_form.MEDIA_TYPE: _json(reply, "serialization"), **also},
            }
        }
    return extra


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
def openapi_json(request: Request) -> Response:
    """Not async, since the first call takes a second or two."""
    with _making:
        return Response(_text(request.app), media_type=json_form.MEDIA_TYPE)


@lru_cache(maxsize=1)
def _text(app: FastAPI) -> bytes:
    return json.dumps(_document(app)).encode()


def _document(app: FastAPI) -> dict[str, Any]:
    spec = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    for name, loss in catalogue.losses().items():
        spec["paths"][f"/v1/losses/{name}"] = {
            "post": {
                "operationId": f"compute_{name.replace('.', '_')}",
                "tags": ["plain losses" if loss.plain else f"{name.partition('.')[0]} losses"],
                "summary": loss.summary,
                "description": "\n\n".join([loss.description, *loss.quirks]),
                **schemas(request_model(loss), ComputeReply, example=catalogue.example(loss)),
            }
        }
    refusal = {
        "description": "A refusal, with its cause",
        "content": {json_form.MEDIA_TYPE: _json(Error, "serialization")},
    }
    for operations in spec["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = refusal

    _, definitions = models_json_schema(list(_models), ref_template=_REF)
    declared = _refer_to_tensors(definitions["$defs"])
    for model, mode in _models:
        if mode == "validation":
            _describe_defaults(declared[model.__name__])
    inferred = spec.get("components", {}).get("schemas", {})
    inferred = {name: schema for name, schema in inferred.items() if not name.endswith("ValidationError")}
    spec["components"] = {
        "schemas": {**inferred, **declared, **_TENSORS},
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    spec["servers"] = [{"url": "."}]  # beside this document, wherever a proxy has put it
    spec["security"] = [{}, {"token": []}]
    return spec


def _json(model: type[BaseModel], mode: JsonSchemaMode) -> dict[str, Any]:
    _models[model, mode] = None
    return {"schema": {"$ref": _REF.format(model=model.__name__)}}


def _describe_defaults(request: dict[str, Any]) -> None:
    """Generated clients demand a field that has a default, or send it unasked, so it is told in words."""
    for field in request.get("properties", {}).values():
        if (default := field.pop("default", None)) is not None and not isinstance(default, dict):
            field["description"] = f"{field.get('description', '')} Default: {json.dumps(default)}.".lstrip()


def _refer_to_tensors(schema: Any) -> Any:
    """Also drops titles, from which generators would make the same class name many times."""
    if isinstance(schema, list):
        return [_refer_to_tensors(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rest = {key: _refer_to_tensors(value) for key, value in schema.items() if key != "title" or type(value) is not str}
    if component := rest.pop("x-component", None):
        rest.pop("default", None)
        rest["$ref"] = _REF.format(model=component)
    return rest
