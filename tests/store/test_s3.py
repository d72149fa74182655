"""What only S3 does: addresses, credentials and outages."""

import socket
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from lossd_client.errors import InvalidError, StorageError
from tests.programs import BUCKET, s3_environment, use_only


@pytest.mark.parametrize(
    "location", ["s3://", "s3:///prefix", "gs://bucket", "s3://my bucket", "s3://b/a//c", "s3://b/.."]
)
def test_a_url_that_is_not_a_bucket_is_not_taken_for_a_folder(location):
    with pytest.raises(InvalidError, match="a folder or s3://BUCKET/PREFIX"):
        open_store(location, Limits())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "lossd.store.s3", raising=False)
    monkeypatch.setitem(sys.modules, "obstore.exceptions", None)
    with pytest.raises(InvalidError, match="`s3` extra"):
        open_store("s3://bucket", Limits())


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"AWS_ACCESS_KEY_ID": "key"},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
        {"AWS_ROLE_ARN": "role"},
    ],
)
def test_without_keys_no_client_is_made_that_could_look_for_some(monkeypatch, environment):
    pytest.importorskip("obstore")
    use_only(monkeypatch, environment)
    monkeypatch.setattr("lossd.store.s3.S3Store", lambda *_, **__: pytest.fail("a client was made"))
    with pytest.raises(InvalidError, match="needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"):
        open_store("s3://bucket", Limits())


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:9000", "http://me:hunter2@127.0.0.1:9000"])
def test_an_endpoint_without_a_scheme_or_with_a_password_is_explained(monkeypatch, endpoint):
    pytest.importorskip("obstore")
    use_only(monkeypatch, {**s3_environment(0), "AWS_ENDPOINT_URL": endpoint})
    with pytest.raises(InvalidError, match="AWS_ENDPOINT_URL should be an http") as caught:
        open_store("s3://bucket", Limits())
    assert "hunter2" not in str(caught.value)


def test_a_key_with_a_line_break_is_named_but_not_shown(monkeypatch):
    pytest.importorskip("obstore")
    use_only(monkeypatch, {**s3_environment(0), "AWS_SESSION_TOKEN": "hunter2\n"})
    with pytest.raises(InvalidError, match=r"^AWS_SESSION_TOKEN holds a line break or another character that no key"):
        open_store("s3://bucket", Limits())


@contextmanager
def stand_in(answer):
    """A server on loopback that answers `answer(request)`, a status and a body. Gives its port and what it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            received.append(self.rfile.read(int(self.headers.get("content-length", 0))))
            status, body = answer(self)
            self.send_response(status)
            self.send_header("etag", '"1"')
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    pytest.importorskip("obstore")
    received = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, received
        finally:
            server.shutdown()


def upload(monkeypatch, environment):
    use_only(monkeypatch, environment)
    open_store("s3://bucket", Limits())._backend.put("blob", [b"weights"])


def test_an_upload_may_take_longer_than_a_read_may_stall(monkeypatch):
    with stand_in(lambda _: time.sleep(0.3) or (200, b"")) as (port, received):
        monkeypatch.setattr("lossd.store.s3.STALL_TIMEOUT", timedelta(seconds=0.05))
        upload(monkeypatch, s3_environment(port))
    assert received == [b"weights"]


def test_a_service_on_loopback_is_not_reached_through_a_proxy(monkeypatch):
    with stand_in(lambda _: (200, b"")) as (port, received), stand_in(lambda _: (200, b"")) as (proxy, proxied):
        variables = dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://127.0.0.1:{proxy}")
        upload(monkeypatch, s3_environment(port) | variables | {"NO_PROXY": "", "no_proxy": ""})
    assert (received, proxied) == ([b"weights"], [])


@pytest.mark.parametrize("form", ["bad token %s", "<Error><Token>%s</Token></Error>", '{"token": "%s"}'])
def test_an_answer_that_quotes_the_token_reaches_neither_the_log_nor_the_caller(monkeypatch, caplog, form):
    def refuse(request):
        return 400, (form % request.headers["x-amz-security-token"]).encode()

    with stand_in(refuse) as (port, _), pytest.raises(StorageError) as caught:
        upload(monkeypatch, s3_environment(port) | {"AWS_SESSION_TOKEN": "hunter2"})
    assert "400" in caplog.text
    assert "hunter2" not in caplog.text + str(caught.value)


@pytest.mark.extended
def test_wrong_keys_are_explained(s3, monkeypatch, caplog):
    use_only(monkeypatch, {**s3, "AWS_SECRET_ACCESS_KEY": "wrong"})
    store = open_store(f"s3://{BUCKET}", Limits())
    for operation in (store.names, lambda: store.read("net")):
        with pytest.raises(StorageError, match="refused the server's keys"):
            operation()
    assert caplog.text.count("403 Forbidden") + caplog.text.count("lacked the necessary privileges") >= 2


@pytest.mark.extended
def test_a_missing_bucket_is_not_an_empty_store(s3, monkeypatch):
    use_only(monkeypatch, s3)
    with pytest.raises(StorageError):
        open_store("s3://no-such-bucket", Limits()).check_usable()
    with pytest.raises(StorageError):
        open_store("s3://no-such-bucket", Limits()).read("net")


@pytest.mark.extended
def test_an_outage_is_explained_without_the_address(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_only(monkeypatch, s3_environment(closed.getsockname()[1]))
        with pytest.raises(StorageError, match="cannot be reached") as caught:
            open_store(f"s3://{BUCKET}", Limits()).read("net")
    assert "127.0.0.1" not in str(caught.value)
