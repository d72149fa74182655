"""The numbers in a plan's inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.spec import Content, Kind, Layout, Option, Params, Role
from lossd.spec.declaration import Loss
from lossd.spec.shapes import Shape
from lossd.verify.tolerance import format_of
from lossd.verify.vectors.natures import Nature, nature_of
from lossd.verify.vectors.plans import Plan
from lossd_client.wire.dtypes import DTYPES, Array


@dataclass
class Draw:
    loss: Loss
    plan: Plan
    params: Params  # defaults included
    shapes: dict[str, Shape]
    layout: Layout
    dtype: np.dtype[Any]
    random: np.random.Generator

    def inputs(self) -> dict[str, Array]:
        drawn = {name: self._input(name) for name in self.loss.inputs if name in self.shapes}
        floats = [name for name, array in drawn.items() if array.dtype == np.float64]
        if self.plan.twist == "ties" and len(floats) > 1:
            self._tie(drawn, *floats[:2])
        with np.errstate(over="ignore"):
            return drawn | {name: drawn[name].astype(self.dtype) for name in floats}

    def _tie(self, drawn: dict[str, Array], one: str, other: str) -> None:
        """Equal in every other row. Ties at 0 are the exact ones, which no rounding of the inputs could undo."""
        if self.shapes[one] == self.shapes[other] and self._nature(one) is self._nature(other):
            if self._nature(one) in (Nature.REAL, Nature.LOGITS):
                drawn[one][:1] = 0
            drawn[other][::2] = drawn[one][::2]

    def _nature(self, name: str) -> Nature:
        return nature_of(self.loss, name, self._role(name), self.params)

    def _role(self, name: str) -> Role:
        role = self.loss.inputs[name].role
        return role.dense if role.dense and "C" in self.layout.axes[name] else role

    def _input(self, name: str) -> Array:
        role, shape = self._role(name), self.shapes[name]
        if "T" in self.layout.sizes and role.kind is not Kind.PREDICTION:
            return self._transcription(name, role)
        match role.kind:
            case Kind.INTEGER if role.content is Content.CLASS_IDS:
                return self._class_ids(role, shape)
            case Kind.INTEGER if "C" in self.layout.axes[name]:
                return self._label_lists(shape)
            case Kind.INTEGER | Kind.KEY:
                groups = np.arange(math.prod(shape)) % max(math.isqrt(self.plan.rows), 2)
                return self.random.permutation(groups).reshape(shape)
            case Kind.MASK:
                return np.asarray(self.random.random(shape) < 0.8)
        return np.asarray(self._floats(name, role), np.float64)

    def _class_ids(self, role: Role, shape: Shape) -> Array:
        ids = self.random.integers(self.layout.classes, size=math.prod(shape))
        if (ignored := self.loss.option(Option.IGNORE_INDEX, self.params)) is not None:
            ids[self.random.permutation(len(ids))[: math.ceil(self.plan.ignored * len(ids))]] = ignored
        return ids.reshape(shape)

    def _label_lists(self, shape: Shape) -> Array:
        """In each row some distinct classes, then -1."""
        ids = self.random.random(shape).argsort(-1)
        return np.where(np.arange(shape[-1]) < self.random.integers(1, shape[-1], (*shape[:-1], 1)), ids, -1)

    def _transcription(self, name: str, role: Role) -> Array:
        """CTC's labels, and its lengths as numbers or as paddings. Only `saturated` leaves too few frames."""
        shape, rows = self.shapes[name], self.layout.rows
        if role.kind is Kind.INTEGER and len(shape) > 1:
            ids = self.random.integers(self.layout["C"] - 1, size=shape)
            return np.asarray(ids + (ids >= self.params.get("blank", self.params.get("blank_id", 0))))
        longest, frames = self.layout["S"], self.layout["T"]
        if name.startswith(("input", "logit")):
            lengths = self.random.integers(2 * longest, frames + 1, rows)
            lengths[:1] = 1 if self.plan.twist == "saturated" else frames
        else:
            lengths = self.random.integers(1, longest + 1, rows)
            lengths[:1] = longest
        return lengths if len(shape) == 1 else np.arange(shape[1]) >= lengths[:, None]

    def _floats(self, name: str, role: Role) -> Array:
        shape, axes, predicted = self.shapes[name], self.layout.axes[name], role.kind is Kind.PREDICTION
        axis = axes.index("C") if "C" in axes else -1
        match self._nature(name):
            case Nature.REAL:
                # Coupled losses take a softmax of dot products, which have to be large enough to overflow it.
                extreme = (16 if self.loss.coupled else 5) if self.plan.twist == "extreme" else 1
                return self._rescaled(self.random.normal(0, 1.2 * extreme, shape))
            case Nature.LOGITS:
                return self._logits(shape, axis)
            case Nature.POSITIVE:
                sizes = self.random.uniform(0.25, 2.5, shape)
                return sizes if role.kind is Kind.CONSTANT else self._rescaled(sizes)
            case Nature.NEGATIVE:
                return self._rescaled(self.random.uniform(-20, -2, shape))
            case Nature.SIGNS:
                return np.asarray(2 * self._bits(shape) - 1)
            case Nature.FRACTIONS:
                return self._fractions(shape, predicted)
            case Nature.DISTRIBUTION:
                return np.exp(self._log_distribution(shape, axis, predicted, zeros=not predicted))
            case Nature.LOG_DISTRIBUTION:
                return self._log_distribution(shape, axis, predicted, zeros=False)
            case Nature.BOXES:
                corners = self.random.uniform(0, 3, (*shape[:-1], 2))
                return np.concatenate([corners, corners + self.random.uniform(1, 4, corners.shape)], -1)

    def _bits(self, shape: Shape) -> Array:
        """0 and 1 in equal numbers, so that even a small input has both."""
        return self.random.permutation(np.arange(math.prod(shape)) % 2).reshape(shape)

    def _fractions(self, shape: Shape, predicted: bool) -> Array:
        if self.plan.twist == "saturated" or not (predicted or self.plan.soft):
            return self._bits(shape)
        fractions = self.random.uniform(0.05, 0.95, shape)
        if predicted and self.plan.twist == "extreme":
            fractions.flat[::2] *= 1e-3 if self.dtype == np.float16 else 1e-9
        return fractions

    def _log_distribution(self, shape: Shape, axis: int, predicted: bool, *, zeros: bool) -> Array:
        twist = self.plan.twist
        scores = self.random.normal(0, 12 if predicted and twist == "extreme" else 1.5, shape)
        if twist in ("masked", "saturated") or (zeros and twist == "zeros"):
            _mask_class(scores, axis)
        return np.asarray(scores - np.logaddexp.reduce(scores, axis, keepdims=True))

    def _logits(self, shape: Shape, axis: int) -> Array:
        logits = self.random.normal(0, 2, shape)
        match self.plan.twist:
            case "offset" if "C" in self.layout.sizes:
                logits += 12 if self.dtype.itemsize == 2 else 100
            case "zeros":
                logits.flat[::3] = 0
            case "masked":
                _mask_class(logits, axis)
            case "extreme":
                # Odd rows underflow a clipped probability. Even ones overflow exp both ways, in this type or in any.
                logits *= 6
                for start, dtype in ((0, self.dtype), (2, DTYPES["float64"])):
                    rows = logits[start::4]
                    sizes = self.random.uniform(1.1, 1.5, rows.shape) * math.log(format_of(dtype).largest)
                    rows[...] = sizes * (2 * self._bits(rows.shape) - 1)
        return self._rescaled(logits)

    def _rescaled(self, values: Array) -> Array:
        """The squares of huge numbers overflow, and those of tiny ones underflow."""
        root = math.sqrt(format_of(self.dtype).largest)
        factors: dict[str | None, float] = {"huge": 2 * root, "tiny": 1 / root / 16}
        return values * factors.get(self.plan.twist, 1)


def _mask_class(scores: Array, axis: int) -> None:
    """The same class in every input, so that an impossible class also has a target of 0."""
    np.moveaxis(scores, axis, 0)[1:2] = -np.inf
