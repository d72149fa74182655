"""Machine code kept between runs. A folder that cannot be read or written only means compiling again."""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_FILES = 4096
_SEAL_BYTES = 32


def read(key: str) -> bytes | None:
    """The code will be run, so a file that is damaged, or that another user could have written, is passed over."""
    with suppress(OSError, RuntimeError), _path(key).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            kept = file.read()
            if _sealed(key, code := kept[:-_SEAL_BYTES]) == kept:
                return code
    return None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):  # pathlib raises the second where there is no home
        path = _path(key)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=path.suffix, delete=False) as draft:
            draft.write(_sealed(key, code))
        Path(draft.name).replace(path)
        if len(files := list(path.parent.glob(f"*{path.suffix}"))) > MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[: len(files) // 4]:
                old.unlink(missing_ok=True)


def _path(key: str) -> Path:
    given = os.environ.get("LOSSD_KERNEL_CACHE")
    folder = given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lossd", "kernels")
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.lossd-kernel")


def _sealed(key: str, code: bytes) -> bytes:
    return code + hashlib.sha256(key.encode() + code).digest()
