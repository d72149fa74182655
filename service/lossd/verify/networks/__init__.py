"""Verifying a port of a stored network: the first layer that is wrong, and why."""
