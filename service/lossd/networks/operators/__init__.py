"""The operators of a graph, one family a module. Importing a family registers it."""

from lossd.networks.operators import activations, arithmetic, indexing, linear, normalization, shapes, windows
from lossd.networks.operators.registry import OPERATORS, Call, Job
from lossd.networks.operators.spec import Spec

__all__ = [
    "OPERATORS",
    "Call",
    "Job",
    "Spec",
    "activations",
    "arithmetic",
    "indexing",
    "linear",
    "normalization",
    "shapes",
    "windows",
]
