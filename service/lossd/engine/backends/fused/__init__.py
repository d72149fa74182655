"""Faster forms of the commonest losses: no autograd, few passes, and no float64 where float32 is provably enough."""

from lossd.engine.backends.fused import cross_entropy, elementwise

__all__ = ["cross_entropy", "elementwise"]
