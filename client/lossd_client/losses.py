"""Computing a loss, and reading the catalogue."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lossd_client._calls import Call, Reply, awaitable, blocking, body, options, segment, tensors
from lossd_client.wire import safetensors
from lossd_client.wire.dtypes import Array, name_of
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Array]
    grads: dict[str, Array]
    totals: dict[str, float] | None  # `sum` and `weight`; None where rows interact
    warnings: list[dict[str, str]]  # each has a `code` and a `message`
    device: str

    @property
    def loss(self) -> Any:
        """The main output: a numpy scalar if it was reduced, else an array."""
        main = next(name for name in ("loss", "output", *self.outputs) if name in self.outputs)
        return self.outputs[main][()]

    @classmethod
    def _of(cls, reply: Document, **more: Any) -> Self:
        outputs, grads = (
            {name: np.asarray(values(read_tensor(tensor, name))) for name, tensor in reply.get(section, {}).items()}
            for section in ("outputs", "grads")
        )
        totals = {name: float(total) for name, total in reply["totals"].items()} if "totals" in reply else None
        return cls(outputs, grads, totals, reply.get("warnings", []), reply["device"], **more)


def compute_request(
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
) -> Document:
    request = {
        "inputs": tensors("inputs", inputs),
        "params": options("params", params) or None,
        "grad": (list(grad) if isinstance(grad, Iterable) and not isinstance(grad, str) else grad) or None,
        "grad_outputs": tensors("grad_outputs", grad_outputs),
        "dtype": None if dtype is None else name_of(dtype) or str(dtype),
        "device": None if device is None else str(device),
        "row_totals": row_totals or None,
    }
    return {name: value for name, value in request.items() if value is not None}


def compute(
    name: str,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
) -> Call[Result]:
    """Compute a loss, and its gradients by the inputs named in `grad`.

    Inputs are numbers, lists or anything array-like. `row_totals` adds the outputs `row_sum` and `row_weight`.
    """
    request = body(compute_request(inputs, params, grad, grad_outputs, dtype, device, row_totals))
    path = f"/v1/losses/{segment(name)}"
    return Call("POST", path, lambda reply: Result._of(reply.document()), request, accept=safetensors.MEDIA_TYPE)


def losses() -> Call[list[Document]]:
    """The name and summary of every loss."""
    return Call("GET", "/v1/losses", lambda reply: reply.document()["losses"])


def describe(name: str) -> Call[Document]:
    """A loss's formula, inputs, parameters and example."""
    return Call("GET", f"/v1/losses/{segment(name)}", Reply.document)


class LossMethods:
    compute = blocking(compute)
    losses = blocking(losses)
    describe = blocking(describe)


class AsyncLossMethods:
    compute = awaitable(compute)
    losses = awaitable(losses)
    describe = awaitable(describe)
