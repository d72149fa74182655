"""What only a folder does."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from lossd_client.errors import InvalidError, NotFoundError, StorageError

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


def test_an_empty_location_is_not_the_working_folder():
    with pytest.raises(InvalidError, match="is empty"):
        open_store("", Limits())


@pytest.mark.parametrize(
    ("premade", "folders", "files"),
    [
        (None, 0o700, 0o600),
        (0o755, 0o700, 0o600),
        (0o1777, 0o700, 0o600),
        (0o2770, 0o2770, 0o660),
        (0o777, 0o777, 0o666),
    ],
    ids=["new", "made by mkdir", "like /tmp", "a group's volume", "an open volume"],
)
def test_a_store_is_private_unless_its_folder_is_a_shared_volume(store, location, premade, folders, files):
    root = Path(location)
    if premade:
        root.mkdir(parents=True)
        root.chmod(premade)
    for _ in range(2):
        with store.lease("net"):
            store.write("net", {}, WEIGHTS)
    store.prune("net", 1)
    assert root.stat().st_mode & 0o7777 == (premade or 0o700)
    assert {(path.is_dir(), path.stat().st_mode & 0o7777) for path in root.rglob("*")} == {
        (True, folders),
        (False, files),
    }


def test_a_store_that_was_opened_to_a_group_stays_so(store, location):
    store.write("net", {}, WEIGHTS)
    for path in Path(location).rglob("*"):
        path.chmod(0o750 if path.is_dir() else 0o640)
    for name in ("net", "new"):
        store.write(name, {}, WEIGHTS)
    assert {path.stat().st_mode & 0o777 for path in Path(location, "networks").rglob("*")} == {0o750, 0o640}


def test_a_store_is_usable_if_it_can_be_written_or_has_something_to_read(store, tmp_path, monkeypatch):
    store.check_usable()
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Not a directory"):
        open_store(str(tmp_path / "file" / "store"), Limits()).check_usable()
    store.write("net", {}, {})
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    store.check_usable()
    with pytest.raises(StorageError, match="not writable"):
        open_store(str(tmp_path / "empty"), Limits()).check_usable()
