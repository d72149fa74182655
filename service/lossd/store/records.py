"""What a stored version is, and how it and its name are written down."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lossd.store.backend import Parts
from lossd_client.errors import InvalidError, StorageError, clip

FORMAT = 1

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_RECORD_FOLLOWS = b', "record": '


@dataclass(frozen=True, slots=True)
class Blob:
    """Stored bytes. Equal digests mean equal contents, so a cache keyed by `digest` is never stale."""

    file: str
    digest: str
    size: int


@dataclass(frozen=True, slots=True)
class Version:
    name: str
    number: int
    manifest: Mapping[str, Any]
    blobs: Mapping[str, Blob]
    created: str  # ISO 8601, in UTC
    first: int  # the first version since the name was last deleted


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        rule = "up to 100 letters, digits, '.', '_' and '-', starting with a letter or digit"
        raise InvalidError(f"{clip(name)!r} cannot name a network; use {rule}", "name")


def folder_of(name: str) -> str:
    """`MyNet` becomes `!my!net`, and so stays apart from `mynet` on a file system that ignores case."""
    check_name(name)
    return re.sub("[A-Z]", lambda capital: "!" + capital[0].lower(), name)


def name_of(folder: str) -> str | None:
    """The inverse of `folder_of`, and None for a folder that is not ours."""
    name = re.sub("!([a-z])", lambda escape: escape[1].upper(), folder)
    return name if _NAME.fullmatch(name) and folder_of(name) == folder else None


def digest_of(parts: Parts) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def size_of(parts: Parts) -> int:
    return sum(memoryview(part).nbytes for part in parts)


def encode(version: Version, writer: str) -> bytes:
    """JSON with a checksum of its own text. `writer` lets a writer tell its record from any other."""
    blobs = {role: [blob.file, blob.digest, blob.size] for role, blob in version.blobs.items()}
    fields = {"created": version.created, "first": version.first, "manifest": dict(version.manifest)}
    record = json.dumps({"writer": writer, "blobs": blobs, **fields}).encode()
    return f'{{"format": {FORMAT}, "sha256": "{digest_of([record])}"'.encode() + _RECORD_FOLLOWS + record + b"}"


def decode(name: str, number: int, data: bytes) -> Version:
    try:
        document = json.loads(data)
        if document["format"] > FORMAT:
            message = f"version {number} of {name} was stored by a newer lossd; upgrade this one to read it"
            raise StorageError(message, code="newer_format")
        intact = document["sha256"] == digest_of([data.partition(_RECORD_FOLLOWS)[2][:-1]])
    except (ValueError, TypeError, KeyError):
        intact = False
    if not intact:
        raise damaged(name, number, "record")
    record = document["record"]
    blobs = {role: Blob(*fields) for role, fields in record["blobs"].items()}
    return Version(name, number, record["manifest"], blobs, record["created"], record["first"])


def damaged(name: str, number: int, part: str) -> StorageError:
    fix = "restore it from a backup, or delete the network and upload it again"
    return StorageError(f"version {number} of {name} is damaged in the store (its {part}); {fix}", code="damaged")
