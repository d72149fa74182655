"""Prometheus metrics. With several workers, each writes to a shared folder that any of them can sum."""

import os
from functools import cache
from pathlib import Path

import prometheus_client as prometheus
from prometheus_client import multiprocess

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)

_REQUESTS = prometheus.Counter("lossd_requests", "Requests answered.", ["route", "loss", "status"])
_SECONDS = prometheus.Histogram("lossd_request_seconds", "From headers to last byte.", ["route"], buckets=_BUCKETS)
BYTES_IN_FLIGHT = prometheus.Gauge("lossd_in_flight_bytes", "Bytes that admission counts.", multiprocess_mode="livesum")
CALLS_IN_FLIGHT = prometheus.Gauge("lossd_in_flight_calls", "Calls queued or computing.", multiprocess_mode="livesum")


def record(route: str, loss: str, status: int, seconds: float) -> None:
    """`route` is a template and `loss` a name from the catalogue, so a caller cannot invent labels."""
    requests, durations = _series(route, loss, status)
    requests.inc()
    durations.observe(seconds)


@cache
def _series(route: str, loss: str, status: int) -> tuple[prometheus.Counter, prometheus.Histogram]:
    return _REQUESTS.labels(route, loss, status), _SECONDS.labels(route)


def exposition() -> bytes:
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if not folder:
        return prometheus.generate_latest()
    for gauges in Path(folder).glob("gauge_livesum_*.db"):
        try:
            os.kill(pid := int(gauges.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
    registry = prometheus.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
