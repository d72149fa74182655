"""Request ids and metrics."""

import pytest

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


def test_requests_are_counted_by_route_loss_and_status(start):
    http = start()
    series = [
        ("lossd_requests_total", {"route": "/v1/losses/{name}", "loss": "mse_loss", "status": "200"}),
        ("lossd_requests_total", {"route": "/v1/losses/{name}", "loss": "mse_loss", "status": "400"}),
        ("lossd_request_seconds_count", {"route": "/v1/losses/{name}"}),
        ("lossd_requests_total", {"route": "/v2/models/{model}", "status": "200"}),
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
    assert "invented" not in http.get("/metrics").text
