"""What the routes of one worker share."""

import asyncio
from functools import cached_property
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
        self._release: asyncio.TimerHandle | None = None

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

    def release_memory_soon(self) -> None:
        """Once large requests have stopped coming."""
        if self._release:
            self._release.cancel()
        if not self.scoreboard.own.in_flight_calls:
            loop = asyncio.get_running_loop()
            self._release = loop.call_later(KEPT_SECONDS, loop.run_in_executor, None, heap.release)
