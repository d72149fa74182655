"""Choosing a device, and moving arrays to it and back."""

import logging
import re
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lossd_client.errors import InvalidError, clip
from lossd_client.wire.dtypes import DTYPES, Array

CPU = torch.device("cpu")
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
NUMPY_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
_BFLOAT16 = DTYPES["bfloat16"]

# Estimates on the scale of `Cost.work`: a GPU answers sooner once the work outweighs its launches and the copies.
_LAUNCH_WORK = 2e7
_COPY_WORK_PER_BYTE = 5
_PINNED_FROM_BYTES = 1 << 20
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out.of.memory|ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE)
_log = logging.getLogger("lossd")


@cache
def present() -> dict[str, torch.device]:
    """The devices of this machine by name, with `cuda` for the first GPU. Counting them does not start CUDA."""
    gpus = {f"cuda:{index}": torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    return {"cpu": CPU, "cuda": gpus["cuda:0"], **gpus} if gpus else {"cpu": CPU}


def choose(name: str, work: float = 0, copied_bytes: float = 0) -> torch.device:
    devices = present()
    if name == "auto":
        worthwhile = "cuda" in devices and work > _LAUNCH_WORK + _COPY_WORK_PER_BYTE * copied_bytes
        return devices["cuda"] if worthwhile and not _why_unusable(devices["cuda"]) else CPU
    if name not in devices:
        problem = "is not on this machine" if re.fullmatch(r"cuda(:\d+)?", name) else "is unknown"
        problem += f"; choose from auto, {', '.join(devices)}"
    elif name != "cpu" and (reason := _why_unusable(devices[name])):
        problem = f"cannot be used: {reason}"
    else:
        return devices[name]
    raise InvalidError(f"the device {clip(name)} {problem}", "device", "device")


@cache
def _why_unusable(gpu: torch.device) -> str | None:
    """A card is counted even if its driver, or the card itself, is too old for this build of torch."""
    try:
        torch.ones(1, device=gpu).sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        if not is_out_of_memory(error):
            reason = clip(str(error).partition("\n")[0], 160)
            _log.warning("%s cannot be used, so the device auto means the CPU: %s", gpu, reason)
            return reason
    return None


def to_torch(array: Array, device: torch.device = CPU) -> Tensor:
    """On the CPU the tensor shares the array's memory where it can, even if the array is read-only."""
    if not (array.flags.c_contiguous and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = array.copy()
    tensor = _shared(array.view(np.int16)).view(torch.bfloat16) if array.dtype == _BFLOAT16 else _shared(array)
    if device == CPU:
        return tensor
    return (tensor.pin_memory() if array.nbytes >= _PINNED_FROM_BYTES else tensor).to(device, non_blocking=True)


def _shared(array: Array) -> Tensor:
    if not array.flags.writeable:  # torch would warn, though inputs are only ever read
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        pinned = tensor.nbytes >= _PINNED_FROM_BYTES
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned).copy_(tensor)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_BFLOAT16)
    return tensor.numpy()


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator raises a type of its own. The driver, cuBLAS and the rest say so in words."""
    named = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(named)


def context_lost() -> bool:
    """After a device-side assertion every CUDA call fails, until the process restarts."""
    if not torch.cuda.is_initialized():
        return False
    try:
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):  # asking an unused card would start a context on it
                torch.cuda.default_stream(index).query()
    except RuntimeError:
        return True
    return False
