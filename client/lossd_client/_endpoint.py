"""Where a server is, and the credentials for it. No message here quotes what it was given, which may be a secret."""

import base64
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from lossd_client.errors import InvalidError

DEFAULT_URL = "http://127.0.0.1:8000"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Endpoint:
    def __init__(self, url: str | None, token: str | None, headers: Mapping[str, str] | None) -> None:
        url = os.environ.get("LOSSD_URL") or DEFAULT_URL if url is None else str(url)
        self._given = url, token, dict(headers or {})
        address = _parse(url.strip())
        self.url = address.copy_with(userinfo=b"")  # httpx logs each request's URL
        self.headers = httpx.Headers(encoding="utf-8")
        if address.userinfo:
            password = base64.b64encode(f"{address.username}:{address.password}".encode()).decode()
            self.headers["authorization"] = f"Basic {password}"
        elif token := (os.environ.get("LOSSD_TOKEN", "") if token is None else token).strip():
            self.headers["authorization"] = f"Bearer {_printable(token, 'the token', 'token')}"
        for name, value in (headers or {}).items():
            if not (isinstance(name, str) and isinstance(value, str) and _HEADER_NAME.fullmatch(name)):
                raise InvalidError('headers must map names to text, as in {"X-Team": "vision"}', "headers")
            self.headers[name] = _printable(value.strip(), f"the header {name}", "headers")

    def __reduce__(self) -> tuple[Any, ...]:
        """A token from the environment stays out of pickles, which are often saved with a model."""
        return Endpoint, self._given

    @property
    def on_loopback(self) -> bool:
        host = self.url.host.rstrip(".")
        with suppress(OSError, ValueError):
            host = socket.inet_ntoa(socket.inet_aton(host))  # such as 127.1
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.rpartition(".")[2] == "localhost" or host == "localhost.localdomain"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified


def _parse(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        address = httpx.URL(url)
        # A password with an unescaped slash, ? or # would pass for a path, query or fragment.
        stray = "@" in address.path or address.query or address.fragment
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) < 2**16 and not stray:
            return address
    raise InvalidError(f"the URL should look like {DEFAULT_URL}", "url")


def _printable(value: str, what: str, field: str) -> str:
    if not value.isprintable():  # httpx would refuse it too, but quote it in the error
        raise InvalidError(f"{what} has a line break or another control character", field)
    return value
