"""The program that runs onnxruntime, and the messages that it exchanges over the socket on its standard input.

It is started by its path and imports nothing of lossd, since that would load torch.
"""

import json
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

IDLE_SECONDS = 120  # after which a child exits
_BASE_MEMORY = 256 << 20  # Python and its libraries
_THREAD_STACK = 8 << 20
_MOST_HEADER_BYTES = 16 << 20
_UNSIGNED = {f"tensor({name})": name for name in ("uint16", "uint32", "uint64")}  # lossd holds these as int64

Arrays = Mapping[str, NDArray[Any]]


class Channel:
    """A message is a length, a JSON header and the bytes of the arrays that the header lists."""

    def __init__(self, link: socket.socket, patience: float, waiting: Callable[[], None]) -> None:
        """`waiting` is called whenever nothing has moved for `patience` seconds, and may raise."""
        self._link, self._waiting = link, waiting
        link.settimeout(patience)

    def send(self, header: Mapping[str, Any], arrays: Arrays) -> None:
        listed = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
        text = json.dumps({**header, "arrays": listed}).encode()
        self._move(self._link.send, memoryview(len(text).to_bytes(8, "little") + text))
        for array in arrays.values():
            self._move(self._link.send, array.ravel().view(np.uint8).data)

    def receive(self, admit: Callable[[int], None] = lambda _: None) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """`admit` is told the arrays' size before they are allocated."""
        length = int.from_bytes(self._read(8), "little")
        if length > _MOST_HEADER_BYTES:
            raise EOFError
        header = json.loads(self._read(length))
        listed = {name: (np.dtype(dtype), shape) for name, (dtype, shape) in header.pop("arrays").items()}
        admit(sum(math.prod(shape) * dtype.itemsize for dtype, shape in listed.values()))
        arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in listed.items()}
        for array in arrays.values():
            self._move(self._link.recv_into, array.reshape(-1).view(np.uint8).data)
        return header, arrays

    def _read(self, length: int) -> bytearray:
        self._move(self._link.recv_into, memoryview(buffer := bytearray(length)))
        return buffer

    def _move(self, transfer: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest.nbytes:
            try:
                count = transfer(rest)
            except TimeoutError:
                self._waiting()
                continue
            if not count:
                raise EOFError
            rest = rest[count:]


class _Session:
    def __init__(self, model: bytes, classes: Mapping[str, Sequence[Any]], threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave the cores to lossd
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
        self._classes = classes
        self._unsigned = {
            each.name: _UNSIGNED[each.type] for each in self._session.get_inputs() if each.type in _UNSIGNED
        }

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        retyped = {name: _exactly(inputs[name], dtype, name) for name, dtype in self._unsigned.items()}
        results = self._session.run(outputs, {**inputs, **retyped})
        return {name: self._as_numbers(name, result) for name, result in zip(outputs, results, strict=True)}

    def _as_numbers(self, name: str, result: Any) -> NDArray[Any]:
        if isinstance(result, list) and len({np.shape(each) for each in result}) > 1:
            raise ValueError(f"the output {name} is a sequence of tensors whose shapes differ")
        array = np.asarray(result)
        if array.dtype.kind in "OU":
            if name not in self._classes:
                raise ValueError(f"the output {name} does not hold numbers")
            places = {label: place for place, label in enumerate(self._classes[name])}
            return np.array([places.get(label, -1) for label in array.flat], np.int64).reshape(array.shape)
        return _exactly(array, "int64", name) if array.dtype.name in _UNSIGNED.values() else array


def _exactly(array: NDArray[Any], dtype: str, name: str) -> NDArray[Any]:
    converted = array.astype(dtype)
    if (converted != array).any():
        raise ValueError(f"{name} holds a number that does not fit {dtype}")
    return converted


def _confine(memory: int) -> None:
    """Cap the memory, and take away the means to open any file or socket."""
    import resource

    with suppress(OSError):  # short of memory, Linux should kill this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_CORE, 0), (resource.RLIMIT_NOFILE, 3)):
        inherited = resource.getrlimit(limit)[0]
        resource.setrlimit(limit, (most if inherited == resource.RLIM_INFINITY else min(most, inherited),) * 2)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def main(parent: int, memory: int, threads: int) -> None:
    import onnxruntime

    def exit_if_idle() -> None:
        raise EOFError

    onnxruntime.disable_telemetry_events()
    threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    channel = Channel(socket.socket(fileno=0), IDLE_SECONDS, exit_if_idle)
    _confine(memory + _BASE_MEMORY + threads * _THREAD_STACK)
    session = None
    while True:
        request, arrays = channel.receive()
        reply: tuple[dict[str, Any], Arrays]
        try:
            if "classes" in request:
                session = None  # frees the last model first
                session = _Session(
                    b"".join(arrays.pop(name).data for name in list(arrays)), request["classes"], threads
                )
            reply = {}, session.run(arrays, request["outputs"]) if session and "outputs" in request else {}
        except Exception as error:
            reply = {"error": f"{error}"[:10_000] or type(error).__name__}, {}
        channel.send(*reply)
        del arrays, reply


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(*map(int, sys.argv[1:]))
