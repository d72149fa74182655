"""Checking a port of a stored network, layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lossd_client._arguments import request_of
from lossd_client._calls import ApiCall, Timeout, awaitable, blocking
from lossd_client.verify import Verdict

_MOST_SHOWN = 5


@dataclass(frozen=True, repr=False)
class NetworkVerdict(Verdict):
    """Each of its `causes` also has the `layer` that it is in."""

    first: str | None = None  # the first layer that is wrong, given the candidate's own inputs to it
    matched: dict[str, str] = field(default_factory=dict)  # what in the network each checked name was taken for
    unmatched: list[str] = field(default_factory=list)
    runtime: str = "graph"
    version: int = 0

    def __repr__(self) -> str:
        return f"NetworkVerdict({self.verdict!r}, first={self.first!r}, causes={[c['slug'] for c in self.causes]})"

    def __str__(self) -> str:
        """A network has too many layers to list those that are right."""
        wrong = [path for path, check in self.checks.items() if not check["ok"]]
        shown = replace(self, checks={path: self.checks[path] for path in wrong[:_MOST_SHOWN]})
        heading = f"{self.verdict}: {len(self.checks) - len(wrong)} of {len(self.checks)} tensors are within tolerance"
        lines = [heading, *([f"first wrong layer: {self.first}"] if self.first else [])]
        lines += Verdict.__str__(shown).splitlines()[1:]
        if names := self.unmatched:
            more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
            lines.append(f"unmatched, and so not checked: {', '.join(names[:_MOST_SHOWN])}{more}")
        return "\n".join(lines)


def verify_network(
    name: str,
    inputs: Mapping[str, Any],
    *,
    candidate: Mapping[str, Mapping[str, Any]],
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    training: bool = False,
    seed: int | None = None,
    dtype: Any = None,
    device: str | None = None,
    decimals: int | None = None,
    input_decimals: int | None = None,
    version: int | None = None,
    timeout: Timeout = ...,
) -> ApiCall[NetworkVerdict]:
    """Judge a port's `outputs`, by layer as `layer_values` gives them, and its `grads`, by parameter or input.

    The gradients are those of the sum of each output times its `grad_outputs`, which are ones by default.
    """
    request = request_of(
        inputs=inputs,
        candidate=candidate,
        grad=grad,
        grad_outputs=grad_outputs,
        training=training,
        seed=seed,
        dtype=dtype,
        device=device,
        decimals=decimals,
        input_decimals=input_decimals,
    )
    return ApiCall(
        "POST /v1/networks/{name}/verify", NetworkVerdict._of, timeout, name, request, query={"version": version}
    )


class PortMethods:
    verify_network = blocking(verify_network)


class AsyncPortMethods:
    verify_network = awaitable(verify_network)
