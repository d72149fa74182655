"""The two clients. They differ only in how they wait."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing, closing
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import httpx

from lossd_client._calls import ApiCall, WarningHandler, checked_timeout
from lossd_client._endpoint import Endpoint
from lossd_client._http import Download, Upload
from lossd_client._pools import AsyncConnectionPool, ConnectionPool
from lossd_client._retries import Retries
from lossd_client._socket_reads import read_rest, read_rest_async
from lossd_client.errors import InvalidError, UnavailableError, warn
from lossd_client.functional import Functional
from lossd_client.losses import AsyncLossMethods, LossMethods
from lossd_client.networks import AsyncNetworkMethods, NetworkMethods
from lossd_client.ports import AsyncPortMethods, PortMethods
from lossd_client.verify import AsyncVerifyMethods, VerifyMethods

T = TypeVar("T")
Transport = TypeVar("Transport", httpx.BaseTransport, httpx.AsyncBaseTransport)


class Methods(LossMethods, NetworkMethods, PortMethods, VerifyMethods):
    """Every call, for a class that has a way to `_send` one."""

    functional: Functional

    @property
    def _blocking(self) -> Self:
        """The client for a call that cannot be awaited, such as one in a backward pass."""
        return self


class _HttpClient(Generic[Transport]):
    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = 330,
        retries: int | None = None,
        transport: Transport | None = None,
        on_warning: WarningHandler = warn,
    ) -> None:
        if retries is not None and retries < 0:
            raise InvalidError(f"retries is {retries}, but must be 0 or more", "retries")
        self._endpoint = Endpoint(url, token, headers)
        self._timeout, self._retries, self._on_warning = checked_timeout(timeout), retries, on_warning
        self._transport: Transport | None = transport
        self._reached = False
        self._open()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._endpoint.url)!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings, and connections of its own."""
        return {name: value for name, value in vars(self).items() if name not in ("_pool", "_blocking", "functional")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __deepcopy__(self, _memo: object) -> Self:
        """Settings never change, so they are shared; a transport could not be copied."""
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def _open(self) -> None:
        raise NotImplementedError

    def _prepare(self, call: ApiCall[Any]) -> tuple[Upload, Retries]:
        timeout = self._timeout if call.timeout is ... else checked_timeout(call.timeout)
        return Upload(call, timeout), Retries(call, timeout, self._retries, self._reached)

    def _download(self, response: httpx.Response) -> Download:
        self._reached = True
        # A caller's transport may change the bytes on their way from the socket.
        return Download(response, from_socket=self._transport is None)


class Client(_HttpClient[httpx.BaseTransport], Methods):
    """A connection to a lossd server. It can be shared among threads, used after a fork, copied and pickled.

    `url` and `token` default to LOSSD_URL and LOSSD_TOKEN. `timeout` is the longest silence, in seconds. A call is
    sent again only where that cannot write twice: `retries` times, or by default for long enough to outlast a restart.
    `on_warning` is given each `LossdWarning`, which by default goes to Python's `warnings`.
    """

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        self._pool = ConnectionPool(self._endpoint, self._transport)
        self.functional = Functional(self)

    def _send(self, call: ApiCall[T]) -> T:
        upload, retries = self._prepare(call)
        while True:
            try:
                with self._pool.lease() as http, closing(http.send(upload.request(http), stream=True)) as response:
                    download = self._download(response)
                    for chunk in response.iter_bytes():
                        if (rest := download.write(chunk)) and read_rest(response, rest):
                            download.mark_full()
                            break
                reply = download.reply(call)
            except (httpx.RequestError, UnavailableError) as error:
                time.sleep(retries.pause_after(error))
            else:
                return call.finish(reply, self._on_warning)


class AsyncClient(
    _HttpClient[httpx.AsyncBaseTransport], AsyncLossMethods, AsyncNetworkMethods, AsyncPortMethods, AsyncVerifyMethods
):
    """`Client`, awaited. It can be used from any number of asyncio's event loops."""

    async def aclose(self) -> None:
        await self._pool.aclose()
        if "_blocking" in vars(self):
            self._blocking.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _open(self) -> None:
        self._pool = AsyncConnectionPool(self._endpoint, self._transport)
        self.functional = Functional(self)

    @cached_property
    def _blocking(self) -> Client:
        if self._transport is not None:
            raise InvalidError("this step cannot be awaited, so it cannot use the transport; use a Client", "transport")
        twin = object.__new__(Client)
        twin.__setstate__(self.__getstate__())
        return twin

    async def _send(self, call: ApiCall[T]) -> T:
        upload, retries = self._prepare(call)
        while True:
            try:
                async with (
                    self._pool.lease() as http,
                    aclosing(await http.send(upload.request(http), stream=True)) as response,
                ):
                    download = self._download(response)
                    async for chunk in response.aiter_bytes():
                        if (rest := download.write(chunk)) and await read_rest_async(response, rest):
                            download.mark_full()
                            break
                reply = download.reply(call)
            except (httpx.RequestError, UnavailableError) as error:
                await asyncio.sleep(retries.pause_after(error))
            else:
                return call.finish(reply, self._on_warning)
