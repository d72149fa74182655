"""The bytes of requests and replies that a worker holds, against `max_in_flight`."""

import threading

from lossd.server.scoreboard import Slot
from lossd_client.errors import UnavailableError

_BACKLOGS_SHARE = 0.25
_FULL = "the server holds as many bytes as it may (LOSSD_MAX_IN_FLIGHT); try again shortly"


class Reservation:
    """One request's share."""

    body = 0
    reply = 0


class InFlight:
    def __init__(self, limit: int, slot: Slot) -> None:
        self._limit, self._slot = limit, slot
        self._bodies = self._replies = self._backlogs = 0
        self._lock = threading.RLock()

    def admit_body(self, held: Reservation, count: int) -> None:
        """A lone request is never too large for this."""
        with self._lock:
            others = self._bodies + self._replies - held.body
            if others and count > held.body and others + count > self._limit:
                raise UnavailableError(_FULL)
            self.hold(held, count, 0)

    def admit_reply(self, held: Reservation, count: int) -> None:
        """Before it is made. One reply is always let through, or bodies that fill the limit could never finish."""
        with self._lock:
            if self._replies and self._bodies + self._replies + count > self._limit:
                raise UnavailableError(_FULL)
            self.hold(held, held.body, count)

    def admit_backlog(self, held: Reservation, count: int) -> None:
        """What a connection has read of pipelined requests. Together these may take only a share of the limit."""
        with self._lock:
            others = self._backlogs - held.body
            if others and count > held.body and others + count > self._limit * _BACKLOGS_SHARE:
                raise UnavailableError(_FULL)
            self._backlogs = others + count
            self.hold(held, count, 0)

    def hold(self, held: Reservation, body: int, reply: int) -> None:
        """Count bytes that exist already."""
        with self._lock:
            self._bodies += body - held.body
            self._replies += reply - held.reply
            held.body, held.reply = body, reply
            self._slot.in_flight_bytes = self._bodies + self._replies
