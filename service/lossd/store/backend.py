"""The little that the store asks of a file system or a bucket."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

Parts = Sequence[bytes | memoryview]

# No write takes this long, so whatever a write left unclaimed for so many seconds is the remains of a crash.
ABANDONED_AFTER = 24 * 60 * 60


class Entry(NamedTuple):
    key: str
    size: int
    modified: float


class Backend(Protocol):
    """Keys are relative paths. A write is durable once it returns, and any failure is a `StorageError`."""

    def check_writable(self) -> None:
        """Raise if it is plain, without writing anything, that writes would fail."""

    def get(self, key: str) -> bytes | None:
        """The contents, or None if there is no such key."""

    def put(self, key: str, parts: Parts) -> None:
        """Write a new key that nobody reads yet; a crash may leave a part of it."""

    def create(self, key: str, data: bytes) -> bool:
        """Write atomically, and only if the key is absent. True if this call is known to have written it."""

    def replace(self, key: str, data: bytes) -> None:
        """Overwrite atomically."""

    def delete(self, keys: Sequence[str]) -> None:
        """Remove those of the keys that exist."""

    def entries(self, folder: str, after: str = "") -> list[Entry]:
        """Everything below a folder whose key sorts after `after`."""

    def folders(self, folder: str) -> list[str]:
        """The names of the folders directly in a folder."""
