"""Train a small torch model whose loss a server computes, and reach the loss that torch's own reaches.

Start a server, then: python examples/train_through_server.py
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lossd_client import Client


def train(cross_entropy: Callable[..., Tensor]) -> float:
    """Tell apart the four quadrants of the plane, and return the last loss."""
    torch.manual_seed(0)
    points = torch.randn(256, 2)
    quadrants = (points[:, 0] > 0) + 2 * (points[:, 1] > 0)
    model = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for _ in range(100):
        optimizer.zero_grad()
        logits = model(points)
        loss = cross_entropy(logits, quadrants, label_smoothing=0.05) + 1e-3 * logits.square().mean()
        loss.backward()
        optimizer.step()
    return float(loss.item())


def main() -> None:
    with Client() as lossd:
        lossd.wait_until_ready()
        ours = train(lossd.functional.cross_entropy)
    theirs = train(nn.functional.cross_entropy)
    print(f"last loss: lossd {ours:.6f}, torch {theirs:.6f}")
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
