"""The numbers in a plan's inputs. What an input holds is read from its role, and from the loss's example."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from lossd.losses import suspicions
from lossd.losses.registry import Loss, Params
from lossd.losses.roles import NON_NEGATIVE, PLUS_OR_MINUS_ONE, UNIT_INTERVAL, Kind, Role
from lossd.losses.shapes import Layout, Shape
from lossd.verify.subject import LOGIT_SWITCHES, family_of, means_logits
from lossd.verify.tolerance import format_of
from lossd.verify.vectors.plans import Plan
from lossd_client.wire.dtypes import Array


class Nature(Enum):
    REAL = auto()
    LOGITS = auto()
    POSITIVE = auto()
    NEGATIVE = auto()
    FRACTIONS = auto()
    BITS = auto()
    SIGNS = auto()
    DISTRIBUTION = auto()
    LOG_DISTRIBUTION = auto()
    BOXES = auto()


_UNBOUNDED = (Nature.REAL, Nature.LOGITS)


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
        if self.plan.twist == "ties":
            for name in floats[1:2]:
                if drawn[name].shape == drawn[floats[0]].shape and self._nature(name) is self._nature(floats[0]):
                    drawn[name][::2] = drawn[floats[0]][::2]
                    drawn[name][:1] = drawn[floats[0]][:1] = drawn[name][:1] * (self._nature(name) not in _UNBOUNDED)
        with np.errstate(over="ignore"):
            return drawn | {name: drawn[name].astype(self.dtype) for name in floats}

    def _role(self, name: str) -> Role:
        role = self.loss.inputs[name].role
        return role.dense if role.dense and "C" in self.layout.axes[name] else role

    def _input(self, name: str) -> Array:
        role, shape = self._role(name), self.shapes[name]
        if "T" in self.layout.sizes and role.kind is not Kind.PREDICTION:
            return self._transcription(name, role)
        match role.kind:
            case Kind.INTEGER if role.classes:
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
        ids = self.random.integers(self.layout[role.classes or ""], size=math.prod(shape))
        if (ignored := self.params.get(role.ignore or "")) is not None:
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
            return ids + (ids >= self.params.get("blank", self.params.get("blank_id")))
        longest, frames = self.layout["S"], self.layout["T"]
        if name.startswith(("input", "logit")):
            lengths = self.random.integers(2 * longest, frames + 1, rows)
            lengths[:1] = 1 if self.plan.twist == "saturated" else frames
        else:
            lengths = self.random.integers(1, longest + 1, rows)
            lengths[:1] = longest
        return lengths if len(shape) == 1 else np.arange(shape[1]) >= lengths[:, None]

    def _nature(self, name: str) -> Nature:
        role, params = self._role(name), self.params
        if role.kind is Kind.CONSTANT:
            return Nature.SIGNS if role.domain is PLUS_OR_MINUS_ONE else Nature.POSITIVE
        classed = "C" in self.layout.axes[name] and "inary" not in self.loss.name
        if role.kind is Kind.PREDICTION:
            switches = [params[switch] for switch in (*LOGIT_SWITCHES, "sigmoid", "softmax") if switch in params]
            if switches:
                bounded = Nature.DISTRIBUTION if classed and "sigmoid" not in params else Nature.FRACTIONS
                return Nature.LOGITS if any(switches) else bounded
            if params.get("log_input") is False:
                return Nature.POSITIVE
            if role.suspicion is suspicions.unnormalised_log_probabilities:
                return Nature.LOG_DISTRIBUTION
            if means_logits(family_of(self.loss), role):
                return Nature.LOGITS
        elif params.get("log_target"):
            return Nature.LOG_DISTRIBUTION
        elif role.suspicion is suspicions.unnormalised_probabilities:
            return Nature.DISTRIBUTION
        return self._like_example(name, role)

    def _like_example(self, name: str, role: Role) -> Nature:
        if name not in self.loss.example:
            return Nature.REAL
        example = np.atleast_1d(np.asarray(self.loss.example[name], np.float64))
        fractions = not UNIT_INTERVAL.outside(example).any()
        if role.domain is PLUS_OR_MINUS_ONE or set(example.flat) == {-1, 1}:
            return Nature.SIGNS
        if role.domain not in (None, UNIT_INTERVAL, NON_NEGATIVE):
            return Nature.BOXES
        if (
            fractions
            and example.ndim > 1
            and np.allclose(example.sum(-1), 1)
            and "inary" not in family_of(self.loss).lower()
        ):
            return Nature.DISTRIBUTION
        if role.domain is UNIT_INTERVAL or (fractions and not self.loss.plain):
            return Nature.BITS if role.kind is Kind.TARGET and not self.plan.soft else Nature.FRACTIONS
        if role.domain or ((example >= 0).all() and not self.loss.plain):
            return Nature.POSITIVE
        return Nature.NEGATIVE if (example < 0).all() else Nature.REAL

    def _floats(self, name: str, role: Role) -> Array:
        shape, nature, twist = self.shapes[name], self._nature(name), self.plan.twist
        axes = self.layout.axes[name]
        axis = axes.index("C") if "C" in axes else -1
        predicted = role.kind is Kind.PREDICTION
        match nature:
            case Nature.REAL:
                return self._twisted(self.random.normal(0, 1.2, shape), extreme=5)
            case Nature.LOGITS:
                return self._logits(shape, axis, masked=twist == "masked")
            case Nature.POSITIVE | Nature.NEGATIVE:
                sizes = self.random.uniform(0.25, 2.5, shape)
                if twist in ("tiny", "huge") and role.kind is not Kind.CONSTANT:
                    sizes = self._twisted(sizes, extreme=1)
                return sizes if nature is Nature.POSITIVE else -8 * sizes
            case Nature.SIGNS:
                return self._alternating(shape) * 2.0 - 1
            case Nature.BITS:
                return self._alternating(shape)
            case Nature.FRACTIONS:
                return self._fractions(shape, predicted)
            case Nature.BOXES:
                corners = self.random.uniform(0, 3, (*shape[:-1], 2))
                return np.concatenate([corners, corners + self.random.uniform(1, 4, corners.shape)], -1)
        holes = twist in ("masked", "saturated") or (
            twist == "zeros" and not predicted and nature is Nature.DISTRIBUTION
        )
        spread = 8 if twist == "extreme" and predicted and self.dtype != np.float16 else 1.5
        logs = (
            self._masked(self.random.normal(0, spread, shape), axis) if holes else self.random.normal(0, spread, shape)
        )
        logs -= np.logaddexp.reduce(logs, axis, keepdims=True)
        if nature is Nature.LOG_DISTRIBUTION and twist == "extreme" and predicted:
            logs *= 1 if self.dtype != np.float16 else 6
        return np.exp(logs) if nature is Nature.DISTRIBUTION else logs

    def _alternating(self, shape: Shape) -> Array:
        """0 and 1 in equal numbers, so that even a small input has both."""
        return self.random.permutation(np.arange(math.prod(shape)) % 2).reshape(shape)

    def _fractions(self, shape: Shape, predicted: bool) -> Array:
        fractions = self.random.uniform(0.05, 0.95, shape)
        if predicted and self.plan.twist == "extreme":
            fractions.flat[::2] *= 1e-3 if self.dtype == np.float16 else 1e-9
        return self._alternating(shape) if predicted and self.plan.twist == "saturated" else fractions

    def _logits(self, shape: Shape, axis: int, *, masked: bool) -> Array:
        logits, overflow = self.random.normal(0, 2, shape), math.log(format_of(self.dtype).largest)
        match self.plan.twist:
            case "offset":
                return logits + (12 if self.dtype.itemsize == 2 else 100) * ("C" in self.layout.sizes)
            case "zeros":
                logits.flat[::3] = 0
            case "extreme":
                # Every other row overflows a careless exp, both ways; the rest underflow a clipped probability.
                logits *= 6
                logits[::2] = np.copysign(self.random.uniform(1.1, 1.5, logits[::2].shape) * overflow, logits[::2])
        return self._masked(logits, axis) if masked else self._twisted(logits, extreme=1)

    def _masked(self, logits: Array, axis: int) -> Array:
        """Class 1 is impossible in every input alike."""
        np.moveaxis(logits, axis, 0)[1:2] = -np.inf
        return logits

    def _twisted(self, values: Array, *, extreme: float) -> Array:
        # The squares of huge numbers overflow, and those of tiny ones underflow.
        root = math.sqrt(format_of(self.dtype).largest)
        factors: dict[str | None, float] = {"extreme": extreme, "huge": 2 * root, "tiny": 1 / root / 16}
        return values * factors.get(self.plan.twist, 1)
