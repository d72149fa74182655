"""Seeded test vectors for any loss, made from its declaration alone or from a call that the user brings."""

from lossd.verify.vectors.answers import check_choices, prepare
from lossd.verify.vectors.variations import of_call

__all__ = ["check_choices", "of_call", "prepare"]
