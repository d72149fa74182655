"""What the store promises one caller at a time, on every backend."""

import math
import threading
import time

import numpy as np
import pytest

from lossd.limits import Deadline, Limits, under
from lossd.store import lease, open_store
from lossd_client.errors import ConflictError, InvalidError, LimitError, NotFoundError, StorageError, UnavailableError

SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180-2, appendix B.1
FIRST_RECORD = "networks/net/versions/0000000001.json"


def write_versions(store, count):
    """Versions of `net` that share one graph of 7 bytes, and each have 1000 bytes of weights."""
    graph = [b"a graph"]
    for index in range(1, count + 1):
        graph = store.write("net", {}, {"graph": graph, "weights": [bytes([index]) * 1000]}).blobs["graph"]


def test_a_version_comes_back_as_it_was_written(store, other):
    manifest = {"text": 'é\n, "record": ', "margin": math.inf, "seed": 2**64 - 1, "list": [0.1, None]}
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    written = store.write("net", manifest, {"graph": [b"a", b"bc"], "weights": [array.data], "empty": []})
    version = other.read("net")
    assert version == written
    assert (version.number, version.manifest) == (1, manifest)
    assert (version.blobs["graph"].digest, version.blobs["weights"].size) == (SHA256_OF_ABC, 24)
    assert [other.contents(version, role) for role in version.blobs] == [b"abc", array.tobytes(), b""]


def test_a_blob_of_several_upload_parts_comes_back_whole(store):
    data = np.random.default_rng(0).bytes(12 << 20)
    assert store.contents(store.write("net", {}, {"weights": [data]}), "weights") == data


def test_every_change_is_seen_at_once_by_a_reader_that_has_looked_before(store, other):
    for number in range(1, 4):
        store.write("net", {"step": number}, {})
        assert other.read("net").manifest == {"step": number}
    assert other.read("net", 2).manifest == {"step": 2}
    assert other.versions("net") == [1, 2, 3]
    store.prune("net", 1)
    with pytest.raises(NotFoundError, match="version 2 of net was removed"):
        other.read("net", 2)
    store.delete("net")
    with pytest.raises(NotFoundError):
        other.read("net")


def test_the_newest_version_costs_three_small_reads(store, backend, monkeypatch):
    write_versions(store, 3)
    store.read("net")
    keys, get = [], backend.get
    monkeypatch.setattr(backend, "get", lambda key: keys.append(key) or get(key))
    monkeypatch.setattr(backend, "entries", None)
    assert store.read("net").number == 3
    assert len(keys) == 3


@pytest.mark.parametrize("number", [-1, 0, 2, 10**30])
def test_a_version_that_never_was(store, number):
    store.write("net", {}, {})
    with pytest.raises(NotFoundError, match="does not exist; the newest is 1"):
        store.read("net", number)


def test_an_unknown_name_gets_the_nearest_live_one(store):
    store.write("resnet", {}, {})
    store.write("resnet2", {}, {})
    store.delete("resnet2")
    for operation in (store.read, store.versions, store.delete, lambda name: store.prune(name, 1)):
        with pytest.raises(NotFoundError, match=r"did you mean resnet\?"):
            operation("resnt")


@pytest.mark.parametrize(
    "name", ["", "..", "../x", "a/b", "a\\b", ".hidden", "a b", "é", "a\n", "a\0", "!a", "x" * 101]
)
def test_a_name_that_could_misbehave_as_a_path_is_refused(store, name):
    with pytest.raises(InvalidError, match="cannot name a network"):
        store.write(name, {}, {})


def test_names_stay_apart_whatever_their_case_or_prefix(store, backend):
    names = ["N" * 100, "Net", "net", "net-2", "net.v1"]
    for name in names:
        store.write(name, {"name": name}, {"weights": [name.encode()]})
    assert store.names() == names
    assert len({folder.lower() for folder in backend.folders("networks")}) == len(names)
    store.delete("net")
    assert [store.contents(store.read(name), "weights").decode() for name in store.names()] == names[:2] + names[3:]


def test_only_the_newest_version_is_a_base(store, blob_bytes):
    store.write("net", {}, {}, base_version=0)
    store.write("net", {}, {}, base_version=1)
    for base in (0, 1, 3):
        with pytest.raises(ConflictError, match="newest version of net is 2"):
            store.write("net", {}, {"weights": [b"late"]}, base_version=base)
    store.delete("net")
    with pytest.raises(ConflictError, match="has no versions"):
        store.write("net", {}, {}, base_version=2)
    assert blob_bytes() == 0


def test_prune_frees_all_but_what_the_kept_versions_use(store, blob_bytes):
    write_versions(store, 5)
    assert blob_bytes() == 5007
    assert store.prune("net", 9) == []
    assert store.prune("net", 2) == [1, 2, 3]
    assert store.prune("net", 2) == []
    assert (store.versions("net"), blob_bytes()) == ([4, 5], 2007)
    assert store.contents(store.read("net", 4), "graph") == b"a graph"
    with pytest.raises(InvalidError, match="at least 1"):
        store.prune("net", 0)


def test_numbers_go_on_after_a_deletion(store, other, blob_bytes):
    for first in (1, 3, 5):
        write_versions(store, 2)
        assert other.versions("net") == [first, first + 1]
        assert other.prune("net", 1) == [first]
        other.delete("net")
        assert (store.names(), blob_bytes()) == ([], 0)


def test_a_full_store_refuses_until_it_is_pruned(location):
    store = open_store(location, Limits(max_stored=25_000))
    weights = {"weights": [bytes(10_000)]}
    store.write("net", {}, weights)
    store.write("net", {}, weights)
    with pytest.raises(LimitError, match=r"prune or delete.*LOSSD_MAX_STORED"):
        store.write("net", {}, weights)
    store.prune("net", 1)
    assert store.write("net", {}, weights).number == 3


@pytest.mark.parametrize("contents", [b"\1" * 999 + b"\0", b"\1" * 999, b"", None])
def test_a_damaged_blob_is_never_served(store, backend, location, contents):
    write_versions(store, 1)
    version = store.read("net")
    key = f"networks/net/blobs/{version.blobs['weights'].file}"
    backend.delete([key]) if contents is None else backend.replace(key, contents)
    with pytest.raises(StorageError, match=r"version 1 of net is damaged in the store \(its weights\)") as caught:
        store.contents(version, "weights")
    assert caught.value.code == "damaged"
    assert "/" not in str(caught.value)
    assert store.contents(store.write("net", {}, {"weights": [b"\1" * 1000]}), "weights") == b"\1" * 1000


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data.replace(b"0.25", b"0.35"), lambda data: data[:-1], lambda data: data[:9], lambda _: b""],
    ids=["one digit", "cut short", "as long as a tombstone", "emptied"],
)
def test_a_damaged_record_is_never_served_and_can_be_deleted(store, other, backend, spoil):
    store.write("net", {"margin": 0.25}, {})
    backend.replace(FIRST_RECORD, spoil(backend.get(FIRST_RECORD)))
    with pytest.raises(StorageError, match="damaged"):
        other.read("net")
    assert other.names() == ["net"]
    other.delete("net")
    assert other.write("net", {}, {}).number == 2


def test_a_newer_format_is_refused_and_left_alone(store, backend, blob_bytes):
    write_versions(store, 1)
    backend.replace(FIRST_RECORD, b'{"format": 2}')
    for operation in (
        store.read,
        store.delete,
        lambda name: store.prune(name, 1),
        lambda name: store.write(name, {}, {}),
    ):
        with pytest.raises(StorageError, match="stored by a newer lossd"):
            operation("net")
    assert blob_bytes() == 1007


@pytest.mark.parametrize("lost", [[3], [2, 3], [1, 2, 3]])
@pytest.mark.parametrize("seen", [0, 1, 2, 3])
def test_a_lost_newest_record_is_damage_and_its_number_stays_taken(store, other, backend, lost, seen):
    for number in (1, 2, 3):
        store.write("net", {}, {"weights": [b"weights"]})
        if number == seen:
            other.read("net")
    backend.delete([f"networks/net/versions/{number:010}.json" for number in lost])
    for operation in (other.read, lambda name: other.write(name, {}, {}), lambda name: other.prune(name, 1)):
        with pytest.raises(StorageError, match="version 3 of net is damaged"):
            operation("net")
    other.delete("net")
    assert other.write("net", {}, {}).number == 4


def test_a_lost_older_record_is_damage_until_it_is_pruned(store, backend, blob_bytes):
    write_versions(store, 3)
    backend.delete([FIRST_RECORD])
    with pytest.raises(StorageError, match="version 1 of net is damaged"):
        store.read("net", 1)
    assert (store.prune("net", 2), store.versions("net"), blob_bytes()) == ([1], [2, 3], 2007)


def test_a_call_abandoned_during_its_upload_stores_nothing(store, backend, blob_bytes, monkeypatch):
    deadline, put = Deadline(60, time.monotonic()), backend.put
    monkeypatch.setattr(backend, "put", lambda *args: (put(*args), setattr(deadline, "abandoned", True)))
    with under(deadline), pytest.raises(UnavailableError):
        store.write("net", {}, {"weights": [b"weights"]})
    assert (store.names(), blob_bytes()) == ([], 0)


def test_a_lease_keeps_other_writers_of_that_name_waiting(store, other, monkeypatch):
    order = []

    def write():
        with other.lease("net"):
            order.append("second")

    waiting = threading.Thread(target=write)
    with store.lease("net"):
        waiting.start()
        with other.lease("another"):
            time.sleep(0.1)
        order.append("first")
    waiting.join()
    assert order == ["first", "second"]
    monkeypatch.setattr(lease, "LONGEST_WAIT", 0)
    with store.lease("net"), pytest.raises(UnavailableError, match="another call has been writing net"):
        write()


def test_a_lease_is_renewed_by_its_holder_and_expires_without_one(store, backend, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY", 0.1)
    with store.lease("net"):
        first = backend.get("leases/net")
        while backend.get("leases/net") == first:
            time.sleep(0.01)
    backend.create("leases/net", b"%f" % time.time())  # what a killed writer leaves
    with store.lease("net"):
        pass
    assert backend.get("leases/net") is None
