"""The deadline, within a formula that runs whole and so has no loop in which to check it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lossd.limits import checkpoint


@contextmanager
def checkpoint_each_operation() -> Iterator[None]:
    """Also in the backward pass of what is computed here, wherever that reads a saved tensor."""
    with _BeforeEachOperation(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _checked):
        yield


class _BeforeEachOperation(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        checkpoint()
        return function(*args, **kwargs or {})


def _checked(saved: Tensor) -> Tensor:
    checkpoint()
    return saved
