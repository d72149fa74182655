"""The page for people: static files, which call the same routes as any other client."""

import mimetypes

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "font", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser itself refuses to turn a string into markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never leaves a browser with modules of two versions
}

# Browsers run a module only under this type, and the system's own table may name another.
mimetypes.add_type("text/javascript", ".js")
_files = StaticFiles(packages=[("lossd", "page")])

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def index(request: Request) -> Response:
    return await page_file("index.html", request)


@router.api_route("/page/{path:path}", methods=["GET", "HEAD"])
async def page_file(path: str, request: Request) -> Response:
    response = await _files.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
