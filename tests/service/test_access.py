"""The token, and the checks of Host and Origin."""

import hmac

import pytest

from tests.service.calls import MSE, SMALL, binary_head, connection, loss, refused, response_on

TOKEN = "correct-horse"
ANYWHERE = "0.0.0.0"  # only ever a setting here: nothing listens on it


def test_every_route_but_health_and_the_static_pages_needs_the_token(start):
    guarded = start(token=TOKEN)
    for path, operations in guarded.get("/openapi.json").json()["paths"].items():
        if path in ("/healthz", "/readyz") or "." in path:  # the plain losses stand for the prefixed ones
            continue
        for method in operations:
            response = guarded.request(method, path.format(name="a", model="a", version=1))
            refused(response, 401, "Bearer", code="unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"
    for path in ("/healthz", "/readyz", "/", "/docs"):
        assert guarded.get(path).status_code == 200, path


def test_only_the_whole_token_will_do(start, monkeypatch):
    http, compared, compare = start(token=TOKEN), [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda *pair: compared.append(pair) or compare(*pair))
    wrong = [f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Bearer {TOKEN.upper()}", "Bearer", TOKEN, f"Basic {TOKEN}"]
    for header in [*wrong, "Bearer é".encode()]:
        response = http.post(MSE, json=SMALL, headers={"authorization": header})
        refused(response, 401)
        assert "horse" not in response.text.lower()
    assert len(compared) == len(wrong) + 1
    for scheme in ("Bearer", "bearer"):
        assert loss(http.post(MSE, json=SMALL, headers={"authorization": f"{scheme} {TOKEN}"})) == 2.5


def test_a_path_that_only_begins_like_a_static_page_shows_nothing(start):
    http = start(token=TOKEN)
    for path in ("/docs/../metrics", "/page/../v1/losses", "/docs/static/../../metrics", "/page/%2e%2e/__init__.py"):
        with connection(http, f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()) as opened:
            assert response_on(opened).status_code == 404


def test_the_token_is_checked_before_the_body_is_read(start):
    with connection(start(token=TOKEN), binary_head(10**8)) as opened:
        refused(response_on(opened), 401)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1", "127.0.0.1:8000", "[::1]", "[::1]:8000"])
def test_loopback_names_are_accepted_with_any_port(http, host):
    assert loss(http.post(MSE, json=SMALL, headers={"host": host})) == 2.5


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test", "127.0.0.1.other.test:80", "localhost:1@x", ""])
def test_a_foreign_host_is_refused(http, host):
    refused(http.post(MSE, json=SMALL, headers={"host": host}), 403, "--allowed-hosts", code="forbidden")
    refused(http.get("/healthz", headers={"host": host}), 403)


@pytest.mark.parametrize("bind", ["127.0.0.1", ANYWHERE])
def test_allowed_hosts_replace_the_loopback_names_on_any_bind(start, bind):
    http = start(host=bind, allowed_hosts="Lossd.test, other.test:8000")
    statuses = {
        host: http.get("/v2", headers={"host": host}).status_code
        for host in ("lossd.test:443", "other.test", "localhost")
    }
    assert statuses == {"lossd.test:443": 200, "other.test": 200, "localhost": 403}


def test_beyond_loopback_probes_may_use_any_host(start):
    probe = {"host": "pod.test:8000"}
    assert start(host=ANYWHERE).get("/v2", headers=probe).status_code == 200
    listed = start(host=ANYWHERE, allowed_hosts="lossd.test")
    assert listed.get("/healthz", headers=probe).status_code == listed.head("/readyz", headers=probe).status_code == 200


@pytest.mark.parametrize("origin", ["http://other.test", "null", "http://127.0.0.1:1", "http://127.0.0.1.other.test"])
def test_a_foreign_page_can_run_nothing(http, origin):
    headers = {"origin": origin, "content-type": "text/plain"}
    for response in (
        http.post(MSE, json=SMALL, headers=headers),
        http.post("/v1/networks/any/prune", headers=headers),
        http.options(MSE, headers=headers | {"access-control-request-method": "POST"}),
    ):
        refused(response, 403, origin, code="forbidden")
        assert "access-control-allow-origin" not in response.headers


def test_a_named_origin_is_let_in_and_still_needs_the_token(start):
    http, origin = (
        start(token=TOKEN, allowed_origins="https://App.test:443/, http://localhost:5173"),
        "https://app.test",
    )
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    preflight = http.options(MSE, headers=asking | {"origin": origin})
    assert preflight.is_success and preflight.headers["access-control-allow-headers"] == "authorization"
    refused(without := http.post(MSE, json=SMALL, headers={"origin": origin}), 401)
    allowed = http.post(MSE, json=SMALL, headers={"origin": origin, "authorization": f"Bearer {TOKEN}"})
    assert loss(allowed) == 2.5
    assert {each.headers["access-control-allow-origin"] for each in (preflight, without, allowed)} == {origin}
    for other in ("http://app.test", "https://app.test.other.test", "http://localhost:5174", "null"):
        refused(response := http.options(MSE, headers=asking | {"origin": other}), 403, "--allowed-origins")
        assert "access-control-allow-origin" not in response.headers


def test_a_refusal_shows_no_password(http):
    assert "hunter2" not in http.get("/healthz", headers={"host": "me:hunter2@localhost"}).text


def test_the_servers_own_page_can(http, server):
    assert loss(http.post(MSE, json=SMALL, headers={"origin": server.url})) == 2.5
