"""Connections, kept apart for each process and event loop. Two that shared a socket would read each other's replies."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import httpx

from lossd_client._endpoint import Endpoint
from lossd_client.errors import InvalidError

H = TypeVar("H", httpx.Client, httpx.AsyncClient)
_Owner = tuple[int, asyncio.AbstractEventLoop]  # a process id, and a loop in that process

_MOST_CONNECTIONS = 32


class _Connections(Generic[H]):
    """An httpx client for each call in progress. One pool's work for a call grows with the calls that share it."""

    def __init__(self, kind: type[H], direct: type[Any], endpoint: Endpoint, transport: Any) -> None:
        self._kind: type[H] = kind
        self._direct, self._endpoint, self._transport = direct, endpoint, transport
        self._tls = httpx.create_ssl_context()  # slow to make, so shared
        self._idle: list[H] = []
        self.opened: list[H] = []

    @contextmanager
    def lease(self) -> Iterator[H]:
        try:
            http = self._idle.pop()
        except IndexError:
            self.opened.append(http := self._open())
        try:
            yield http
        finally:
            self._idle.append(http)

    def _open(self) -> H:
        endpoint, transport = self._endpoint, self._transport
        if transport is None and endpoint.on_loopback:
            transport = self._direct(verify=self._tls)  # given a transport, httpx takes no proxy from the environment
        try:
            return self._kind(base_url=endpoint.url, headers=endpoint.headers, transport=transport, verify=self._tls)
        except (ImportError, ValueError, httpx.InvalidURL):  # whose text may hold the proxy's password
            problem = "the proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY cannot be used"
            raise InvalidError(f"{problem}; correct it, or for SOCKS install httpx[socks]", "url") from None


class ConnectionPool:
    def __init__(self, endpoint: Endpoint, transport: httpx.BaseTransport | None) -> None:
        self._endpoint, self._transport = endpoint, transport
        self._by_process: dict[int, _Connections[httpx.Client]] = {}
        self._closed = False

    def lease(self) -> AbstractContextManager[httpx.Client]:
        _check_open(self._closed)
        if (process := os.getpid()) not in self._by_process:
            if self._transport:
                _drop_inherited_connections(self._transport)
            fresh = _Connections(httpx.Client, httpx.HTTPTransport, self._endpoint, self._transport)
            self._by_process.setdefault(process, fresh)
        return self._by_process[process].lease()

    def close(self) -> None:
        self._closed = True
        if connections := self._by_process.get(os.getpid()):
            for http in connections.opened:
                http.close()


def _drop_inherited_connections(transport: httpx.BaseTransport) -> None:
    """Closing a socket in a forked process leaves it open in the parent, and httpx's transport then opens another."""
    if vars(transport).setdefault("_lossd_process", os.getpid()) != os.getpid():
        transport.close()
        vars(transport)["_lossd_process"] = os.getpid()


class _LoopConnections(NamedTuple):
    connections: _Connections[httpx.AsyncClient]
    slots: asyncio.Semaphore  # a thousand gathered calls must not open a thousand sockets
    lifetime: AsyncGenerator[None, None]


class AsyncConnectionPool:
    def __init__(self, endpoint: Endpoint, transport: httpx.AsyncBaseTransport | None) -> None:
        self._endpoint, self._transport = endpoint, transport
        self._by_loop: dict[_Owner, _LoopConnections] = {}
        self._closed = False

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[httpx.AsyncClient]:
        _check_open(self._closed)
        owner = os.getpid(), asyncio.get_running_loop()
        connections, slots, _ = self._by_loop.get(owner) or await self._open(owner)
        async with slots:
            _check_open(self._closed)
            with connections.lease() as http:
                yield http

    async def aclose(self) -> None:
        self._closed = True
        if found := self._by_loop.get((os.getpid(), asyncio.get_running_loop())):
            await found.lifetime.aclose()

    async def _open(self, owner: _Owner) -> _LoopConnections:
        for ended in [each for each in list(self._by_loop) if each[1].is_closed()]:
            self._by_loop.pop(ended, None)
        if self._by_loop and isinstance(self._transport, httpx.AsyncHTTPTransport):
            raise InvalidError("the transport is in use by another event loop; give each its own", "transport")
        connections = _Connections(httpx.AsyncClient, httpx.AsyncHTTPTransport, self._endpoint, self._transport)
        slots = asyncio.Semaphore(_MOST_CONNECTIONS)
        found = self._by_loop[owner] = _LoopConnections(connections, slots, self._lifetime(owner))
        await anext(found.lifetime)
        return found

    async def _lifetime(self, owner: _Owner) -> AsyncGenerator[None, None]:
        """A generator, since `asyncio.run` closes those that are left while its loop can still close sockets."""
        try:
            yield
        finally:
            for http in self._by_loop.pop(owner).connections.opened:
                await http.aclose()


def _check_open(closed: bool) -> None:
    if closed:
        raise RuntimeError("the client has been closed")
