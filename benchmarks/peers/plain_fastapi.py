"""FastAPI as its tutorial would have it: Pydantic lists, a sync handler and a response model."""

import safetensors.torch
import torch
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from benchmarks.peers.computation import as_lists, compute, small_network

app = FastAPI()
network = small_network()


class Question(BaseModel):
    logits: list[list[float]]
    labels: list[int]
    grad: bool = False


class Answer(BaseModel):
    loss: float
    grad: list[list[float]] | None = None


@app.post("/json")
def from_json(question: Question) -> Answer:
    return Answer(**as_lists(compute(question.logits, question.labels, question.grad)))


@app.post("/binary")
async def from_safetensors(request: Request, loss: str = "cross_entropy") -> Response:
    given = safetensors.torch.load(await request.body())
    return Response(safetensors.torch.save(compute(given["logits"], given["labels"], given["grad"], loss)))


@app.post("/network")
def evaluate(question: Question) -> Answer:
    with torch.no_grad():
        return Answer(**as_lists(compute(network(torch.tensor(question.logits)), question.labels, grad=False)))
