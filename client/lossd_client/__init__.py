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
    LossdWarning,
    NotFoundError,
    StorageError,
    UnavailableError,
    UnreadableError,
)
from lossd_client.hooks import layer_values
from lossd_client.ports import NetworkVerdict
from lossd_client.results import Merged, NetworkResult, Result, Term, Trained, merge
from lossd_client.verify import Verdict

__version__ = "0.1.0"

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "DTypeError",
    "InvalidError",
    "LimitError",
    "LossdError",
    "LossdWarning",
    "Merged",
    "NetworkBuilder",
    "NetworkResult",
    "NetworkVerdict",
    "NotFoundError",
    "Result",
    "StorageError",
    "Term",
    "Trained",
    "UnavailableError",
    "UnreadableError",
    "Verdict",
    "layer_values",
    "merge",
]
