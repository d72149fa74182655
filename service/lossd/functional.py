"""Each loss as a function, in this process: `Client.functional` with no server."""

from typing import Any as _Any

from lossd.local import LocalClient as _LocalClient
from lossd_client.wire.tensors import MAX_RANK as _MAX_RANK

# Limits protect a server from its callers. torch's losses, for which these stand in, have none.
_functional = _LocalClient(max_memory=1 << 62, max_reply=1 << 62, max_work=1e300, max_rank=_MAX_RANK).functional


def __getattr__(name: str) -> _Any:
    return getattr(_functional, name)


def __dir__() -> list[str]:
    return dir(_functional)
