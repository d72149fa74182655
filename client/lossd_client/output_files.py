"""The one way in which the commands and the client write a file."""

import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from lossd_client.errors import InvalidError, LossdError

FilePath: TypeAlias = str | os.PathLike[str]


@contextmanager
def output_file(
    path: FilePath, *, is_ours: Callable[[Path], bool], inputs: Iterable[FilePath] = (), force: bool = False
) -> Iterator[Path]:
    """Yield a draft to write, which takes the place of `path` only if the block ends without an error.

    Enter before the work, so that a refusal comes early. `path` is never one of `inputs`. Without `force`, a file that
    is already there must be empty, or one that `is_ours` recognises as an earlier output. A pipe, a terminal or
    standard output is sent the finished draft. The draft has the name of `path`, in a private folder of its own.
    """
    path, inputs = Path(path), [Path(each) for each in inputs]
    _check(path, is_ours, inputs, force)
    streamed = is_stream(path)
    target = Path(os.path.realpath(path))  # a symbolic link stays, and leads to the new file
    try:
        folder = TemporaryDirectory(prefix=".lossd-", dir=None if streamed else target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    with folder:
        draft = Path(folder.name, path.name)
        try:
            yield draft
            if streamed:
                _send(draft, path)
            else:
                _check(path, is_ours, inputs, force)  # a file may have appeared during the work
                _replace(draft, target)
        except OSError as error:
            if error.errno and str(error.filename or draft) == str(draft):
                error.filename, error.filename2 = str(path), None
            raise


def is_stream(path: Path) -> bool:
    """Whether `path` is written to in place: a pipe, a terminal, or wherever this process prints."""
    return path.is_fifo() or path.is_char_device() or _standard_descriptor(path) is not None


def is_standard_output(path: Path) -> bool:
    return _standard_descriptor(path) == 1


def _check(path: Path, is_ours: Callable[[Path], bool], inputs: list[Path], force: bool) -> None:
    if path.is_fifo() or path.is_char_device():
        return
    if any(_same_file(path, each) for each in inputs):
        raise InvalidError(f"{path} is already an input or an output; write to another file", code="exists")
    if is_stream(path):
        return
    if (path.exists() and not path.is_file()) or not Path(os.path.realpath(path)).parent.is_dir():
        raise InvalidError(f"{path} cannot be written: name a file in a folder that exists")
    if force or not path.exists():
        return
    fix = "choose another name, or replace it with --force (in Python, force=True)"
    if not os.access(path, os.W_OK):
        raise InvalidError(f"{path} is read-only; {fix}", code="exists")
    with suppress(LossdError, ValueError, OSError):  # what `is_ours` cannot read is not ours
        if not path.stat().st_size or is_ours(path):
            return
    raise InvalidError(f"{path} exists, and is not an earlier output of this command; {fix}", code="exists")


def _same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _standard_descriptor(path: Path) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _send(draft: Path, path: Path) -> None:
    # Opening /dev/stdout anew would empty a file that the shell appends to.
    descriptor = _standard_descriptor(path)
    sys.stdout.flush()
    with draft.open("rb") as source, open(descriptor or path, "wb", closefd=not descriptor) as stream:
        shutil.copyfileobj(source, stream)


def _replace(draft: Path, target: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        old = target.stat()
        if hasattr(os, "chown"):
            for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError):  # only root may give a file away
                    os.chown(draft, owner, group)
        draft.chmod(stat.S_IMODE(old.st_mode))
    draft.replace(target)
