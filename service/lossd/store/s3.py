"""Keys as objects in an S3 bucket that honours `If-None-Match`."""

import ipaddress
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from lossd.store.backend import Entry, Parts
from lossd_client.errors import InvalidError, StorageError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Config

log = logging.getLogger(__name__)

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_TOKEN")
STALL_TIMEOUT = timedelta(seconds=30)
_REQUEST_TIMEOUT = timedelta(minutes=10)  # of a whole download, or of one part of an upload


def _credentials() -> "S3Config":
    """Given no keys, obstore would ask the cloud's metadata service for some. That needs the operator's consent."""
    for name in _SECRET_VARIABLES:  # obstore panics on a key that cannot stand in a header
        if not re.fullmatch(r"[ -~]*", os.environ.get(name, "")):
            raise InvalidError(f"{name} holds a line break or another character that no key has", "store")
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if key and secret:
        return {"access_key_id": key, "secret_access_key": secret}
    if os.environ.get("LOSSD_S3_CLOUD_IDENTITY", "").lower() in ("true", "1"):
        return {}
    raise InvalidError(
        "a store on S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "or LOSSD_S3_CLOUD_IDENTITY=true to use the identity of this instance or pod",
        "store",
    )


def _endpoint() -> str:
    """The address that obstore will take from the environment; empty for Amazon's own."""
    given = {name: os.environ[name] for name in _ENDPOINT_VARIABLES if name in os.environ}
    for name, url in given.items():
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/[\w./-]*)?", url, re.ASCII):
            raise InvalidError(f"{name} should be an http:// or https:// address with no password in it", "store")
    return next(iter(given.values()), "")


def _client_options(endpoint: str) -> "ClientConfig":
    options: ClientConfig = {"allow_http": endpoint.startswith("http://"), "timeout": _REQUEST_TIMEOUT}
    host = urlsplit(endpoint).hostname or ""
    if _is_loopback(host):  # naming a proxy, and excluding the host from it, is the only way to ignore HTTP_PROXY
        options |= {"proxy_url": endpoint, "proxy_excludes": host}
    return options


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _without_secrets(error: Exception) -> str:
    """The address and the status. The service's answer is cut off, since it can quote the request's headers."""
    text = re.split("[<{\n]", str(error))[0]
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return re.sub(r"//[^/\s]*@", "//***@", text)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        log.error("the store failed: %s", _without_secrets(error))
        message = "the S3 store cannot be reached, or refused the server's keys or request; the log has the cause"
        raise StorageError(message) from None


class S3Backend:
    @_explained()
    def __init__(self, bucket: str, prefix: str) -> None:
        config: S3Config = {**_credentials(), "conditional_put": "etag"}
        options = _client_options(_endpoint())

        def connect(options: "ClientConfig", retry_timeout: timedelta) -> S3Store:
            retries: RetryConfig = {"max_retries": 4, "retry_timeout": retry_timeout}
            return S3Store(bucket, prefix=prefix or None, config=config, client_options=options, retry_config=retries)

        self._bucket = connect({**options, "read_timeout": STALL_TIMEOUT}, 3 * STALL_TIMEOUT)
        # read_timeout also runs while a body is being sent, so it would fail every slow upload.
        self._uploads = connect(options, _REQUEST_TIMEOUT)

    def check_writable(self) -> None:
        """Only a write would tell."""

    @_explained()
    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._bucket.get(key).bytes())
        except FileNotFoundError:
            return None

    @_explained()
    def put(self, key: str, parts: Parts) -> None:
        self._uploads.put(key, b"".join(parts))

    @_explained()
    def create(self, key: str, data: bytes) -> bool:
        try:
            self._bucket.put(key, data, mode="create")
        except AlreadyExistsError:
            return False
        return True

    @_explained()
    def replace(self, key: str, data: bytes) -> None:
        self._bucket.put(key, data)

    @_explained()
    def delete(self, keys: Sequence[str]) -> None:
        if keys:
            self._bucket.delete(keys)

    @_explained()
    def entries(self, folder: str, after: str = "") -> list[Entry]:
        listed = self._bucket.list(folder, offset=after or None).collect()
        return [Entry(each["path"], each["size"], each["last_modified"].timestamp()) for each in listed]

    @_explained()
    def folders(self, folder: str) -> list[str]:
        return [path.rpartition("/")[2] for path in self._bucket.list_with_delimiter(folder)["common_prefixes"]]
