"""Named, numbered, immutable versions in a local folder or on S3. docs/store.md gives the rules and the format."""

import re
from pathlib import Path

from lossd.limits import Limits
from lossd.store.backend import Parts
from lossd.store.local import LocalBackend
from lossd.store.records import Blob, Version, check_name, digest_of
from lossd.store.store import Store
from lossd_client.errors import InvalidError

__all__ = ["DEFAULT_LOCATION", "Blob", "Parts", "Store", "Version", "check_name", "digest_of", "open_store"]

DEFAULT_LOCATION = "~/.local/share/lossd"

_S3_URL = re.compile(r"s3://(?P<bucket>[\w.-]+)(?P<prefix>(/[\w-][\w.=-]*)*)/?", re.ASCII | re.IGNORECASE)


def open_store(location: str, limits: Limits) -> Store:
    """The store in a folder or at `s3://BUCKET/PREFIX`. Nothing is read or created until it is used."""
    if not location.strip():
        raise InvalidError("the store's location is empty; give a folder or s3://BUCKET/PREFIX", "store")
    if "://" not in location:
        return Store(LocalBackend(Path(location).expanduser().absolute()), limits)
    if not (url := _S3_URL.fullmatch(location)):
        raise InvalidError(
            "the store should be a folder or s3://BUCKET/PREFIX, spelt in letters, digits and .-_=", "store"
        )
    try:
        from lossd.store.s3 import S3Backend
    except ModuleNotFoundError:
        raise InvalidError("a store on S3 needs obstore; install lossd with its `s3` extra", "store") from None
    return Store(S3Backend(url["bucket"], url["prefix"].lstrip("/")), limits)
