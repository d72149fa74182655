"""The numbers in a case's inputs, drawn by what each input is declared to hold."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lossd.spec import Content, Kind, Layout, Option, Params, Role
from lossd.spec.declaration import Loss
from lossd.spec.shapes import Shape
from lossd.verify.rounding import format_of
from lossd.verify.vectors.cases import Case
from lossd_client.wire.dtypes import DTYPES, Array

_TILE = 256  # an axis longer than this may be worked through in blocks
_MOST_LISTED = 4
_MARGINS = (12, 20, 40, 120)  # by which a confident row leads: 1 - p is lost in one float type after another
_UNBOUNDED = (Content.REAL, Content.SCORES, Content.EMBEDDINGS, Content.LOGITS, Content.BINARY_LOGITS)
_NORMALISED = (Content.DISTRIBUTION, Content.LOG_DISTRIBUTION)


@dataclass
class Draw:
    loss: Loss
    case: Case
    params: Params  # defaults included
    shapes: dict[str, Shape]
    layout: Layout
    dtype: np.dtype[Any]
    random: np.random.Generator

    @cached_property
    def roles(self) -> dict[str, Role]:
        return self.loss.roles(self.params, self.layout)

    def inputs(self) -> dict[str, Array]:
        drawn = {name: self._input(name, role) for name, role in self.roles.items()}
        floats = [name for name, array in drawn.items() if array.dtype == np.float64]
        if self.case.edge == "ties" and len(floats) > 1:
            self._tie(drawn, *floats[:2])
        if self.case.edge == "confident":
            self._make_confident(drawn)
        with np.errstate(over="ignore"):
            return drawn | {
                name: self._legal(name, self._short(name, drawn[name])).astype(self.dtype) for name in floats
            }

    def _input(self, name: str, role: Role) -> Array:
        shape = self.shapes[name]
        match role.content:
            case Content.CLASS_IDS:
                return self._class_ids(role, shape)
            case Content.CLASS_ID_LISTS:  # in each row some distinct classes, then -1
                listed = self.random.integers(1, min(shape[-1], _MOST_LISTED + 1), (*shape[:-1], 1))
                return np.where(np.arange(shape[-1]) < listed, self.random.random(shape).argsort(-1), -1)
            case Content.TRANSCRIPTS:
                ids = self.random.integers(self.layout.classes - 1, size=shape)
                ids.flat[:1] = self.layout.classes - 2
                return np.asarray(ids + (ids >= self.loss.option(Option.BLANK, self.params, 0)))
            case Content.INPUT_LENGTHS | Content.TARGET_LENGTHS:
                return self._lengths(role, shape)
        if role.kind is Kind.MASK:
            mask = np.asarray(self.random.random(shape) < 0.8)
            np.atleast_1d(mask)[..., :1] = True
            return mask
        if role.kind is Kind.INTEGER and role.content is not Content.GROUPS and name in self.loss.example:
            return self._like_example(name).astype(np.int64)
        if role.kind in (Kind.INTEGER, Kind.KEY):
            groups = np.arange(math.prod(shape)) % max(math.isqrt(self.case.rows), 2)
            return self.random.permutation(groups).reshape(shape)
        return np.asarray(self._floats(name, role), np.float64)

    def _class_ids(self, role: Role, shape: Shape) -> Array:
        classes, count = self.layout.classes if self.layout.class_axes else 2, math.prod(shape)
        ids = self.random.integers(classes, size=count)
        if (ignored := self.loss.option(Option.IGNORE_INDEX, self.params)) is not None:
            # More often towards the end, so that batches keep different numbers of rows.
            order = np.argsort(self.random.random(count) - np.linspace(0, 0.5, count))
            ids[order[: math.ceil(self.case.ignored * count)]] = ignored
        if classes > _TILE:
            ids[: 1 + role.shifted] = classes - 1
        return ids.reshape(shape)

    def _lengths(self, role: Role, shape: Shape) -> Array:
        """As numbers or as paddings. Only `saturated` leaves too few frames."""
        transcripts = next(name for name, each in self.roles.items() if each.content is Content.TRANSCRIPTS)
        prediction, rows, longest = self.loss.prediction, self.layout.rows, self.shapes[transcripts][-1]
        taken = (self.layout.row_axes.get(prediction), self.layout.class_axes.get(prediction))
        frames = next(size for axis, size in enumerate(self.shapes[prediction]) if axis not in taken)
        if role.content is Content.INPUT_LENGTHS:
            lengths = self.random.integers(2 * longest, frames + 1, rows)
            lengths[:1] = 1 if self.case.edge == "saturated" else frames
        else:
            lengths = self.random.integers(1, longest + 1, rows)
            lengths[:1] = longest
        return lengths if len(shape) == 1 else np.arange(shape[1]) >= lengths[:, None]

    def _floats(self, name: str, role: Role) -> Array:
        shape, predicted, extreme = self.shapes[name], role.kind is Kind.PREDICTION, self.case.edge == "extreme"
        match role.content:
            case Content.LOGITS | Content.BINARY_LOGITS | Content.SCORES:
                return self._logits(name, role)
            case Content.EMBEDDINGS:
                # A softmax of their dot products is to overflow when they are extreme, and not merely when long.
                size = (16 if self.loss.coupling(self.params) else 5) if extreme else min((8 / shape[-1]) ** 0.25, 1)
                return self._rescaled(self.random.normal(0, 1.2 * size, shape))
            case Content.WEIGHTS:
                return self.random.uniform(0.25, 2.5, shape)
            case Content.POSITIVE:
                sizes = self.random.uniform(0.25, 2.5, shape)
                return sizes if role.kind is Kind.CONSTANT else self._rescaled(sizes ** (5 if extreme else 1))
            case Content.SIGNS:
                return np.asarray(2 * self._bits(shape) - 1)
            case Content.MASK:
                return self._bits(shape)
            case Content.PROBABILITIES:
                return self._probabilities(shape, predicted)
            case Content.DISTRIBUTION:
                return np.exp(self._log_distribution(name, predicted, zeros=not predicted))
            case Content.LOG_DISTRIBUTION:
                return self._log_distribution(name, predicted, zeros=False)
            case Content.LOG_LIKELIHOODS:
                return self._rescaled(self._log_likelihoods(shape))
            case Content.BOXES:
                corners = self.random.uniform(0, 3, (*shape[:-1], 2))
                boxes = np.concatenate([corners, corners + self.random.uniform(1, 4, corners.shape)], -1)
                return boxes * (16 if extreme else 1)
        return self._rescaled(self._uneven(name, self.random.normal(0, 6 if extreme else 1.2, shape)))

    def _bits(self, shape: Shape) -> Array:
        """0 and 1 in equal numbers, so that even a small input has both."""
        return self.random.permutation(np.arange(1, 1 + math.prod(shape)) % 2).reshape(shape)

    def _probabilities(self, shape: Shape, predicted: bool) -> Array:
        if self.case.edge == "saturated" or not (predicted or self.case.soft):
            return self._bits(shape)
        probabilities = self.random.uniform(0.05, 0.95, shape)
        if predicted and self.case.edge == "extreme":
            probabilities.flat[::2] *= 1e-3 if self.dtype == np.float16 else 1e-9
        return probabilities

    def _log_distribution(self, name: str, predicted: bool, *, zeros: bool) -> Array:
        edge, axis = self.case.edge, self._class_axis(name)
        scores = self.random.normal(0, 12 if predicted and edge == "extreme" else 1.5, self.shapes[name])
        if edge in ("masked", "saturated") or (zeros and edge == "zeros"):
            _mask_classes(scores, axis)
        return _normalised(self._peaked(scores, axis), axis)

    def _log_likelihoods(self, shape: Shape) -> Array:
        """Near one another, as those of a policy and its reference are, at the scale of the example."""
        names = [
            name for name in self.loss.example_inputs if self.loss.inputs[name].role.content is Content.LOG_LIKELIHOODS
        ]
        scale = np.mean([np.abs(self.loss.example[name]).mean() for name in names]) if names else 1
        spread = {"confident": 3, "extreme": 30}.get(self.case.edge or "", 0.3)
        shared = np.random.default_rng(shape).uniform(0.2, 1.8, shape)
        return np.asarray(-scale * np.abs(shared + self.random.normal(0, spread, shape)))

    def _logits(self, name: str, role: Role) -> Array:
        axis, softmax = self._class_axis(name), role.content is Content.LOGITS
        logits = self._uneven(name, self.random.normal(0, 2, self.shapes[name]))
        if self.case.edge == "masked" and role.content is not Content.SCORES:
            _mask_classes(logits, axis)
        if softmax and self.case.edge != "extreme":
            logits = self._peaked(logits, axis)
        match self.case.edge:
            case "offset" if self.layout.class_axes:
                logits[::2] += 12 if self.dtype.itemsize == 2 else 100
                logits[1::2] -= 20 if self.dtype.itemsize == 2 else 120
            case "zeros":
                logits.flat[::3] = 0
            case "extreme":
                # Odd rows underflow a clipped probability. Even ones overflow exp both ways, in this type or in any.
                logits *= 6
                for start, dtype in ((0, self.dtype), (2, DTYPES["float64"])):
                    rows = np.atleast_1d(logits)[start::4]
                    sizes = self.random.uniform(1.1, 1.5, rows.shape) * math.log(format_of(dtype).largest)
                    rows[...] = sizes * (2 * self._bits(rows.shape) - 1)
                if softmax:  # in one row every exponential underflows
                    np.atleast_1d(logits)[5::8] -= 800
                # The maximum of a long row may come so late that the earlier ones are no guard against overflow.
                if logits.ndim > 1 and logits.shape[axis] > _TILE:
                    np.moveaxis(logits, axis, -1)[-1, ..., -1] = 2 * sizes.max(initial=800)
        return self._rescaled(logits)

    def _peaked(self, scores: Array, axis: int) -> Array:
        """In a long row one class holds half the probability: the last in the first row, the first in the second."""
        if not scores.ndim or scores.shape[axis] <= _TILE:
            return scores
        moved = np.moveaxis(_normalised(scores, axis), axis, -1)
        rows = moved.reshape(-1, moved.shape[-1])
        peaks = self.random.integers(rows.shape[1], size=len(rows))
        if self.case.edge == "masked":
            peaks[:] = -1
        else:
            peaks[:2] = [-1, 0][: len(rows)]
        rows[np.arange(len(rows)), peaks] = self.random.uniform(-0.5, 0.5, len(rows))
        return np.moveaxis(rows.reshape(moved.shape), -1, axis)

    def _uneven(self, name: str, values: Array) -> Array:
        """Many rows grow from the first to the last, which stands out, so that no block can stand for the rest."""
        axis = self.layout.row_axes.get(name)
        if axis is not None and values.shape[axis] > _TILE:
            factors = np.linspace(0.5, 1.5, values.shape[axis])
            factors[-1] = 8
            np.moveaxis(values, axis, -1)[...] *= factors
        return values

    def _rescaled(self, values: Array) -> Array:
        """The squares of huge numbers overflow, and those of tiny ones underflow."""
        root = math.sqrt(format_of(self.dtype).largest)
        factors: dict[str | None, float] = {"huge": 2 * root, "tiny": 1 / root / 16}
        return values * factors.get(self.case.edge, 1)

    def _tie(self, drawn: dict[str, Array], one: str, other: str) -> None:
        """Equal in every other row. Ties at 0 are the exact ones, which no rounding of the inputs could undo."""
        content = self.roles[one].content
        if self.shapes[one] == self.shapes[other] and content is self.roles[other].content:
            if content in _UNBOUNDED:
                drawn[one][:1] = 0
            drawn[other][::2] = drawn[one][::2]

    def _make_confident(self, drawn: dict[str, Array]) -> None:
        """Sure of the right answer, as a trained model is. A probability is then exactly 0 or 1."""
        name, axis = self.loss.prediction, self._class_axis(self.loss.prediction)
        values, right = drawn[name], self._right_answers(drawn)
        margins = np.resize(_MARGINS, len(values)).reshape(-1, *(1,) * (values.ndim - 1))
        match self.roles[name].content:
            case Content.LOGITS:
                drawn[name] = values + margins * right
            case Content.BINARY_LOGITS | Content.SCORES:
                drawn[name] = values + margins * (2 * right - 1)
            case Content.LOG_DISTRIBUTION:
                drawn[name] = _normalised(values + margins * right, axis)
            case Content.PROBABILITIES | Content.DISTRIBUTION:
                values[::2] = right[::2]

    def _right_answers(self, drawn: dict[str, Array]) -> Array:
        """In the prediction's shape, true where the first input that can say so puts the answer."""
        shape, axis = self.shapes[self.loss.prediction], self._class_axis(self.loss.prediction)
        classes = np.indices(shape)[axis]
        for name in sorted(self.roles, key=lambda name: name == self.loss.prediction):
            role, values = self.roles[name], drawn[name]
            if role.content is Content.CLASS_IDS and values.size * shape[axis] == classes.size:
                ids = np.roll(values, -1, -1) if role.shifted else values
                return np.asarray(classes == ids.reshape(classes.take([0], axis).shape))
            if values.shape == shape and role.content in (Content.LOGITS, *_NORMALISED):
                return np.asarray(classes == values.argmax(axis, keepdims=True))
            if values.shape == shape and role.content in (Content.PROBABILITIES, Content.SIGNS, Content.CLASS_IDS):
                return values > 0.5
        return drawn[self.loss.prediction] > 0

    def _short(self, name: str, values: Array) -> Array:
        """Two decimals keep a large input's text short. Zeros would bring conventions at kinks with them."""
        if self.case.longest < 2**11 or self.roles[name].content in _NORMALISED:
            return values
        return np.where((np.abs(values) < 0.01) & (values != 0), 0.01, values.round(2))

    def _legal(self, name: str, values: Array) -> Array:
        """A domain of a loss's own may be narrower than its content says."""
        domain = self.roles[name].domain
        if not domain or name not in self.loss.example:
            return values
        return np.where(domain.outside(values), self._like_example(name), values)

    def _like_example(self, name: str) -> Array:
        return np.asarray(self.random.choice(np.ravel(self.loss.example[name]), self.shapes[name]))

    def _class_axis(self, name: str) -> int:
        return self.layout.class_axes.get(name, -1)


def _normalised(scores: Array, axis: int) -> Array:
    return np.asarray(scores - np.logaddexp.reduce(scores, axis, keepdims=True))


def _mask_classes(scores: Array, axis: int) -> None:
    """The same in every input, so that an impossible class also has a target of 0. In a long row, whole blocks."""
    classes = np.moveaxis(np.atleast_1d(scores), axis, 0)
    classes[slice(-3) if len(classes) > _TILE else slice(1, 2)] = -np.inf
