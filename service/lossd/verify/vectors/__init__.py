"""Seeded test vectors for any loss, made from its declaration alone."""

from lossd.verify.vectors.answers import prepare

__all__ = ["prepare"]
