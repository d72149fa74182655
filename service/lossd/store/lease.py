"""Writers of one name take turns. The lease is advisory: the store stays consistent if two ever hold it at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lossd.limits import checkpoint
from lossd.store.backend import Backend
from lossd.store.records import folder_of
from lossd_client.errors import StorageError, UnavailableError

EXPIRY = 5.0  # seconds without a renewal, after which the holder is taken for dead
LONGEST_WAIT = 60.0
_POLL = 0.02


@contextmanager
def lease(backend: Backend, name: str) -> Iterator[None]:
    """The lease is a file that holds the time of its last renewal."""
    key, released = f"leases/{folder_of(name)}", threading.Event()

    def renew() -> None:
        while not released.wait(EXPIRY / 5):
            with suppress(StorageError):
                backend.replace(key, _now())

    _acquire(backend, key, name)
    renewer = threading.Thread(target=renew, name="lossd-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(StorageError):  # it expires by itself
            backend.delete([key])


def _acquire(backend: Backend, key: str, name: str) -> None:
    started = time.monotonic()
    while not backend.create(key, _now()):
        while (renewed := backend.get(key)) is not None:
            if _expired(renewed):
                return backend.replace(key, _now())
            waited = time.monotonic() - started
            if waited > LONGEST_WAIT:
                raise UnavailableError(f"another call has been writing {name} for {waited:.0f} s; try again after it")
            checkpoint()
            time.sleep(_POLL + waited / 200)
    return None


def _now() -> bytes:
    return b"%f" % time.time()


def _expired(renewed: bytes) -> bool:
    try:
        return not abs(time.time() - float(renewed)) < EXPIRY
    except ValueError:
        return True
