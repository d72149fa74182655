"""A plug-in gets a kernel where its formula allows, and the right answer either way."""

import os
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.spec import ClassIds, Prediction, Target, Terms
from lossd_client.errors import InvalidError
from tests.engine import random_formulas
from tests.engine.kernels import assert_both_agree, in_blocks, on_autograd, on_kernels, plugged_in
from tests.losses.calls import assert_close, tensors

SHAPES = "x: N C, y: N C, ids: N"
X, Y = np.random.default_rng(0).standard_normal((2, 70, 30))
INPUTS = {"x": X, "y": Y, "ids": np.arange(70) % 30}
TABLE = torch.arange(30, dtype=torch.int32) * 3

COMPILED = {
    "torch's cross-entropy": lambda x, y, ids: functional.cross_entropy(x, ids, reduction="none", label_smoothing=0.1),
    "torch's Huber loss": lambda x, y, ids: functional.huber_loss(x, y, reduction="none"),
    "torch's logistic loss": lambda x, y, ids: functional.binary_cross_entropy_with_logits(x, y, reduction="none"),
    "torch's cosine": lambda x, y, ids: 1 - functional.cosine_similarity(x, y),
    "a norm": lambda x, y, ids: (x - y).norm(dim=1) + functional.logsigmoid(x).mean(1),
    "a variance": lambda x, y, ids: (x - y).var(1),
    "a table of its own": lambda x, y, ids: x * TABLE + TABLE[ids][:, None],
    "indexing by label": lambda x, y, ids: x[torch.arange(len(x)), ids] ** 2,
    "a comparison in float32": lambda x, y, ids: x * (torch.full_like(y, 0.1).float() > 0.1) + y,
    "the least of truth values": lambda x, y, ids: x * (y[:, :3] > -1).amin(1, keepdim=True) + y,
    "an assertion": lambda x, y, ids: x * y if (ids >= 0).all() else None,
}
ON_AUTOGRAD = {
    "a branch on a value": lambda x, y, ids: x * y if x[0, 0].item() > -9 else x,
    "a caught refusal": lambda x, y, ids: x * _first_or_zero(y),
    "a mask as an index": lambda x, y, ids: x.index_put((y > 0,), x.new_zeros(())),
    "a write through a view": lambda x, y, ids: ((z := x * y)[:, :3].zero_(), z)[1],
    "the number of rows": lambda x, y, ids: x * (len(x) > 5000) + y,
    "a sort": lambda x, y, ids: x.sort(1).values * y,
    "a pointer": lambda x, y, ids: x * bool(y.data_ptr()),
    "numpy": lambda x, y, ids: x * torch.from_numpy(np.sin(y.detach().numpy())),
}


def _first_or_zero(y):
    try:
        return float(y.detach()[0, 0]) * 0 + 1
    except Exception:
        return 0


def declared(formula):
    def function(x: Prediction, y: Target, ids: ClassIds) -> Terms:
        found = formula(x, y, ids)
        return found if isinstance(found, Terms) else Terms(found, "mean")

    return plugged_in(function, SHAPES, classes="C")


@pytest.fixture(autouse=True)
def small_blocks():
    with in_blocks(1000):
        yield


@pytest.mark.parametrize("name", COMPILED | ON_AUTOGRAD)
def test_a_formula_gives_autograds_answer(name):
    with declared((COMPILED | ON_AUTOGRAD)[name]) as compute:
        assert_both_agree(lambda: compute(INPUTS, grad=True), compiled=name in COMPILED)


def test_random_numbers_are_drawn_anew():
    with declared(lambda x, y, ids: x * torch.rand_like(x) + np.random.random()) as compute, on_kernels() as blocks:
        assert compute(INPUTS)["totals"] != compute(INPUTS)["totals"]
    assert not blocks.computed


def test_a_branch_that_some_blocks_take_may_change_the_weights():
    def formula(x, y, ids):
        kept = y < 50
        return Terms(x * x, "mean") if kept.all() else Terms(x * x * kept, "mean", kept)

    y = Y.copy()
    y[40:50] = 99
    with declared(formula) as compute:
        got = assert_both_agree(lambda: compute(INPUTS | {"y": y}, grad=["x"]), declined=1)
    assert_close(got["grads"]["x"], 2 * X * (y < 50) / (60 * 30))


def test_a_means_weights_may_be_differentiated_across_blocks():
    x, y = (torch.tensor(each, requires_grad=True) for each in (X, Y))
    want = torch.autograd.grad((x * x * y.exp()).sum() / y.exp().sum(), (x, y))
    with declared(lambda x, y, ids: Terms(x * x * y.exp(), "mean", y.exp())) as compute, on_kernels():
        got = compute(INPUTS, grad=True)["grads"]
    assert_close(got["x"], want[0])
    assert_close(got["y"], want[1], 1e-10)


def test_an_index_out_of_range_raises_torchs_error():
    loss = declared(lambda x, y, ids: x.gather(1, ids[:, None] + 1))
    with loss as compute, on_kernels(), pytest.raises(RuntimeError, match="out of bounds"):
        compute(INPUTS)


@pytest.mark.parametrize("formula", [lambda x, y: (x * y).T.flatten(), lambda x, y: x[:, :2][y[:, :2] < 9]])
@pytest.mark.parametrize(("reduction", "row_totals"), [("mean", True), ("none", False)])
def test_terms_that_are_not_by_rows_are_never_reshaped_into_rows(formula, reduction, row_totals):
    loss = declared(lambda x, y, ids: Terms(formula(x, y), reduction))
    with loss as compute, on_kernels(), pytest.raises(InvalidError, match="lack the rows as their first axis"):
        compute(INPUTS, row_totals=row_totals)


def test_a_changed_plug_in_gets_new_code():
    for power in (2, 3):
        with declared(lambda x, y, ids, power=power: x**power) as compute, on_kernels():
            assert_close(compute(INPUTS)["outputs"]["loss"], (X**power).mean())


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 68), marks=pytest.mark.extended)], ids=str)
def test_formulas_drawn_at_random_give_autograds_answers(seeds):
    compiled = 0
    for seed in seeds:
        function, inputs, options = random_formulas.draw(seed)
        with plugged_in(function, random_formulas.SHAPES, classes="C") as compute:
            with on_kernels() as blocks:
                got = tensors(compute(inputs, **options))
            with on_autograd():
                for name, want in tensors(compute(inputs, **options)).items():
                    assert_close(got[name], want, 1e-9, 1e-11 * abs(want).max() + 1e-14, f"{name}, seed {seed}")
        compiled += bool(blocks.computed)
    assert compiled >= 0.7 * len(seeds)


class _Schedule:
    scale = 3.0

    def scaled(self, x):
        return x * self.scale


_SETTINGS, _SCHEDULE, _CONFIG = {"scale": 3.0}, _Schedule(), ModuleType("config")
_CONFIG.scale = 3.0
_SCALES = torch.full((30,), 3.0)


def _with_settings(x):
    return x * _SETTINGS["scale"]


@pytest.mark.parametrize(
    ("formula", "change"),
    [
        (_with_settings, lambda patch: patch.setitem(_SETTINGS, "scale", 5.0)),
        (_SCHEDULE.scaled, lambda patch: patch.setattr(_Schedule, "scale", 5.0)),
        (lambda x: x * _CONFIG.scale, lambda patch: patch.setattr(_CONFIG, "scale", 5.0)),
        (lambda x: x * _SCALES, lambda patch: _SCALES.numpy().fill(5)),
        (lambda x: x * float(os.environ.get("SCALE", "3")), lambda patch: patch.setenv("SCALE", "5")),
    ],
    ids=["a dict", "a class", "a module", "a tensor", "the environment"],
)
def test_a_kernel_follows_a_change_in_what_its_formula_reads(formula, change, monkeypatch):
    with declared(lambda x, y, ids: formula(x)) as compute, on_kernels() as blocks:
        assert_close(compute(INPUTS)["outputs"]["loss"], 3 * X.mean())
        before = blocks.computed
        change(monkeypatch)
        assert_close(compute(INPUTS)["outputs"]["loss"], 5 * X.mean())
    assert blocks.computed == 2 * before > 0


def test_a_formula_that_counts_its_calls_has_no_kernel():
    calls = []
    with declared(lambda x, y, ids: calls.append(0) or x * (len(calls) > 9)) as compute, on_kernels() as blocks:
        compute(INPUTS)
    assert not blocks.computed
