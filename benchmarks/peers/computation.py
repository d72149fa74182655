"""The workloads' inputs, and the computation as a torch user would write it."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PORT = int(os.getenv("PORT", "0"))
SHAPES = {"W1": (32, 10), "W2": (256, 1000), "W3": (512, 32000), "W4": (512, 32000)}


def inputs(workload: str, loss: str = "cross_entropy") -> tuple[Tensor, Tensor]:
    seed = torch.Generator().manual_seed(0)
    rows, classes = SHAPES[workload]
    if loss == "cross_entropy":
        return torch.randn(rows, classes, generator=seed), torch.randint(classes, (rows,), generator=seed)
    shape = (rows, classes // 2)  # a dense target, in a body of the same size
    return torch.randn(shape, generator=seed), torch.randint(2, shape, generator=seed).float()


def head_inputs(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """W5: hidden states, GPT-2's output weight, and labels."""
    torch.manual_seed(0)
    return torch.randn(rows, 768), torch.randn(50257, 768).mul_(0.02), torch.randint(50257, (rows,))


def compute(logits: Any, labels: Any, grad: Any, loss: str = "cross_entropy") -> dict[str, Tensor]:
    leaf = torch.as_tensor(logits, dtype=torch.float32).detach().requires_grad_(bool(grad))
    value = getattr(functional, loss)(leaf, torch.as_tensor(labels))
    answer = {"loss": value.detach().reshape(1)}
    return answer | {"grad": torch.autograd.grad(value, leaf)[0]} if grad else answer


def as_lists(answer: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.item() if name == "loss" else tensor.tolist() for name, tensor in answer.items()}


def check(got: dict[str, Any], want: dict[str, Tensor], floor: float = 1e-6) -> None:
    """`floor` is the error allowed everywhere, as a share of the largest element."""
    for name, tensor in want.items():
        flat = torch.as_tensor(got[name], dtype=torch.float32).flatten()
        if not torch.allclose(flat, tensor.flatten(), rtol=1e-4, atol=floor * tensor.abs().max().item()):
            raise ValueError(f"the {name} is wrong")


def small_network() -> torch.nn.Sequential:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(SHAPES["W2"][1], 64), torch.nn.ReLU(), torch.nn.Linear(64, SHAPES["W2"][1])
    )
