"""What the routes of one worker share."""

from functools import cached_property
from typing import TYPE_CHECKING

from lossd import devices
from lossd.server.admission.scheduler import Scheduler
from lossd.settings import Settings
from lossd.store import open_store

if TYPE_CHECKING:
    from lossd.networks import Networks


class Service:
    def __init__(self, settings: Settings) -> None:
        devices.choose(settings.device)
        self.settings = settings
        self.scheduler = Scheduler(settings)
        self.store = open_store(settings.store, settings)
        self.smallest_size_limit = min(settings.max_body, settings.max_json)

    @cached_property
    def networks(self) -> "Networks":
        from lossd.networks import Networks

        return Networks(self.store, self.settings, self.settings.device)
