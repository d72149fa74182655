"""What one call may cost, and the deadline that it runs under."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict

from lossd_client.errors import InvalidError, LimitError, UnavailableError

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True, slots=True)
class Cost:
    """A price worked out from shapes alone."""

    memory: float = 0  # bytes allocated at the peak, besides the request itself
    work: float = 0  # multiply-adds in a matrix product; see ELEMENT_WORK and STEP_WORK for everything else
    reply: float = 0  # bytes of tensors in the answer

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.memory + other.memory, self.work + other.work, self.reply + other.reply)


# A core does about 2e10 multiply-adds a second. These put other work on the same scale.
ELEMENT_WORK = 500  # one element through a whole loss, forward and backward
STEP_WORK = 200_000  # one torch operation called from Python, however small


def _read_size(size: object) -> object:
    """Pydantic alone refuses Kubernetes' `512Mi`, and reads `1,5GB` as one byte."""
    if not isinstance(size, str):
        return size
    if not (found := re.fullmatch(r"(\d*\.?\d+(?:e\d\d?)?) ?(?:([kmgtp])(i?))?b?", size.strip().lower())):
        raise ValueError("should be a size such as 500MB, 2GiB or 512Mi")
    number, prefix, binary = found.groups()
    return round(float(number) * (1024 if binary else 1000) ** " kmgtp".index(prefix or " "))


Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_read_size)]


class Limits(BaseSettings):
    """The limits on one call. Each is also a `LOSSD_*` variable."""

    model_config = SettingsConfigDict(env_prefix="LOSSD_", frozen=True)

    max_body: Size = Field(ByteSize(GIB), description="A binary request body, after decompression.")
    max_json: Size = Field(ByteSize(64 * MIB), description="A JSON request body, after decompression.")
    max_rank: PositiveInt = Field(12, description="Axes of one tensor.")
    max_nodes: PositiveInt = Field(20_000, description="Layers or operators in one network.")
    max_memory: Size = Field(ByteSize(8 * GIB), description="Working memory of one call.")
    max_work: PositiveFloat = Field(5e12, description="Work of one call, in multiply-adds.")
    max_reply: Size = Field(ByteSize(GIB), description="Tensors in one reply.")
    max_children: PositiveInt = Field(4, description="onnxruntime processes of one worker, each within max_memory.")
    max_stored: Size = Field(ByteSize(100 * GIB), description="Everything in the store.")

    def __init__(self, **given: Any) -> None:
        """Refuses in one sentence that names every bad setting. It shows no value, as one may be a secret."""
        problems = list(self.misspelt_variables())
        try:
            super().__init__(**given)
        except ValidationError as error:
            problems += map(_explain, error.errors())
        if problems:
            raise InvalidError("; ".join(problems))

    @classmethod
    def misspelt_variables(cls) -> Iterator[str]:
        """Only a subclass that knows every variable can tell."""
        return iter(())

    def admit(self, cost: Cost) -> None:
        if cost.memory > self.max_memory or cost.work > self.max_work or cost.reply > self.max_reply:
            self.check("max_memory", cost.memory, "this call's working memory")
            self.check("max_work", cost.work, "this call's work")
            self.check("max_reply", cost.reply, "the reply")

    def check(self, setting: str, amount: float, what: str, field: str | None = None) -> None:
        limit = getattr(self, setting)
        if amount > limit:
            amount = min(amount, 1e300)
            sizes = isinstance(limit, ByteSize)
            asked, allowed = (_bytes(number) if sizes else f"{number:.6g}" for number in (amount, limit))
            raise LimitError(f"{what} comes to {asked}, over the limit of {allowed} (LOSSD_{setting.upper()})", field)


@cache
def default_limits() -> Limits:
    return Limits()


def _explain(problem: ErrorDetails) -> str:
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    if problem["type"] == "string_pattern_mismatch":
        reason = "holds a space"
    empty = isinstance(problem["input"], str) and not problem["input"].strip()
    return f"LOSSD_{str(problem['loc'][0]).upper()} {'is empty' if empty else reason}"


def _bytes(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ") if count < 1 << 70 else f"{count:.3g} B"


@dataclass(slots=True)
class Deadline:
    """The time that a job has; another thread may cut it short."""

    seconds: float
    started: float
    abandoned: bool = False


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


@contextmanager
def under(deadline: Deadline) -> Iterator[None]:
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def share_of_time_used() -> float:
    """For work that can stop early and still give an answer."""
    deadline = _deadline.get()
    return 0 if deadline is None else (time.monotonic() - deadline.started) / deadline.seconds


def has_deadline() -> bool:
    return _deadline.get() is not None


def checkpoint() -> None:
    """Stop a job that is out of time or that nobody waits for. Long loops call this between steps."""
    deadline = _deadline.get()
    if deadline is None:
        return
    if deadline.abandoned:
        raise UnavailableError("the client has left", code="abandoned")
    if time.monotonic() - deadline.started > deadline.seconds:
        raise LimitError(f"the call ran for over {deadline.seconds:g} s (LOSSD_COMPUTE_TIMEOUT)")
