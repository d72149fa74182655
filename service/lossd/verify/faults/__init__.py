"""The causes that a wrong number can have. Among those that fit equally well, the first declared is named first."""

# isort: off
from lossd.verify.faults import arithmetic, reduction, meaning, sequences, formula, gradient, options, broad  # noqa: F401
from lossd.verify.faults import frameworks, neighbours, constants, inputs, one_edit  # noqa: F401
from lossd.verify.faults.registry import FAULTS, Fault, Scope

__all__ = ["FAULTS", "Fault", "Scope"]
