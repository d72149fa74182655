"""What verifying needs of whichever runtime runs the network."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lossd.devices import TORCH_DTYPES
from lossd.networks.graph import Node
from lossd.networks.operators import Spec
from lossd.verify.networks.noise import Noise
from lossd.verify.networks.request import Claim, DType, Key


class Runner(ABC):
    """Computes values, each from the candidate's own values of the layers before it."""

    runtime: str
    nodes: Sequence[Node]
    specs: Mapping[str, Spec]  # of the values that may be asked for, at least
    terms: Mapping[str, float]  # by value: about how many terms its node adds up for each element
    smooth = False  # a slight change to a value always makes a slight change to the next
    forced: Mapping[str, Claim] = {}  # by value: the candidate's numbers, which later layers read in its place

    vector_type: torch.dtype | None = None

    @contextmanager
    def with_vectors_in(self, precisions: Collection[DType]) -> Iterator[None]:
        """A 16-bit port most likely holds a norm's weights rounded, which would hide what else moves its numbers."""
        only = next(iter(precisions)) if len(precisions) == 1 else None
        before = self.vector_type
        self.vector_type = TORCH_DTYPES[only] if only is not None and only.itemsize == 2 else None
        try:
            yield
        finally:
            self.vector_type = before

    @abstractmethod
    def run(
        self, keys: Collection[Key], dtype: torch.dtype, noise: Noise | None = None, changes: Mapping[str, Any] = {}
    ) -> Iterator[tuple[Key, Tensor]]:
        """In the network's order. `changes` are what to compute in place of some nodes, by their first outputs."""

    def after(self, starts: Collection[str]) -> set[str]:
        """The values that depend on these, as far as the next forced ones."""
        flowing, reached = set(starts), set[str]()
        for node in self.nodes:
            if not flowing.isdisjoint(node.inputs):
                reached.update(filter(None, node.outputs))
                flowing.update(name for name in node.outputs if name and name not in self.forced)
        return reached

    def unknowable(self) -> set[str]:
        """The values that depend on a random choice which the candidate does not show."""
        return set()
