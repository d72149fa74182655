"""Training against torch.optim, and what a version remembers of it."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from lossd.networks.training import Training
from lossd_client.errors import ConflictError, LossdError

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(10, 4)).astype(np.float32), RANDOM.integers(3, size=10)
DATA = {"inputs": {"x": X}, "targets": {"target": Y}}
SGD = {"name": "sgd", "lr": 0.1}


def definition(dropout=0.0, **fields):
    layers = [
        {"name": "hidden", "type": "dense", "units": 5, "bias": False},
        {"name": "norm", "type": "batch_norm"},
        {"name": "tanh", "type": "activation", "function": "tanh"},
        {"name": "drop", "type": "dropout", "p": dropout},
        {"name": "out", "type": "dense", "units": 3},
    ]
    return {"inputs": {"x": {"shape": [4]}}, "layers": layers, "loss": {"name": "cross_entropy"}, **fields}


def torch_twin(networks):
    layers = OrderedDict(hidden=nn.Linear(4, 5, False), norm=nn.BatchNorm1d(5), tanh=nn.Tanh(), out=nn.Linear(5, 3))
    model = nn.Sequential(layers).double()
    model.load_state_dict({name: torch.tensor(array) for name, array in networks.weights("net")["weights"].items()})
    return model


def train_in_torch(model, optimizer, batches, loss=lambda logits, rows: nn.functional.cross_entropy(logits, _y(rows))):
    losses = []
    for rows in batches:
        optimizer.zero_grad()
        value = loss(model(torch.tensor(X[rows]).double()), rows)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def _y(rows):
    return torch.tensor(Y[rows])


def assert_same_weights(networks, model):
    for name, array in networks.weights("net")["weights"].items():
        np.testing.assert_allclose(array, model.state_dict()[name], rtol=1e-9, atol=1e-12, strict=True, err_msg=name)


THIRDS = [slice(0, 4), slice(4, 8), slice(8, 10)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "dampening": 0.2}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"lr": 0.05}),
        ("AdamW", {"lr": 0.05, "weight_decay": 0.3, "maximize": True}),
    ],
)
def test_steps_match_torch_across_calls(networks, name, options):
    networks.put("net", definition(dtype="float64")).run()
    model = torch_twin(networks)
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    for version in (2, 3):
        reply = networks.train(
            "net", DATA | {"optimizer": {"name": name, **options}, "epochs": 2, "batch_size": 4}
        ).run()
        assert reply["version"] == version
        np.testing.assert_allclose(reply["losses"], train_in_torch(model, optimizer, THIRDS * 2), rtol=1e-9)
        assert_same_weights(networks, model)


def test_targets_are_cut_by_their_role_and_not_by_their_length(networks):
    """With three rows and three classes, the class weights are as long as the labels."""
    networks.put("net", definition(dtype="float64")).run()
    model, weight = torch_twin(networks).eval(), torch.tensor([1.0, 2.0, 5.0]).double()
    request = {"inputs": {"x": X[:3]}, "targets": {"target": Y[:3], "weight": weight}, "training": False}
    losses = networks.train("net", request | {"optimizer": SGD, "batch_size": 2}).run()["losses"]
    expected = train_in_torch(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        [slice(0, 2), slice(2, 3)],
        lambda logits, rows: nn.functional.cross_entropy(logits, _y(rows), weight),
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-9)
    assert_same_weights(networks, model)


def test_grad_names_the_parameters_to_train(networks):
    networks.put("net", definition(dtype="float64")).run()
    model = torch_twin(networks)
    request = DATA | {"optimizer": {"name": "adamw"}, "grad": ["out.weight", "out.bias"], "epochs": 3}
    networks.train("net", request).run()
    train_in_torch(model, torch.optim.AdamW(model.out.parameters()), [slice(None)] * 3)
    assert_same_weights(networks, model)


@pytest.mark.parametrize("optimizer", [SGD | {"momentum": 0.9}, {"name": "adamw", "lr": 0.01}])
@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "shuffle": True}, {"batch_size": 5, "seed": 7}])
def test_two_calls_equal_one_long_one_across_a_restart(restart, optimizer, options):
    request = DATA | {"optimizer": optimizer, **options}
    for name in ("long", "short"):
        restart().put(name, definition(dropout=0.3)).run()
    whole = restart().train("long", request | {"epochs": 3}).run()["losses"]
    parts = [restart().train("short", request | {"epochs": epochs}).run()["losses"] for epochs in (1, 2)]
    assert whole == parts[0] + parts[1]
    np.testing.assert_equal(restart().weights("long")["weights"], restart().weights("short")["weights"])


def test_shuffling_takes_every_row_once_an_epoch_with_its_own_label(networks):
    networks.put("net", definition()).run()
    request = DATA | {"optimizer": {"name": "sgd", "lr": 0}, "training": False, "batch_size": 1}
    in_order = networks.train("net", request).run()["losses"]
    first, second = np.reshape(networks.train("net", request | {"shuffle": True, "epochs": 2}).run()["losses"], (2, 10))
    assert sorted(first) == sorted(second) == sorted(in_order)
    assert in_order != list(first) != list(second)


def test_each_step_drops_other_units(networks):
    networks.put("net", definition(dropout=0.5)).run()
    losses = networks.train("net", DATA | {"optimizer": {"name": "sgd", "lr": 0}, "epochs": 4}).run()["losses"]
    assert len(set(losses)) == 4


def test_new_weights_or_another_optimizer_start_afresh(networks):
    networks.put("net", definition(dropout=0.3)).run()
    request = DATA | {"optimizer": {"name": "adam"}, "epochs": 3}
    first = networks.train("net", request).run()
    networks.put_weights("net", {"weights": networks.weights("net", 1)["weights"]}).run()
    assert networks.train("net", request).run()["losses"] == first["losses"]
    [warning] = networks.train("net", request | {"optimizer": SGD}).run()["warnings"]
    assert warning["code"] == "optimizer_changed"


def test_of_two_calls_on_one_base_only_the_first_is_stored(networks):
    networks.put("net", definition()).run()
    first, second = (networks.train("net", DATA | {"optimizer": SGD, "base_version": 1}) for _ in range(2))
    assert first.run()["version"] == 2
    with pytest.raises(ConflictError):
        second.run()
    assert networks.history("net")["versions"] == [1, 2]


def test_without_a_base_no_update_is_lost(networks):
    for name in ("raced", "in-turn"):
        networks.put(name, definition()).run()
    for task in [networks.train("raced", DATA | {"optimizer": SGD}) for _ in range(3)]:
        task.run()
        networks.prune("raced", {"keep": 1})
    networks.train("in-turn", DATA | {"optimizer": SGD, "epochs": 3}).run()
    np.testing.assert_equal(networks.weights("raced")["weights"], networks.weights("in-turn")["weights"])


SQUARED = {"loss": {"name": "mse_loss"}, "targets": {"target": np.full((10, 3), 1e15)}}


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        (SQUARED | {"optimizer": SGD | {"lr": 1e3}, "epochs": 50}, "diverged", "loss of step . is (inf|nan); lower lr"),
        (SQUARED | {"optimizer": SGD | {"lr": 1e30}}, "diverged", "no longer finite"),
        ({"optimizer": {"name": "adam", "lr": 1e30, "betas": [1 - 1e-12, 0]}}, "diverged", "too large"),
        ({"inputs": {"x": X * np.nan}}, "diverged", "NaN or infinity in the inputs"),
        ({"targets": {"target": [-100] * 10}}, "diverged", "mean is over nothing"),
        ({"targets": {"target": [0] * 5 + [3] * 5}, "batch_size": 2}, "out_of_range", "batch that starts at row"),
        ({"targets": {"target": [0] * 11}, "batch_size": 2}, "shape", r"target has shape \[11\]"),
        ({"targets": {"target": [0] * 9}, "batch_size": 2}, "shape", r"target has shape \[9\]"),
        ({"targets": {}, "batch_size": 2}, "input", "targets.target is required"),
        ({"batch_size": 3}, "shape", "starts at row 9.*more than one value"),
        ({"inputs": {"x": X[:0]}, "targets": {"target": Y[:0]}}, "shape", "no rows"),
        ({"inputs": {}}, "input", "x is required"),
        ({"epochs": 10**9}, "limit", "LOSSD_MAX_WORK"),
        ({"epochs": 0}, "invalid", "epochs"),
        ({"base_version": 7}, "conflict", "newest version of net is 1"),
        ({"optimizer": None}, "param", "optimizer should be"),
        ({"optimizer": {"name": "adamm"}}, "param", "did you mean adam"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "param", "optimizer.momentum is unknown"),
        ({"optimizer": SGD | {"lr": -1}}, "param", "optimizer.lr"),
        ({"optimizer": SGD | {"lr": float("nan")}}, "param", "optimizer.lr"),
        ({"optimizer": SGD | {"nesterov": True}}, "param", "needs a momentum"),
        ({"optimizer": SGD | {"dampening": 0.5}}, "param", "dampening has no effect"),
        ({"shuffle": True}, "param", "shuffle has no effect"),
        ({"seed": 1, "training": False}, "param", "seed has no effect"),
        ({"loss": {"output": "x"}, "grad": ["out.bias"]}, "grad", "does not depend on out.bias"),
        ({"loss": {"params": {"reduction": "none"}}}, "param", "one loss a step"),
        ({"grad": ["x"]}, "grad", "only parameters"),
        ({"grad": False}, "grad", "nothing to train"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_call_stores_nothing(networks, change, code, cause):
    networks.put("net", definition()).run()
    before = {name: array.copy() for name, array in networks.weights("net")["weights"].items()}
    with pytest.raises(LossdError, match=cause) as refusal:
        networks.train("net", DATA | {"optimizer": SGD} | change).run()
    assert refusal.value.code == code
    np.testing.assert_equal(networks.weights("net"), {"weights": before, "version": 1})


def test_memory_is_priced_by_the_batch_and_work_by_all_steps(restart):
    networks = restart(max_memory=1 << 20)
    networks.put("net", definition()).run()
    many = {"inputs": {"x": np.tile(X, (1000, 1))}, "targets": {"target": np.tile(Y, 1000)}, "optimizer": SGD}
    with pytest.raises(LossdError, match="LOSSD_MAX_MEMORY"):
        networks.train("net", many)
    once, often = (networks.train("net", many | {"batch_size": 100, "epochs": epochs}).cost for epochs in (1, 100))
    assert often.memory == once.memory
    assert often.work > 80 * once.work


def test_a_long_call_runs_once_beside_a_stream_of_short_ones(restart, monkeypatch):
    restart().put("net", definition()).run()
    long_runs, run = [], Training.run
    monkeypatch.setattr(Training, "run", lambda self: long_runs.append(self._request.epochs > 1) or run(self))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(restart().train("net", DATA | {"optimizer": SGD, "epochs": 200}).run)
        networks, short = restart(), 0
        while not long.done() and short < 500:
            networks.train("net", DATA | {"optimizer": SGD}).run()
            short += 1
    assert len(long.result()["losses"]) == 200
    assert sum(long_runs) == 1
    assert networks.describe("net")["steps"] == 200 + short


def narrowed(networks, name, dtype, stored_as):
    """A network whose weights are numbers of `dtype`, held in the type `stored_as`."""
    networks.put(name, definition()).run()
    weights = networks.weights(name)["weights"]
    rounded = {key: each.astype(dtype).astype(stored_as) if each.ndim else each for key, each in weights.items()}
    networks.put_weights(name, {"weights": rounded}).run()


@pytest.mark.parametrize("optimizer", [{"name": "adam", "lr": 1e-4}, {"name": "sgd", "lr": 1e-4, "momentum": 0.9}])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_train_as_float32_ones_do_also_in_short_calls(restart, dtype, optimizer):
    """Each update is smaller than a step of most of these weights."""
    narrowed(restart(), "half", dtype, dtype)
    narrowed(restart(), "wide", dtype, np.float32)
    calls = [{"epochs": 10}] * 2 + [{"grad": ["out.bias"]}, {"optimizer": SGD | {"lr": 1e-4}}, {"epochs": 10}]
    for call in calls:
        half, wide = (restart().train(name, DATA | {"optimizer": optimizer} | call).run() for name in ("half", "wide"))
        assert half["losses"] == wide["losses"]
    half, wide = (restart().weights(name)["weights"] for name in ("half", "wide"))
    for key, weight in wide.items():
        np.testing.assert_array_equal(half[key], weight.astype(dtype) if weight.ndim else weight, strict=True)


@pytest.mark.parametrize(("own", "asked"), [(ml_dtypes.bfloat16, "bfloat16"), (np.float32, "float64")])
def test_updates_below_the_weights_precision_add_up_in_any_requested_type(networks, own, asked):
    layers = [{"name": "dense", "type": "dense", "units": 1, "bias": False}]
    networks.put("net", {"inputs": {"x": {"shape": [1]}}, "layers": layers, "loss": {"output": "dense"}}).run()
    networks.put_weights("net", {"weights": {"dense.weight": np.ones((1, 1), own)}}).run()
    eps = float(ml_dtypes.finfo(own).eps)
    for _ in range(8):
        networks.train("net", {"inputs": {"x": [[1]]}, "optimizer": SGD | {"lr": eps / 8}, "dtype": asked}).run()
    assert float(networks.weights("net")["weights"]["dense.weight"][0, 0]) == 1 - eps


def test_what_has_no_effect_on_this_network_is_pointed_out(networks):
    networks.put("net", definition()).run()
    request = DATA | {"optimizer": {"name": "adamw"}, "loss": {"output": "tanh"}, "seed": 1}
    seed, unused = (each["message"] for each in networks.train("net", request).run()["warnings"])
    assert "seed has no effect" in seed
    assert "does not depend on out.weight or 1 more" in unused
    before, after = (networks.weights("net", version)["weights"]["out.weight"] for version in (1, 2))
    np.testing.assert_array_equal(before, after)
