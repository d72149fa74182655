"""The OpenAPI document. Routes read their own bodies, so their schemas are declared here rather than inferred."""

import json
from functools import lru_cache
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from lossd.engine import catalogue
from lossd.engine.requests import request_model
from lossd.validation import TENSOR_SCHEMA, TensorField
from lossd_client.wire import json_form, safetensors

_REF = "#/components/schemas/{model}"
BINARY = {"schema": {"type": "string", "format": "binary"}}

_models: dict[str, type[BaseModel]] = {}

router = APIRouter(include_in_schema=False)


class Error(BaseModel):
    error: str
    code: str
    field: str | None


class CallWarning(BaseModel):
    code: str
    message: str


class Totals(BaseModel):
    sum: float | str
    weight: float | str


class ComputeReply(BaseModel):
    outputs: dict[str, TensorField]
    grads: dict[str, TensorField]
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
        extra["requestBody"] = {"required": True, "content": {json_form.MEDIA_TYPE: _json(request) | shown, **also}}
    if reply:
        extra["responses"] = {
            "200": {"description": "The answer", "content": {json_form.MEDIA_TYPE: _json(reply), **also}}
        }
    return extra


@router.api_route("/openapi.json", methods=["GET", "HEAD"])
def openapi_json(request: Request) -> Response:
    """Not async, since the first call takes a second or two."""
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
    refusal = {"description": "A refusal, with its cause", "content": {json_form.MEDIA_TYPE: _json(Error)}}
    for operations in spec["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = refusal

    _, definitions = models_json_schema([(model, "validation") for model in _models.values()], ref_template=_REF)
    inferred = spec.get("components", {}).get("schemas", {})
    inferred = {name: schema for name, schema in inferred.items() if not name.endswith("ValidationError")}
    spec["components"] = {
        "schemas": {**inferred, **_share_tensor(definitions["$defs"]), "Tensor": TENSOR_SCHEMA},
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    spec["servers"] = [{"url": "."}]  # beside this document, wherever a proxy has put it
    spec["security"] = [{}, {"token": []}]
    return spec


def _json(model: type[BaseModel]) -> dict[str, Any]:
    _models[model.__name__] = model
    return {"schema": {"$ref": _REF.format(model=model.__name__)}}


def _share_tensor(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_share_tensor(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("title") == "Tensor":
        return {"$ref": _REF.format(model="Tensor"), "description": schema["description"]}
    return {key: _share_tensor(value) for key, value in schema.items()}
