"""Each operation, interrupted before every one of its steps by another process or by a crash."""

import itertools
import time
from contextlib import suppress

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from lossd.store.backend import ABANDONED_AFTER
from lossd.store.store import Store
from lossd_client.errors import ConflictError, NotFoundError


class Crash(BaseException):
    pass


class Interrupted:
    """A backend that runs `interruption` before its call number `step`. After a crash nothing more gets through."""

    def __init__(self, backend, step, interruption):
        self.backend, self.steps_left, self.interruption = backend, step, interruption

    def __getattr__(self, name):
        self.steps_left -= 1
        if self.steps_left == -1 or (self.steps_left < 0 and self.interruption is crash):
            self.interruption()
        return getattr(self.backend, name)


def crash():
    raise Crash


def put(store, name):
    return store.write(name, {}, {"graph": [b"graph"], "weights": [b"weights"]})


def train(store, name):
    base = store.read(name)
    return store.write(name, {"base": base.number}, {**base.blobs, "weights": [b"trained"]}, base.number)


def carry(store, name):
    return store.write(name, {}, {**store.read(name).blobs, "weights": [b"carried"]})


def prune(store, name):
    store.prune(name, 1)


def delete(store, name):
    store.delete(name)


def train_and_prune(store, name):
    version = train(store, name)
    prune(store, name)
    return version


def delete_and_put(store, name):
    delete(store, name)
    return put(store, name)


def at_every_step(store, operation, interruption):
    """For each step in turn, a name with versions 1 and 2 that the two then met on, and the versions they wrote."""

    def attempt(action, through):
        with suppress(ConflictError, NotFoundError, Crash):
            if version := action(through, name):
                written.append(version)

    for step in itertools.count():
        name, written = f"net{step}", []
        put(store, name)
        train(store, name)
        backend = Interrupted(
            store._backend, step, crash if interruption is crash else lambda: attempt(interruption, store)
        )
        attempt(operation, Store(backend, Limits()))
        if backend.steps_left >= 0:
            assert step > 3
            return
        yield name, written


def whole_versions(store, name):
    """The numbers of all versions, having read every byte of them."""
    try:
        numbers = store.versions(name)
    except NotFoundError:
        return []
    for version in (store.read(name, number) for number in numbers):
        assert store.contents(version, "graph") == b"graph"
        assert store.contents(version, "weights") in (b"weights", b"trained", b"carried")
    return numbers


@pytest.fixture
def local(tmp_path, monkeypatch):
    """The interleavings are the logic's, so one backend does, and it need not wait for the disk."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    return open_store(str(tmp_path), Limits())


@pytest.mark.parametrize("interruption", [put, train, prune, delete, train_and_prune, delete_and_put])
@pytest.mark.parametrize("operation", [put, train, carry, prune, delete])
def test_no_interleaving_tears_loses_or_renumbers_a_version(local, operation, interruption):
    for name, written in at_every_step(local, operation, interruption):
        live, numbers = whole_versions(local, name), sorted(version.number for version in written)
        assert numbers == list(range(3, 3 + len(written)))
        assert all(version.manifest.get("base", version.number - 1) == version.number - 1 for version in written)
        assert all(local.read(name, version.number) == version for version in written if version.number in live)
        if not {operation, interruption} & {delete, delete_and_put}:
            assert live[-1] == 2 + len(written)
        if {operation, interruption} <= {put, train, carry}:
            assert live == [1, 2, *numbers]
        assert put(local, name).number == 3 + len(written)


@pytest.mark.parametrize("operation", [put, train, prune, delete])
def test_a_crash_at_any_step_leaves_whole_versions_and_nothing_for_good(store, backend, operation):
    outcomes = {put: [[1, 2], [1, 2, 3]], train: [[1, 2], [1, 2, 3]], prune: [[1, 2], [2]], delete: [[1, 2], []]}
    for name, _ in at_every_step(store, operation, crash):
        before = whole_versions(store, name)
        assert before in outcomes[operation]
        newest = put(store, name)
        assert whole_versions(store, name) == [*before, newest.number]
        prune(store, name)
        assert len(backend.entries(f"networks/{name}/blobs")) == 2


def test_a_reader_of_the_newest_version_outlasts_a_prune(local):
    def forward(store, name):
        return store.load(name, None, lambda version: store.contents(version, "weights"))

    for _, written in at_every_step(local, forward, train_and_prune):
        assert written[-1] == b"trained"


def test_a_version_pruned_under_its_reader_is_gone_not_damaged(store):
    version = put(store, "net")
    train_and_prune(store, "net")
    with pytest.raises(NotFoundError, match="was removed"):
        store.contents(version, "weights")


def test_a_commit_whose_answer_was_lost_counts_once(store, backend, monkeypatch):
    create = backend.create
    monkeypatch.setattr(backend, "create", lambda key, data: create(key, data) and create(key, data))
    put(store, "net")
    assert train(store, "net").number == 2
    assert whole_versions(store, "net") == [1, 2]


def test_an_upload_is_left_to_its_writer_until_it_loses_or_is_abandoned(store, backend, monkeypatch):
    put(store, "net")
    backend.put("networks/net/blobs/0000000002-aa", [b"upload"])
    prune(store, "net")
    assert backend.get("networks/net/blobs/0000000002-aa") == b"upload"
    train(store, "net")
    assert backend.get("networks/net/blobs/0000000002-aa") is None

    backend.put("networks/net/blobs/0000000003-bb", [b"upload"])
    later = time.time() + ABANDONED_AFTER + 60
    monkeypatch.setattr(time, "time", lambda: later)
    prune(store, "net")
    assert backend.get("networks/net/blobs/0000000003-bb") is None
    assert whole_versions(store, "net") == [2]


@pytest.mark.parametrize("operation", [put, delete])
def test_a_commit_refused_while_its_own_first_attempt_is_under_way_counts_once(local, monkeypatch, operation):
    """S3 answers the retry with 409, and the first attempt lands only after the read that follows."""
    put(local, "net")
    backend, under_way = local._backend, []
    create, get = backend.create, backend.get

    def refuse(key, data):
        monkeypatch.setattr(backend, "create", create)
        under_way.append((key, data))
        return False

    def get_then_land(key):
        found = get(key)
        while under_way:
            create(*under_way.pop())
        return found

    monkeypatch.setattr(backend, "create", refuse)
    monkeypatch.setattr(backend, "get", get_then_land)
    operation(local, "net")
    assert whole_versions(local, "net") == ([1, 2] if operation is put else [])
