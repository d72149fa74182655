"""Request ids and metrics."""

import json
import logging

import pytest

from lossd.server import log
from tests.service.calls import MSE, SMALL, connection, eventually, head, metric, refused, response_on


def test_every_reply_has_an_id_of_its_own(http):
    responses = [http.post(MSE, json=SMALL), http.post(MSE), http.get("/nowhere"), http.get("/healthz")]
    responses.append(http.get("/healthz", headers={"host": "other.test"}))
    assert len({response.headers["x-request-id"] for response in responses}) == 5


@pytest.mark.parametrize(("given", "kept"), [("job-7.a:b", True), ('a "b"', False), ("x" * 200, False)])
def test_a_callers_id_is_kept_if_it_is_plain(http, given, kept):
    assert (http.get("/healthz", headers={"x-request-id": given}).headers["x-request-id"] == given) is kept


@pytest.mark.parametrize(
    ("sent", "status", "hint"),
    [
        (b"no request\r\n\r\n", 400, "not valid HTTP"),
        (head(10, path="http://localhost:99999/"), 400, "not valid HTTP"),
        (head(0, path="http://localhost:99999/"), 400, "not valid HTTP"),
        (head(10, "X-Request-Id: mine"), 408, "stalled"),
    ],
)
def test_a_refusal_by_the_protocol_has_an_id_too(start, sent, status, hint):
    with connection(start(upload_timeout=0.3), sent) as opened:
        response = response_on(opened)
    refused(response, status, hint)
    assert (response.headers["x-request-id"] == "mine") is (b"mine" in sent)


@pytest.mark.parametrize("query", ["", "?a=1"], ids=["at once", "by ASGI"])
def test_an_access_line_has_the_errors_code_and_the_callers_trace(start, caplog, query):
    http, trace = start(access_log=True), "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
    caplog.set_level("INFO", "lossd.access")
    response = http.post(MSE + query, json={"inputs": {"input": [1], "target": [1, 2]}}, headers={"traceparent": trace})
    eventually(lambda: caplog.records)
    [line] = caplog.records
    assert (line.status, line.code, line.traceparent) == (422, response.json()["code"], trace)
    assert response.headers["traceparent"] == trace


def test_the_log_hides_the_token_and_passwords_whoever_writes_them():
    facts = {"path": "/correct-horse", "exc_info": (OSError, OSError("correct-horse"), None), "levelname": "ERROR"}
    record = logging.makeLogRecord({"msg": "no http://me:hunter2@s3.test/a", **facts})
    line = json.loads(log.JsonLines("correct-horse").format(record))
    assert [line[key] for key in ("message", "path", "exception")] == ["no http://***s3.test/a", "/***", "OSError: ***"]


def test_requests_are_counted_by_route_loss_and_status(start):
    http = start()
    series = [
        ("lossd_requests_total", {"route": "/v1/losses/{name}", "loss": "mse_loss", "status": "200"}),
        ("lossd_requests_total", {"route": "/v1/losses/{name}", "loss": "mse_loss", "status": "400"}),
        ("lossd_request_seconds_count", {"method": "POST", "route": "/v1/losses/{name}"}),
        ("lossd_requests_total", {"method": "GET", "route": "/v2/models/{model}", "status": "200"}),
        ("lossd_requests_total", {"route": "/v1/networks/{name}", "status": "404"}),
    ]
    before = [metric(http, name, **labels) for name, labels in series]
    for _ in range(3):
        http.post(MSE, json=SMALL)
    http.post(MSE)
    http.get("/v2/models/mse_loss")
    http.get("/v1/networks/none")
    assert [metric(http, name, **labels) - old for (name, labels), old in zip(series, before, strict=True)] == [
        3,
        1,
        4,
        1,
        1,
    ]


def test_a_caller_cannot_invent_labels(http):
    for path in ("/{}", "/v1/losses/{}", "/v1/networks/{}/forward", "/v2/models/{}/infer", "/docs/static/{}"):
        http.post(path.format("invented"), json=SMALL)
    eventually(lambda: metric(http, "lossd_requests_total", route="/v2/models/{model}/infer"))
    http.request("PROPFIND", MSE)
    assert "PROPFIND" not in http.get("/metrics").text
    assert "invented" not in http.get("/metrics").text
