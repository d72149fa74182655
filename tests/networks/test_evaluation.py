"""Forward passes, losses on a network's outputs, and new weights."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lossd import spec
from lossd.engine import catalogue, compute
from lossd.limits import Limits
from lossd.networks.stored import BlobCache
from lossd.spec.declaration import LOSSES
from lossd_client.errors import LossdError

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(6, 4)), np.array([0, 1, 2, 2, 1, 0])
ONE_HOT = np.eye(3, dtype=np.int32)[Y]
LINEAR = {
    "inputs": {"x": {"shape": [4]}},
    "layers": [{"name": "dense", "type": "dense", "units": 3}],
    "loss": {"name": "cross_entropy"},
    "dtype": "float64",
}
TWO_HEADS = LINEAR | {"layers": [*LINEAR["layers"], {"name": "other", "type": "dense", "units": 3, "from": ["x"]}]}
ECHO = {"inputs": {"x": {"shape": [3]}}, "layers": [{"name": "y", "type": "identity"}]}


def in_torch(networks, formula):
    """The value of `formula(head)` and its gradients, where `head(name)` is that dense layer on X."""
    weights = {
        name: torch.tensor(each, requires_grad=True) for name, each in networks.weights("net")["weights"].items()
    }
    value = formula(lambda name: F.linear(torch.tensor(X), weights[f"{name}.weight"], weights[f"{name}.bias"]))
    grads = torch.autograd.grad(value.sum(), list(weights.values()), materialize_grads=True)
    return value.detach(), dict(zip(weights, grads, strict=True))


def assert_close(reply, value, grads):
    np.testing.assert_allclose(reply["outputs"]["loss"], value, rtol=1e-9, strict=True)
    assert list(reply["grads"]) == list(grads)
    for name, expected in grads.items():
        np.testing.assert_allclose(reply["grads"][name], expected, atol=1e-9, strict=True)


def entropy(logits, **options):
    return F.cross_entropy(logits, torch.tensor(Y), **options)


@pytest.mark.parametrize(
    ("request_fields", "formula"),
    [
        ({"targets": {"target": Y}}, entropy),
        ({"targets": {"target": ONE_HOT}}, entropy),
        ({"targets": {"target": Y}, "grad_outputs": {"loss": 3}}, None),
        ({"targets": {"target": Y}, "loss": {"params": {"reduction": "none"}}}, lambda z: entropy(z, reduction="none")),
        (
            {"targets": {"target": Y, "weight": [1, 2, 3]}, "loss": {"params": {"label_smoothing": 0.1}}},
            lambda z: entropy(z, weight=torch.tensor([1.0, 2, 3]).double(), label_smoothing=0.1),
        ),
        ({"targets": {"y": Y}, "loss": {"name": "singa.SoftmaxCrossEntropy"}}, entropy),
        ({"targets": {"y": ONE_HOT}, "loss": "singa.SoftmaxCrossEntropy", "grad_outputs": {"loss": 3}}, None),
        ({"targets": {"labels": Y}, "loss": "optax.softmax_cross_entropy_with_integer_labels"}, entropy),
    ],
)
def test_losses_and_gradients_match_torch(networks, request_fields, formula):
    networks.put("net", LINEAR).run()
    reply = networks.evaluate("net", {"inputs": {"x": X}, "grad": True, **request_fields}).run()
    value, grads = in_torch(networks, lambda head: (formula or entropy)(head("dense")))
    assert_close(reply, value, grads if formula else {name: 3 * grad for name, grad in grads.items()})
    logits = networks.forward("net", {"inputs": {"x": X}}).run()["outputs"]["dense"]
    assert reply["metrics"] == {"accuracy": (logits.argmax(1) == Y).mean()}


@pytest.mark.parametrize(
    "loss", [each for each in catalogue.losses().values() if "loss" in each.outputs[:1]], ids=lambda loss: loss.name
)
def test_any_loss_answers_for_a_network_as_it_does_alone(networks, loss):
    example = catalogue.example(loss)
    targets = dict(example["inputs"])
    x = np.array(targets.pop(loss.prediction), np.float32)
    call = example | {"inputs": targets | {loss.prediction: x}, "grad": [loss.prediction]}
    alone = compute.prepare(loss.name, call, Limits()).run()
    networks.put("net", ECHO | {"inputs": {"x": {"shape": list(np.shape(x)[1:])}}}).run()
    chosen = {"name": loss.name, "params": example["params"]}
    reply = networks.evaluate("net", {"inputs": {"x": x}, "targets": targets, "loss": chosen, "grad": ["x"]}).run()
    losses = alone["outputs"]["loss"]
    averaged = "reduction" not in loss.params
    np.testing.assert_allclose(reply["outputs"]["loss"], losses.mean() if averaged else losses, rtol=1e-6)
    expected_grad = alone["grads"][loss.prediction] / (losses.size if averaged else 1)
    np.testing.assert_allclose(reply["grads"]["x"], expected_grad, rtol=1e-6)


def test_the_prediction_need_not_be_the_first_argument(networks):
    networks.put("net", ECHO | {"loss": {"name": "keras.SparseCategoricalCrossentropy"}}).run()
    request = {"inputs": {"x": [[0.5, 0.25, 0.25], [0.5, 0.25, 0.25]]}, "targets": {"y_true": [0, 1]}}
    reply = networks.evaluate("net", request).run()
    assert reply["outputs"]["loss"] == pytest.approx(1.5 * np.log(2))
    assert reply["metrics"] == {"accuracy": 0.5}


def test_a_loss_takes_one_output_of_several_or_all_of_them(networks):
    networks.put("net", TWO_HEADS | {"loss": {"name": "cross_entropy", "output": "other"}}).run()
    request = {"inputs": {"x": X}, "grad": True}
    reply = networks.evaluate("net", request | {"targets": {"target": Y}}).run()
    assert_close(reply, *in_torch(networks, lambda head: entropy(head("other"))))
    both = {"name": "huber_loss", "output": {"input": "dense", "target": "other"}}
    reply = networks.evaluate("net", request | {"loss": both}).run()
    assert_close(reply, *in_torch(networks, lambda head: F.huber_loss(head("dense"), head("other"))))
    assert reply["metrics"] == {}


def test_an_output_may_be_the_loss_itself(networks):
    networks.put("net", LINEAR | {"loss": {"output": "dense"}}).run()
    reply = networks.evaluate("net", {"inputs": {"x": X}, "grad": True}).run()
    assert_close(reply, *in_torch(networks, lambda head: head("dense").mean()))


def test_accuracy_leaves_out_ignored_labels_and_counts_nan_as_wrong(networks):
    networks.put("net", ECHO | {"loss": "cross_entropy"}).run()
    scores = [[3, 0, 0], [0, 3, 0], [0, 0, 3], ["NaN", 0, 0], [3, 0, 0]]

    def metrics(labels, **params):
        request = {"inputs": {"x": scores}, "targets": {"target": labels}, "loss": {"params": params}}
        return networks.evaluate("net", request).run()["metrics"]

    assert metrics([0, 1, 0, 0, -100]) == {"accuracy": 2 / 4}
    assert metrics([0, 1, 1, 0, 2], ignore_index=0) == {"accuracy": 1 / 3}
    assert metrics([-100] * 5) == {}


@pytest.mark.parametrize(
    ("loss", "x", "targets", "correct", "counted"),
    [
        ("binary_cross_entropy_with_logits", [[0.2, -1, 0], [3, "NaN", -2]], {"target": [[1, 0, 0], [0, 0, 1]]}, 3, 6),
        ("binary_cross_entropy", [[0.2, 0.6, 0.9]], {"target": [[0, 1, 0]]}, 2, 3),
        ("keras.BinaryCrossentropy", [[0.2, 0.4, 0.9]], {"y_true": [[1, 1, 1]]}, 1, 3),
        (
            {"name": "keras.BinaryCrossentropy", "params": {"from_logits": True}},
            [[0.2, 0.4, -1]],
            {"y_true": [[1] * 3]},
            2,
            3,
        ),
        ("soft_margin_loss", [[0.2, -1, 2]], {"target": [[1, -1, -1]]}, 2, 3),
        ("optax.softmax_cross_entropy_with_integer_labels", [[9, 2, 1]], {"labels": [1], "where": [[0, 1, 1]]}, 1, 1),
        ("cross_entropy", [[1, 2, 3]], {"target": [-100]}, 0, 0),
        ("log_loss", [[0.2, 0.5, 0.3]], {"y_true": [1]}, 1, 1),
        ("mse_loss", [[1, 0, 0]], {"target": [[1, 0, 0]]}, None, None),
    ],
)
def test_accuracy_comes_with_counts_wherever_the_roles_show_labels(networks, loss, x, targets, correct, counted):
    networks.put("net", ECHO).run()
    reply = networks.evaluate("net", {"inputs": {"x": x}, "targets": targets, "loss": loss}).run()
    assert (reply["totals"].get("correct"), reply["totals"].get("counted")) == (correct, counted)
    assert reply["metrics"] == ({"accuracy": correct / counted} if counted else {})


@pytest.mark.parametrize(
    ("loss", "x", "targets"),
    [
        ("causal_lm_loss", np.eye(4)[None], {"labels": [[3, 0, 1, 0]]}),
        ("causal_lm_loss", np.eye(4)[None], {"labels": [[3, 3, 3, 3]], "shift_labels": [[0, 1, 0, -100]]}),
        ("log_loss", np.array([0.2, 0.6, 0.7]), {"y_true": [0, 1, 0]}),
    ],
)
def test_accuracy_of_next_tokens_and_of_one_column_of_probabilities(networks, loss, x, targets):
    networks.put("net", ECHO | {"inputs": {"x": {"shape": list(x.shape[1:])}}}).run()
    totals = networks.evaluate("net", {"inputs": {"x": x}, "targets": targets, "loss": loss}).run()["totals"]
    assert (totals["correct"], totals["counted"]) == (2, 3)


def test_a_loss_of_the_users_own_evaluates_and_trains_by_its_roles(networks, request):
    @spec.loss("acme.surprise", formula="", shapes="z: B K, y: B", example={"z": [[0, 1]], "y": [0]})
    def surprise(
        z: spec.Logits, y: spec.ClassIds, *, skip: spec.IgnoreIndex = 2, how: spec.Reduction = "mean"
    ) -> spec.Terms:
        return spec.Terms(F.cross_entropy(z, y, ignore_index=skip, reduction="none"), how, (y != skip).double())

    request.addfinalizer(lambda: LOSSES.pop("acme.surprise"))
    networks.put("net", LINEAR | {"loss": "acme.surprise"}).run()
    ours = {"inputs": {"x": X}, "targets": {"y": Y}}
    built_in = ours | {"targets": {"target": Y}, "loss": {"name": "cross_entropy", "params": {"ignore_index": 2}}}
    reply = networks.evaluate("net", ours | {"grad": True}).run()
    assert_close(reply, *in_torch(networks, lambda head: entropy(head("dense"), ignore_index=2)))
    assert reply["totals"] == pytest.approx(networks.evaluate("net", built_in).run()["totals"])
    assert networks.evaluate("net", ours | {"loss": {"params": {"how": "none"}}}).run()["outputs"]["loss"].shape == (6,)
    networks.train("net", ours | {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 3}).run()
    assert networks.evaluate("net", ours).run()["outputs"]["loss"] < reply["outputs"]["loss"]


@pytest.mark.parametrize("target", [[[257, 0, 0]], np.array([[257, 0, 0]]), np.array([[257.0, 0, 0]], np.float32)])
def test_targets_are_not_rounded_to_the_networks_type(networks, target):
    networks.put(
        "net", ECHO | {"dtype": "bfloat16", "loss": {"name": "mse_loss", "params": {"reduction": "sum"}}}
    ).run()
    reply = networks.evaluate(
        "net", {"inputs": {"x": [[256, 0, 0]]}, "targets": {"target": target}, "grad": ["x"]}
    ).run()
    assert reply["outputs"]["loss"].dtype == ml_dtypes.bfloat16
    assert (reply["outputs"]["loss"], reply["grads"]["x"].tolist(), reply["warnings"]) == (1, [[-2, 0, 0]], [])


@pytest.mark.parametrize(
    ("dtype", "fields", "codes"),
    [
        ("bfloat16", {"inputs": {"x": [[257, 0, 0]]}}, ["rounded"]),
        ("float32", {"inputs": {"x": [[1700000001, 0, 0]]}}, ["rounded"]),
        ("float32", {"inputs": {"x": [[257, 0, 0]]}, "dtype": "bfloat16"}, []),
        ("float32", {"inputs": {"x": [[0.1, 0, 0]]}}, []),
        ("float32", {"inputs": {"x": [[0, 0, 0]]}, "training": True}, ["no_effect"]),
    ],
)
def test_an_input_that_is_rounded_or_an_option_that_is_idle_gets_a_warning(networks, dtype, fields, codes):
    networks.put("net", ECHO | {"dtype": dtype}).run()
    assert [each["code"] for each in networks.forward("net", fields).run()["warnings"]] == codes


def test_an_input_declared_wider_than_the_network_is_refused(networks):
    with pytest.raises(LossdError, match="would be rounded"):
        networks.put("net", ECHO | {"inputs": {"x": {"shape": [3], "dtype": "float64"}}, "dtype": "float32"})


def test_totals_add_up_over_batches(networks):
    networks.put("net", LINEAR).run()
    whole, *parts = (
        networks.evaluate("net", {"inputs": {"x": X[rows]}, "targets": {"target": Y[rows]}}).run()
        for rows in (slice(None), slice(1), slice(1, None))
    )
    total, weight = (sum(part["totals"][key] for part in parts) for key in ("sum", "weight"))
    assert total / weight == pytest.approx(whole["outputs"]["loss"], rel=1e-12)


def test_suspicious_and_non_finite_results_come_with_a_warning(networks):
    networks.put("net", ECHO | {"layers": [{"name": "y", "type": "softmax"}], "loss": "cross_entropy"}).run()
    twice_softmax = networks.evaluate("net", {"inputs": {"x": X[:, :3]}, "targets": {"target": Y}}).run()
    assert len(twice_softmax["warnings"]) == 1
    [warning] = networks.forward("net", {"inputs": {"x": [["NaN", 0, 0]]}}).run()["warnings"]
    assert warning["code"] == "not_finite"


def test_threads_share_weights_but_never_gradients(restart):
    networks = restart()  # the stand-in for a GPU holds in one thread only
    networks.put("net", LINEAR).run()

    def gradient(row):
        request = {"inputs": {"x": X[row % 6, None]}, "grad": ["dense.weight"]}
        return networks.forward("net", request).run()["grads"]["dense.weight"]

    with ThreadPoolExecutor(8) as pool:
        for row, grad in enumerate(pool.map(gradient, range(200))):
            np.testing.assert_array_equal(grad, [X[row % 6]] * 3)


@pytest.mark.parametrize(
    ("change", "code", "field"),
    [
        ({"inputs": {"x": X[:, :3]}}, "shape", "inputs.x"),
        ({"inputs": {"x": X[0]}}, "shape", "inputs.x"),
        ({"inputs": {"x": X, "z": X}}, "input", "inputs.z"),
        ({"inputs": {"x": None}}, "input", "inputs.x"),
        ({"inputs": {"x": X * 1e39}, "dtype": "float32"}, "out_of_range", "inputs.x"),
        ({"targets": {"target": Y + 1}}, "out_of_range", "targets.target"),
        ({"targets": {"target": Y[:5]}}, "shape", "targets.target"),
        ({"targets": {"labels": Y}}, "input", "targets.labels"),
        ({"targets": {"target": Y, "input": X}}, "input", "targets.input"),
        ({"targets": {}}, "input", "targets.target"),
        ({"grad": ["dense.wieght"]}, "grad", "grad"),
        ({"grad_outputs": {"loss": 1}}, "grad", "grad"),
        ({"loss": {"params": {"reduction": "max"}}}, "param", "loss.params.reduction"),
        ({"loss": {"output": "nowhere"}}, "param", "loss.output"),
        ({"seed": 1}, "param", "seed"),
        ({"targets": [{"target": Y}]}, "input", "targets"),
        ({"loss": {"name": "cross_entropy", "weight": 2}}, "invalid", "loss.weight"),
        ({"device": "cuda:99"}, "device", "device"),
        ({"target": Y}, "invalid", "target"),
    ],
)
def test_a_faulty_request_is_refused_before_the_network_runs(networks, change, code, field):
    networks.put("net", LINEAR).run()
    with pytest.raises(LossdError) as refusal:
        networks.evaluate("net", {"inputs": {"x": X}, "targets": {"target": Y}} | change)
    assert (refusal.value.code, refusal.value.field) == (code, field)


@pytest.mark.parametrize(("loss", "cause"), [(None, "has no loss"), ("cross_entropy", "choose from dense, other")])
def test_neither_the_loss_nor_its_output_is_guessed(networks, loss, cause):
    networks.put("net", TWO_HEADS | {"loss": None}).run()
    with pytest.raises(LossdError, match=cause):
        networks.evaluate("net", {"inputs": {"x": X}, "targets": {"target": Y}, "loss": loss})


def test_buffers_have_no_gradient_and_move_only_in_train(networks):
    networks.put("net", ECHO | {"layers": [{"name": "norm", "type": "batch_norm"}]}).run()
    request = {"inputs": {"x": X[:, :3]}, "training": True}
    assert list(networks.forward("net", request | {"grad": True}).run()["grads"]) == ["norm.weight", "norm.bias"]
    assert networks.weights("net")["weights"]["norm.running_mean"].tolist() == [0, 0, 0]
    with pytest.raises(LossdError, match="is a buffer"):
        networks.forward("net", request | {"grad": ["norm.running_mean"]})


def test_a_large_reply_is_refused_from_shapes(restart):
    networks = restart(max_reply=10_000)
    padded = {"name": "conv", "type": "conv2d", "filters": 1, "kernel": 1, "padding": 500}
    networks.put("net", {"inputs": {"x": {"shape": [1, 1, 1]}}, "layers": [padded]}).run()
    with pytest.raises(LossdError, match="LOSSD_MAX_REPLY"):
        networks.forward("net", {"inputs": {"x": [[[[1]]]]}})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_network_computes_in_its_weights_type(networks, dtype):
    networks.put("net", LINEAR | {"dtype": "float32"}).run()
    weights = {"dense.weight": RANDOM.normal(size=(3, 4)).astype(dtype), "dense.bias": np.ones(3, dtype)}
    networks.put_weights("net", {"weights": weights}).run()
    np.testing.assert_equal(networks.weights("net")["weights"], weights)
    request = {"inputs": {"x": X}, "targets": {"target": Y}, "grad": True}
    reply = networks.evaluate("net", request).run()
    assert reply["outputs"]["loss"].dtype == reply["grads"]["dense.bias"].dtype == dtype
    logits = torch.tensor(X @ weights["dense.weight"].astype(float).T)
    assert float(reply["outputs"]["loss"]) == pytest.approx(
        entropy(logits).item(), rel=4 * float(ml_dtypes.finfo(dtype).eps)
    )

    networks.train("net", request | {"optimizer": {"name": "sgd"}}).run()
    networks.put_weights("net", {"weights": {"dense.weight": [[0] * 4] * 3, "dense.bias": [1, 2, 3]}}).run()
    for version in (3, 4):
        assert networks.weights("net", version)["weights"]["dense.bias"].dtype == dtype
        assert networks.describe("net", version)["parameters"]["dense.bias"]["dtype"] == np.dtype(dtype).name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dense.bias": None}, "dense.bias is missing"),
        ({"dense.bias": None, "dense.bais": [0, 0, 0]}, "did you mean dense.bias"),
        ({"dense.bias": [0, 0]}, r"has shape \[2\], but the network's is \[3\]"),
        ({"dense.weight": np.zeros((4, 3))}, "transpose it"),
        ({"dense.bias": np.zeros(3, np.int64)}, "float type"),
    ],
)
def test_weights_are_set_all_or_none(networks, change, cause):
    networks.put("net", LINEAR).run()
    with pytest.raises(LossdError, match=cause):
        networks.put_weights(
            "net", {"weights": {"dense.weight": np.zeros((3, 4)), "dense.bias": [0] * 3} | change}
        ).run()
    assert networks.history("net")["versions"] == [1]


def test_the_cache_drops_what_was_used_longest_ago():
    cache, loads = BlobCache(budget=10), []
    for key in "abacab":
        assert cache.get(key, 5, lambda key=key: loads.append(key) or key) == key
    assert loads == list("abcb")
