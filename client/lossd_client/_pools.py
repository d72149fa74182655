"""Connections, kept apart for each process and event loop. Two that shared a socket would read each other's replies."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar

import httpx

from lossd_client._endpoint import Endpoint
from lossd_client.errors import InvalidError

H = TypeVar("H", httpx.Client, httpx.AsyncClient)

# Further calls wait here: httpx looks at every waiting request whenever one ends, which takes quadratic time.
_MOST_CONNECTIONS = 32
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=_MOST_CONNECTIONS)


class _ProcessPool(NamedTuple):
    http: httpx.Client
    slots: threading.Semaphore


class Pool:
    def __init__(self, endpoint: Endpoint, transport: httpx.BaseTransport | None) -> None:
        self._endpoint, self._transport = endpoint, transport
        self._by_process: dict[int, _ProcessPool] = {}
        self._closed = False

    @contextmanager
    def lease(self) -> Iterator[httpx.Client]:
        _check_open(self._closed)
        pool = self._by_process.get(os.getpid()) or self._open()
        with pool.slots:
            yield pool.http

    def close(self) -> None:
        self._closed = True
        if pool := self._by_process.pop(os.getpid(), None):
            pool.http.close()

    def _open(self) -> _ProcessPool:
        if self._transport:
            _claim(self._transport)
        http = _new_httpx(httpx.Client, httpx.HTTPTransport, self._endpoint, self._transport)
        pool = self._by_process.setdefault(os.getpid(), _ProcessPool(http, threading.Semaphore(_MOST_CONNECTIONS)))
        self._by_process = {os.getpid(): pool}
        return pool


def _claim(transport: Any) -> None:
    """Make a caller's transport drop the connections that it inherited. The parent's ends of them stay open."""
    if vars(transport).setdefault("_lossd_process", os.getpid()) != os.getpid():
        transport.close()
        transport._lossd_process = os.getpid()


class _LoopPool(NamedTuple):
    http: httpx.AsyncClient
    slots: asyncio.Semaphore
    lifetime: AsyncGenerator[None, None]


class AsyncPool:
    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport | None) -> None:
        self._endpoint, self._transport = endpoint, transport
        self._by_loop: dict[tuple[int, asyncio.AbstractEventLoop], _LoopPool] = {}
        self._closed = False

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[httpx.AsyncClient]:
        _check_open(self._closed)
        owner = os.getpid(), asyncio.get_running_loop()
        if owner not in self._by_loop:
            if self._by_loop and isinstance(self._transport, httpx.AsyncHTTPTransport):
                raise InvalidError("the transport is in use by another event loop; give each its own", "transport")
            http = _new_httpx(httpx.AsyncClient, httpx.AsyncHTTPTransport, self._endpoint, self._transport)
            self._by_loop[owner] = _LoopPool(http, asyncio.Semaphore(_MOST_CONNECTIONS), self._lifetime(owner))
            await anext(self._by_loop[owner].lifetime)
        pool = self._by_loop[owner]
        async with pool.slots:
            yield pool.http

    async def aclose(self) -> None:
        self._closed = True
        if pool := self._by_loop.get((os.getpid(), asyncio.get_running_loop())):
            await pool.lifetime.aclose()

    async def _lifetime(self, owner: tuple[int, asyncio.AbstractEventLoop]) -> AsyncGenerator[None, None]:
        """A generator, since `asyncio.run` closes those that are left while its loop can still close sockets."""
        try:
            yield
        finally:
            await self._by_loop.pop(owner).http.aclose()


def _check_open(closed: bool) -> None:
    if closed:
        raise RuntimeError("the client has been closed")


def _new_httpx(kind: type[H], direct: type[Any], endpoint: Endpoint, transport: Any) -> H:
    if transport is None and endpoint.on_loopback:
        transport = direct(limits=_LIMITS)  # given a transport, httpx takes no proxy from the environment
    try:
        return kind(base_url=endpoint.url, headers=endpoint.headers, transport=transport, limits=_LIMITS)
    except (ImportError, ValueError, httpx.InvalidURL):  # whose text may hold the proxy's password
        fix = "correct it, install httpx[socks] for a SOCKS proxy, or list the server in NO_PROXY"
        raise InvalidError(f"the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY cannot be used; {fix}", "url") from None
