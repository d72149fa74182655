"""Requests as raw as a test needs them, and what every refusal has to be."""

import http.client
import json
import socket
import time
from contextlib import contextmanager

import httpx
import numpy as np
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

BINARY = {"content-type": "application/x-safetensors"}
MSE = "/v1/losses/mse_loss"
SMALL = {"inputs": {"input": [1, 2], "target": [0, 0]}}  # its mean squared error is 2.5


def post(session, name, inputs, **fields):
    """Python's own JSON, bare NaN and all."""
    return session.post(f"/v1/losses/{name}", content=json.dumps({"inputs": inputs, **fields}))


def typed(dtype, data):
    return {"dtype": dtype, "shape": list(np.shape(data)), "data": data}


def saved(options=None, **tensors):
    return safetensors.numpy.save(tensors, options and {"lossd": json.dumps(options)})


def ones_against_zeros(count, **options):
    return saved(options, input=np.ones(count, np.float32), target=np.zeros(count, np.float32))


def answer(response):
    assert response.status_code == 200, response.text
    return json.loads(response.content, parse_constant=_not_json)


def loss(response):
    if response.headers["content-type"] == BINARY["content-type"]:
        return safetensors.numpy.load(response.content)["outputs.loss"].item()
    [value] = answer(response)["outputs"]["loss"]["data"]
    return value


def warnings(response):
    return [warning["code"] for warning in answer(response)["warnings"]]


def refused(response, status, *words, code=None, field=None):
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/json"
    error = response.json()
    assert error.keys() - {"index"} == {"error", "code", "field"}
    assert len(error["error"]) < 300
    assert "Traceback" not in error["error"] and ".py" not in error["error"]
    assert all(word in error["error"] for word in words), error
    assert code in (None, error["code"]) and field in (None, error["field"]), error


@contextmanager
def connection(server, data=b""):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as opened:
        opened.sendall(data)
        yield opened


def head(length, *lines, path=MSE):
    sized = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", sized, *lines, "", ""]).encode()


def binary_head(length, **options):
    return head(length, f"Content-Type: {BINARY['content-type']}", **options)


def response_on(opened):
    reply = http.client.HTTPResponse(opened)
    reply.begin()
    return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def metric(session, name, **labels):
    """The sum of the series that have these labels."""
    samples = (
        each for family in text_string_to_metric_families(session.get("/metrics").text) for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def _not_json(token):
    raise AssertionError(f"{token} is not JSON")
