"""A port in torch, and the faults that can be planted in one of its modules."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.ports.models import Inputs, Model
from lossd_client import layer_values


class Fault(NamedTuple):
    name: str
    slug: str
    fits: Callable[[Any], bool]
    forward: Callable[[Any, torch.Tensor], torch.Tensor]  # in place of the module's own


def _is(kind: type, condition: Callable[[Any], object] = bool) -> Callable[[Any], bool]:
    return lambda module: isinstance(module, kind) and bool(condition(module))


def _conv(module: Any, x: torch.Tensor, weight: torch.Tensor | None = None, padding: Any = None) -> torch.Tensor:
    weight, padding = module.weight if weight is None else weight, module.padding if padding is None else padding
    return functional.conv2d(x, weight, module.bias, module.stride, padding)


def _batch_norm(m: Any, x: torch.Tensor, training: bool, eps: float) -> torch.Tensor:
    return functional.batch_norm(x, m.running_mean.clone(), m.running_var.clone(), m.weight, m.bias, training, eps=eps)


def _padded(module: Any, x: torch.Tensor, sides: list[int], mode: str = "constant") -> torch.Tensor:
    return _conv(module, functional.pad(x, sides * 2, mode), padding=0)


def _spoilt(weight: torch.Tensor) -> torch.Tensor:
    return weight * (1 + 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))).to(weight)


def _is_gelu(module: Any) -> bool:
    return "GELU" in type(module).__name__


def _is_wide(module: Any) -> bool:
    return bool(module.kernel_size[0] > 1)


def _is_square(module: Any) -> bool:
    return bool(module.weight.shape[0] == module.weight.shape[1])


FAULTS = (
    Fault("epsilon", "other-option", _is(nn.BatchNorm2d), lambda m, x: _batch_norm(m, x, False, 1e-3)),
    Fault(
        "epsilon", "other-option", _is(nn.LayerNorm), lambda m, x: torch.layer_norm(x, x.shape[-1:], m.weight, m.bias)
    ),
    Fault(
        "padding", "other-option", _is(nn.Conv2d, _is_wide), lambda m, x: _padded(m, x, [m.padding[0]] * 2, "reflect")
    ),
    Fault(
        "padding",
        "other-option",
        _is(nn.Conv2d, lambda m: _is_wide(m) and m.stride[0] == 2),
        lambda m, x: _padded(m, x, [m.padding[0] - 1, m.padding[0]]),
    ),
    Fault("activation", "other-option", _is_gelu, lambda m, x: functional.gelu(x, approximate="tanh")),
    Fault("activation", "other-option", _is(nn.ReLU), lambda m, x: functional.leaky_relu(x)),
    Fault("transposed", "layout", _is(nn.Conv2d, _is_wide), lambda m, x: _conv(m, x, m.weight.mT)),
    Fault("transposed", "layout", _is(nn.Linear, _is_square), lambda m, x: x @ m.weight + m.bias),
    Fault("channels last", "layout", _is(nn.Conv2d), lambda m, x: _conv(m, x.permute(0, 2, 3, 1).reshape(x.shape))),
    Fault("training mode", "training-mode", _is(nn.BatchNorm2d), lambda m, x: _batch_norm(m, x, True, m.eps)),
    Fault("training mode", "training-mode", _is(nn.Dropout), lambda m, x: functional.dropout(x, m.p)),
    Fault(
        "skipped",
        "layer-skipped",
        lambda m: isinstance(m, nn.BatchNorm2d | nn.LayerNorm | nn.ReLU) or _is_gelu(m),
        lambda m, x: x,
    ),
    Fault("bias", "one-edit", _is(nn.Linear), lambda m, x: x @ m.weight.T),
    Fault("other weights", "unexplained", _is(nn.Conv2d), lambda m, x: _conv(m, x, _spoilt(m.weight))),
    Fault("other weights", "unexplained", _is(nn.Linear), lambda m, x: x @ _spoilt(m.weight).T + m.bias),
)


class TorchPort:
    def __init__(self, model: Model, dtype: str, inputs: Inputs) -> None:
        self.dtype = getattr(torch, dtype)
        self.module = copy.deepcopy(model.module).to(self.dtype)
        # The file has no pooler, and fused attention does not call its dropout.
        called = [name for name in self.values(inputs) if not name.startswith("pooler")]
        modules = {name: each for name, each in self.module.named_modules() if name in called}
        self.sites = [(fault, [name for name in modules if fault.fits(modules[name])]) for fault in FAULTS]

    def values(self, inputs: Inputs) -> dict[str, Any]:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with torch.no_grad():
            cast = {name: each.to(self.dtype) if each.is_floating_point() else each for name, each in tensors.items()}
            return layer_values(self.module, **cast)

    @contextmanager
    def planted(self, fault: Fault, layer: str, random: np.random.Generator) -> Iterator[None]:
        module = self.module.get_submodule(layer)
        module.forward = lambda x: fault.forward(module, x)
        torch.manual_seed(int(random.integers(1 << 30)))
        try:
            yield
        finally:
            del module.forward
