"""Each workload's request in each server's own format, and the reading of its reply."""

import json
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import safetensors.torch
import torch

from benchmarks.load import Request, post
from benchmarks.peers.computation import inputs
from benchmarks.targets import Running

_PATHS = {"fastapi": ("/json", "/binary"), "mosec": ("/inference", "/inference"), "asgi": ("/", "/"), "tcp": ("", "")}
_NAMES = {"outputs.loss": "loss", "grads.input": "grad", "dlogits": "grad"}


@cache
def request(kind: str, workload: str, loss: str = "cross_entropy") -> Request:
    logits, labels = inputs(workload, loss)
    grad, binary = workload in ("W2", "W4"), workload in ("W3", "W4")
    if kind == "lossd":
        options = {"dtype": "float32", "grad": ["input"] if grad else []}
        if binary:
            body = safetensors.torch.save({"input": logits, "target": labels}, {"lossd": json.dumps(options)})
            return Request(f"/v1/losses/{loss}", body, "content-type: application/x-safetensors")
        return _json(f"/v1/losses/{loss}", {"inputs": {"input": logits.tolist(), "target": labels.tolist()}, **options})
    given = {"logits": logits, "labels": labels, "grad": torch.tensor([int(grad)])}
    if kind in ("triton", "mlserver"):
        return _open_inference(given, binary)
    if binary:
        return Request(
            f"{_PATHS[kind][1]}?loss={loss}", safetensors.torch.save(given), "content-type: application/octet-stream"
        )
    return _json(_PATHS[kind][0], {"logits": logits.tolist(), "labels": labels.tolist(), "grad": grad})


def answer(reply: bytes) -> dict[str, Any]:
    """`loss` and perhaps `grad`, from any server's reply."""
    found: dict[str, Any] = json.loads(reply) if reply[:2] == b'{"' else safetensors.torch.load(reply)
    if isinstance(found.get("outputs"), list):
        found = {output["name"]: output["data"] for output in found["outputs"]}
    elif "outputs" in found:
        found = {
            f"{part}.{name}": tensor["data"] for part in ("outputs", "grads") for name, tensor in found[part].items()
        }
    return {_NAMES.get(name, name): value for name, value in found.items()}


def wait_for_answer(server: Running, *, settle: bool = False) -> None:
    """With `settle`, wait also for the workers that start last."""
    deadline = time.monotonic() + 120
    while server.target.kind != "tcp":
        try:
            post(server.port, request(server.target.kind, "W1"))
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    time.sleep(3 if settle else 0)


def compile_kernels(ask: Callable[[], object]) -> None:
    """Each of lossd's workers compiles in the background once it has seen enough of a call, on any connection."""
    for _ in range(2):
        for _ in range(4):
            ask()
        time.sleep(1.5)


def _json(path: str, document: dict[str, Any]) -> Request:
    return Request(path, json.dumps(document).encode())


def _open_inference(given: dict[str, torch.Tensor], binary: bool) -> Request:
    path, entries = "/v2/models/loss/infer", []
    for name, tensor in given.items():
        data = {"parameters": {"binary_data_size": tensor.nbytes}} if binary else {"data": tensor.flatten().tolist()}
        entries.append(
            {"name": name, "datatype": "FP32" if name == "logits" else "INT64", "shape": tensor.shape, **data}
        )
    head = _json(path, {"inputs": entries})
    if not binary:
        return head
    tail = b"".join(tensor.numpy().tobytes() for tensor in given.values())
    return Request(path, head.body + tail, f"inference-header-content-length: {len(head.body)}")
