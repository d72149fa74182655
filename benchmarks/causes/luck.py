"""How often a wrong number that has no cause is given one."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import lossd
from lossd.engine.catalogue import example, losses
from lossd.limits import Limits
from lossd.verify import diagnosis

# How the candidate reaches lossd, and the type of its call.
FORMS: dict[str, tuple[Callable[[float], Any], str]] = {
    "float32": (np.float32, "float32"),
    "4 decimals": (lambda number: round(number, 4), "float32"),
    "float16": (np.float16, "float16"),
}


def named_causes(form: str, count: int, seed: int = 0) -> Iterator[list[str]]:
    """For each of `count` failures, the causes named. The plain losses take turns, each on its own example."""
    random, (written, dtype) = np.random.default_rng(seed), FORMS[form]
    plain = [loss for loss in losses().values() if loss.plain and loss.outputs == ("loss",)]
    while count:
        loss = plain[random.integers(len(plain))]
        request: dict[str, Any] = example(loss) | {"dtype": dtype, "grad": False}
        right = lossd.compute(loss.name, **request).loss
        if np.size(right) > 1:
            continue
        # Off by between 1% and a factor of 3, either way.
        wrong = float(right) * np.exp(random.choice([-1, 1]) * np.exp(random.uniform(np.log(0.01), np.log(1.1))))
        candidate = {"outputs": {"loss": written(float(wrong))}}
        reply = diagnosis.prepare(loss, request | {"candidate": candidate}, Limits(), "cpu").run()
        if reply["verdict"] == "fail":
            count -= 1
            yield [cause["slug"] for cause in reply["causes"] if cause["slug"] != "unexplained"]
