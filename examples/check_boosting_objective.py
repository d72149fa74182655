"""Check the gradient and Hessian of a custom LightGBM or XGBoost objective.

Start a server, then: python examples/check_boosting_objective.py
"""

import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lossd_client import Client

Vector: TypeAlias = NDArray[np.float64]
Objective: TypeAlias = Callable[[Vector, Vector], tuple[Vector, Vector]]


def log_cosh(labels: Vector, scores: Vector) -> tuple[Vector, Vector]:
    error = scores - labels
    return np.tanh(error), 1 / np.cosh(error) ** 2


def log_cosh_with_a_slip(labels: Vector, scores: Vector) -> tuple[Vector, Vector]:
    error = scores - labels
    return np.tanh(error), 1 / np.cosh(error)


def check(lossd: Client, objective: Objective) -> None:
    labels, scores = np.random.default_rng(0).normal(size=(2, 100))
    grad, hessian = objective(labels, scores)
    # A booster takes each row's own derivatives, which are those of the sum.
    verdict = lossd.verify(
        "log_cosh_loss",
        {"input": scores, "target": labels},
        {"reduction": "sum"},
        candidate={"grads": {"input": grad}, "hessians": {"input": hessian}},
    )
    print(objective.__name__, verdict.verdict, *(name for name, found in verdict.checks.items() if not found["ok"]))


if __name__ == "__main__":
    with Client(os.environ.get("LOSSD_URL", "http://127.0.0.1:8000")) as client:
        check(client, log_cosh)
        check(client, log_cosh_with_a_slip)
