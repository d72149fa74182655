"""Running test vectors through an implementation, and summing up what went wrong by cause."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypeAlias

from lossd.verify.grading import AnswerError, Miss, array_of, candidate_of, worst_miss
from lossd_client.errors import LimitError
from lossd_client.verify import Verdict
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document

# From a vector to its `outputs` and `grads`, or to None if that kind of request is not supported.
Implementation: TypeAlias = Callable[[Document], Document | None]
Judge: TypeAlias = Callable[[Document, Document], Verdict]  # of a request and a candidate

_REQUIRED_GROUPS = {
    "given": "the call that was given",
    "large": "every large vector",
    "extreme": "every extreme vector",
}
_BLOCK = 256  # the least at which an axis may be split
_SMALL = 1 << 14  # elements; a verdict on more takes too long to ask for one on every vector
_CLOSE = 0.15  # of the allowed error; no fault is suspected of a smaller one
_MOST_DIAGNOSES, _MOST_REPEATS = 10, 2
_LONGEST_CASE_SHOWN, _IDS_SHOWN = 1200, 6


class BreakdownError(Exception):
    """The implementation can answer no more. The message completes "it ..."."""


class Answer(NamedTuple):
    id: str
    request: Document
    candidate: Document
    miss: Miss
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
    gradients: set[str] = field(default_factory=set)  # the inputs whose gradients were checked
    undetectable: list[str] | None = None  # on all the vectors that passed, where some were skipped
    breakdown: str | None = None
    passed_short: bool = False  # some vector passed whose axes all fit one block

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
                candidate = candidate_of(vector, answer)
            except AnswerError as error:
                self.errors.setdefault(f"it {error}", []).append(vector["id"])
                continue
            except BreakdownError as error:
                self.breakdown = f"on {vector['id']} it {error}"
                break
            given = Answer(vector["id"], vector["request"], candidate, worst_miss(vector, candidate))
            self.gradients |= candidate.get("grads", {}).keys()
            if given.miss.excess > 1:
                self.failures.append(given)
                continue
            self.passed += 1
            self.passed_short |= _longest_axis(given.request) <= _BLOCK
            if size_of(given.request) <= _SMALL:
                small_passes.append(given)
        missed = [words for group, words in _REQUIRED_GROUPS.items() if group in offered - answered]
        if self.ok and not self.passed:
            self.breakdown = "it skipped every vector, so nothing was checked"
        elif self.ok and missed:
            self.breakdown = f"it skipped {' and '.join(missed)}, so too little was checked"
        if self.ok:
            self._judge_passes(small_passes, judge)
        self._diagnose(judge)

    def _judge_passes(self, passes: list[Answer], judge: Judge) -> None:
        """Within tolerance, a verdict can still find a fault that fits better, and says what could not have shown."""
        judged = set()
        for answer in passes:
            telling = answer.miss.excess > _CLOSE or (self.skipped and self.undetectable != [])
            if telling and _stem(answer.id) not in judged:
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
        self.failures.sort(key=lambda failure: size_of(failure.request) + len(failure.request["grad"]))
        known: set[str] = set()
        tried: set[str] = set()
        repeats = 0
        for index, failure in enumerate(self.failures):
            if (
                repeats == _MOST_REPEATS
                or len(tried) == _MOST_DIAGNOSES
                or (tried and size_of(failure.request) > _SMALL)
            ):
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
            "gradients": sorted(self.gradients),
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
            case = json_form.encode(smallest.case).decode() if size_of(smallest.request) <= _LONGEST_CASE_SHOWN else ""
            lines.append(f"{slug}: {len(ids)} of the vectors; the smallest is {smallest.id}")
            lines += [f"  {line}" for line in str(verdict).splitlines()]
            lines += [f"  case: {case}", ""] if 0 < len(case) <= _LONGEST_CASE_SHOWN else [""]
        if ids := self.undiagnosed():
            first = next(failure for failure in self.failures if not failure.slugs)
            lines.append(f"{'also ' * bool(lines)}wrong, with no cause sought: {_listed(ids)}")
            lines.append(f"  on the first, {first.miss.description}")
        least = min((_longest_axis(failure.request) for failure in self.failures), default=0)
        if self.passed_short and least > _BLOCK:
            lines.append(f"only inputs with an axis of {least} or more fail: look at blocks, their ends and indices")
        lines += [f"error: on {_listed(ids)} {text}" for text, ids in list(self.errors.items())[:_IDS_SHOWN]]
        if self.breakdown:
            lines.append(f"error: {self.breakdown}")
        lines.append(
            f"{'pass' if self.ok else 'fail'}: {self.passed} passed, {self.failed} failed, {self.skipped} skipped"
        )
        if self.ok:
            lines.append(f"gradients checked: {', '.join(sorted(self.gradients)) or 'none'}")
        if self.ok and self.undetectable:
            lines.append(f"the vectors answered could not have shown: {', '.join(self.undetectable)}")
        return "\n".join(lines)


def size_of(request: Document) -> int:
    return sum(array_of(tensor).size for tensor in request["inputs"].values())


def _longest_axis(request: Document) -> int:
    return max(max(array_of(tensor).shape, default=1) for tensor in request["inputs"].values())


def _stem(vector_id: str) -> str:
    return vector_id.removesuffix("/forward")


def _listed(ids: list[str]) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(ids[:_IDS_SHOWN]) + more
