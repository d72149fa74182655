"""scikit-learn's digits and a small conv net for them, shared by the two digits examples."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from lossd_client import NetworkBuilder

Examples = tuple[NDArray[np.float32], NDArray[np.int64]]


def training_and_held_out() -> tuple[Examples, Examples]:
    """Images of shape (1, 8, 8) with their labels; a quarter are held out."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    x, held_x, y, held_y = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    return (x, y), (held_x, held_y)


def network() -> NetworkBuilder:
    net = NetworkBuilder({"image": [1, 8, 8]}, loss="cross_entropy", seed=0)
    net.add("conv1", "conv2d", filters=16, kernel=3)
    net.add("norm", "batch_norm")
    net.add("relu1", "activation")
    net.add("conv2", "conv2d", filters=32, kernel=3)
    net.add("relu2", "activation")
    net.add("pool", "max_pool2d", kernel=2)
    net.add("flat", "flatten")
    net.add("drop", "dropout", p=0.25)
    net.add("dense", "dense", units=10)
    return net
