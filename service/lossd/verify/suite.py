"""Running test vectors through an implementation, and summing up what went wrong by cause."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from lossd_client.errors import DTypeError, InvalidError, clip
from lossd_client.verify import Verdict
from lossd_client.wire import json_form
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import read_tensor, values

# From a vector to its `outputs` and `grads`, or to None if that kind of request is not supported.
Implementation: TypeAlias = Callable[[Document], Document | None]
Judge: TypeAlias = Callable[[Document, Document], Verdict]  # of a request and a candidate

_LONGEST_CASE_SHOWN = 1200  # characters


class BreakdownError(Exception):
    """The implementation gave no usable answer, so the run cannot go on. The message completes "it ..."."""


class Failure(NamedTuple):
    id: str
    case: Document  # a request to `verify`
    verdict: Verdict


class Finding(NamedTuple):
    slug: str
    failures: list[Failure]  # the smallest first


@dataclass
class SuiteResult:
    passed: int = 0
    skipped: int = 0
    failures: list[Failure] = field(default_factory=list)
    undetectable: list[str] | None = None  # on all the vectors that passed
    breakdown: str | None = None

    @property
    def ok(self) -> bool:
        return not self.failures and not self.breakdown

    def run(self, vectors: Iterable[Document], implementation: Implementation, judge: Judge) -> None:
        for vector in vectors:
            try:
                answer = implementation(vector)
                if answer is None:
                    self.skipped += 1
                    continue
                candidate = _candidate(vector, answer)
                verdict = judge(vector["request"], candidate)
            except BreakdownError as error:
                self.breakdown = f"on {vector['id']} it {error}"
                return
            if verdict:
                unseen = verdict.undetectable if self.undetectable is None else self.undetectable
                self.undetectable = [slug for slug in unseen if slug in verdict.undetectable]
                self.passed += 1
            else:
                self.failures.append(Failure(vector["id"], vector["request"] | {"candidate": candidate}, verdict))
        if not self.passed and not self.failures:
            self.breakdown = "it skipped every vector, so nothing was checked"

    def findings(self) -> Iterator[Finding]:
        """Causes coincide on some inputs, so each failure goes to the cause that accounts for the most."""
        left = sorted(self.failures, key=_size)
        while left:
            slug = Counter(slug for failure in left for slug in _slugs(failure)).most_common(1)[0][0]
            yield Finding(slug, [failure for failure in left if slug in _slugs(failure)])
            left = [failure for failure in left if slug not in _slugs(failure)]

    def document(self) -> Document:
        return {
            "ok": self.ok,
            "passed": self.passed,
            "failed": len(self.failures),
            "skipped": self.skipped,
            "error": self.breakdown,
            "causes": [
                {
                    "slug": slug,
                    "vectors": [failure.id for failure in failures],
                    "smallest": {"id": failures[0].id, "request": failures[0].case, **asdict(failures[0].verdict)},
                }
                for slug, failures in self.findings()
            ],
            "undetectable": (self.undetectable or []) if self.ok else [],
        }

    def __str__(self) -> str:
        lines = []
        for slug, failures in self.findings():
            smallest, case = failures[0], json_form.encode(failures[0].case).decode()
            lines.append(f"{slug}: {len(failures)} of the vectors; the smallest is {smallest.id}")
            lines += [f"  {line}" for line in str(smallest.verdict).splitlines()]
            lines += [f"  case: {case}", ""] if len(case) <= _LONGEST_CASE_SHOWN else [""]
        if self.breakdown:
            lines.append(f"error: {self.breakdown}")
        counts = f"{self.passed} passed, {len(self.failures)} failed, {self.skipped} skipped"
        lines.append(f"{'pass' if self.ok else 'fail'}: {counts}")
        if self.ok and self.undetectable:
            lines.append(f"the vectors answered could not have shown: {', '.join(self.undetectable)}")
        return "\n".join(lines)


def _candidate(vector: Document, answer: Document) -> Document:
    """What the vector asks for, in the vector's type: an answer may not choose the precision that it is held to."""
    candidate: Document = {}
    for section, expected in vector["expect"].items():
        given = answer.get(section) or {}
        for name, want in expected.items():
            path = f"{section}.{name}"
            if not isinstance(given, dict) or given.get(name) is None:
                raise BreakdownError(f"answered without {path}; a request that is not supported must be skipped")
            try:
                array = values(read_tensor(given[name], path))
            except (DTypeError, InvalidError) as error:
                raise BreakdownError(f"answered with a bad tensor: {clip(error, 200)}") from None
            like = values(read_tensor(want, path))
            if isinstance(given[name], list) and array.shape == (like.size,):
                array = array.reshape(like.shape)
            with np.errstate(over="ignore"):
                candidate.setdefault(section, {})[name] = array.astype(like.dtype)
    return candidate


def _slugs(failure: Failure) -> list[str]:
    return list(dict.fromkeys(cause["slug"] for cause in failure.verdict.causes))


def _size(failure: Failure) -> tuple[int, int]:
    elements = sum(values(read_tensor(tensor, name)).size for name, tensor in failure.case["inputs"].items())
    # A case with one cause teaches more than a smaller one where several coincide.
    return len(_slugs(failure)), elements + len(failure.case["grad"])
