"""Who may ask: the token, and the checks that keep web pages from using a visitor's local server."""

import hmac
import os

from lossd.server.transport.messages import HeaderList, Headers, Outgoing
from lossd.settings import Settings
from lossd_client.errors import AccessError, clip

_LOOPBACK_HOSTS = "localhost,127.0.0.1,[::1]"
_HEALTH_PATHS = ("/healthz", "/readyz")
_OPEN_PATHS = frozenset({*_HEALTH_PATHS, "/", "/docs", "/openapi.json"})
_STATIC_PREFIXES = ("/page/", "/docs/")
_EXPOSED = b"x-request-id, retry-after, traceparent, inference-header-content-length"


class Access:
    def __init__(self, settings: Settings) -> None:
        hosts = settings.allowed_hosts or (_LOOPBACK_HOSTS if settings.on_loopback else "*")
        self._hosts = {_without_port(host.strip().lower().encode()) for host in hosts.split(",")}
        self._origins = set(settings.allowed_origins.encode().split(b",")) if settings.allowed_origins else set()
        # An orchestrator probes a container by an address that nobody can list beforehand.
        self._any_host_paths = () if settings.on_loopback else _HEALTH_PATHS
        self._token = os.fsencode(settings.token.get_secret_value().strip()) if settings.token else None

    def check(self, path: str, headers: Headers) -> None:
        host = headers.get(b"host", b"").lower()
        if _without_port(host) not in self._hosts and b"*" not in self._hosts and path not in self._any_host_paths:
            raise AccessError(f"the host {_shown(host)} is not allowed; see --allowed-hosts", code="forbidden")
        origin = headers.get(b"origin")
        if origin is not None and origin.lower() not in (b"http://" + host, b"https://" + host, *self._origins):
            message = f"pages from {_shown(origin)} may not call this server; see --allowed-origins"
            raise AccessError(message, code="forbidden")
        if self._token is not None and path not in _OPEN_PATHS and not path.startswith(_STATIC_PREFIXES):
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if not hmac.compare_digest(token.strip(), self._token) or scheme.lower() != b"bearer":
                raise AccessError("the token is missing or wrong; send Authorization: Bearer TOKEN")

    def cors_headers(self, origin: bytes) -> HeaderList:
        if origin not in self._origins:
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]

    def answer_preflight(self, headers: Headers) -> Outgoing | None:
        """A browser asks this, with no token, before it lets a page from another origin call."""
        if headers.get(b"origin") not in self._origins or b"access-control-request-method" not in headers:
            return None
        allowed = [
            (b"access-control-allow-methods", b"GET, HEAD, POST, PUT, DELETE"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-allow-private-network", b"true"),
            (b"access-control-max-age", b"600"),
        ]
        return Outgoing([], "text/plain", headers=allowed)


def _without_port(host: bytes) -> bytes:
    name = host.rstrip(b"0123456789")
    return name[:-1] if name.endswith(b":") else host


def _shown(header: bytes) -> str:
    """Without a password, which some clients leave in front of the host."""
    return repr(clip(header.rpartition(b"@")[2].decode("latin-1")))
