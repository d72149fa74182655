"""Four writing processes, killed with SIGKILL at random moments."""

import multiprocessing
import os
import random
import time
from contextlib import suppress

import pytest

from lossd.limits import Limits
from lossd.store import open_store
from lossd_client.errors import ConflictError

GRAPH = b"graph" * 100


def weights_of(seed):
    return random.Random(seed).randbytes(100_000)


def keep_writing(location, environment, writer, acknowledgements):
    """Even writers build on the newest version. All also write and prune a second name, so that kills hit prunes."""
    os.environ.clear()  # the fork server's is that of whichever test started it
    os.environ.update(environment)
    store = open_store(location, Limits())
    while True:
        seed = random.SystemRandom().getrandbits(60)
        for name in ("kept", "pruned"):
            base = store.read(name)
            blobs = {"graph": base.blobs["graph"], "weights": [weights_of(seed)]}
            with suppress(ConflictError):
                version = store.write(name, {"seed": seed}, blobs, None if writer % 2 else base.number)
                acknowledgements.send((name, version.number, seed))
        store.prune("pruned", 2)


def kill_round(location, chance):
    """What four writers acknowledged before they died."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)  # each short message is one atomic write
    writers = [
        context.Process(target=keep_writing, args=(location, dict(os.environ), index, sender)) for index in range(4)
    ]
    try:
        for writer in writers:
            writer.start()
        sender.close()
        name = None
        while name != "kept":  # so that every round adds a version, however slow the machine
            assert receiver.poll(120)
            name, *_ = acknowledged = receiver.recv()
            yield acknowledged
        for writer in writers:
            time.sleep(chance.uniform(0, 0.05))
            assert writer.is_alive()
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    with suppress(EOFError):
        while True:
            yield receiver.recv()


@pytest.mark.parametrize("rounds", [3, pytest.param(20, marks=pytest.mark.extended)])
def test_no_acknowledged_version_is_lost_and_none_is_torn(location, store, blob_bytes, rounds):
    for name in ("kept", "pruned"):
        store.write(name, {"seed": 0}, {"graph": [GRAPH], "weights": [weights_of(0)]})
    chance, acknowledged = random.Random(0), {"kept": {1: 0}, "pruned": {1: 0}}
    for _ in range(rounds):
        for name, number, seed in kill_round(location, chance):
            assert number not in acknowledged[name]
            acknowledged[name][number] = seed
        assert store.read("pruned").number >= max(acknowledged["pruned"])
        assert_whole(store, "pruned", acknowledged["pruned"])

    kept = store.versions("kept")
    assert kept == list(range(1, len(kept) + 1))
    assert len(kept) >= max(acknowledged["kept"]) > rounds
    assert_whole(store, "kept", acknowledged["kept"])

    for name in ("kept", "pruned"):
        store.write(name, {}, {})
        store.prune(name, 1)
    assert blob_bytes() == 0


def assert_whole(store, name, acknowledged):
    for number in store.versions(name):
        version = store.read(name, number)
        assert store.contents(version, "graph") == GRAPH
        assert store.contents(version, "weights") == weights_of(acknowledged.get(number, version.manifest["seed"]))
