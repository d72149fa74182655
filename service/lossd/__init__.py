"""Loss functions and network evaluation. The public interface is `compute`, `functional`, `spec` and `testing`."""

from collections.abc import Mapping, Sequence
from typing import Any

from lossd import functional
from lossd.local import LocalClient
from lossd_client import LossdError, LossdWarning, Result, __version__, merge
from lossd_client._calls import Timeout

__all__ = ["LossdError", "LossdWarning", "Result", "__version__", "compute", "functional", "merge"]

_client = LocalClient()


def compute(
    name: str,
    inputs: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    grad: Sequence[str] | bool = False,
    grad_outputs: Mapping[str, Any] | None = None,
    hessian: Sequence[str] | bool = False,
    dtype: Any = None,
    device: str | None = None,
    row_totals: bool = False,
    timeout: Timeout = ...,
) -> Result:
    """`Client.compute`, in this process and with no server."""
    return _client.compute(
        name,
        inputs,
        params,
        grad=grad,
        grad_outputs=grad_outputs,
        hessian=hessian,
        dtype=dtype,
        device=device,
        row_totals=row_totals,
        timeout=timeout,
    )
