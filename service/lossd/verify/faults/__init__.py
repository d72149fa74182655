"""The known faults. Among causes that fit equally well, the one declared first is named first."""

# isort: off
from lossd.verify.faults import arithmetic, reduction, meaning, formula, gradient, general, frameworks  # noqa: F401
from lossd.verify.faults.registry import FAULTS, Fault

__all__ = ["FAULTS", "Fault"]
