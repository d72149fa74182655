"""Keeping torch from computing float32 products in TF32 or bfloat16, which hold only 10 and 7 bits."""

import threading
from typing import Any

import torch

from lossd import devices


class _FullFloat32:
    """The switches belong to the whole process, so the last call to end puts them back as the first found them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._found: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        backends: Any = torch.backends
        # Each setting, and the switch to change if it is lowered. cuDNN's convolutions default to TF32, and that
        # default cannot be set again, so their parent switch is tried first.
        pairs = [(backends.mkldnn.matmul,) * 2, (backends.mkldnn.conv,) * 2]
        if "cuda" in devices.present():
            pairs += [(backends.cudnn.conv, backends.cudnn), (backends.cudnn.conv,) * 2, (backends.cuda.matmul,) * 2]
        with self._lock:
            self._calls += 1
            for setting, switch in pairs:
                if setting.fp32_precision not in ("none", "ieee"):
                    self._found.append((switch, switch.fp32_precision))
                    switch.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            while self._found and not self._calls:
                switch, value = self._found.pop(0)
                switch.fp32_precision = "none"  # inherit again, if that is where the value came from
                if switch.fp32_precision != value:
                    switch.fp32_precision = value


FULL_FLOAT32 = _FullFloat32()
