"""Measuring rivals in turn, so that a noisy machine slows them all alike."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import TypeAlias

Probe: TypeAlias = Callable[[], float]


def interleaved(probes: Mapping[str, Probe], rounds: int) -> dict[str, float]:
    """Medians of shuffled rounds, after two to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in probes}
    for _ in range(2 + rounds):
        for name in random.sample(list(probes), len(probes)):
            samples[name].append(probes[name]())
    return {name: statistics.median(values[2:]) for name, values in samples.items()}


def speed_up(column: str, figures: Mapping[str, float], rival: str) -> float:
    return figures["lossd"] / figures[rival] if column.endswith("req/s") else figures[rival] / figures["lossd"]


def report(column: str, figures: Mapping[str, float]) -> None:
    rate = column.endswith("req/s")
    print(column if rate else f"{column}, ms")
    for name, figure in figures.items():
        ratio = speed_up(column, figures, name)
        verdict = f"lossd is {ratio:.2f}x as fast" if ratio >= 1 else f"lossd takes {1 / ratio:.2f}x as long"
        print(f"  {name:16}{figure:10.{0 if rate else 2}f}  {'' if name == 'lossd' else verdict}", flush=True)
