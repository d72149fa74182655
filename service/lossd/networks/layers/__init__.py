"""JSON layers into the graph form."""

from lossd.networks.layers.definition import Definition, LossChoice, Seed, lower_definition, widest

__all__ = ["Definition", "LossChoice", "Seed", "lower_definition", "widest"]
