"""The routes of verify, compare and vectors."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from lossd.engine import catalogue
from lossd.engine.task import Task
from lossd.limits import Limits
from lossd.server.job import Job
from lossd.server.routes.losses import LossRequest, Name
from lossd.server.routes.openapi import CallWarning, schemas
from lossd.server.service import Service
from lossd.server.transport.messages import Incoming, Outgoing
from lossd.verify import compare, diagnosis, vectors
from lossd.verify.candidate import CandidateTensors, PrintedDecimals
from lossd_client.wire import json_form
from lossd_client.wire.dtypes import FloatName
from lossd_client.wire.json_form import Document

router = APIRouter(prefix="/v1/losses/{name}", tags=["verify"])

_LINES_MEDIA_TYPE = "application/jsonl"


class CompareRequest(LossRequest, PrintedDecimals):
    candidate: CandidateTensors | None = Field(None, description="Each result then says whether it `matches` these.")
    grad_outputs: SkipJsonSchema[None] = None
    row_totals: SkipJsonSchema[bool] = False


class VerifyRequest(LossRequest, PrintedDecimals):
    candidate: CandidateTensors


class WrongSum(BaseModel):
    """The sum along `axis` through the worst element, where that is wrong too."""

    axis: int
    got: float | str
    want: float | str
    allowed: float | str


class Check(BaseModel):
    """The fields from `index` on describe the worst element. They are absent if the shapes differ."""

    ok: bool
    dtype: FloatName
    shape: list[int]
    want_shape: list[int]
    wrong: int
    count: int
    index: list[int] | None = None
    got: float | str | None = None
    want: float | str | None = None
    allowed: float | str | None = None
    sum: WrongSum | None = None


class Cause(BaseModel):
    slug: str
    explanation: str
    fix: str
    detail: str
    location: str | None = Field(None, description="For an edit to the formula: its file and line.")
    before: str | None = Field(None, description="That line, as the formula has it.")
    after: str | None = Field(None, description="That line, as it gives the candidate's numbers.")


class Tiebreak(BaseModel):
    """Where different causes fit, a small call on which they differ."""

    request: dict[str, Any] = Field(description="A compute request, to put to the implementation under test.")
    results: list[dict[str, Any]] = Field(description="A `cause`'s position, its `slug`, and its numbers by path.")


class VerifyReply(BaseModel):
    verdict: Literal["pass", "suspect", "fail"]
    checks: dict[str, Check]
    causes: list[Cause]
    tiebreak: Tiebreak | None = None
    undetectable: list[str]
    device: str
    warnings: list[CallWarning]


class _VectorsQuery(BaseModel):
    dtype: FloatName = "float32"
    seed: int = Field(0, ge=0, lt=1 << 63)
    strict: bool = Field(False, description="Add kinks, empty means, and inputs on which torch is wrong.")
    grad: list[str] | None = Field(None, description="The inputs whose gradients are asked for, if not the usual ones.")


_EXAMPLE = {"inputs": {"input": [[0, 50], [0, -150]], "target": [0, 1]}, "dtype": "float32"}


@router.post(
    "/verify",
    summary="Judge another implementation's numbers, and name the cause if they are wrong",
    openapi_extra=schemas(VerifyRequest, VerifyReply, example=_EXAMPLE | {"candidate": {"outputs": {"loss": 200}}}),
)
async def verify_loss(name: Name) -> Response:
    return _job(diagnosis.prepare, name)


@router.post(
    "/compare",
    summary="The same loss in every framework that has it, and why they differ",
    openapi_extra=schemas(CompareRequest, compare.Comparison, example=_EXAMPLE),
)
async def compare_loss(name: Name) -> Response:
    return _job(compare.prepare, name)


@router.get(
    "/vectors",
    summary="Test vectors, one a line: a request, the right numbers, and the error that each is allowed",
    response_class=Response,
    responses={200: {"content": {_LINES_MEDIA_TYPE: {"schema": {"type": "string"}}}}},
)
async def loss_vectors(name: Name, query: Annotated[_VectorsQuery, Query()]) -> Response:
    def prepare(service: Service, _: Incoming) -> Task:
        return vectors.prepare(name, query.dtype, query.seed, service.settings, strict=query.strict, grad=query.grad)

    return Job(prepare, _as_lines)


def _job(prepare: Callable[[str, Document, Limits, str], Task], name: str) -> Job:
    def handle(service: Service, incoming: Incoming) -> Task:
        return prepare(name, incoming.document(), service.settings, service.settings.device)

    catalogue.find(name)  # an unknown name is refused before the body is read
    return Job(handle)


def _as_lines(reply: Document, _: Incoming) -> Outgoing:
    return Outgoing([json_form.encode(vector) + b"\n" for vector in reply["vectors"]], _LINES_MEDIA_TYPE)
