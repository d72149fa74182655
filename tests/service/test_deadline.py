"""A loss that cannot be split into blocks of rows still stops at its deadline, in either pass."""

import math
import time
from functools import wraps

import numpy as np
import pytest

from lossd.engine import catalogue, compute
from lossd.engine.backends import autograd
from lossd.engine.backends.compiled.library import LIBRARY
from lossd.limits import Deadline, Limits, under
from lossd_client.errors import LimitError, LossdError


@pytest.fixture(autouse=True)
def every_call_is_long(monkeypatch):
    monkeypatch.setattr(autograd, "_LONG_BLOCK_WORK", 0)
    monkeypatch.setattr(LIBRARY, "kernel_for", lambda _: None)


def run(loss, **fields):
    return compute.prepare(loss.name, catalogue.example(loss) | fields, Limits()).run()


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("name", ["npair_loss", "supervised_contrastive_loss", "keras.CategoricalCrossentropy"])
def test_a_call_stops_in_the_pass_in_which_its_time_runs_out(monkeypatch, name, stage):
    loss, deadline = catalogue.find(name), Deadline(math.inf, time.monotonic())
    function = loss.function

    @wraps(function)
    def out_of_time(*inputs, **arguments):
        deadline.seconds = -1 if stage == "forward" else math.inf
        terms = function(*inputs, **arguments)
        deadline.seconds = -1
        return terms

    monkeypatch.setattr(loss, "function", out_of_time)
    with under(deadline), pytest.raises(LimitError, match="LOSSD_COMPUTE_TIMEOUT") as raised:
        run(loss)
    assert (function.__name__ if stage == "forward" else "gradients") in [entry.name for entry in raised.traceback]


def test_checking_the_deadline_changes_no_answer():
    def outcome(loss, fields):
        try:
            return run(loss, **fields)
        except LossdError as refusal:
            assert refusal.field == "hessian"
            return str(refusal)

    for loss in catalogue.losses().values():
        for fields in ({"grad": True}, {"hessian": [loss.prediction]}):
            want = outcome(loss, fields)
            with under(Deadline(math.inf, time.monotonic())):
                np.testing.assert_equal(outcome(loss, fields), want, loss.name)
