"""Running test vectors through an implementation, and summing up what went wrong by cause."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from lossd_client.errors import DTypeError, InvalidError, LimitError, clip
from lossd_client.verify import Verdict
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values

# From a vector to its `outputs` and `grads`, or to None if that kind of request is not supported.
Implementation: TypeAlias = Callable[[Document], Document | None]
Judge: TypeAlias = Callable[[Document, Document], Verdict]  # of a request and a candidate

_REQUIRED_GROUPS = ("large", "extreme")
_SMALL = 1 << 14  # elements; a verdict on more takes too long to ask for one on every vector
_CLOSE = 0.15  # of the allowed error; no fault is suspected of a smaller one
_MOST_DIAGNOSES, _MOST_REPEATS = 10, 3
_LONGEST_CASE_SHOWN, _IDS_SHOWN = 1200, 6


class AnswerError(Exception):
    """The implementation gave no usable answer to one vector. The message completes "it ..."."""


class BreakdownError(Exception):
    """The implementation can answer no more. The message completes "it ..."."""


class Answer(NamedTuple):
    id: str
    request: Document
    candidate: Document
    verdict: Verdict | None = None

    @property
    def case(self) -> Document:
        """A request to `verify`."""
        return self.request | {"candidate": self.candidate}

    @property
    def slugs(self) -> list[str]:
        return list(dict.fromkeys(cause["slug"] for cause in self.verdict.causes)) if self.verdict is not None else []


class Finding(NamedTuple):
    slug: str
    ids: list[str]
    smallest: Answer
    verdict: Verdict


@dataclass
class SuiteResult:
    """As text, it is the report."""

    passed: int = 0
    skipped: int = 0
    failures: list[Answer] = field(default_factory=list)
    errors: dict[str, list[str]] = field(default_factory=dict)  # the ids of the vectors with each unusable answer
    undetectable: list[str] | None = None  # on all the vectors that passed, where some were skipped
    breakdown: str | None = None

    @property
    def failed(self) -> int:
        return len(self.failures) + sum(map(len, self.errors.values()))

    @property
    def ok(self) -> bool:
        return not self.failed and not self.breakdown

    def run(self, vectors: Iterable[Document], implementation: Implementation, judge: Judge) -> None:
        offered, answered, small_passes = set(), set(), []
        for vector in vectors:
            offered.add(vector.get("group"))
            try:
                if (answer := implementation(vector)) is None:
                    self.skipped += 1
                    continue
                answered.add(vector.get("group"))
                given = Answer(vector["id"], vector["request"], _candidate(vector, answer))
            except AnswerError as error:
                self.errors.setdefault(f"it {error}", []).append(vector["id"])
                continue
            except BreakdownError as error:
                self.breakdown = f"on {vector['id']} it {error}"
                break
            if (excess := _excess(vector, given.candidate)) > 1:
                self.failures.append(given)
                continue
            self.passed += 1
            if _size(given.request) <= _SMALL:
                small_passes.append((given, excess))
        missed = [group for group in _REQUIRED_GROUPS if group in offered - answered]
        if self.ok and not self.passed:
            self.breakdown = "it skipped every vector, so nothing was checked"
        elif self.ok and missed:
            self.breakdown = f"it skipped every {' and every '.join(missed)} vector, so too little was checked"
        if self.ok:
            self._judge_passes(small_passes, judge)
        self._diagnose(judge)

    def _judge_passes(self, passes: list[tuple[Answer, float]], judge: Judge) -> None:
        """Within tolerance, a verdict can still find a fault that fits better, and says what could not have shown."""
        judged = set()
        for answer, excess in passes:
            if _stem(answer.id) not in judged and (excess > _CLOSE or (self.skipped and self.undetectable != [])):
                judged.add(_stem(answer.id))
                verdict = judge(answer.request, answer.candidate)
                if verdict.verdict == "suspect":
                    self.passed -= 1
                    self.failures.append(answer._replace(verdict=verdict))
                    return
                if verdict and self.skipped:
                    unseen = verdict.undetectable if self.undetectable is None else self.undetectable
                    self.undetectable = [slug for slug in unseen if slug in verdict.undetectable]

    def _diagnose(self, judge: Judge) -> None:
        """The search for a cause is slow, so it takes the smallest failures until they bring nothing new."""
        self.failures.sort(key=lambda failure: _size(failure.request) + len(failure.request["grad"]))
        known: set[str] = set()
        tried: set[str] = set()
        repeats = 0
        for index, failure in enumerate(self.failures):
            if repeats == _MOST_REPEATS or len(tried) == _MOST_DIAGNOSES or (tried and _size(failure.request) > _SMALL):
                return
            if _stem(failure.id) not in tried and failure.verdict is None:
                tried.add(_stem(failure.id))
                try:
                    self.failures[index] = failure._replace(verdict=judge(failure.request, failure.candidate))
                except LimitError:
                    return
                repeats = repeats + 1 if known & set(self.failures[index].slugs) else 0
                known |= set(self.failures[index].slugs)

    def findings(self) -> Iterator[Finding]:
        """Causes coincide on some inputs, so each failure goes to the cause that accounts for the most."""
        # A case with one cause teaches more than a smaller one where several coincide.
        left = sorted((failure for failure in self.failures if failure.slugs), key=lambda failure: len(failure.slugs))
        while left:
            slug = Counter(slug for failure in left for slug in failure.slugs).most_common(1)[0][0]
            found = [failure for failure in left if slug in failure.slugs]
            assert found[0].verdict is not None
            yield Finding(slug, [failure.id for failure in found], found[0], found[0].verdict)
            left = [failure for failure in left if slug not in failure.slugs]

    def undiagnosed(self) -> list[str]:
        return [failure.id for failure in self.failures if not failure.slugs]

    def document(self) -> Document:
        return {
            "ok": self.ok,
            "passed": self.passed,
            "failed": self.failed,
            "skipped": self.skipped,
            "error": self.breakdown or next((f"on {ids[0]} {text}" for text, ids in self.errors.items()), None),
            "causes": [
                {"slug": slug, "vectors": ids, "smallest": {"id": first.id, "request": first.case, **asdict(verdict)}}
                for slug, ids, first, verdict in self.findings()
            ],
            "undiagnosed": self.undiagnosed(),
            "unanswered": [{"error": text, "vectors": ids} for text, ids in self.errors.items()],
            "undetectable": (self.undetectable or []) if self.ok else [],
        }

    def __str__(self) -> str:
        lines = []
        for slug, ids, smallest, verdict in self.findings():
            case = json_form.encode(smallest.case).decode() if _size(smallest.request) <= _LONGEST_CASE_SHOWN else ""
            lines.append(f"{slug}: {len(ids)} of the vectors; the smallest is {smallest.id}")
            lines += [f"  {line}" for line in str(verdict).splitlines()]
            lines += [f"  case: {case}", ""] if 0 < len(case) <= _LONGEST_CASE_SHOWN else [""]
        if ids := self.undiagnosed():
            lines.append(f"also wrong, with no cause sought: {_listed(ids)}")
        lines += [f"error: on {_listed(ids)} {text}" for text, ids in list(self.errors.items())[:_IDS_SHOWN]]
        if self.breakdown:
            lines.append(f"error: {self.breakdown}")
        lines.append(
            f"{'pass' if self.ok else 'fail'}: {self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        )
        if self.ok and self.undetectable:
            lines.append(f"the vectors answered could not have shown: {', '.join(self.undetectable)}")
        return "\n".join(lines)


def _array(tensor: object) -> Array:
    return values(read_tensor(tensor, "vector"))


def _candidate(vector: Document, answer: Document) -> Document:
    """What the vector asks for, in the vector's type: an answer may not choose the precision that it is held to."""
    candidate: Document = {}
    for section, expected in vector["expect"].items():
        given = answer.get(section) or {}
        for name, want in expected.items():
            path = f"{section}.{name}"
            if not isinstance(given, dict) or given.get(name) is None:
                raise AnswerError(f"answered without {path}; a request that is not supported must be skipped")
            try:
                array = values(read_tensor(given[name], path))
            except (DTypeError, InvalidError) as error:
                raise AnswerError(f"answered with a bad tensor: {clip(error, 200)}") from None
            like = _array(want)
            if isinstance(given[name], list) and array.shape == (like.size,):
                array = array.reshape(like.shape)
            with np.errstate(over="ignore"):
                candidate.setdefault(section, {})[name] = array.astype(like.dtype)
    return candidate


@np.errstate(invalid="ignore", over="ignore")
def _excess(vector: Document, candidate: Document) -> float:
    """The largest error of an element or a sum, as a share of what the vector allows."""
    worst = 0.0
    for section, named in candidate.items():
        for name, array in named.items():
            got, want = array.astype(np.float64), _array(vector["expect"][section][name]).astype(np.float64)
            if got.shape != want.shape:
                return np.inf
            errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, got - want)
            errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf, neginf=-np.inf)
            worst = np.max(np.abs(errors) / _array(vector["allowed"][section][name]), initial=worst)
            if worst <= 1 and (bound := vector.get("allowed_sums", {}).get(section, {}).get(name)):
                worst = np.max(np.abs(errors.sum(bound["axis"])) / _array(bound["allowed"]), initial=worst)
    return float(worst)


def _size(request: Document) -> int:
    return sum(_array(tensor).size for tensor in request["inputs"].values())


def _stem(vector_id: str) -> str:
    return vector_id.removesuffix("/forward")


def _listed(ids: list[str]) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(ids[:_IDS_SHOWN]) + more
