"""`optax.losses`. None has a reduction."""

from lossd.dialects.declaration import Framework

optax = Framework("optax", "optax 0.2.9")
