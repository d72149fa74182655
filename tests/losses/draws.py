"""Seeded random arguments at a given magnitude, for the oracles to build their calls from."""

from dataclasses import dataclass

import numpy as np

ROWS = (2, 3)


@dataclass
class Draw:
    random: np.random.Generator
    scale: float
    gap: float  # how far apart the two of a pair are, relative to their size
    resolution: float  # the spacing of the float type at 1

    def real(self, shape=ROWS):
        return self.random.normal(size=shape) * self.scale

    def positive(self, shape=ROWS):
        return abs(self.real(shape))

    def near(self, values):
        return values * (1 + self.gap * self.random.normal(size=values.shape))

    def pair(self, first, second, shape=ROWS):
        values = self.real(shape)
        return {first: values, second: self.near(values)}

    def choice(self, *options, shape=None):
        return self.random.choice(options, shape) if shape else options[self.random.integers(len(options))]

    def maybe(self, **arguments):
        """Each of these arguments, half of the time. A list is a choice of values."""
        drawn = {key: value for key, value in arguments.items() if self.random.random() < 0.5}
        return {key: self.choice(*value) if isinstance(value, list) else value for key, value in drawn.items()}

    def uniform(self, shape=ROWS):
        return self.random.uniform(0.1, 0.9, shape)

    def probabilities(self, shape=ROWS):
        """Within the magnitude of 0 or, for a large one, within its inverse of 1."""
        if self.scale < 1:
            return self.uniform(shape) * self.scale
        return 1 - self.uniform(shape) * max(1 / self.scale, 10 * self.resolution)

    def ids(self):
        return self.random.integers(3, size=2)

    def ids_with_one_ignored(self):
        """Two class ids to count, and one that `ignore_index` leaves out."""
        ignored = self.choice(-100, -1, 1)
        ids = self.random.permutation([ignored, *self.choice(0, 2, shape=2)])
        return {"target": ids} | ({} if ignored == -100 else {"ignore_index": ignored})

    def bits(self, shape=ROWS):
        return self.random.integers(2, size=shape)

    def signs(self, shape=ROWS):
        return 2 * self.bits(shape) - 1
