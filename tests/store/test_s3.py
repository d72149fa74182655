"""What only S3 does: addresses, credentials and outages."""

import socket
import sys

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


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:9000"])
def test_an_endpoint_without_a_scheme_is_explained(monkeypatch, endpoint):
    pytest.importorskip("obstore")
    use_only(monkeypatch, {**s3_environment(0), "AWS_ENDPOINT_URL": endpoint})
    with pytest.raises(InvalidError, match="AWS_ENDPOINT_URL should be an http"):
        open_store("s3://bucket", Limits())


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
        open_store("s3://no-such-bucket", Limits()).read("net")


@pytest.mark.extended
def test_an_outage_is_explained_without_the_address(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_only(monkeypatch, s3_environment(closed.getsockname()[1]))
        with pytest.raises(StorageError, match="cannot be reached") as caught:
            open_store(f"s3://{BUCKET}", Limits()).read("net")
    assert "127.0.0.1" not in str(caught.value)
