"""No route passes over a part of its request. The routes come from the OpenAPI document, so a new one is tried too."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.service.calls import BINARY, MSE, SMALL, answer, connection, head, loss, refused, response_on

NETWORK = "/v1/networks/net"
DEFINITION = {
    "inputs": {"x": {"shape": [2]}},
    "layers": [{"name": "dense", "type": "dense", "units": 3}],
    "loss": {"name": "cross_entropy"},
}
WEIGHTS = {"dense.weight": np.ones((3, 2), np.float32), "dense.bias": np.ones(3, np.float32)}
WEIGHTS_AS_JSON = {"weights": {name: array.tolist() for name, array in WEIGHTS.items()}}
INFER = {"inputs": [{"name": name, "shape": [1], "datatype": "FP32", "data": [1]} for name in ("input", "target")]}


@pytest.fixture(scope="module")
def routes(http):
    """Each as its method, a path that exists, its query's schemas, and a body if it takes one."""
    found = []
    for template, operations in http.get("/openapi.json").json()["paths"].items():
        if "." in template:  # the plain losses stand for the prefixed ones
            continue
        path = template.format(name="net" if "networks" in template else "cross_entropy", model="mse_loss", version=1)
        for method, operation in operations.items():
            queries = {
                each["name"]: each["schema"] for each in operation.get("parameters", ()) if each["in"] == "query"
            }
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            body = content and content.get("example", INFER if "/v2/" in path else WEIGHTS_AS_JSON)
            found.append((method.upper(), path, queries, body))
    assert {method for method, *_ in found} == {"GET", "POST", "PUT", "DELETE"}
    return found


@pytest.fixture
def fresh(start):
    """A server with one version of one network, which refused requests must leave alone."""
    session = start()
    answer(session.put(NETWORK, json=DEFINITION))
    yield session
    assert answer(session.get(NETWORK))["versions"] == [1]


def test_a_query_is_used_or_refused(fresh, routes):
    for method, path, queries, body in routes:
        repeated = [f"{name}=1&{name}=1" for name, schema in queries.items() if "array" not in str(schema)]
        for query in ("delta=10", "delta", *(f"{name}=" for name in queries), *repeated):
            response = fresh.request(method, f"{path}?{query}", json=body)
            refused(response, 422, "query parameter", code="param", field=query.partition("=")[0])


def test_a_query_that_is_a_list_may_be_repeated(http):
    first, *_ = http.get(f"{MSE}/vectors?grad=input&grad=target").raise_for_status().text.splitlines()
    assert json.loads(first)["request"]["grad"] == ["input", "target"]


def test_options_in_a_header_are_used_or_refused(fresh, routes):
    for method, path, _, body in routes:
        response = fresh.request(method, path, json=body, headers={"lossd-options": '{"surprise": 1}'})
        refused(response, 422)
        assert "surprise" in response.text or "Lossd-Options" in response.text, (method, path)
        assert fresh.request(method, path, json=body, headers={"lossd-options": ""}).status_code in (400, 422)


def test_a_header_that_seems_to_ask_for_something_is_refused(fresh, routes):
    for method, path, _, body in routes:
        for header in ("lossd-option", "x-lossd-version", "if-match"):
            refused(fresh.request(method, path, json=body, headers={header: "1"}), 422, header)


def test_a_body_is_used_or_refused(fresh, routes):
    for method, path, _, body in routes:
        text = json.dumps((body or {}) | {"surprise": 1}).encode()
        for content in (text, iter([text])):
            refused(fresh.request(method, path, content=content), 422, "surprise" if body else "takes no body")


def test_an_empty_chunked_body_is_no_body(fresh):
    assert answer(fresh.request("GET", NETWORK, content=iter([])))["version"] == 1


def test_of_two_option_headers_neither_is_dropped(fresh):
    text, first = json.dumps(SMALL).encode(), 'Lossd-Options: {"params": {"reduction": "sum"}}'
    with connection(fresh, head(len(text), first, 'Lossd-Options: {"grad": true}') + text) as opened:
        refused(response_on(opened), 400, "Lossd-Options")
    with connection(fresh, head(len(text), first, first) + text) as opened:
        assert loss(response_on(opened)) == 5


def test_a_refusal_does_not_repeat_the_value_of_a_query(fresh):
    assert "hunter2" not in fresh.post(f"{MSE}?token=hunter2", json=SMALL).text


def writes(base_version):
    options = json.dumps({"base_version": base_version})
    header = {"lossd-options": options}
    yield {"url": NETWORK, "json": DEFINITION, "headers": header}
    yield {"url": f"{NETWORK}/weights", "json": WEIGHTS_AS_JSON, "headers": header}
    yield {"url": f"{NETWORK}/weights", "content": safetensors.numpy.save(WEIGHTS), "headers": BINARY | header}
    yield {
        "url": f"{NETWORK}/weights",
        "content": safetensors.numpy.save(WEIGHTS, {"lossd": options}),
        "headers": BINARY,
    }


def test_a_stale_base_version_among_the_options_is_a_conflict(fresh):
    for write in writes(7):
        refused(fresh.put(**write), 409, "base_version")
        refused(fresh.put(**write, params={"base_version": 1}), 422, "different")
    for write in writes("1"):
        refused(fresh.put(**write), 422, "base_version")


def test_the_newest_base_version_among_the_options_is_written_on(start):
    http = start()
    for base in range(4):
        assert answer(http.put(**list(writes(base))[base]))["version"] == base + 1
    fetched = http.get(f"{NETWORK}/weights").content
    assert answer(http.put(f"{NETWORK}/weights", content=fetched, headers=BINARY))["version"] == 5
