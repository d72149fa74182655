"""Keys as files in a folder, synced so that they outlast a power cut."""

import errno
import logging
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lossd.store.backend import ABANDONED_AFTER, Entry, Parts
from lossd_client.errors import StorageError

log = logging.getLogger(__name__)

_SCRATCH = "scratch"
_PRIVATE = 0o700
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Pruning and deleting write before they free anything. On a full disk this file makes way for them.
_RESERVE, _RESERVE_SIZE = "reserve", 16 * 1024


@contextmanager
def _explained() -> Iterator[None]:
    """The log gets the path; the caller gets only the cause."""
    try:
        yield
    except OSError as error:
        log.error("the store failed: %s", error)
        if error.errno in _FULL:
            message = "the store's disk is full; prune or delete networks, or give it more space"
            raise StorageError(message, code="storage_full") from None
        raise StorageError(f"the store's folder cannot be used: {error.strerror} (LOSSD_STORE)") from None


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self._root = root

    @_explained()
    def check_writable(self) -> None:
        nearest = next(folder for folder in (self._root, *self._root.parents) if folder.exists())
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, "it is not writable", str(nearest))

    @_explained()
    def get(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            return None

    @_explained()
    def put(self, key: str, parts: Parts) -> None:
        with suppress(FileExistsError):
            self._write(self._root / _RESERVE, [bytes(_RESERVE_SIZE)], self._root)
        path = self._root / key
        self._write(path, parts, path.parent)
        _sync(path.parent)

    @_explained()
    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        with self._staged(data, path.parent) as staged:
            try:
                path.hardlink_to(staged)  # unlike a rename, a link never overwrites
            except FileExistsError:
                return False
        # The folders above may be the work of another writer that has not synced them yet.
        for folder in Path(key).parents:
            _sync(self._root / folder)
        return True

    @_explained()
    def replace(self, key: str, data: bytes) -> None:
        path = self._root / key
        with self._staged(data, path.parent) as staged:
            staged.replace(path)
        _sync(path.parent)

    @_explained()
    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._root / key).unlink(missing_ok=True)

    @_explained()
    def entries(self, folder: str, after: str = "") -> list[Entry]:
        found = []
        for child in self._children(folder):
            key = f"{folder}/{child.name}"
            if child.is_dir():
                found += self.entries(key, after)
            elif key > after:
                with suppress(FileNotFoundError):  # removed since it was listed
                    status = child.stat()
                    found.append(Entry(key, status.st_size, status.st_mtime))
        return found

    @_explained()
    def folders(self, folder: str) -> list[str]:
        return [child.name for child in self._children(folder) if child.is_dir()]

    def _children(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._root / folder))
        except FileNotFoundError:
            return []

    @contextmanager
    def _staged(self, data: bytes, destination: Path) -> Iterator[Path]:
        """A complete, synced file, ready to be given its real name in the folder `destination`."""
        self.delete([entry.key for entry in self.entries(_SCRATCH) if time.time() - entry.modified > ABANDONED_AFTER])
        path = self._root / _SCRATCH / secrets.token_hex(16)
        try:
            try:
                self._write(path, [data], destination)
            except OSError as error:
                if error.errno not in _FULL:
                    raise
                self.delete([_RESERVE])
                self._write(path, [data], destination)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _write(self, path: Path, parts: Parts, destination: Path) -> None:
        """A new file, with the permissions that are due in the folder `destination`."""
        self._make_folder(path.parent)
        self._make_folder(destination)
        file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            with file:
                _share(path, self._mode_in(destination) & 0o666)
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _make_folder(self, folder: Path) -> None:
        if folder.is_dir():
            return
        self._make_folder(folder.parent)
        try:
            folder.mkdir(_PRIVATE if folder.is_relative_to(self._root) else 0o777)
        except FileExistsError:
            pass  # made by another writer meanwhile
        else:
            if self._root in folder.parents:
                _share(folder, self._mode_in(folder.parent))
        _sync(folder.parent)

    def _mode_in(self, folder: Path) -> int:
        """New entries take their folder's permissions, but start private unless the store is writable by others."""
        mode = stat.S_IMODE(folder.stat().st_mode)
        shared_volume = mode & (stat.S_IWGRP | stat.S_IWOTH) and not mode & stat.S_ISVTX
        return mode if folder != self._root or shared_volume else _PRIVATE


def _share(path: Path, mode: int) -> None:
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        with suppress(PermissionError):  # a network mount may fix the modes of all its files
            path.chmod(mode)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
