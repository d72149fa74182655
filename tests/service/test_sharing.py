"""What calls share or leave behind: buffers, plans and cores."""

import asyncio
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lossd
from lossd.server.admission import scheduler
from lossd.server.scoreboard import Scoreboard, Slot
from lossd.settings import Settings
from lossd_client import Client, LossdError
from lossd_client.wire.buffers import allocate

LARGE = (3 << 22,)


def test_a_buffer_is_reused_only_once_every_view_of_it_is_gone():
    first = allocate(LARGE, np.dtype(np.float32))
    address, view = first.ctypes.data, np.frombuffer(first[5:][::1].data, np.uint8)[3:]
    del first
    second = allocate(LARGE, np.dtype(np.float32))
    assert second.ctypes.data != address
    del view
    assert allocate(LARGE, np.dtype(np.int32)).ctypes.data == address


def test_options_that_look_alike_get_plans_of_their_own():
    inputs = {"anchor": [[0.0, 0.0]], "positive": [[3.0, 4.0]], "negative": [[0.0, 0.0]]}
    for p, distance in [(1, 7), (math.inf, 4), (None, 5), (-math.inf, 3), (np.float32(1), 7), (2.0, 5)] * 2:
        params = {"p": p, "eps": 0, "margin": 1}
        assert lossd.compute("torch.triplet_margin_loss", inputs, params).loss == distance + 1
    with pytest.raises(ValueError, match=r"params\.p"):
        lossd.compute("torch.triplet_margin_loss", inputs, params | {"p": True})


def test_values_are_checked_again_under_a_remembered_plan():
    assert lossd.compute("nll_loss", {"input": [[-1.0, -2.0]], "target": [1]}).loss == 2
    with pytest.raises(ValueError, match="has 2 classes"):
        lossd.compute("nll_loss", {"input": [[-1.0, -2.0]], "target": [2]})


def test_a_large_reply_that_is_cut_short_is_an_error():
    def answer(listener):
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 40000000\r\n\r\n" + bytes(30_000_000))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(answer, listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with Client(url, retries=0) as client, pytest.raises(LossdError, match="cut short"):
            client.losses()


def test_only_a_call_that_runs_alone_gets_every_core(monkeypatch):
    monkeypatch.setattr(scheduler, "cpu_quota", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 0)
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    slots = [Slot() for _ in range(4)]
    first, second = (scheduler.Scheduler(Settings(), Scoreboard(slots, index)) for index in range(2))

    def on(worker, work):
        return asyncio.run(worker.run(work, asyncio.Event().wait))

    on(first, lambda: on(second, int))
    on(second, int)
    assert counts == [8, 2, 8]
