"""A loss's result as a tensor in the caller's graph. Only imported once a caller has brought a torch tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_client.errors import LossdError
from lossd_client.results import Result
from lossd_client.wire.dtypes import DTYPES, Array
from lossd_client.wire.json_form import Document


class _SecondBackwardError(LossdError, RuntimeError):
    """Also a RuntimeError, as torch's own refusals to differentiate are."""

    code = "grad"


class TorchCall:
    """One call of a loss on torch tensors, from its forward pass to its backward pass."""

    def __init__(self, client: Any, name: str, inputs: Document, params: Document, *, plain: bool) -> None:
        self._client, self.name, self._params = client, name, params
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        self._others = {name: each for name, each in inputs.items() if name not in tensors}
        self._devices = {name: each.device for name, each in tensors.items()}
        # torch lets a scalar on the CPU stand beside tensors on any device.
        self.device = next((each for each in self._devices.values() if each.type != "cpu"), torch.device("cpu"))
        self._leaves = [name for name, each in tensors.items() if each.requires_grad and torch.is_grad_enabled()]
        types = {each.dtype for each in tensors.values() if each.is_floating_point()}
        narrow: tuple[torch.dtype, ...] = ()
        self._back_to_float16 = False
        if torch.amp.is_autocast_available(self.device.type) and torch.is_autocast_enabled(self.device.type):
            narrow = (torch.float16, torch.bfloat16)  # autocast runs torch's own losses in float32
        elif plain and self._leaves and types == {torch.float16}:
            # A gradient rounded to float16 before the upstream one scales it would already have become 0.
            narrow, self._back_to_float16 = (torch.float16,), True
        self._tensors = {name: each.float() if each.dtype in narrow else each for name, each in tensors.items()}

    def forward(self, *, with_grads: bool) -> Any:
        inputs = self._inputs(self._tensors.values())
        return self._client.compute(self.name, inputs, self._params, grad=self._leaves if with_grads else False)

    def output(self, result: Result) -> Tensor:
        tensors, self._tensors = self._tensors.values(), {}  # autograd holds them from here, and frees them in time
        self._main = result.main_output
        array = result.outputs[self._main]
        self._grads = {} if array.ndim else result.grads
        # A scalar is copied, or it would keep the whole reply in memory.
        array = array if array.ndim else array.copy()
        output = _apply_loss(self, array, *tensors)  # even with no leaves, so that a forward-mode tangent is refused
        return output.half() if self._back_to_float16 and output.dtype == torch.float32 else output

    def backward(self, ctx: Any, upstream: Tensor) -> list[Tensor | None]:
        # The gradients that came with a scalar are given away, not copied. A retained graph's next pass asks anew.
        grads, self._grads = self._grads, {}
        scale = float(upstream.detach()) if grads else 1.0
        if not grads:
            inputs, given = self._inputs(ctx.saved_tensors), {self._main: upstream.detach()}
            compute = self._client._blocking.compute
            grads = compute(self.name, inputs, self._params, grad=self._leaves, grad_outputs=given).grads
        tensors = {name: _to_torch(array, self._devices[name]) for name, array in _unshared(grads).items()}
        if scale != 1:
            for each in tensors.values():
                each.mul_(scale)
        return [tensors.get(name) for name in self._devices]

    def _inputs(self, tensors: Iterable[Tensor]) -> Document:
        return self._others | {name: each.detach() for name, each in zip(self._devices, tensors, strict=True)}


def _to_torch(array: Array, device: torch.device) -> Tensor:
    """On the CPU it shares the array's memory."""
    if not (array.flags.writeable and array.flags.c_contiguous):
        array = array.copy()
    if array.dtype == DTYPES["bfloat16"]:  # torch will not take this type from numpy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _unshared(grads: dict[str, Array]) -> dict[str, Array]:
    """In process, two terms of a sum can get the very same gradient, which must not be scaled twice."""
    apart: dict[str, Array] = {}
    for name, array in grads.items():
        apart[name] = array.copy() if any(np.may_share_memory(array, each) for each in apart.values()) else array
    return apart


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TorchCall, array: Array, *inputs: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*inputs)
        return _to_torch(array, call.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.call.backward(ctx, upstream)
        if torch.is_grad_enabled():  # create_graph
            sources = upstream, *ctx.saved_tensors
            grads = [None if each is None else _apply_gradient(ctx.call.name, each, *sources) for each in grads]
        return None, None, *grads


class _Gradient(torch.autograd.Function):
    """Refuses a second backward pass. torch's `once_differentiable` lets it pass for 0 if the upstream is constant."""

    @staticmethod
    def forward(ctx: Any, name: str, grad: Tensor, *_sources: Tensor) -> Tensor:
        ctx.name = name
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, _upstream: Tensor) -> None:
        fix = "compute(..., hessian=[...]) gives second derivatives"
        raise _SecondBackwardError(f"a second backward pass cannot go through the gradient of {ctx.name}; {fix}")


_apply_loss: Callable[..., Tensor] = _Loss.apply
_apply_gradient: Callable[..., Tensor] = _Gradient.apply
