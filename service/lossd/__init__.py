"""Loss functions and network evaluation. The public interface is `compute`, and `lossd.testing`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lossd_client import LossdError, Result
from lossd_client.losses import compute_request

__all__ = ["LossdError", "Result", "compute"]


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
) -> Result:
    """`Client.compute`, in this process and with no server."""
    # torch takes seconds to import, which `lossd --help` and commands with --url need not pay.
    from lossd.engine.compute import prepare
    from lossd.limits import default_limits

    request = compute_request(inputs, params, grad, grad_outputs, dtype, device, row_totals)
    return Result._of(prepare(name, request, default_limits()).run())
