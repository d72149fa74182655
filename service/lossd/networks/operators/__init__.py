"""The operators of a graph, one family a module. Importing a family registers it."""

import importlib
import pkgutil

from lossd.networks.operators.registry import OPERATORS, Operation, PlanningContext, RunContext
from lossd.networks.operators.spec import Spec

__all__ = ["OPERATORS", "Operation", "PlanningContext", "RunContext", "Spec"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
