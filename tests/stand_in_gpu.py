"""A stand-in for a GPU: CPU tensors marked as being on `cuda:0`, under CUDA's rules on what may meet what.

It finds tensors made on the wrong device, and those handed to numpy without a copy. It says nothing of CUDA's kernels.
"""

import math
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lossd import devices
from lossd.engine.plan import remembered_plan

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_PROPERTIES = {"device": GPU, "is_cpu": False, "is_cuda": True}
_aten = torch.ops.aten
# CUDA takes the indices of these, and CTC's labels and lengths, from the CPU.
_FIRST_DECIDES = {_aten.copy_, _aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_FIRST_DECIDES |= {_aten._ctc_loss, _aten._ctc_loss_backward}


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def _on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _mark(result, on_gpu):
    with torch._C.DisableTorchFunction():
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().on_gpu = on_gpu
    return result


class _Mixing(TorchDispatchMode):
    """Below autograd, so it sees backward passes too."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would spend seconds importing it

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        placed = [_on_gpu(each) for each in tensors]
        if not any(placed):
            return operator(*args, **kwargs or {})
        if operator.overloadpacket in _FIRST_DECIDES:
            mixed, on_gpu = not placed[0] and operator.overloadpacket is not _aten.copy_, placed[0]
        else:
            mixed, on_gpu = any(each.ndim and not there for each, there in zip(tensors, placed, strict=True)), True
        # Autograd's own formulas make their zeros on the real device, so there a mix is only passed on.
        if mixed and torch._C._current_autograd_node() is None:
            raise RuntimeError(f"{operator} found tensors on two devices, cuda:0 and cpu")
        result = operator(*args, **kwargs or {})
        return _mark(result, True) if on_gpu or mixed else result


class _Placing(TorchFunctionMode):
    """Above torch's reading of arguments, which would start CUDA."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__" and function.__self__.__name__ in _PROPERTIES and _on_gpu(args[0]):
            return _PROPERTIES[function.__self__.__name__]
        if name in ("numpy", "__array__") and _on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        target = CPU if name == "cpu" else kwargs.get("device")
        if name == "new_tensor" and target is None and _on_gpu(args[0]):
            target = GPU
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            other = args[1]
            target = (GPU if _on_gpu(other) else CPU) if isinstance(other, torch.Tensor) else other
            args = (args[0], other if isinstance(other, torch.Tensor) else CPU, *args[2:])
        if target is None or torch.device(target).type == "meta":
            return function(*args, **kwargs)
        on_gpu = torch.device(target).type == "cuda"
        result = function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
        return result if _on_gpu(result) == on_gpu else _mark(result.clone(), on_gpu)


@contextmanager
def stand_in_gpu():
    with pytest.MonkeyPatch.context() as patch, _Placing(), _Mixing():
        patch.setattr(devices, "present", lambda: {"cpu": CPU, "cuda": GPU, "cuda:0": GPU})
        patch.setattr(devices, "_why_unusable", lambda _: None)
        patch.setattr(devices, "_LAUNCH_WORK", math.inf)  # auto stays on the CPU, to give the answers to compare with
        patch.setattr(torch, "Generator", _Generator)
        # torch.autograd.grad would otherwise run inside _Placing's own call, where that mode is off.
        patch.setattr(torch.autograd, "has_torch_function", lambda _: False)
        patch.setattr(torch.onnx, "export", _disable_current_modes()(torch.onnx.export))  # it fails under any mode
        try:
            yield "cuda:0"
        finally:
            remembered_plan.cache_clear()
