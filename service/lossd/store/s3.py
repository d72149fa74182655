"""Keys as objects in an S3 bucket that honours `If-None-Match`."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from lossd.store.backend import Entry, Parts
from lossd_client.errors import InvalidError, StorageError

if TYPE_CHECKING:
    from obstore.store import S3Config

log = logging.getLogger(__name__)

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def _credentials() -> "S3Config":
    """Given no keys, obstore would ask the cloud's metadata service for some. That needs the operator's consent."""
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
        if not re.fullmatch(r"https?://\S+", url):
            raise InvalidError(f"{name} should be an http:// or https:// address, or not be set", "store")
    return next(iter(given.values()), "")


@contextmanager
def _explained() -> Iterator[None]:
    """The log gets the address and the status. It is spared the service's answer, which can quote a session token."""
    try:
        yield
    except (BaseError, OSError) as error:
        log.error("the store failed: %s", re.split("[<\n]", str(error))[0])
        message = "the S3 store cannot be reached, or refused the server's keys or request; the log has the cause"
        raise StorageError(message) from None


class S3Backend:
    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = S3Store(
            bucket,
            prefix=prefix or None,
            config={**_credentials(), "conditional_put": "etag"},
            client_options={
                "allow_http": _endpoint().startswith("http://"),
                "timeout": timedelta(minutes=10),  # of a whole download
                "read_timeout": timedelta(seconds=30),
            },
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=30)},
        )

    @_explained()
    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._bucket.get(key).bytes())
        except FileNotFoundError:
            return None

    @_explained()
    def put(self, key: str, parts: Parts) -> None:
        self._bucket.put(key, b"".join(parts))

    @_explained()
    def create(self, key: str, data: bytes) -> bool:
        try:
            self._bucket.put(key, data, mode="create")
        except AlreadyExistsError:
            return False
        return True

    def replace(self, key: str, data: bytes) -> None:
        self.put(key, [data])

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
