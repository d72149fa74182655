import uuid

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from tests.programs import BUCKET, seaweedfs, use_only


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as environment:
        yield environment


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.extended)])
def location(request, tmp_path, monkeypatch):
    if request.param == "local":
        return str(tmp_path / "store")
    use_only(monkeypatch, request.getfixturevalue("s3"))
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def store(location):
    return open_store(location, Limits())


@pytest.fixture
def other(location):
    """The same store as another process sees it."""
    return open_store(location, Limits())


@pytest.fixture
def backend(store):
    return store._backend


@pytest.fixture
def blob_bytes(backend):
    """The space that blobs take, by the backend's own listing."""
    return lambda: sum(entry.size for entry in backend.entries("networks") if "/blobs/" in entry.key)
