"""When kernels are made, and how their code is kept."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from lossd.engine import catalogue, evaluation, plan
from lossd.engine.backends.compiled import disk_cache, library, machine, warming
from lossd.engine.compute import prepare
from lossd.limits import Limits
from lossd_client import Client
from lossd_client.errors import LimitError
from tests.engine.kernels import counting_blocks, in_blocks, on_autograd, on_kernels
from tests.losses.calls import assert_same_reply, compute
from tests.servers import serving

LARGE = {"input": np.full((512, 512), 3, np.float32), "target": np.zeros((512, 512), np.float32)}
SMALL = {name: each[:4, :5] for name, each in LARGE.items()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSD_KERNEL_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def kernels(monkeypatch):
    """As in a new process. Code that is loaded stays, under other names."""
    load, is_loaded, run = machine.load, machine.is_loaded, time.monotonic_ns()
    monkeypatch.setattr(machine, "load", lambda name, source: load(f"{name}{run}", source))
    monkeypatch.setattr(machine, "is_loaded", lambda name: is_loaded(f"{name}{run}"))
    monkeypatch.setattr(evaluation, "LIBRARY", library.Library())
    return evaluation.LIBRARY


def took_a_kernel(inputs, delta=1.0):
    with counting_blocks() as blocks:
        loss = compute("huber_loss", inputs, {"delta": delta})["outputs"]["loss"]
    assert loss == pytest.approx(delta * (3 - delta / 2))
    return blocks.computed > 0


def test_in_process_the_first_large_call_compiles(kernels, folder):
    assert took_a_kernel(LARGE)
    assert [each.stat().st_mode & 0o077 for each in (folder, *folder.iterdir())] == [0, 0]


def test_a_servers_call_takes_autograd_until_the_kernel_is_ready(kernels):
    kernels.waits, allowed, compile = False, threading.Event(), machine._compile
    with patch.object(machine, "_compile", lambda *given: allowed.wait() and compile(*given)):
        try:
            assert not any(took_a_kernel(LARGE, delta=1.25) for _ in range(2))
        finally:
            allowed.set()
        kernels.settle()
    assert took_a_kernel(LARGE, delta=1.25)
    assert took_a_kernel(LARGE, delta=1.75)  # its code is loaded already


def test_small_calls_get_a_kernel_once_they_repeat(kernels):
    assert not any(took_a_kernel(SMALL) for _ in range(64))
    kernels.settle()
    assert took_a_kernel(SMALL)


def test_new_options_and_shapes_compile_nothing(kernels, folder):
    for turn in range(5):
        assert took_a_kernel({name: np.tile(each, 2)[:, : 600 + turn] for name, each in LARGE.items()}, 1.1 + turn / 7)
    assert len(list(folder.iterdir())) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(kernels, folder):
    folder.touch()
    assert took_a_kernel(LARGE)


def test_past_the_most_kernels_calls_take_autograd(kernels, monkeypatch):
    monkeypatch.setattr(machine, "MOST_KERNELS", 0)
    assert not took_a_kernel(LARGE)


def test_after_warming_a_usual_call_compiles_nothing(kernels, monkeypatch):
    warming.warm(catalogue.find("cross_entropy"))
    monkeypatch.delattr(machine, "_compile")
    with counting_blocks() as blocks:
        compute("cross_entropy", {"input": LARGE["input"], "target": np.arange(512)}, grad=True)
    assert blocks.computed


def test_each_processor_has_its_own_code(folder):
    source = "define i32 @nothing() { ret i32 0 }"
    for lanes in (4, 8, 4):
        machine.machine_code(source, machine.host()._replace(lanes=lanes))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, other: path.write_bytes(path.read_bytes()[1:]),
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.chmod(0o666),
        lambda path, other: other.replace(path),
    ],
    ids=["damaged", "empty", "open to others", "another kernel's"],
)
def test_a_doubtful_file_is_not_run(spoil):
    disk_cache.write("one", b"code")
    disk_cache.write("other", b"other code")
    assert disk_cache.read("one") == b"code"
    spoil(disk_cache._path("one"), disk_cache._path("other"))
    assert disk_cache.read("one") is None


def test_the_cache_is_bounded_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_FILES", 8)
    folder.mkdir()
    (folder / "mine.o").touch()
    for key in range(30):
        disk_cache.write(str(key), b"code")
    assert len(list(folder.iterdir())) <= 9
    assert (folder / "mine.o").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_compilation_makes_its_own_kernels(kernels):
    begun, compile = threading.Event(), machine._compile
    with patch.object(machine, "_compile", lambda *given: begun.set() or time.sleep(0.1) or compile(*given)):
        for _ in range(64):
            took_a_kernel(SMALL)
        begun.wait()
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(120)
                with on_kernels(kernels) as blocks, in_blocks(10), patch("torch.get_num_threads", lambda: 2):
                    status = int(compute("l1_loss", SMALL)["outputs"]["loss"] != 3 or blocks.computed != 2)
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.extended
def test_a_server_loads_llvm_only_for_its_first_kernel(tmp_path, folder):
    with serving(tmp_path) as server, Client(server.url) as client:
        maps = Path(f"/proc/{server.process.pid}/maps")
        client.compute("huber_loss", SMALL)
        assert "llvmlite" not in maps.read_text()
        deadline = time.monotonic() + 120
        while not list(folder.glob("*")) and time.monotonic() < deadline:
            assert client.compute("huber_loss", LARGE).loss == 2.5
        assert "llvmlite" in maps.read_text()


@pytest.mark.parametrize(
    ("name", "keys"), [("causal_lm_loss", ["logits"]), ("generalized_jsd_loss", ["student_logits", "teacher_logits"])]
)
def test_one_long_sequence_is_priced_as_a_kernel_and_waits_for_it(kernels, monkeypatch, name, keys):
    monkeypatch.setattr(plan, "LONG_BLOCK", 50_000)
    kernels.waits, random = False, np.random.default_rng(0)
    inputs = {key: random.standard_normal((1, 50, 1000), np.float32) for key in keys}
    request = {"inputs": inputs | {"labels": np.arange(50)[None]}, "grad": keys[:1]}
    with on_autograd():
        want = compute(name, **request)
    assert_same_reply(prepare(name, request, Limits(max_memory="1MB")).run(), want, 2e-7)
    inputs[keys[0]][0, 7, 7] = np.nan
    with pytest.raises(LimitError, match="no compiled kernel takes it"):
        prepare(name, request, Limits(max_memory="1MB")).run()
