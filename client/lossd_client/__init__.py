"""The Python client of lossd. The names exported here are its whole public interface."""

from lossd_client.builder import NetworkBuilder
from lossd_client.client import AsyncClient, Client
from lossd_client.errors import (
    AccessError,
    ConflictError,
    DTypeError,
    InvalidError,
    LimitError,
    LossdError,
    NotFoundError,
    StorageError,
    UnavailableError,
    UnreadableError,
)
from lossd_client.losses import Result
from lossd_client.networks import NetworkResult, Trained
from lossd_client.verify import Verdict

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "DTypeError",
    "InvalidError",
    "LimitError",
    "LossdError",
    "NetworkBuilder",
    "NetworkResult",
    "NotFoundError",
    "Result",
    "StorageError",
    "Trained",
    "UnavailableError",
    "UnreadableError",
    "Verdict",
]
