"""What each worker is doing and has done, in memory that the workers and their supervisor share.

A worker writes only to its own slot, so nothing is locked. The memory is allocated whole at the start and has no name,
so a full or cleaned temp folder cannot touch it. A worker's replacement takes over its slot and its counts.
"""

import os
from bisect import bisect_left
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_char, c_double, c_int64
from typing import NamedTuple

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
_MOST_SERIES = 4096
_LABEL_BYTES = 176
_FAILURE_BYTES = 2048


class Labels(NamedTuple):
    method: str
    route: str
    loss: str
    status: int


class Series(Structure):
    _fields_ = (("labels", c_char * _LABEL_BYTES), ("seconds", c_double), ("counts", c_int64 * (len(BUCKETS) + 1)))


class Slot(Structure):
    _fields_ = (
        ("pid", c_int64),
        ("in_flight_bytes", c_int64),
        ("in_flight_calls", c_int64),
        ("computing_calls", c_int64),
        ("silent_seconds", c_double),  # the supervisor counts up, and the worker's event loop sets it back
        ("device_lost", c_bool),
        ("stuck", c_bool),
        ("has_served", c_bool),
        ("failure", c_char * _FAILURE_BYTES),  # why the worker could not start
        ("series_count", c_int64),
        ("series", Series * _MOST_SERIES),
    )

    def vacate(self) -> None:
        self.pid = self.in_flight_bytes = self.in_flight_calls = self.computing_calls = 0
        self.silent_seconds = 0.0
        self.device_lost, self.stuck, self.failure = False, False, b""

    def report_failure(self, message: str) -> None:
        self.failure = message.encode(errors="replace")[:_FAILURE_BYTES]

    def recorded(self) -> dict[Labels, Series]:
        found = {}
        for series in self.series[: self.series_count]:
            method, route, loss, status = series.labels.decode().split("\n")
            found[Labels(method, route, loss, int(status))] = series
        return found


class Scoreboard:
    """One worker's view. With no `slots` it is the only worker."""

    def __init__(self, slots: Sequence[Slot] = (), index: int = 0) -> None:
        self.slots = list(slots) or [Slot()]
        self.own = self.slots[index]
        self.own.pid = os.getpid()
        self._series: dict[tuple[str, str, str, int], Series] = dict(self.own.recorded().items())

    def record(self, labels: tuple[str, str, str, int], seconds: float) -> None:
        if series := self._series.get(labels) or self._add_series(labels):
            series.counts[bisect_left(BUCKETS, seconds)] += 1
            series.seconds += seconds

    def _add_series(self, labels: tuple[str, str, str, int]) -> Series | None:
        text = "\n".join(map(str, labels)).encode()
        if self.own.series_count == _MOST_SERIES or len(text) > _LABEL_BYTES:
            return None
        series: Series = self.own.series[self.own.series_count]
        series.labels = text
        self.own.series_count += 1  # last, so that a reader never meets a series without its labels
        self._series[labels] = series
        return series
