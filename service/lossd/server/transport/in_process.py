"""The application as an httpx transport, so that a `Client` works with no server."""

import asyncio

import httpx

from lossd.server.app import create_app
from lossd.settings import Settings


class InProcess(httpx.BaseTransport):
    def __init__(self, settings: Settings) -> None:
        alone = {"token": None, "allowed_hosts": "*", "workers": 1, "compute_timeout": float("inf")}
        self._app = httpx.ASGITransport(create_app(settings.model_copy(update=alone)))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return asyncio.run(self._exchange(request))

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = await self._app.handle_async_request(request)
        return httpx.Response(response.status_code, headers=response.headers, content=await response.aread())
