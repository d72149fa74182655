"""Swagger UI. Every address is relative, so that it works behind a proxy with a path prefix."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lossd's API</title>
<link rel="icon" href="page/icon.svg">
<link rel="stylesheet" href="docs/static/swagger-ui.css">
<div id="swagger-ui"></div>
<script src="docs/static/swagger-ui-bundle.js"></script>
<script>
SwaggerUIBundle({
  url: new URL("openapi.json", location).href,
  dom_id: "#swagger-ui",
  deepLinking: true,
  docExpansion: "none",
  filter: true,
  validatorUrl: null,
  defaultModelsExpandDepth: -1,
  showMutatedRequest: false,
  syntaxHighlight: false, // replies can be megabytes long
  requestInterceptor(request) {
    // A browser sends a header as Latin-1, and the server compares the token as UTF-8.
    const { Authorization: token } = request.headers;
    if (token) request.headers.Authorization = String.fromCharCode(...new TextEncoder().encode(token));
    return request;
  },
  async responseInterceptor(response) {
    // Swagger UI takes JSON Lines for binary.
    if (response.data instanceof Blob && response.data.type.startsWith("application/jsonl")) {
      response.text = response.data = await response.data.text();
    }
    return response;
  },
});
</script>
"""

_files = StaticFiles(packages=[("fastapi_offline", "static")])

router = APIRouter(prefix="/docs", include_in_schema=False)


@router.api_route("", methods=["GET", "HEAD"])
async def docs_page() -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": "frame-ancestors 'none'"})


@router.api_route("/static/{path:path}", methods=["GET", "HEAD"])
async def docs_file(path: str, request: Request) -> Response:
    return await _files.get_response(path, request.scope)
