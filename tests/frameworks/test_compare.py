"""Compare, against the figures that the frameworks gave when they were measured."""

import math

import numpy as np
import pytest

from lossd import LossdError
from lossd.engine.catalogue import example, losses
from lossd.limits import Limits
from lossd.verify.compare import Comparison, prepare
from lossd_client.errors import LimitError
from lossd_client.wire import json_form
from tests.frameworks.draws import DRAWS, draw
from tests.losses.calls import LIMITS, NAMES, compute, main_output

EXTREME = {"input": [[0, 50], [0, -150]], "target": [0, 1]}
UNEXPLAINED = "No known quirk"


def compare(name, inputs, params=None, **fields):
    return prepare(name, {"inputs": inputs, "params": params or {}, **fields}, LIMITS).run()


def by_name(reply):
    return {result["name"]: result for result in reply["results"]}


def values(reply):
    return {name: main_output(result).tolist() for name, result in by_name(reply).items()}


def test_only_the_frameworks_with_a_floor_differ_on_extreme_logits():
    reply = compare("cross_entropy", EXTREME)
    assert values(reply) == pytest.approx(
        {
            "cross_entropy": 100,
            "torch.cross_entropy": 100,
            "paddle.cross_entropy": 57,
            "megengine.cross_entropy": 100,
            "keras.SparseCategoricalCrossentropy": 100,
            "optax.softmax_cross_entropy_with_integer_labels": 100,
            "singa.SoftmaxCrossEntropy": (50 + 126 * math.log(2)) / 2,
        }
    )
    differing = {name: result["reasons"] for name, result in by_name(reply).items() if not result["agrees"]}
    assert [(name, len(reasons), "floored" in reasons[0]) for name, reasons in differing.items()] == [
        ("paddle.cross_entropy", 1, True),
        ("singa.SoftmaxCrossEntropy", 1, True),
    ]
    assert {entry["name"] for entry in reply["skipped"]} == {
        "keras.CategoricalCrossentropy",
        "optax.softmax_cross_entropy",
    }


def test_the_translated_call_gives_the_value_shown():
    logits, target = np.arange(24.0).reshape(2, 3, 4) % 5, np.array([[0, 1, 2, 0], [2, 2, 1, 0]])
    inputs = {"input": logits, "target": target, "input, classes last": np.moveaxis(logits, 1, -1)}
    reply = compare("cross_entropy", {"input": logits, "target": target}, {"label_smoothing": 0.1})
    assert len(reply["results"]) == 5
    for result in reply["results"]:
        call = result["call"]
        again = compute(
            result["name"], {name: inputs[origin] for name, origin in call["inputs"].items()}, call["params"]
        )
        assert main_output(again) == pytest.approx(main_output(result), 1e-6)
        assert result["agrees"]
    assert by_name(reply)["megengine.cross_entropy"]["call"]["text"] == (
        "megengine.cross_entropy(pred=input, label=target, label_smooth=0.1)"
    )


@pytest.mark.parametrize(
    ("name", "inputs", "params", "other", "value", "reason"),
    [
        (
            "cross_entropy",
            {"input": [[0, 0], [0, 0]], "target": [0, -100]},
            {},
            "paddle.cross_entropy",
            math.log(2) / 2,
            "ignored rows",
        ),
        ("mse_loss", {"input": [[3]], "target": [[0]]}, {}, "optax.l2_loss", 4.5, "halved"),
        ("binary_cross_entropy", {"input": [[0]], "target": [[1]]}, {}, "keras.BinaryCrossentropy", 16.118, "clipped"),
        ("binary_cross_entropy", {"input": [[0]], "target": [[1]]}, {}, "torch.binary_cross_entropy", 100, "-100"),
        ("binary_cross_entropy", {"input": [[0]], "target": [[1]]}, {}, "paddle.log_loss", 9.21, "epsilon"),
        (
            "keras.CategoricalCrossentropy",
            {"y_true": [[1, 0]], "y_pred": [[0.5, 1.5]]},
            {},
            "torch.cross_entropy",
            1.386,
            None,
        ),
        ("paddle.smooth_l1_loss", {"input": [3], "label": [0]}, {"delta": 2.0}, "torch.huber_loss", 4, None),
        ("smooth_l1_loss", {"input": [3], "target": [0]}, {"beta": 2.0}, "paddle.smooth_l1_loss", 2, None),
        ("keras.Hinge", {"y_true": [[0, 1]], "y_pred": [[1, 0]]}, {}, "megengine.hinge_loss", 3, "summed"),
        (
            "optax.cosine_distance",
            {"predictions": [[1, 0]], "targets": [[2, 0]]},
            {},
            "keras.CosineSimilarity",
            -1,
            "-cos",
        ),
        (
            "pml.NTXentLoss",
            {"embeddings": [[1, 0], [0, 1]], "labels": [0, 1]},
            {},
            "optax.ntxent",
            math.nan,
            "no positive pair",
        ),
        ("paddle.cross_entropy", {"input": EXTREME["input"], "label": [[0], [1]]}, {}, "cross_entropy", 100, None),
    ],
)
def test_known_differences_get_their_reason(name, inputs, params, other, value, reason):
    result = by_name(compare(name, inputs, params))[other]
    assert main_output(result).item() == pytest.approx(value, 1e-3, nan_ok=True)
    assert result["agrees"] == (reason is None)
    assert reason in result["reasons"][0] if reason else not result["reasons"]


def test_gradients_come_back_by_the_inputs_of_the_request():
    reply = compare("keras.SparseCategoricalCrossentropy", {"y_true": [0], "y_pred": [[0.25, 0.75]]}, grad=["y_pred"])
    assert len(reply["results"]) == 7
    for result in reply["results"]:
        np.testing.assert_allclose(result["grads"]["y_pred"], [[-3, 1]], 1e-5)


def test_a_gradient_that_alone_differs_is_explained():
    result = by_name(compare("l1_loss", {"input": [[1]], "target": [[1]]}, grad=["input"]))["megengine.l1_loss"]
    assert (result["agrees"], result["difference"], result["reasons"]) == (False, 0, ["The slope at zero error is -1."])


def test_a_call_that_does_not_translate_says_why():
    reply = compare("keras.Huber", {"y_true": [[1]], "y_pred": [[0]], "sample_weight": [2]})
    assert values(reply) == {"keras.Huber": 1}
    assert "sample_weight" in reply["skipped"][0]["reason"]


def test_the_price_is_that_of_all_the_frameworks():
    document = {"inputs": {"input": np.zeros((100, 100)), "target": np.zeros(100, np.int64)}}
    work = prepare("cross_entropy", document, LIMITS).cost.work
    tight = Limits(max_work=work / 3)
    assert main_output(compute("cross_entropy", document["inputs"])) == pytest.approx(math.log(100))
    with pytest.raises(LimitError, match="work"):
        prepare("cross_entropy", document, tight)


def test_upstream_gradients_are_refused():
    with pytest.raises(LossdError, match="takes no grad_outputs"):
        compare("cross_entropy", EXTREME, grad=True, grad_outputs={"loss": 2.0})


@pytest.mark.parametrize("name", NAMES)
def test_every_example_compares_and_is_explained(name):
    reply = compare(name, **example(losses()[name]))
    assert name in by_name(reply)
    if losses()[name].like and name != "pml.NPairsLoss":  # whose pairs depend on the labels
        assert losses()[reply["loss"]].plain
    for result in reply["results"]:
        assert result["agrees"] != bool(result["reasons"])
        assert UNEXPLAINED not in "".join(result["reasons"]), result["name"]
    written = json_form.decode(json_form.encode(reply))
    assert written.keys() == Comparison.model_fields.keys()


@pytest.mark.parametrize(
    ("first_seed", "count"), [(0, 1), pytest.param(1, 29, marks=pytest.mark.extended)], ids=["few", "many"]
)
@pytest.mark.parametrize("name", sorted(DRAWS))
def test_whatever_computes_also_compares_to_the_same_value(name, first_seed, count):
    compared = 0
    for seed in range(first_seed, first_seed + 100):
        inputs, params = draw(name, seed)
        try:
            alone = compute(name, inputs, params, grad=True)
        except LossdError:
            with pytest.raises(LossdError):
                compare(name, inputs, params, grad=True)
            continue
        result = by_name(compare(name, inputs, params, grad=True))[name]
        np.testing.assert_array_equal(main_output(result), main_output(alone))
        if (compared := compared + 1) == count:
            return
    pytest.fail(f"only {compared} of the drawn calls compute")


def test_over_http(http):
    reply = http.post("/v1/losses/paddle.huber_loss/compare", json=example(losses()["paddle.huber_loss"])).json()
    assert {result["framework"] for result in reply["results"]} == {None, "torch", "paddle", "keras", "optax"}
    assert reply["results"][0]["outputs"]["loss"]["data"] == pytest.approx([0.045, 2, 3.4, 0.125, 0.03125, 1.125])


@pytest.mark.parametrize(
    ("fields", "prefixes"),
    [
        ({"candidate": {"outputs": {"loss": 57}}}, {"paddle"}),
        ({"candidate": {"outputs": {"loss": 68.668}}}, {"singa"}),
        ({"candidate": {"outputs": {"loss": 69}}}, set()),
        ({"candidate": {"outputs": {"loss": 69}}, "decimals": 0}, {"singa"}),
        ({"candidate": {"outputs": {"loss": [57, 57]}}}, set()),
        ({"candidate": {"outputs": {"loss": 57}, "grads": {"input": [[0, 0], [0, 0]]}}, "grad": ["input"]}, set()),
    ],
)
def test_a_candidate_matches_only_the_frameworks_that_give_its_numbers(fields, prefixes):
    reply = compare("cross_entropy", EXTREME, dtype="float32", **fields)
    assert {result["framework"] for result in reply["results"] if result["matches"]} == prefixes
