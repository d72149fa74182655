"""The one way from a caller in this process to the engine: a client's methods, with no HTTP and no encoding."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from lossd_client import Client, InvalidError
from lossd_client._calls import ApiCall, WarningHandler
from lossd_client.client import Methods
from lossd_client.errors import warn
from lossd_client.functional import Functional

if TYPE_CHECKING:
    from lossd.local.routes import Routes

T = TypeVar("T")


class LocalClient(Methods):
    """`settings` take the place of their `LOSSD_*` variables."""

    def __init__(self, *, on_warning: WarningHandler = warn, **settings: Any) -> None:
        self._on_warning, self._settings = on_warning, settings
        self.functional = Functional(self)

    def __repr__(self) -> str:
        return "lossd"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_routes"}

    @cached_property
    def _routes(self) -> "Routes":
        # torch takes seconds to import, which `lossd --help` and commands with --url need not pay.
        from lossd.local.routes import Routes

        return Routes(self._settings)

    def _send(self, call: ApiCall[T]) -> T:
        return call.finish(self._routes.answer(call), self._on_warning)


def connect(
    url: str | None, store: str | None = None, *, on_warning: WarningHandler = warn
) -> AbstractContextManager[Methods]:
    """The server at `url`, or without one this process."""
    if url is None:
        given = {} if store is None else {"store": store}
        return nullcontext(LocalClient(on_warning=on_warning, **given))
    if store is not None:
        raise InvalidError("a server has its own store; give --store, or --url (or LOSSD_URL), but not both")
    return Client(url, on_warning=on_warning)
