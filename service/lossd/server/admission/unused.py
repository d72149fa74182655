"""Refusing a query, header or body that a route would pass over. What a route takes is read from its declaration."""

import re
from typing import Any, get_args, get_origin

from fastapi import Request
from fastapi.routing import APIRoute
from pydantic import BaseModel

from lossd.server.transport.messages import OPTIONS_HEADER, Headers
from lossd_client.errors import InvalidError, clip, suggest

# Headers that seem meant for lossd, or to make a write conditional.
_UNUSED_HEADER = re.compile(rb"^(?!lossd-options$)(?:(?:x-)?lossd.*|if-(?:match|unmodified-since))$", re.MULTILINE)


def check_headers(method: str, headers: Headers) -> None:
    if method != "GET" and method != "HEAD" and b"if-none-match" in headers:
        name = "if-none-match"
    elif found := _UNUSED_HEADER.search(b"\n".join(headers)):
        name = clip(found[0].decode("latin-1"))
    else:
        return
    fix = "a write names the version that it expects as base_version" if name[:3] == "if-" else "use Lossd-Options"
    raise InvalidError(f"the header {name} has no effect; {fix}", name, "param")


async def check_query_and_body(request: Request) -> None:
    """A dependency of every route of the API."""
    route, headers = request.scope["route"], request.scope["lossd.headers"]
    takes_body = "requestBody" in (route.openapi_extra or ())
    if request.scope["query_string"]:
        _check_query(request, _query_types(route), takes_body)
    if takes_body:
        return
    if OPTIONS_HEADER in headers:
        raise unused_options()
    # Only reading can tell whether a chunked body is empty.
    chunked = headers.pop(b"transfer-encoding", None)
    if int(headers.get(b"content-length", 0)) or (chunked and await anext(request.stream())):
        hint = f"; its query takes {', '.join(names)}" if (names := _query_types(route)) else ""
        raise InvalidError(f"{request.method} {route.path} takes no body{hint}", code="param")


def unused_options() -> InvalidError:
    return InvalidError("the Lossd-Options header has no effect on this route", "Lossd-Options", "param")


def _check_query(request: Request, known: dict[str, Any], takes_body: bool) -> None:
    seen = set()
    for name, value in request.query_params.multi_items():
        if name not in known:
            hint = (
                suggest(name, known) if known else "options go in the body" if takes_body else "this route takes none"
            )
            problem = f"is unknown; {hint}"
        elif name in seen and not _takes_list(known[name]):
            problem = "is given twice"
        elif not value.strip():
            problem = "is empty"
        else:
            seen.add(name)
            continue
        raise InvalidError(f"the query parameter {clip(name)} {problem}", clip(name), "param")


def _query_types(route: APIRoute) -> dict[str, Any]:
    """A route declares its parameters one by one, or as the fields of a model."""
    types: dict[str, Any] = {}
    for parameter in route.dependant.query_params:
        kind = parameter.field_info.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            types |= {name: field.annotation for name, field in kind.model_fields.items()}
        else:
            types[parameter.alias] = kind
    return types


def _takes_list(annotation: object) -> bool:
    return any(get_origin(each) is list for each in (annotation, *get_args(annotation)))
