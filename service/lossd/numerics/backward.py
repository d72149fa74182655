"""The backward pass, for losses, networks and verification alike."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def gradients(
    outputs: Iterable[tuple[Tensor, Tensor | None]],
    leaves: Mapping[Key, Tensor],
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> dict[Key, Tensor]:
    """Differentiate outputs, each with its upstream gradient or None for ones. A leaf that none depends on gets 0."""
    # Scalars, since handing autograd an upstream tensor makes it import sympy, which takes over a second.
    with torch.enable_grad():
        roots = [(output if up is None else output * up).sum() for output, up in outputs if output.requires_grad]
    if not roots or not leaves:
        return {key: torch.zeros_like(leaf) for key, leaf in leaves.items()}
    # On CUDA autograd would use a thread of its own, which does not see the caller's deadline.
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(
            roots,
            list(leaves.values()),
            retain_graph=retain_graph or create_graph,
            create_graph=create_graph,
            allow_unused=True,
        )
    pairs = zip(leaves.items(), found, strict=True)
    return {key: torch.zeros_like(leaf) if grad is None else grad for (key, leaf), grad in pairs}
