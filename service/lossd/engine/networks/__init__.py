"""Stored networks: defining, running, evaluating and training them."""

from lossd.engine.networks.networks import Networks

__all__ = ["Networks"]
