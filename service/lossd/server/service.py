"""What the routes of one worker share."""

import asyncio
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from lossd import devices
from lossd.server.admission import heap
from lossd.server.admission.reservations import InFlight
from lossd.server.admission.scheduler import Scheduler
from lossd.server.scoreboard import Scoreboard
from lossd.settings import Settings
from lossd.store import open_store
from lossd_client.errors import UnavailableError
from lossd_client.wire.buffers import KEPT_SECONDS

if TYPE_CHECKING:
    from lossd.networks import Networks


class Service:
    def __init__(self, settings: Settings, scoreboard: Scoreboard) -> None:
        devices.choose(settings.device)
        self.settings, self.scoreboard = settings, scoreboard
        self.scheduler = Scheduler(settings, scoreboard)
        self.in_flight = InFlight(settings.max_in_flight, scoreboard.own)
        self.store = open_store(settings.store, settings)
        self._release_due, self._has_garbage = 0.0, False

    @cached_property
    def networks(self) -> "Networks":
        from lossd.networks import Networks

        return Networks(self.store, self.settings, self.settings.device)

    def check_health(self) -> None:
        """Of the whole server, since a probe reaches one worker by chance."""
        self.examine()
        if any(slot.device_lost for slot in self.scoreboard.slots):
            raise UnavailableError("CUDA has failed, and only a restart mends that", code="device_lost")
        if any(slot.stuck for slot in self.scoreboard.slots):
            raise UnavailableError("a worker's calls are long past their deadline, and will not stop", code="stuck")

    def examine(self) -> None:
        """Put this worker's state on the scoreboard."""
        slot = self.scoreboard.own
        slot.device_lost, slot.stuck, slot.silent_seconds = devices.context_lost(), self.scheduler.is_stuck(), 0

    def keep_memory(self) -> None:
        """A large request has ended, and the next may come soon."""
        self._release_due, self._has_garbage = monotonic() + KEPT_SECONDS, True

    def release_memory_if_due(self) -> None:
        """Now and then, unless large requests keep coming."""
        if monotonic() > self._release_due:
            asyncio.get_running_loop().run_in_executor(None, heap.release, self._has_garbage)
            self._release_due, self._has_garbage = monotonic() + KEPT_SECONDS, False
