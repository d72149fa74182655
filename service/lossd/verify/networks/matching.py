"""From the candidate's names to claims on the network's values, in the network's order and shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, permutations

import torch
from torch import Tensor

from lossd.limits import checkpoint
from lossd.networks.graph import Node
from lossd.spec import InputWarning
from lossd.verify.networks.names import Reading
from lossd.verify.networks.outline import Outline
from lossd.verify.networks.request import Claim
from lossd.verify.networks.runner import Runner
from lossd.verify.networks.tolerance import Judge
from lossd_client.errors import clip
from lossd_client.hooks import OUTPUT

Axes = tuple[int, ...]

_MOST_GUESSES, _MOST_PERMUTED_AXES, _MOST_IN_PLACE = 4, 5, 4
_LEAVE_NUMBERS = {"Cast", "Dropout", "Expand", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


@dataclass
class Matching:
    runner: Runner
    outline: Outline
    outputs: Sequence[str]  # the network's
    claims: list[Claim] = field(default_factory=list)
    gradients: list[Claim] = field(default_factory=list)  # in the order in which the network reads their tensors
    # By path: the shape in which a tensor came, if that is a mistake, and the order of axes that mends it, if one does.
    misshapen: dict[str, tuple[list[int], Axes | None]] = field(default_factory=dict)
    warnings: list[InputWarning] = field(default_factory=list)

    def match(self, given: Mapping[str, Claim], readings: Mapping[str, Reading]) -> None:
        """`given` holds a claim for each of the candidate's names, whose value is yet to be filled in."""
        guesses: list[Claim] = []
        spare = [claim for name, claim in given.items() if name not in readings]
        for name, reading in readings.items():
            values, certain = self._choices(given[name], reading)
            claims = [_on(given[name], value) for value in values]
            if certain and reading.module and values[0] in self.outline.folded:
                guesses += claims
                norm = next((each for each in spare if _is_scaled_by_channel(each.got, given[name].got)), None)
                claims = [_on(spare.pop(spare.index(norm)), values[0])] if norm else []
            (self.claims if certain else guesses).extend(claims)
        guesses = self._follow_channels_last(guesses)
        self._drop_overwritten()
        self._follow_relu_in_place()
        self.force()
        self._reshape(self.claims)
        self.force()
        self._confirm(guesses)

    def match_gradients(self, given: Mapping[str, Claim], leaves: Mapping[str, tuple[str, bool]]) -> None:
        for name, (leaf, transposed) in leaves.items():
            got = given[name].got
            self.gradients.append(
                replace(
                    given[name], key=("grads", leaf), got=got.mT.contiguous() if transposed and got.ndim == 2 else got
                )
            )
        order = {name: place for place, node in enumerate(self.runner.nodes) for name in node.inputs}
        self.gradients.sort(key=lambda claim: order.get(claim.value, -1))
        self._reshape(self.gradients)

    def reader_of(self, leaf: str) -> str:
        """The result of the last node that reads a parameter or an input."""
        return next((node.outputs[0] for node in reversed(self.runner.nodes) if leaf in node.inputs), leaf)

    def force(self) -> None:
        """Of several names for one value, the outermost module's is what the next layer has read."""
        order = {name: place for place, node in enumerate(self.runner.nodes) for name in node.outputs}

        def place(claim: Claim) -> tuple[int, bool, bool, int]:
            return order.get(claim.value, -1), claim.name == OUTPUT, claim.name in self.outputs, -claim.name.count(".")

        self.claims.sort(key=place)
        specs = self.runner.specs
        self.runner.forced = {
            claim.value: claim
            for claim in self.claims
            if specs[claim.value].dtype.is_floating_point and claim.got.is_floating_point()
            if claim.got.shape == specs[claim.value].shape and claim.value in self.runner.terms
        }

    def _choices(self, claim: Claim, reading: Reading) -> tuple[Sequence[str], bool]:
        """The values to hold a tensor against, and whether it is certain to be the first."""
        specs = self.runner.specs
        values = [value for value in reading.values if value in specs]
        if not reading.module:
            return values, bool(values) and not reading.doubtful
        values = [value for value in values if specs[value].dtype.is_floating_point == claim.got.is_floating_point()]
        fitting = [value for value in values if specs[value].size == claim.got.numel()]
        for outputs in (values, fitting):
            if len(outputs) == reading.calls > reading.call and not reading.doubtful:
                return [outputs[reading.call]], True
        return list(dict.fromkeys(fitting[:_MOST_GUESSES] + fitting[-_MOST_GUESSES:])), False

    def _follow_channels_last(self, guesses: list[Claim]) -> list[Claim]:
        """A port that keeps all its layers channels last, and returns what the network does, is right to."""
        specs = self.runner.specs
        if not any(claim.value in self.outputs for claim in self.claims):
            return guesses
        for rank in (3, 4, 5):
            inner = [each for each in self.claims + guesses if each.got.ndim == rank and each.value not in self.outputs]
            fits = [
                (c.got.shape == specs[c.value].shape, c.got.movedim(-1, 1).shape == specs[c.value].shape) for c in inner
            ]
            if fits.count((False, True)) > 1 and (True, False) not in fits:
                moved = {claim: replace(claim, got=claim.got.movedim(-1, 1).contiguous()) for claim in inner}
                self.claims, guesses = ([moved.get(each, each) for each in group] for group in (self.claims, guesses))
                self._warn("channels-last", f"the layers with {rank} axes have their channels last, and are read so")
        return guesses

    def _drop_overwritten(self) -> None:
        """A hook that keeps a tensor without copying it ends up with the result of the next in-place operation."""
        producers = {name: node for node in self.runner.nodes for name in node.outputs}
        by_value = {claim.value: claim for claim in self.claims}
        overwritten = {
            value
            for later in self.claims
            for value in _changed_in_place(later.value, producers)
            if (earlier := by_value.get(value)) and value not in self.outputs and _are_equal(earlier.got, later.got)
        }
        if not overwritten:
            return
        # Equal numbers are also what a skipped layer leaves, but then the earlier ones are right.
        self.force()
        suspects = [claim for claim in self.claims if claim.value in overwritten]
        self.runner.forced = {value: claim for value, claim in self.runner.forced.items() if value not in overwritten}
        wrong = [claim for claim, finding in Judge(self.runner).findings(suspects).items() if not finding.ok]
        self.claims = [claim for claim in self.claims if claim not in wrong]
        if wrong:
            names = f"{clip(wrong[0].name)} holds" if len(wrong) == 1 else f"{clip(wrong[0].name)} and others hold"
            fix = "as if overwritten in place, and went unchecked; copy each value when it is made"
            self._warn("overwritten", f"{names} a later layer's numbers, {fix}")

    def _follow_relu_in_place(self) -> None:
        """A value that only a ReLU reads, and that has plainly been through it, is judged as the ReLU's."""
        readers: dict[str, list[Node]] = {}
        for node in self.runner.nodes:
            for name in node.inputs:
                readers.setdefault(name, []).append(node)
        given = {claim.value for claim in self.claims}
        open_values = self.runner.specs.keys() - given
        for place, claim in enumerate(self.claims if len(given) > 1 else ()):
            nodes = readers.get(claim.value, [])
            hidden = [node.op for node in nodes] == ["Relu"] and nodes[0].outputs[0] in open_values
            if hidden and claim.value not in self.outputs and claim.got.numel() and claim.got.min() == 0:
                self.claims[place] = _on(claim, nodes[0].outputs[0])
                self._warn("overwritten", "some values have been through the ReLU after them, and are judged as its")

    def _reshape(self, claims: list[Claim]) -> None:
        """A tensor with as many numbers as are due is put in the due shape, so that its numbers can be judged."""
        specs = self.runner.specs
        odd = [c for c in claims if c.got.shape != specs[c.value].shape and c.got.numel() == specs[c.value].size]
        options = {claim: dict(arrangements(claim.got, specs[claim.value].shape)) for claim in odd}
        unclear = {claim.key for claim in odd if len(options[claim]) > 1}
        wants = dict(self.runner.run(unclear, torch.float32)) if unclear else {}
        for claim in odd:
            axes = closest(options[claim], wants.get(claim.key))
            if (
                claim.value in self.outputs
                or claim.key[0] == "grads"
                or len(options[claim]) > 1
                or _long_axes(claim.got.shape) != _long_axes(specs[claim.value].shape)
            ):
                self.misshapen[claim.path] = list(claim.got.shape), axes
            claims[claims.index(claim)] = replace(claim, got=options[claim][axes].contiguous())

    def _confirm(self, guesses: Sequence[Claim]) -> None:
        """A name that may stand for something else counts only where its numbers are right."""
        specs, taken = self.runner.specs, {claim.name for claim in self.claims}
        shaped = [
            replace(claim, got=claim.got.reshape(specs[claim.value].shape))
            for claim in guesses
            if claim.got.numel() == specs[claim.value].size
        ]
        for claim, finding in Judge(self.runner).findings(shaped).items():
            if finding.ok and claim.name not in taken:
                taken.add(claim.name)
                self.claims.append(claim)
        self.force()

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append(InputWarning(code, message))


def arrangements(tensor: Tensor, shape: Sequence[int]) -> Iterator[tuple[Axes | None, Tensor]]:
    """The ways to that shape: orders of axes, the likeliest first, and None for a plain reshape."""
    rank = tensor.ndim
    if 1 < rank <= _MOST_PERMUTED_AXES and len(_long_axes(tensor.shape)) > 1:
        orders = dict.fromkeys([(0, rank - 1, *range(1, rank - 1)), *permutations(range(rank))])
        fitting = (axes for axes in orders if [tensor.shape[axis] for axis in axes] == list(shape))
        moving = (axes for axes in fitting if (long := [a for a in axes if tensor.shape[a] > 1]) != sorted(long))
        yield from ((axes, tensor.permute(axes)) for axes in islice(moving, 6))
    yield None, tensor.reshape(list(shape))


def closest(options: Mapping[Axes | None, Tensor], want: Tensor | None) -> Axes | None:
    """The first, unless another is far nearer to the right numbers."""
    if want is None:
        return next(iter(options))
    gaps = {
        axes: float((tensor.double() - want.double()).nan_to_num(0, 0, 0).norm()) for axes, tensor in options.items()
    }
    return next(axes for axes, gap in gaps.items() if gap <= 2 * min(gaps.values()))


def _on(claim: Claim, value: str) -> Claim:
    return replace(claim, key=("outputs", value))


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one.reshape(-1)[:64], other.reshape(-1)[:64]) and torch.equal(one, other)


def _changed_in_place(value: str, producers: Mapping[str, Node]) -> set[str]:
    """The values that a few operations in place could have turned into this one."""
    earlier: set[str] = set()
    layer = {(value, False)}
    for _ in range(_MOST_IN_PLACE):
        nodes = [(producers[name], changed) for name, changed in layer if name in producers]
        layer = {
            (name, changed or node.op not in _LEAVE_NUMBERS) for node, changed in nodes for name in node.inputs[:2]
        }
        earlier.update(name for name, changed in layer if changed)
    return earlier


def _is_scaled_by_channel(result: Tensor, source: Tensor) -> bool:
    """Whether one tensor could be a batch norm of the other."""
    checkpoint()
    if result.shape != source.shape or source.ndim < 3 or source[:, :1].numel() < 3 or not source.numel():
        return False
    a, b = (each[:, :8].transpose(0, 1).flatten(1).double() for each in (result, source))
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    return float(torch.cosine_similarity(a, b, 1, 1e-300).abs().median()) > 0.999
