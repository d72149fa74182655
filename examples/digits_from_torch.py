"""Train a conv net in torch, load its state_dict into lossd, and get the same loss, accuracy and gradients.

Start a server, then: python examples/digits_from_torch.py
"""

import os
from collections import OrderedDict

import numpy as np
import torch
from digits import Examples, network, training_and_held_out
from torch import nn

from lossd_client import Client


def train_in_torch(examples: Examples) -> nn.Module:
    torch.manual_seed(0)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        norm=nn.BatchNorm2d(16),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        flat=nn.Flatten(),
        drop=nn.Dropout(0.25),
        dense=nn.Linear(512, 10),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    images, labels = map(torch.from_numpy, examples)
    for _ in range(5):
        for rows in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    training, held_out = training_and_held_out()
    model = train_in_torch(training)
    images, labels = map(torch.from_numpy, held_out)
    model.zero_grad()
    logits = model(images)
    loss = nn.functional.cross_entropy(logits, labels)
    loss.backward()
    accuracy = (logits.argmax(1) == labels).double().mean().item()

    with Client(os.environ.get("LOSSD_URL", "http://127.0.0.1:8000")) as lossd:
        lossd.put_network("digits-from-torch", network())
        lossd.set_weights("digits-from-torch", model.state_dict())
        result = lossd.evaluate("digits-from-torch", {"image": images}, {"target": labels}, grad=True)

    print(f"loss: lossd {result.loss:.6f}, torch {loss.item():.6f}")
    print(f"accuracy: lossd {result.metrics['accuracy']:.2%}, torch {accuracy:.2%}")
    np.testing.assert_allclose(result.loss, loss.item(), rtol=1e-5)
    np.testing.assert_allclose(result.metrics["accuracy"], accuracy)
    for name, parameter in model.named_parameters():
        expected = np.asarray(parameter.grad)
        print(f"gradient of {name}: largest difference {np.abs(result.grads[name] - expected).max():.1e}")
        np.testing.assert_allclose(result.grads[name], expected, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    main()
