"""`optax.losses`. None has a reduction."""

from lossd.frameworks.declaration import Framework

optax = Framework("optax", "Optax", "optax 0.2.9", ["JAX", "Flax"])
