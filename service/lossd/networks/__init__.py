"""Stored networks: defining, running, evaluating and training them."""

from lossd.networks.operations import Networks

__all__ = ["Networks"]
