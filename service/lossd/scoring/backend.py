"""Where losses are computed: on a server, or in this process."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from lossd.local import connect
from lossd.settings import Settings
from lossd_client.client import Methods


@dataclass(frozen=True)
class EngineAddress:
    """Only an address, so that it can travel to a Dask worker. Each machine uses its own LOSSD_TOKEN."""

    url: str | None = None
    store: str | None = None
    module: str | None = None  # that declares the loss, which may be a plug-in's

    def pinned(self, loss: str) -> "EngineAddress":
        """The same store and loss for a process with another working folder, and other variables."""
        if self.url:
            return self
        from lossd.engine.catalogue import find  # it imports torch, which scoring on a server does without

        store = self.store or Settings().store
        folder = store if "://" in store else str(Path(store).expanduser().absolute())
        return replace(self, store=folder, module=find(loss).function.__module__)

    def open(self) -> AbstractContextManager[Methods]:
        """Warnings are left in the results, to be told once and with their place in the file."""
        if self.module:
            from lossd.engine.plugins import import_plugins

            import_plugins([self.module])
        return connect(self.url, self.store, on_warning=lambda _: None)
