"""The scoreboard in Prometheus's format."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lossd.server.scoreboard import BUCKETS, Labels, Slot


def exposition(slots: list[Slot]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Workers(slots))
    return generate_latest(registry)


class _Workers(Collector):
    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        held, calls = np.sum([(slot.in_flight_bytes, slot.in_flight_calls) for slot in self._slots], axis=0)
        yield GaugeMetricFamily("lossd_in_flight_bytes", "Bytes that admission counts.", held)
        yield GaugeMetricFamily("lossd_in_flight_calls", "Calls queued or computing.", calls)
        yield from self._processes()

    def _requests(self) -> Iterator[Metric]:
        totals = Counter[Labels]()
        timings = defaultdict[tuple[str, str], np.ndarray](lambda: np.zeros(len(BUCKETS) + 2))
        for slot in self._slots:
            for labels, series in slot.recorded().items():
                totals[labels] += sum(series.counts)
                timings[labels.method, labels.route] += [*series.counts, series.seconds]
        requests = CounterMetricFamily("lossd_requests", "Requests answered.", labels=Labels._fields)
        for labels, count in totals.items():
            requests.add_metric(list(map(str, labels)), count)
        durations = HistogramMetricFamily(
            "lossd_request_seconds", "From headers to last byte.", labels=Labels._fields[:2]
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for route, (*counts, seconds) in timings.items():
            durations.add_metric(route, list(zip(bounds, accumulate(counts), strict=True)), seconds)
        yield from (requests, durations)

    def _processes(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for worker, slot in enumerate(self._slots):
            for read in ProcessCollector(pid=slot.pid.__int__, registry=None).collect():
                family = families.setdefault(read.name, Metric(read.name, read.documentation, read.type))
                family.samples += [sample._replace(labels={"worker": str(worker)}) for sample in read.samples]
        yield from families.values()
