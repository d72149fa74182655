"""The primitives that losses are written in. Each has a textbook form, and a stable one with its derivatives."""

from lossd.numerics.primitives import textbook

__all__ = ["textbook"]
