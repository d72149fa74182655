"""The store's operations and refusals; `History` makes them safe."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any, TypeVar

from lossd.limits import Limits, checkpoint
from lossd.store.backend import Backend, Parts
from lossd.store.history import ROOT, Head, History
from lossd.store.lease import lease
from lossd.store.records import Blob, Version, damaged, name_of, size_of
from lossd.store.usage import Usage
from lossd_client.errors import ConflictError, InvalidError, NotFoundError, StorageError, clip, suggest

T = TypeVar("T")


class Store:
    """Safe to share between threads, and to open on the same location from any number of processes."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend = backend
        self._limits = limits
        self._usage = Usage(backend)
        self._history = lru_cache(maxsize=4096)(partial(History, backend))

    def check_usable(self) -> None:
        """Raise unless the store can be listed, and either holds networks or can be written. Creates nothing."""
        if not self._names_ever_used():
            self._backend.check_writable()

    def names(self) -> list[str]:
        return sorted(filter(self._exists, self._names_ever_used()))

    def versions(self, name: str) -> list[int]:
        """The numbers that can be read, oldest first."""
        newest = self.read(name)
        return [*self._history(name).numbers(newest.first, newest.number - 1), newest.number]

    def read(self, name: str, number: int | None = None) -> Version:
        """A version, by default the newest, without the contents of its blobs."""
        history = self._history(name)
        newest = history.newest(history.head())
        if newest is None:
            raise self._unknown(name)
        if number is None or number == newest.number:
            return newest
        if newest.first <= number < newest.number and (version := history.version(number)):
            return version
        why = "was removed" if 1 <= number < newest.number else "does not exist"
        raise NotFoundError(f"version {clip(number)} of {name} {why}; the newest is {newest.number}", "version")

    def contents(self, version: Version, role: str) -> bytes:
        """One blob of a version, checked against its digest."""
        data = self._history(version.name).contents(version.blobs[role])
        if data is None:
            self.read(version.name, version.number)  # not found, if it was pruned or deleted meanwhile
            raise damaged(version.name, version.number, role)
        return data

    def load(self, name: str, number: int | None, use: Callable[[Version], T]) -> T:
        """`use(read(name, number))`, begun again if the newest version is superseded and pruned under `use`."""
        version = self.read(name, number)
        while True:
            try:
                return use(version)
            except NotFoundError:
                stale, version = version, self.read(name, number)
                if version.number == stale.number:
                    raise
            checkpoint()

    def write(
        self, name: str, manifest: Mapping[str, Any], blobs: Mapping[str, Parts | Blob], base_version: int | None = None
    ) -> Version:
        """Store the next version, provided that `base_version`, if given, is the newest (0 for a new name).

        A `Blob` of the newest version is carried over without being copied.
        """
        history = self._history(name)
        size = sum(size_of(blob) for blob in blobs.values() if not isinstance(blob, Blob))
        while True:
            checkpoint()
            head = history.head()
            self._check_base(name, head, base_version)
            _check_carried(name, history.newest(head), blobs)
            self._make_room(size)
            if version := history.append(head, manifest, blobs):
                self._usage.add(size)
                with suppress(StorageError):  # the version is safe, and must be acknowledged
                    history.sweep_failed_uploads(version)
                return version

    def lease(self, name: str) -> AbstractContextManager[None]:
        """Wait for this name's other writers, and keep them waiting, so that a long write is not overtaken for ever."""
        return lease(self._backend, name)

    def delete(self, name: str) -> None:
        """Remove every version. Their numbers stay taken."""
        history = self._history(name)
        while (head := history.head()).record is not None and not history.delete(head):
            checkpoint()
        history.write_tombstones(head.number)  # also for a deleted name, in case a crash cut that short
        history.sweep()
        if head.record is None:
            raise self._unknown(name)

    def prune(self, name: str, keep: int) -> list[int]:
        """Remove all but the newest `keep` versions, and free their space. Returns the numbers removed."""
        if keep < 1:
            raise InvalidError("keep should be at least 1; to remove every version, delete the network", "keep")
        numbers, history = self.versions(name), self._history(name)
        removed = numbers[:-keep]
        history.write_tombstones(numbers[len(removed)] - 1)
        history.sweep()
        return removed

    def _check_base(self, name: str, head: Head, base_version: int | None) -> None:
        newest = 0 if head.record is None else head.number
        if base_version is not None and base_version != newest:
            state = f"the newest version of {name} is {newest}" if newest else f"{name} has no versions"
            raise ConflictError(f"base_version is {clip(base_version)}, but {state}", "base_version")

    def _make_room(self, size: int) -> None:
        if self._usage.estimate() + size <= self._limits.max_stored:
            return
        self._limits.check("max_stored", size, "this version")
        for name in self._names_ever_used():
            checkpoint()
            with suppress(StorageError):  # one damaged network should not stop the others
                self._history(name).sweep()
        what = "prune or delete networks to make room: with this version the store"
        self._limits.check("max_stored", self._usage.count() + size, what)

    def _names_ever_used(self) -> list[str]:
        return [name for folder in self._backend.folders(ROOT) if (name := name_of(folder))]

    def _exists(self, name: str) -> bool:
        return self._history(name).head().record is not None

    def _unknown(self, name: str) -> NotFoundError:
        nearest = get_close_matches(name, self._names_ever_used(), n=20, cutoff=0)
        return NotFoundError(f"no network is named {name}; {suggest(name, filter(self._exists, nearest))}", "name")


def _check_carried(name: str, newest: Version | None, blobs: Mapping[str, Parts | Blob]) -> None:
    available = newest.blobs.values() if newest else ()
    if any(isinstance(blob, Blob) and blob not in available for blob in blobs.values()):
        raise ConflictError(f"{name} was replaced or deleted during this call; send it again", "base_version")
