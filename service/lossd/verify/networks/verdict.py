"""From the matched tensors to the reply: each one's check, the first wrong layer, and the causes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from lossd.networks.operators import OPERATORS
from lossd.networks.passes import Pass
from lossd.spec import InputWarning
from lossd.verify.networks import causes
from lossd.verify.networks.causes import PortExplanation
from lossd.verify.networks.claims import claims_of, guess_printing, with_printing
from lossd.verify.networks.graph_runner import GraphRunner, first_output
from lossd.verify.networks.matching import Matching
from lossd.verify.networks.names import Reading
from lossd.verify.networks.outline import Outline
from lossd.verify.networks.request import Claim, Key, PortRequest, printed_inputs
from lossd.verify.networks.runner import Runner
from lossd.verify.networks.segment import BackwardSegment, Segment
from lossd.verify.networks.slips.slip import LayerSlip
from lossd.verify.networks.tolerance import Judge, LayerFinding
from lossd_client.errors import InvalidError, clip
from lossd_client.wire.json_form import Document

_MOST_EXPLAINED, _GRADIENTS_SAMPLED = 3, 4
_MOST_SUSPECTED, _SUSPICION_PASSES = 8, 30
_MAY_BE_SLIGHTLY_OFF = {"Erf", "Gelu", "Sqrt", "Tanh", *(op for op in OPERATORS if op.endswith("Normalization"))}
_MOST_EXCUSED = 0.01  # of a tensor, by a guess that the numbers were printed


@dataclass
class PortCase:
    call: Pass
    request: PortRequest
    outline: Outline
    runner: Runner
    readings: Mapping[str, Reading]
    gradients: Mapping[str, tuple[str, bool]]
    work: float  # that the search has left
    warnings: list[InputWarning] = field(default_factory=list)
    _unchecked: set[Key] = field(default_factory=set)  # by the candidate's names

    def verdict(self) -> Document:
        given, self.warnings = claims_of(self.request, self.call)
        self.matching = Matching(self.runner, self.outline, list(self.call.network.graph.outputs))
        self.matching.match(
            {name: claim for (section, name), claim in given.items() if section == "outputs"}, self.readings
        )
        self.matching.match_gradients({name: given["grads", name] for name in self.gradients}, self.gradients)
        findings, doubtful = self._assess()
        matched = {(each.claim.key[0], each.claim.name): each.claim.value for each in findings}
        unmatched = [key for key in given if key not in matched and key not in self._unchecked]
        self.spare = {name: given[section, name].got for section, name in unmatched if section == "outputs"}
        if grads := [name for section, name in unmatched if section == "grads"]:
            self._warn("unchecked", f"the network has no parameter to hold against the gradient of {_some(grads)}")
        first, found = self._explain(findings)
        checks = {each.claim.path: self._check(each) for each in findings}
        passed = all(check["ok"] for check in checks.values())
        warnings = (*self.call.warnings, *self.matching.warnings, *self.warnings, *found.warnings)
        return {
            "verdict": "fail" if not passed else "suspect" if doubtful or found.causes else "pass",
            "first": first,
            "checks": checks,
            "causes": found.causes,
            "matched": {name: value for (_, name), value in matched.items()},
            "unmatched": [name for _, name in unmatched],
            "undetectable": [],
            "device": "cpu",
            "runtime": self.runner.runtime,
            "warnings": [each._asdict() for each in dict.fromkeys(warnings)],
        }

    def _assess(self) -> tuple[list[LayerFinding], bool]:
        """Take the numbers as they stand and, if that leaves some wrong, as the rounded prints that they may be."""
        stated = self._findings(guess=False)
        if all(each.ok for each in stated):
            return stated, False
        if not (self._guessed or self._printed_inputs(True).keys() - self._printed_inputs(False).keys()):
            return stated, False
        guessed, wrong = self._findings(guess=True), {each.claim.path: each for each in stated if not each.ok}
        if not (excused := [each for each in guessed if each.ok and each.claim.path in wrong]):
            return guessed, False
        doubtful = any(_excuses_much(wrong[each.claim.path], each) for each in excused)
        message = (
            f"rounded printing could account for over {_MOST_EXCUSED:.0%} of the result; "
            "say how many decimals were printed with decimals or input_decimals, or send more digits"
            if doubtful
            else "the numbers look like a rounded print, so they are checked only to the digits shown"
        )
        self._warn("printed-digits", message)
        return guessed, doubtful

    @property
    def _guessed(self) -> Mapping[str, object]:
        matching = self.matching
        return guess_printing(matching.claims + matching.gradients) if self.request.decimals is None else {}

    def _printed_inputs(self, guess: bool) -> dict[str, torch.Tensor]:
        floats = {name: tensor for name, tensor in self.call.inputs.items() if tensor.is_floating_point()}
        return printed_inputs(self.request, floats, guess=guess)

    def _findings(self, *, guess: bool) -> list[LayerFinding]:
        matching = self.matching
        guessed = guess_printing(matching.claims + matching.gradients) if guess else {}
        for claims in (matching.claims, matching.gradients):
            claims[:] = [with_printing(claim, self.request, guessed) for claim in claims]
        matching.force()
        self.judge, self._unchecked = Judge(self.runner, self._printed_inputs(guess)), set()
        claims, unknowable = matching.claims + matching.gradients, self.runner.unknowable()
        hidden = [c for c in claims if c.value in unknowable or (unknowable and c.key[0] == "grads")]
        self._leave(hidden, "it depends on a dropout whose result is not given")
        findings = list(self.judge.findings([claim for claim in claims if claim not in hidden]).values())
        findings = self._without_other_sizes(findings)
        if not findings:
            why = self.warnings[-1].message if self._unchecked else "none of its tensors fits the layer of that name"
            raise InvalidError(f"candidate has nothing that can be checked: {why}", "candidate", "candidate")
        return findings

    def _without_other_sizes(self, findings: list[LayerFinding]) -> list[LayerFinding]:
        """The layers after one of another size cannot be computed from it."""
        layers = [each for each in findings if each.claim.key[0] == "outputs"]
        if not (odd := [each for each in layers if each.check["shape"] != each.check["want_shape"]]):
            return findings
        after = self.runner.after({each.claim.value for each in odd})
        later = [each for each in layers if each.claim.value in after]
        # A module may return more than the network uses, as an LSTM does.
        by_module = all((reading := self.readings.get(each.claim.name)) and reading.module for each in odd)
        if self.outline.exported and by_module and later and all(each.ok for each in later):
            return [each for each in findings if each not in odd]
        lost = [each for each in later if not each.ok]
        self._leave([each.claim for each in lost], f"it follows {clip(odd[0].claim.name)}, whose shape is wrong")
        return [each for each in findings if each not in lost]

    def _leave(self, claims: Sequence[Claim], why: str) -> None:
        if claims:
            self._unchecked.update((claim.key[0], claim.name) for claim in claims)
            self._warn("unchecked", f"{_some([claim.name for claim in claims])} went unchecked, as {why}")

    def _check(self, finding: LayerFinding) -> Document:
        came = self.matching.misshapen.get(finding.claim.path)
        return finding.check | ({"ok": False, "shape": came[0]} if came else {})

    def _explain(self, findings: Sequence[LayerFinding]) -> tuple[str | None, PortExplanation]:
        wrong: dict[Key, LayerFinding] = {}  # of several names for one value, the innermost
        for each in findings:
            if not each.ok:
                wrong.setdefault(each.claim.key, each)
        layers = [each for each in wrong.values() if each.claim.key[0] == "outputs"]
        first, found = self._suspect(findings) if not wrong else (None, PortExplanation())
        for finding in layers[:_MOST_EXPLAINED]:
            explained = self._search(Segment, [finding])
            first = first or self._name_of_first(finding.claim, explained.slip)
            found.causes += explained.causes
            found.warnings += explained.warnings
        if wrong and not layers:
            gradients = [each for each in findings if each.claim.key[0] == "grads"]
            order = [each for each in reversed(gradients) if not each.ok][:_GRADIENTS_SAMPLED]
            found = self._search(BackwardSegment, order)
            first = self.outline.layer_of(
                first_output(found.slip.step) if found.slip else self.matching.reader_of(order[0].claim.value)
            )
        for each in findings:
            if came := self.matching.misshapen.get(each.claim.path):
                first = first or (each.claim.name if each.claim.key[0] == "outputs" else None)
                if sum(cause["detail"] == "shape" for cause in found.causes) < _MOST_EXPLAINED:
                    found.causes.append(
                        causes.misshapen(each.claim.name, came[0], each.check["want_shape"], came[1], each.ok)
                    )
        return first, found

    def _suspect(self, findings: Sequence[LayerFinding]) -> tuple[str | None, PortExplanation]:
        """Of each kind of layer, the one that is furthest off may have a fault that is too slight to fail."""
        if not isinstance(self.runner, GraphRunner):
            return None, PortExplanation()
        ops = {name: node.op for node in self.runner.nodes for name in node.outputs}
        kinds: dict[object, LayerFinding] = {}
        for each in sorted(findings, key=lambda each: -each.mean_excess):
            if each.claim.value in self.runner.forced and each.claim.key[0] == "outputs" and each.mean_excess:
                kinds.setdefault((ops[each.claim.value], self.judge.span(each.claim).steps), each)
        for finding in list(kinds.values())[:_MOST_SUSPECTED]:
            steps = self.runner.steps_to([finding.claim.value], torch.float32)
            if any(step.node.op in _MAY_BE_SLIGHTLY_OFF for step in steps):
                with self.runner.with_vectors_in({finding.precision}):
                    segment = Segment(self.runner, self.judge, self.outline, [self.judge.closely(finding)], {})
                    found = causes.explain(segment, _SUSPICION_PASSES * segment.pass_work, suspicious=True)
                if found.causes:
                    return self._name_of_first(finding.claim, found.slip), found
        return None, PortExplanation()

    def _search(self, kind: type[Segment], findings: Sequence[LayerFinding]) -> PortExplanation:
        if not isinstance(self.runner, GraphRunner):
            why, fix = (
                "As onnxruntime runs this network, no cause is sought for",
                "Verify against an export that lossd's graph can hold.",
            )
            return PortExplanation([causes.unexplained(findings[0].claim.name, fix, why)])
        segment = kind(self.runner, self.judge, self.outline, findings, self.spare)
        if kind is BackwardSegment:
            segment.claims = self.matching.gradients
        found = causes.explain(segment, self.work)
        self.work = max(self.work - segment.work, 0)
        return found

    def _name_of_first(self, claim: Claim, slip: LayerSlip | None) -> str:
        """The layer that the cause is in. A given module or ONNX value stands for all the steps inside it."""
        if slip is None or slip.layer:
            return slip.layer if slip else claim.name
        faulty = first_output(slip.step)
        layer = self.outline.layer_of(faulty)
        if not self.outline.exported:
            return claim.name if layer == claim.value else layer
        name = next((name for name, reading in self.readings.items() if reading.module == layer), None)
        if any(each.value not in self.matching.outputs for each in self.matching.claims):
            own = self.readings[claim.name].module if claim.name in self.readings else None
            inside = not own or layer not in self.outline.modules or f"{layer}.".startswith(f"{own}.")
            return claim.name if inside or claim.value in self.outline.folded else name or layer
        if name:
            return name
        module = self.outline.modules.get(self.outline.owners.get(faulty, ""))
        value = module.outputs[-1] if module and module.outputs and not module.has_children else faulty
        return claim.name if value == claim.value else value

    def _warn(self, code: str, message: str) -> None:
        self.warnings.append(InputWarning(code, message))


def _excuses_much(stated: LayerFinding, guessed: LayerFinding) -> bool:
    size = float(stated.want.nan_to_num(0, 0, 0).abs().max()) if stated.want is not None else 0
    return bool(guessed.check["allowed"] - stated.check["allowed"] > _MOST_EXCUSED * size)


def _some(names: Sequence[str]) -> str:
    return clip(names[0], 200) + f" and {len(names) - 1} more" * (len(names) > 1)
