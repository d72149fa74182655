"""After `pip install .` in this folder, run `pytest`."""

import math

import torch

import lossd
from lossd.testing import assert_loss


def test_cauchy_of_an_error_of_one_scale_is_log_two() -> None:
    result = lossd.compute("acme.cauchy", {"input": [5.0], "target": [3.0]}, {"scale": 2.0}, grad=["input"])
    assert math.isclose(result.loss, math.log(2)) and math.isclose(result.grads["input"][0], 0.5)


def test_a_port_of_cauchy_agrees() -> None:
    def port(input: torch.Tensor, target: torch.Tensor, scale: float = 1.0, reduction: str = "mean") -> torch.Tensor:
        values = torch.log1p(((input - target) / scale) ** 2)
        return values if reduction == "none" else values.sum() if reduction == "sum" else values.mean()

    assert_loss(port, "acme.cauchy")
