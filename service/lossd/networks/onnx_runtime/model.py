"""Running a model in a child, and what goes wrong there as lossd's own errors."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.limits import Cost, Limits
from lossd.networks.onnx_runtime.pool import Child, pool
from lossd.store import Parts
from lossd_client.errors import InvalidError, LimitError, LossdError, clip
from lossd_client.wire.dtypes import Array

_NOMINAL_WORK = 1e9  # enough that a server gives the call a thread, and counts it as using the cores
_OUT_OF_MEMORY = re.compile("Failed to allocate|bad_alloc|MemoryError|Unable to allocate|Cannot allocate")
# onnxruntime's messages carry its status code, and the path, line and signature of its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running |Status Message: "
    r"|\S*/\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)


@dataclass(frozen=True)
class OnnxModel:
    key: Hashable  # equal for equal contents
    read: Callable[[], Parts]  # called only if no idle child holds the model
    classes: Mapping[str, Sequence[Any]]

    def check(self, obstacle: str, limits: Limits) -> None:
        """Refuse a model that onnxruntime cannot load either."""
        with pool().child_for(self.key, limits) as child:
            self._load(child, limits, f"{obstacle}, and onnxruntime refuses it too")

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str], limits: Limits) -> dict[str, Array]:
        with pool().child_for(self.key, limits) as child:
            self._load(child, limits, "onnxruntime refuses the model")
            error, results = child.ask({"outputs": list(dict.fromkeys(outputs))}, inputs, limits)
            if error:
                raise _explained(error, "onnxruntime cannot run the model on these inputs", "invalid", child)
        return results

    def _load(self, child: Child, limits: Limits, context: str) -> None:
        if child.model != self.key:
            parts = {str(place): np.frombuffer(part, np.uint8) for place, part in enumerate(self.read())}
            child.model = None
            if error := child.ask({"classes": self.classes}, parts, limits)[0]:
                raise _explained(error, context, "unsupported", child)
            child.model = self.key


def nominal_cost(inputs: Mapping[str, Array]) -> Cost:
    """This process's share. The child has a memory cap and a deadline instead of a price."""
    return Cost(memory=sum(array.nbytes for array in inputs.values()), work=_NOMINAL_WORK)


def may_help(error: LossdError) -> bool:
    """Whether the graph refused an operator, type or attribute, and not the request or a size."""
    return error.field is None and error.code in ("unsupported", "dtype", "param")


def refusal(purpose: str, obstacle: str, field: str | None = None) -> InvalidError:
    message = f"{purpose} is not available, as onnxruntime runs this network, forward only: {obstacle}"
    return InvalidError(message, field, "unsupported")


def _explained(error: str, context: str, code: str, child: Child) -> LossdError:
    if _OUT_OF_MEMORY.search(error):
        child.kill()  # it would keep all that it had allocated
        return LimitError("onnxruntime needs more memory for this call than the limit allows (LOSSD_MAX_MEMORY)")
    return InvalidError(f"{context}: {clip(' '.join(_NOISE.sub('', error).split()), 400)}", code=code)
