"""Which calls get a kernel, and when it is made."""

import logging
import os
import pickle
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from lossd.devices import CPU
from lossd.engine.backends.compiled import machine
from lossd.engine.backends.compiled.graph import UnsupportedError
from lossd.engine.backends.compiled.kernel import Kernel, derive
from lossd.engine.backends.compiled.program import ArrayType, Key, Signature
from lossd.engine.backends.compiled.state import state_of
from lossd.engine.call import Call
from lossd.engine.inputs import traceable_domains
from lossd.numerics.primitives import is_substituting
from lossd.spec.declaration import LOSSES, Loss
from lossd_client.wire.dtypes import NAMES

# Calls of one signature get a kernel once they have brought this many elements between them.
LARGE = 1 << 18
_ELEMENTS_PER_CALL = LARGE // 64  # what a call on autograd costs, however small it is
_MOST_SIGNATURES = 1024
_MOST_WAITING = 32

_Typed: TypeAlias = tuple[Key, np.dtype[Any], tuple[int, ...], bool]  # an array, then as in `ArrayType`
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Entry:
    state: bytes  # of the loss, as `state_of` gives it
    elements: int = 0
    begun: bool = False
    kernel: Kernel | None = None


class Library:
    """A call takes autograd until a thread has compiled its kernel.

    One with very long blocks compiles its own, which is quicker. With `waits`, so does any large call.
    """

    def __init__(self) -> None:
        self.waits = True
        self._traced: set[Loss] = set()
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def kernel_for(self, call: Call) -> Kernel | None:
        # A loss outside the catalogue is made for one check, and a substitution changes the formula.
        listed = LOSSES.get(call.loss.name) is call.loss and not is_substituting()
        if not (listed and call.loss.widened and call.device == CPU) or (arrays := _array_types(call)) is None:
            return None
        try:
            params = pickle.dumps(call.params)
        except Exception:  # a plug-in's option may be of any type
            return None
        if (state := state_of(call.loss)) is None:
            return None
        key = (call.loss, params, call.grad, call.row_totals, call.dtype, *arrays)
        if (entry := self._entries.get(key)) and entry.kernel and entry.state == state:
            return entry.kernel
        long = call.kernel_cost is not None
        with self._lock:
            entry = self._entry(key, state)
            entry.elements += call.layout.elements + _ELEMENTS_PER_CALL
            if not long and (entry.begun or entry.elements < LARGE or self._waiting >= _MOST_WAITING):
                return entry.kernel
            entry.begun = True
        make, large = partial(self._trace, _signature(call, arrays), state), call.layout.elements >= LARGE
        if long or (large and self.waits):
            return _load(entry, make)
        # A large call takes less time to trace than to run on autograd, and its code may be loaded already.
        if large and call.loss in self._traced:
            kernel = make()
            if kernel is None or machine.is_loaded(kernel.digest):
                return _load(entry, lambda: kernel)
            self._later(entry, lambda: kernel)
        else:
            self._later(entry, make)
        return None

    def settle(self) -> None:
        """Wait for the kernels that have been begun."""
        self._thread().submit(lambda: None).result()

    def _start_afresh(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._lock, self._waiting = threading.Lock(), 0
        self._thread = cache(lambda: ThreadPoolExecutor(1, "lossd-compiler"))

    def _entry(self, key: Hashable, state: bytes) -> _Entry:
        if key not in self._entries and len(self._entries) >= _MOST_SIGNATURES:
            del self._entries[next(iter(self._entries))]
        if key not in self._entries or self._entries[key].state != state:
            self._entries[key] = _Entry(state)
        return self._entries[key]

    def _trace(self, signature: Signature, state: bytes) -> Kernel | None:
        try:
            kernel = state_of(signature.loss) == state and derive(signature, machine.host())
            if not kernel or state_of(signature.loss) != state:
                raise UnsupportedError("a formula whose globals or closures changed while it was traced")
        except Exception as error:  # if it is the loss's own error, autograd will raise it too
            _log.debug("%s runs on autograd: %r", signature.loss.name, error)
            return None
        self._traced.add(signature.loss)
        return kernel

    def _later(self, entry: _Entry, make: Callable[[], Kernel | None]) -> None:
        def work() -> None:
            if threading.main_thread().is_alive():  # or the process would wait for this in order to exit
                _load(entry, make)
            with self._lock:
                self._waiting -= 1

        with self._lock:
            self._waiting += 1
            if threading.main_thread().is_alive():
                self._thread().submit(work)


def signature_of(call: Call) -> Signature | None:
    arrays = _array_types(call)
    return None if arrays is None else _signature(call, arrays)


def _load(entry: _Entry, make: Callable[[], Kernel | None]) -> Kernel | None:
    try:
        entry.kernel = (kernel := make()) and kernel.load()
    except Exception as error:
        _log.warning("a kernel could not be compiled, so its loss runs on autograd: %r", error)
    return entry.kernel


def _array_types(call: Call) -> list[_Typed] | None:
    """None where no kernel would fit the arrays. Plain tuples, since every call pays for them."""
    rows, axes = call.layout.rows, call.layout.row_axes
    split = rows > 1 and not call.coupling and not any(axes.values()) and axes.keys() >= {*call.grad}
    if not split and (call.block_rows or (call.row_totals and rows != 1)):
        return None
    types = []
    for section, arrays in ("inputs", call.inputs), ("grad_outputs", call.grad_outputs):
        for name, array in arrays.items():
            has_rows = split and (name in axes if section == "inputs" else array.ndim > 0)
            if has_rows and len(array) != rows:
                return None
            types.append(((section, name), array.dtype, array.shape[has_rows:], has_rows))
    return types


def _signature(call: Call, types: list[_Typed]) -> Signature:
    arrays = {key: ArrayType(NAMES[dtype], shape, has_rows) for key, dtype, shape, has_rows in types}
    elements, domains = (NAMES[call.dtype], NAMES[call.output_dtype]), traceable_domains(call.inputs, call.roles)
    return Signature(call.loss, call.params, arrays, call.layout.axes, domains, call.grad, call.row_totals, *elements)


LIBRARY = Library()
