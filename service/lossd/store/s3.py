"""Keys as objects in an S3 bucket that honours `If-None-Match`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore.exceptions import AlreadyExistsError, BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store
from pydantic import AliasChoices, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from lossd.store.backend import Entry, Parts
from lossd_client.errors import InvalidError, StorageError

if TYPE_CHECKING:
    from obstore.store import S3Config

log = logging.getLogger(__name__)


class S3Settings(BaseSettings):
    """AWS's usual variables, and one of our own."""

    model_config = SettingsConfigDict(env_ignore_empty=True)

    aws_access_key_id: str = ""
    aws_secret_access_key: SecretStr = SecretStr("")
    endpoint: str = Field("", validation_alias=AliasChoices("aws_endpoint_url_s3", "aws_endpoint_url", "aws_endpoint"))
    lossd_s3_cloud_identity: bool = False

    def credentials(self) -> "S3Config":
        """Without keys obstore would ask the cloud's metadata service for some, which needs the operator's consent."""
        if self.aws_access_key_id and (secret := self.aws_secret_access_key.get_secret_value()):
            return {"access_key_id": self.aws_access_key_id, "secret_access_key": secret}
        if self.lossd_s3_cloud_identity:
            return {}
        raise InvalidError(
            "a store on S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or LOSSD_S3_CLOUD_IDENTITY=true to use the identity of this instance or pod",
            "store",
        )


@contextmanager
def _explained() -> Iterator[None]:
    """The log gets the address and the service's answer; the caller gets only the cause."""
    try:
        yield
    except (BaseError, OSError) as error:
        log.error("the store failed: %s", str(error).partition("\n\nDebug source")[0])
        if isinstance(error, PermissionDeniedError | UnauthenticatedError | PermissionError):
            raise StorageError("the S3 store refused the server's credentials") from None
        raise StorageError("the S3 store failed or cannot be reached; the server's log has the cause") from None


class S3Backend:
    @_explained()
    def __init__(self, bucket: str, prefix: str) -> None:
        settings = S3Settings()
        self._bucket = S3Store(
            bucket,
            prefix=prefix or None,
            config={**settings.credentials(), "conditional_put": "etag"},
            client_options={
                "allow_http": settings.endpoint.startswith("http://"),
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
