"""JSON layers into the graph form."""

from lossd.networks.layers.definition import Definition, Seed, lower_definition, widest

__all__ = ["Definition", "Seed", "lower_definition", "widest"]
