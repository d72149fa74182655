"""A network of JSON layers, against a port that is written by hand in numpy."""

import numpy as np
import pytest

from lossd_client import InvalidError
from tests.ports.numpy_ports import CNN, cnn, cnn_weights

WEIGHTS = cnn_weights()
X = np.random.default_rng(0).normal(size=(4, 3, 12, 12)).astype(np.float32)
BUGS = {
    "bgr": ("conv1", "layout"),
    "pixels to 255": ("conv1", "other-input"),
    "image channels last": ("conv1", "layout"),
    "tensorflow padding": ("conv1", "other-option"),
    "no padding": ("conv1", "other-option"),
    "batch statistics": ("bn", "training-mode"),
    "no root": ("bn", "one-edit"),
    "epsilon": ("bn", "other-option"),
    "no relu": ("relu", "layer-skipped"),
    "flipped kernel": ("conv2", "layout"),
    "hwio": ("conv2", "layout"),
    "edge padding": ("conv2", "other-option"),
    "no residual": ("add", "layer-skipped"),
    "residual before the relu": ("add", "other-input"),
    "average pool": ("pool", "one-edit"),
    "flatten channels last": ("flat", "layout"),
    "reshaped weight": ("fc1", "layout"),
    "no bias": ("fc1", "one-edit"),
    "no norm": ("norm", "layer-skipped"),
    "unbiased variance": ("norm", "one-edit"),
    "layer norm epsilon": ("norm", "other-option"),
    "tanh gelu": ("gelu", "other-option"),
    "dropout": ("drop", "training-mode"),
    "transposed": ("fc2", "layout"),
    "stale weights": ("fc2", "unexplained"),
    "softmax": ("out", "one-edit"),
}


@pytest.fixture(scope="module")
def verify(stored):
    verify = stored(CNN, WEIGHTS)
    return lambda outputs, **options: verify({"x": X}, outputs, **options)


def only(values, *names):
    return {name: values[name] for name in names}


def finding(verdict):
    return verdict.verdict, verdict.first, verdict.causes[0]["slug"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_right_port_passes_with_all_some_or_no_layers(verify, dtype):
    values = cnn(X, WEIGHTS, dtype=dtype)
    for given in (values, only(values, "relu", "norm", "out"), only(values, "out")):
        verdict = verify(given)
        assert (verdict.verdict, verdict.first, verdict.causes, verdict.unmatched) == ("pass", None, [], [])
        assert list(verdict.checks) == [f"outputs.{name}" for name in given]


@pytest.mark.parametrize("bug", BUGS)
def test_only_the_faulty_layer_is_wrong_and_its_cause_is_named(verify, bug):
    verdict, (layer, slug) = verify(cnn(X, WEIGHTS, bug)), BUGS[bug]
    assert finding(verdict) == ("fail", layer, slug)
    assert [path for path, check in verdict.checks.items() if not check["ok"]] == [f"outputs.{layer}"]


@pytest.mark.parametrize("bug", ["epsilon", "flatten channels last", "transposed"])
@pytest.mark.parametrize("names", [("out",), ("conv1", "gelu", "out")])
def test_a_fault_is_placed_between_the_given_values(verify, bug, names):
    assert finding(verify(only(cnn(X, WEIGHTS, bug), *names))) == ("fail", *BUGS[bug])


@pytest.mark.extended
@pytest.mark.parametrize("bug", ["stale weights", "dropout"])
def test_no_cause_is_invented_from_the_output_alone(verify, bug):
    assert finding(verify(only(cnn(X, WEIGHTS, bug), "out"))) == ("fail", "out", "unexplained")


def test_a_layer_that_is_also_the_modules_result_goes_by_its_own_name(verify):
    values = cnn(X, WEIGHTS, "softmax")
    assert verify({"<output>": values["out"], **values}).first == "out"


def test_an_output_of_another_size(verify):
    values = cnn(X, WEIGHTS)
    assert finding(verify(values | {"out": values["out"][:, :2]})) == ("fail", "out", "wrong-shape")


def test_weights_that_were_saved_in_half_precision(verify):
    weights = WEIGHTS | {"fc1.weight": WEIGHTS["fc1.weight"].astype(np.float16)}
    assert finding(verify(cnn(X, weights))) == ("fail", "fc1", "lower-precision")


def test_one_wrong_element_fails(verify):
    values = cnn(X, WEIGHTS)
    values["conv2"][1, 2, 3, 4] += 1e-3
    verdict = verify(values)
    assert finding(verdict) == ("fail", "conv2", "unexplained")
    assert verdict.checks["outputs.conv2"]["index"] == [1, 2, 3, 4]


def test_a_port_with_all_its_channels_last_is_read_so(verify):
    def last(values):
        return {name: np.moveaxis(each, 1, -1) for name, each in values.items()}

    assert verify(last(cnn(X, WEIGHTS))).verdict == "pass"
    assert finding(verify(last(cnn(X, WEIGHTS, "epsilon")))) == ("fail", "bn", "other-option")


def test_one_layer_with_its_channels_last_is_a_fault(verify):
    values = cnn(X, WEIGHTS)
    assert finding(verify(values | {"conv2": np.moveaxis(values["conv2"], 1, -1)})) == ("fail", "conv2", "layout")


def test_a_value_that_was_overwritten_in_place_is_no_alarm(verify):
    values = cnn(X, WEIGHTS)
    verdict = verify(values | {"bn": values["relu"], "conv2": values["add"]})
    assert (verdict.verdict, verdict.unmatched) == ("pass", ["bn", "conv2"])
    assert [each["code"] for each in verdict.warnings] == ["overwritten"]


def test_half_precision_that_is_declared_as_float32(verify):
    values = {"out": cnn(X, WEIGHTS, dtype=np.float16)["out"].astype(np.float32)}
    assert finding(verify(values)) == ("fail", "out", "lower-precision")
    assert verify(values, dtype="float16").verdict == "pass"


def test_bare_and_printed_numbers(verify):
    def printed(bug=""):
        values = only(cnn(X, WEIGHTS, bug), "fc1", "gelu", "out")
        return {name: each.astype(float).round(4).tolist() for name, each in values.items()}

    assert verify({"out": cnn(X, WEIGHTS)["out"].tolist()}).warnings == []
    guessed, stated = verify(printed()), verify(printed(), decimals=4)
    assert (guessed.verdict, [each["code"] for each in guessed.warnings]) == ("pass", ["printed-digits"])
    assert (stated.verdict, stated.warnings) == ("pass", [])
    assert verify(printed(), decimals=8).verdict == "fail"
    assert finding(verify(printed("transposed"))) == ("fail", "fc2", "layout")


def test_training_takes_the_dropped_elements_from_the_candidate(verify):
    values = cnn(X, WEIGHTS, "batch statistics")
    assert finding(verify(values, training=True)) == ("fail", "drop", "training-mode")
    dropped = only(values, "bn", "gelu") | {"drop": values["gelu"] * (np.arange(16) % 4 > 0) / np.float32(0.75)}
    assert verify(dropped, training=True).verdict == "pass"
    with pytest.raises(InvalidError, match="depends on a dropout"):
        verify(only(values, "out"), training=True)


def test_unknown_names_are_listed_and_refused_if_there_is_nothing_else(verify):
    out = cnn(X, WEIGHTS)["out"]
    assert verify({"out": out, "head": out}).unmatched == ["head"]
    with pytest.raises(InvalidError, match="no output or layer outt; did you mean out"):
        verify({"outt": out})
    with pytest.raises(InvalidError, match="nothing to check"):
        verify({})
