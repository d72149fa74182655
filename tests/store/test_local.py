"""What only a folder does."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from lossd_client.errors import NotFoundError, StorageError

WEIGHTS = {"weights": [bytes(100_000)]}


@pytest.fixture
def location(tmp_path):
    return str(tmp_path / "my data" / "store")


def test_nothing_is_created_before_the_first_write(store, tmp_path):
    assert store.names() == []
    with pytest.raises(NotFoundError):
        store.delete("net")
    assert list(tmp_path.iterdir()) == []


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    open_store("~/nets", Limits()).write("net", {}, {})
    assert open_store(str(tmp_path / "nets"), Limits()).names() == ["net"]


def test_a_file_in_place_of_the_folder_is_explained_without_its_path(tmp_path):
    (tmp_path / "secret").touch()
    with pytest.raises(StorageError, match=r"^the store's folder cannot be used: Not a directory \(LOSSD_STORE\)$"):
        open_store(str(tmp_path / "secret"), Limits()).write("net", {}, {})


def test_files_of_other_programs_are_ignored_and_kept(store, location):
    store.write("net", {}, WEIGHTS)
    strays = [Path(location, "networks", each, ".DS_Store") for each in ("", ".git", "net/blobs", "net/versions")]
    for stray in strays:
        stray.parent.mkdir(exist_ok=True)
        stray.touch()
    assert (store.names(), store.versions("net")) == (["net"], [1])
    store.delete("net")
    assert all(stray.exists() for stray in strays)


def test_a_folder_emptied_under_a_running_store_starts_afresh(store, location):
    for _ in range(3):
        store.write("net", {}, WEIGHTS)
    shutil.rmtree(location)
    assert store.write("net", {}, WEIGHTS).number == 1


def test_old_scratch_files_are_reclaimed(store, location):
    store.write("net", {}, {})
    old, fresh = Path(location, "scratch", "old"), Path(location, "scratch", "fresh")
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    store.write("net", {}, {})
    assert list(old.parent.iterdir()) == [fresh]


def test_everything_is_synced_before_the_commit_and_the_commit_before_the_answer(store, location, monkeypatch):
    record, synced = Path(location, "networks/net/versions/0000000001.json"), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add((os.fstat(descriptor).st_ino, record.exists())))
    blob = Path(location, "networks/net/blobs", store.write("net", {}, WEIGHTS).blobs["weights"].file)
    assert {(path.stat().st_ino, False) for path in (blob, record, *blob.parents[:6])} <= synced
    assert (record.parent.stat().st_ino, True) in synced


def test_a_full_disk_is_explained_loses_nothing_and_can_be_pruned(store, location, monkeypatch):
    def stored():
        return sum(path.stat().st_size for path in Path(location).rglob("*") if path.is_file())

    def fsync_on_a_full_disk(_):
        if stored() > capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), location)

    store.write("net", {}, WEIGHTS)
    store.write("net", {}, WEIGHTS)
    capacity = stored()
    monkeypatch.setattr(os, "fsync", fsync_on_a_full_disk)
    with pytest.raises(StorageError, match="disk is full; prune or delete") as caught:
        store.write("net", {}, WEIGHTS)
    assert caught.value.code == "storage_full"
    assert "/" not in str(caught.value)
    assert (store.versions("net"), stored()) == ([1, 2], capacity)
    assert store.prune("net", 1) == [1]
    assert store.write("net", {}, {"weights": [bytes(90_000)]}).number == 3
