"""What can go wrong. The engine raises these, and the client raises them again on its side of the wire."""

import inspect
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import islice
from textwrap import shorten
from typing import Any


class LossdError(Exception):
    """The root of every error. `code` is for programs; `field` is the dotted path of the part at fault.

    `index` is the position in that tensor, where one element is at fault.
    """

    code = "internal"
    request_id: str | None = None  # by which a server's log knows the request

    def __init__(
        self, message: str, field: str | None = None, code: str | None = None, index: Sequence[int] | None = None
    ) -> None:
        super().__init__(message)
        self.field = field
        self.code = code or self.code
        self.index = None if index is None else tuple(index)

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {
            "error": str(self),
            "code": self.code,
            "field": self.field and clip(self.field, 200),
        }
        return document if self.index is None else document | {"index": list(self.index)}


class DTypeError(LossdError, TypeError):
    """A value is not a tensor, or its element type is refused."""

    code = "dtype"


class InvalidError(LossdError, ValueError):
    """The call makes no sense as it stands; `code` says how (`shape`, `out_of_range`, `param`, `device`, ...)."""

    code = "invalid"


class UnreadableError(InvalidError):
    """The bytes are not in the format they claim."""

    code = "unreadable"


class NotFoundError(InvalidError):
    """No loss, network or version has that name."""

    code = "not_found"


class LimitError(InvalidError):
    """The call is over a limit of size, memory or work."""

    code = "limit"


class ConflictError(InvalidError):
    """The write was based on a version that is no longer the newest."""

    code = "conflict"


class AccessError(LossdError):
    """The token is missing or wrong (`unauthorized`), or the host or origin is foreign (`forbidden`)."""

    code = "unauthorized"


class UnavailableError(LossdError):
    """The call may succeed later: the server is `overloaded` or `unreachable`, or the upload `stalled`."""

    code = "overloaded"
    retry_after: float | None = None


class StorageError(LossdError):
    """The store failed (`storage`), is full (`storage_full`) or holds a damaged file (`damaged`)."""

    code = "storage"


class LossdWarning(UserWarning):
    """A call was legal but suspicious. `code` is for programs."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


def warn(warning: LossdWarning) -> None:
    """Hand a warning to Python, as coming from the line that called lossd."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("lossd", "lossd_client"):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def clip(text: object, length: int = 60) -> str:
    """A caller's text, short and printable enough to stand in a message."""
    shown = str(text)[: length + 1].encode(errors="replace").decode()
    return shown if len(shown) <= length else shown[:length] + "..."


def suggest(wrong: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known names, or else the first few."""
    names = {name.lower(): name for name in known}
    word = clip(wrong).lower()
    # difflib alone finds nothing near to `mse` or `hubr`, which are short beside the names that they begin.
    holding = sorted((name for name in names if word in name), key=len) if len(word) > 2 else []
    near = list(dict.fromkeys(holding + get_close_matches(word, names, n=3)))[:3]
    if near := near or [name for name in names if len(word) > 2 and name.startswith(word[:3])][:3]:
        return f"did you mean {' or '.join(names[name] for name in near)}?"
    listed = shorten(", ".join(islice(names.values(), 50)), 160, placeholder=" ...")
    return f"choose from {listed}" if names else "there are none"
