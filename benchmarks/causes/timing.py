"""How long a verdict with its causes takes."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lossd.testing import verify


class Timing(NamedTuple):
    case: str
    seconds: float
    processor_seconds: float
    found: str


def _smoothed(logits: Tensor, labels: Tensor, smoothing: float = 0.1, spread: float = 0.1) -> Tensor:
    log_probs = logits.log_softmax(1)
    return -((1 - smoothing) * log_probs.gather(1, labels[:, None])[:, 0] + spread * log_probs.mean(1)).mean()


def timings(rows: int, classes: int) -> Iterator[Timing]:
    """Cross-entropy with label smoothing, and its gradient. Numbers that nothing explains take longest."""
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(rows, classes, generator=generator)).requires_grad_()
    labels = torch.randint(classes, (rows,), generator=generator)
    losses = {
        "right": functional.cross_entropy(logits, labels, label_smoothing=0.1),
        "a named fault": _smoothed(logits.softmax(1), labels),
        "one edit": _smoothed(logits, labels, spread=0.9),
        "two causes": _smoothed(logits, (labels + 1) % classes) * rows,
        "no cause": _smoothed(logits, labels) * 1.2345,
    }
    for case, loss in losses.items():
        candidate: dict[str, Any] = {"outputs": {"loss": loss.detach()}}
        candidate["grads"] = {"input": torch.autograd.grad(loss, logits)[0]}
        inputs, started, used = {"input": logits, "target": labels}, time.perf_counter(), time.process_time()
        verdict = verify("cross_entropy", inputs, {"label_smoothing": 0.1}, candidate=candidate)
        found = [cause["slug"] for cause in verdict.causes] + [warning["code"] for warning in verdict.warnings]
        yield Timing(case, time.perf_counter() - started, time.process_time() - used, ", ".join(found) or "pass")
