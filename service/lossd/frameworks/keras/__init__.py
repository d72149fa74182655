"""The classes of `keras.losses`, as they behave on jax. Their constructors' arguments are the parameters."""

from lossd.frameworks.declaration import Framework

keras = Framework(
    "keras", "Keras", "Keras 3.16.0 on jax", ["TensorFlow", "tf"], has_float64=False, losses_are_classes=True
)
