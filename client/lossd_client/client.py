"""The two clients. They differ only in how they wait."""

import asyncio
import itertools
import os
import time
from contextlib import aclosing, closing, suppress
from typing import Any, Self, TypeVar

import httpx

from lossd_client._calls import Call
from lossd_client._http import Download, pause_before_retry, request
from lossd_client.errors import InvalidError, UnavailableError, clip
from lossd_client.losses import AsyncLossMethods, LossMethods
from lossd_client.networks import AsyncNetworkMethods, NetworkMethods
from lossd_client.verify import AsyncVerifyMethods, VerifyMethods

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"


class Client(LossMethods, NetworkMethods, VerifyMethods):
    """A connection to a lossd server, safe to share among threads.

    `url` and `token` default to LOSSD_URL and LOSSD_TOKEN. `timeout` is the longest silence, in seconds. A call is
    tried again, up to `retries` times, only where that cannot write twice.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 330,
        retries: int = 3,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._http = httpx.Client(transport=transport, **_options(url, token, timeout))
        self._own_transport = transport is None
        self._retries = retries

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[T]) -> T:
        attempts = itertools.count()
        while True:
            try:
                with closing(self._http.send(request(self._http, call), stream=True)) as response:
                    download = Download(response)
                    for chunk in response.iter_bytes():
                        download.write(chunk)
                        if self._own_transport and download.finish_from_socket():
                            break
                return call.read(download.reply())
            except (httpx.RequestError, UnavailableError) as error:
                time.sleep(pause_before_retry(call, error, next(attempts), self._retries))


class AsyncClient(AsyncLossMethods, AsyncNetworkMethods, AsyncVerifyMethods):
    """`Client`, awaited."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float | None = 330,
        retries: int = 3,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(transport=transport, **_options(url, token, timeout))
        self._retries = retries

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, call: Call[T]) -> T:
        attempts = itertools.count()
        while True:
            try:
                async with aclosing(await self._http.send(request(self._http, call), stream=True)) as response:
                    download = Download(response)
                    async for chunk in response.aiter_bytes():
                        download.write(chunk)
                return call.read(download.reply())
            except (httpx.RequestError, UnavailableError) as error:
                await asyncio.sleep(pause_before_retry(call, error, next(attempts), self._retries))


def _options(url: str | None, token: str | None, timeout: float | None) -> dict[str, Any]:
    token = (os.environ.get("LOSSD_TOKEN", "") if token is None else token).strip()
    if not token.isprintable():  # httpx would refuse it too, but quote it in the error
        raise InvalidError("the token has a line break or another control character", "token")
    return {
        "base_url": _address(str(url or os.environ.get("LOSSD_URL") or DEFAULT_URL).strip()),
        "headers": {b"authorization": b"Bearer " + token.encode()} if token else {},
        "timeout": httpx.Timeout(timeout, connect=min(timeout or 10, 10)),
    }


def _address(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16:
            return address
    raise InvalidError(f"the URL {clip(url)} should look like {DEFAULT_URL}", "url")
