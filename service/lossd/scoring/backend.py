"""Where losses are computed: on a server, or in this process behind the same four methods."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lossd.settings import Settings
from lossd.store import open_store
from lossd_client import Client, Result
from lossd_client.wire.json_form import Document

if TYPE_CHECKING:
    from lossd.networks import Networks


class InProcess:
    """The engine with no encoding on the way. It is imported late, so that scoring on a server never loads torch."""

    def __init__(self, store: str | None) -> None:
        self._settings = Settings(store=store) if store else Settings()

    def describe(self, name: str) -> Document:
        from lossd.engine.catalogue import describe, find

        return describe(find(name))

    def describe_network(self, name: str, *, version: int | None) -> Document:
        return self._networks.describe(name, version)

    def compute(self, name: str, inputs: Mapping[str, Any], params: Mapping[str, Any], **options: Any) -> Result:
        from lossd.engine.compute import prepare

        request = {"inputs": inputs, "params": params, **options}
        return Result._of(prepare(name, request, self._settings, self._settings.device).run())

    def evaluate(
        self, name: str, inputs: Mapping[str, Any], targets: Mapping[str, Any], *, version: int | None, **options: Any
    ) -> Result:
        return Result._of(
            self._networks.evaluate(name, {"inputs": inputs, "targets": targets, **options}, version).run()
        )

    @cached_property
    def _networks(self) -> "Networks":
        from lossd.networks import Networks

        return Networks(open_store(self._settings.store, self._settings), self._settings, self._settings.device)


@dataclass(frozen=True)
class Backend:
    """Only an address, so that it can travel to a Dask worker. Each machine uses its own LOSSD_TOKEN."""

    url: str | None = None
    store: str | None = None

    def pinned(self) -> "Backend":
        """The same store for a process with another working folder, and other variables."""
        store = self.store or Settings().store
        return replace(self, store=store if "://" in store else str(Path(store).expanduser().absolute()))

    @contextmanager
    def open(self) -> Iterator[Client | InProcess]:
        if self.url:
            with Client(self.url) as client:
                yield client
        else:
            yield InProcess(self.store)
