"""The versions of one name: a log that only grows, shared by any number of processes without a lock.

Two rules make that safe.

1. Version N is committed by creating its record where there is none. Records are never removed, only overwritten
   by tombstones, so each number is won once, by a writer that has seen N - 1.
2. Version N refers only to blobs uploaded for N, and to blobs of N - 1. So a blob that is older than the newest
   version and not part of it can never be needed by a later one, whatever writers are doing at that moment.

After its record, a writer leaves an empty commit marker. A marker without a record shows that the record was lost.
"""

import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from lossd.limits import checkpoint
from lossd.store.backend import ABANDONED_AFTER, Backend, Entry, Parts
from lossd.store.records import Blob, Version, decode, digest_of, encode, folder_of, size_of
from lossd_client.errors import StorageError

ROOT = "networks"

_PRUNED = b'"pruned"'
# A deletion takes the record of the next number, so that it and a racing write cannot both succeed.
# Should the name be used again, the version of that number goes in a second file.
_DELETED = b'"deleted"'
_LOST = b""  # stands for a missing record, and decodes as a damaged one
_COMMIT_ATTEMPTS = 8
_MARKER = re.compile(r".*/(\d{10})")
_RECORD = re.compile(r".*/(\d{10})(\.again)?\.json")
_BLOB = re.compile(r".*/((\d{10})-[0-9a-f]+)")


@dataclass(frozen=True, slots=True)
class Head:
    """The end of the log."""

    number: int  # the highest ever given out, or 0
    record: bytes | None  # of that version; None if the name is new or deleted
    next_key: str


class History:
    def __init__(self, backend: Backend, name: str) -> None:
        self.name = name
        self._backend = backend
        self._records = f"{ROOT}/{folder_of(name)}/versions"
        self._blobs = f"{ROOT}/{folder_of(name)}/blobs"
        self._markers = f"{ROOT}/{folder_of(name)}/commits"
        self._last_seen = 0

    def head(self) -> Head:
        """Three small reads while nothing changes, and listings when something has."""
        number, listed = self._last_seen, False
        while True:
            record = self._record(number)[1] if number else None
            next_key, following = self._record(number + 1)
            superseded = following is not None or self._backend.get(self._marker(number + 1)) is not None
            if not superseded and (record is not None or listed):
                self._last_seen = number
                if not number or next_key != self._key(number + 1):  # a new name, or a deleted one
                    return Head(number, None, next_key)
                return Head(number, _LOST if record is None else record, next_key)
            checkpoint()
            number, listed = self._highest(at_least=number + 1 if superseded else 0), True

    def newest(self, head: Head) -> Version | None:
        return None if head.record is None else decode(self.name, head.number, head.record)

    def version(self, number: int) -> Version | None:
        """A version below the newest. None if it is pruned."""
        record = self._record(number)[1] or _LOST
        return None if record == _PRUNED else decode(self.name, number, record)

    def numbers(self, first: int, last: int) -> list[int]:
        """The versions from `first` to `last` that are not pruned."""
        pruned = {number for number, entry in self._listed(first).items() if entry.size == len(_PRUNED)}
        return [number for number in range(first, last + 1) if number not in pruned]

    def contents(self, blob: Blob) -> bytes | None:
        """None if the blob is missing or is not what was written."""
        data = self._backend.get(f"{self._blobs}/{blob.file}")
        return data if data is not None and digest_of([data]) == blob.digest else None

    def append(self, head: Head, manifest: Mapping[str, object], blobs: Mapping[str, Parts | Blob]) -> Version | None:
        """Commit the version after `head`, of which any `Blob` must be a part. None if another writer was first."""
        number, before = head.number + 1, self.newest(head)
        files = {role: f"{number:010}-{secrets.token_hex(12)}" for role in blobs}
        uploads = [f"{self._blobs}/{files[role]}" for role, blob in blobs.items() if not isinstance(blob, Blob)]
        try:
            stored = {role: self._upload(files[role], blob) for role, blob in blobs.items()}
            created = datetime.now(UTC).isoformat(timespec="seconds")
            version = Version(self.name, number, manifest, stored, created, before.first if before else number)
            record = encode(version, writer=secrets.token_hex(12))
            checkpoint()  # the last moment at which an abandoned call can still store nothing
        except BaseException:
            self._backend.delete(uploads)
            raise
        winner = self._commit(head.next_key, record)
        if winner == record:
            with suppress(StorageError):  # the version is safe, and must be acknowledged
                self._backend.put(self._marker(number), [])
            return version
        if winner != _PRUNED:  # only then is it certain that nothing refers to them
            self._backend.delete(uploads)
        return None

    def delete(self, head: Head) -> bool:
        """Delete the name, even if it is damaged. False if a writer was first."""
        try:
            self.newest(head)
        except StorageError as error:
            if error.code != "damaged":
                raise
        return self._commit(head.next_key, _DELETED) == _DELETED

    def write_tombstones(self, last: int) -> None:
        """Overwrite the versions up to `last`, oldest first."""
        for number in self.numbers(1, last):
            checkpoint()
            self._backend.replace(self._record(number)[0], _PRUNED)

    def sweep_failed_uploads(self, version: Version) -> None:
        """Remove what crashed writers uploaded for the number that `version` won."""
        used = {blob.file for blob in version.blobs.values()}
        uploads = self._uploads(start=version.number)
        self._backend.delete([each.key for each, file, at in uploads if at == version.number and file not in used])

    def sweep(self) -> None:
        """Remove every blob that no version refers to, and that no write in progress may come to."""
        uploads = self._uploads()  # before the head, so that whatever is old enough to go is judged by a later state
        head = self.head()
        used: set[str] = set()
        if newest := self.newest(head):
            for version in (newest, *map(self.version, self.numbers(newest.first, newest.number - 1))):
                used.update(blob.file for blob in (version.blobs.values() if version else ()))
        self._backend.delete(
            [
                entry.key
                for entry, file, number in uploads
                if file not in used and (number <= head.number or time.time() - entry.modified > ABANDONED_AFTER)
            ]
        )

    def _commit(self, key: str, record: bytes) -> bytes:
        """Create a record if there is none, and return the one that is there.

        S3 also refuses a write while another to that key is under way, which may be an earlier attempt at this one.
        So only a record that can be read settles who won.
        """
        for attempt in range(_COMMIT_ATTEMPTS):
            winner = record if self._backend.create(key, record) else self._backend.get(key)
            if winner is not None:
                return winner
            time.sleep(0.05 * 2**attempt)
        raise StorageError(f"the store neither took nor refused the write to {self.name}; check its newest version")

    def _highest(self, at_least: int) -> int:
        """The highest number that is known to have been committed."""
        entries = self._backend.entries(self._markers, after=self._marker(max(at_least - 1, 0)))
        marked = [int(match[1]) for entry in entries if (match := _MARKER.fullmatch(entry.key))]
        recorded = self._listed(start=at_least)
        seen = self._last_seen if recorded and not marked else 0  # the first release wrote no markers
        return max(at_least, seen, *marked, *recorded)

    def _marker(self, number: int) -> str:
        return f"{self._markers}/{number:010}"

    def _upload(self, file: str, blob: Parts | Blob) -> Blob:
        if isinstance(blob, Blob):
            return blob
        self._backend.put(f"{self._blobs}/{file}", blob)
        return Blob(file, digest_of(blob), size_of(blob))

    def _key(self, number: int, suffix: str = "") -> str:
        return f"{self._records}/{number:010}{suffix}.json"

    def _record(self, number: int) -> tuple[str, bytes | None]:
        """Where a version's record is or would go, and what is there."""
        key = self._key(number)
        record = self._backend.get(key)
        if record == _DELETED:
            key = self._key(number, ".again")
            record = self._backend.get(key)
        return key, record

    def _listed(self, start: int = 0) -> dict[int, Entry]:
        """Records and tombstones, which a listing tells apart by their size."""
        entries = self._backend.entries(self._records, after=f"{self._records}/{start:010}")
        found = ((_RECORD.fullmatch(entry.key), entry) for entry in entries if entry.size != len(_DELETED))
        return {int(match[1]): entry for match, entry in found if match}

    def _uploads(self, start: int = 0) -> list[tuple[Entry, str, int]]:
        """Each blob, its file's name and the number that it was uploaded for."""
        entries = self._backend.entries(self._blobs, after=f"{self._blobs}/{start:010}")
        return [(entry, match[1], int(match[2])) for entry in entries if (match := _BLOB.fullmatch(entry.key))]
