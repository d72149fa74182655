"""The Python client of lossd. The names exported here are its whole public interface."""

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

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "DTypeError",
    "InvalidError",
    "LimitError",
    "LossdError",
    "NotFoundError",
    "Result",
    "StorageError",
    "UnavailableError",
    "UnreadableError",
]
