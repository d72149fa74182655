"""Which files a name stands for, and their formats."""

import os
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, TextIO
from urllib.parse import unquote

from lossd_client.errors import InvalidError, LossdError, NotFoundError, UnreadableError, clip

STANDARD_INPUT = Path("-")
ARRAY_FORMATS = ("npy", "npz", "safetensors")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
_TEXT = {"csv": "csv tsv txt tab dat", "jsonl": "jsonl ndjson", "json": "json"}
_BINARY = {
    "parquet": "parquet pq parquet.gzip",
    "arrow": "arrow arrows feather ipc",
    "xlsx": "xlsx xlsm",
    **{name: name for name in ARRAY_FORMATS},
}
_FORMATS = {
    f".{ending}{packed}": name
    for name, endings in (_TEXT | _BINARY).items()
    for ending in endings.split()
    for packed in ("", *(COMPRESSIONS if name in _TEXT else ()))
}
_FIRST_BYTES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUMPY": "npy", b"{": "json"}


def split_spec(spec: str) -> tuple[Path, str | None]:
    """`PATH` or `PATH:COLUMNS` as its two parts. Either may have colons of its own."""
    ends = _path_ends(spec) or [len(spec)]
    end = next((end for end in ends if os.path.lexists(_path(spec[:end]))), ends[0])
    return _path(spec[:end]), spec[end + 1 :] or None


def is_file_spec(spec: str) -> bool:
    return bool(_path_ends(spec))


def format_of(path: Path) -> str | None:
    return next((name for ending, name in _FORMATS.items() if path.name.lower().endswith(ending)), None)


def files_in(path: Path) -> list[Path]:
    """A file is itself. A folder is the data files in and below it, as Spark and pandas write them."""
    if path == STANDARD_INPUT or not path.is_dir():
        return [path]
    if any((path / log).exists() for log in ("_delta_log", ".hoodie")):
        raise InvalidError(f"{path} is a Delta or Hudi table, whose files include deleted rows; export it as Parquet")
    visible = (each for each in path.rglob("*") if not any(part[0] in "._" for part in each.relative_to(path).parts))
    files = sorted(each for each in visible if format_of(each) and each.is_file())
    files = [each for each in files if each.stat().st_size or not is_from_spark(each)]  # a part with no rows
    if len({format_of(each) for each in files}) != 1:
        problem = "files of several formats" if files else "no file that lossd reads"
        example = f", as in '{path / '**' / f'*{files[0].suffix}'}'" if files else ""
        raise InvalidError(f"{path} is a folder with {problem}; name the files{example}")
    return files


def is_from_spark(path: Path) -> bool:
    """Whether it is a part of a job that has finished."""
    folder = next((each for each in path.parents if "=" not in each.name), path.parent)
    return path.name.startswith("part-") and (folder / "_SUCCESS").exists()


def partition_values(path: Path) -> dict[str, str]:
    """The columns that stand in the folders' names, as in `shop=a/part-0.parquet`."""
    pairs = (folder.partition("=") for folder in path.parent.parts)
    return {
        unquote(name): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


@contextmanager
def located(path: Path) -> Iterator[tuple[Path, str]]:
    """Where a file's bytes are, and their format. Each way in which reading them can fail becomes a message."""
    try:
        yield _locate(path)
    except LossdError:
        raise
    except UnicodeError:
        raise UnreadableError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({clip(error, 100)})"
        raise UnreadableError(f"{path} cannot be read: {reason}") from None


def _locate(path: Path) -> tuple[Path, str]:
    if path == STANDARD_INPUT:
        location = Path(_saved(sys.stdin).name)
        with location.open("rb") as file:
            head = file.read(16).removeprefix(b"\xef\xbb\xbf").lstrip()
        found: str | None = next((name for start, name in _FIRST_BYTES.items() if head.startswith(start)), "csv")
    elif not path.exists():
        raise NotFoundError(f"there is no file {clip(path, 300)}")
    elif path.is_fifo():
        raise InvalidError(f"{path} is a pipe; send it to standard input, and name that as -")
    else:
        location, found = path, format_of(path)
    if found is None:
        endings = ".csv, .tsv, .jsonl, .parquet, .feather, .xlsx, .npy, .npz or .safetensors"
        raise InvalidError(f"{path} is in no format that lossd reads; save it as {endings}")
    if not location.stat().st_size:
        raise UnreadableError(f"{'standard input' if path == STANDARD_INPUT else path} is empty")
    return location, found


@lru_cache(maxsize=1)
def _saved(stream: TextIO) -> IO[bytes]:
    """A pipe can be read only once, and a file is read several times. The copy lasts as long as the cache holds it."""
    copy = NamedTemporaryFile(prefix="lossd-", suffix=".txt")  # noqa: SIM115
    shutil.copyfileobj(stream.buffer, copy)
    copy.flush()
    return copy


def _path_ends(spec: str) -> list[int]:
    """Where a path may end. A folder needs a slash or columns, so that it cannot hide a column of its own name."""

    def is_path(name: str) -> bool:
        may_be_folder = bool(name) and (name != spec or "/" in name)
        return name == "-" or format_of(Path(name)) is not None or (may_be_folder and os.path.isdir(_path(name)))  # noqa: PTH112

    ends = [len(spec), *(place for place, character in enumerate(spec) if character == ":")]
    return [end for end in ends if is_path(spec[:end])]


def _path(name: str) -> Path:
    """Not every shell expands the tilde in `input=~/a.npy`. `Path.expanduser` would raise for Excel's `~$a.csv`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111
