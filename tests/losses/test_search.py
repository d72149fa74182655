"""Finding a loss by the names that people type, and reading its formula."""

import re

import pytest
import torch

from lossd.engine import catalogue
from lossd.spec.symbols import legend, letters
from lossd_client import NotFoundError

# Other tests declare losses of their own in this process.
BUILT_IN = {name: loss for name, loss in catalogue.losses().items() if loss.function.__module__.startswith("lossd.")}


def found(query):
    return [loss["name"] for loss in catalogue.listing(query)["losses"] if loss["name"] in BUILT_IN]


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("CrossEntropyLoss", "cross_entropy"),
        ("nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)", "cross_entropy"),
        ("torch.nn.BCEWithLogitsLoss", "torch.binary_cross_entropy_with_logits"),
        ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"),
        ("nn.HuberLoss", "huber_loss"),
        ("F.huber_loss", "huber_loss"),
        ("mean squared error", "mse_loss"),
        ("MAE", "l1_loss"),
        ("bce", "binary_cross_entropy"),
        ("huber tensorflow", "keras.Huber"),
        ("tf.keras.losses.sparse_categorical_crossentropy", "keras.SparseCategoricalCrossentropy"),
        ("optax.losses.squared_error", "optax.squared_error"),
        ("paddle.nn.functional.smooth_l1_loss", "paddle.smooth_l1_loss"),
        ("monai.losses.TverskyLoss", "tversky_loss"),
        ("sklearn.metrics.mean_pinball_loss", "quantile_loss"),
        ("torchvision.ops.sigmoid_focal_loss", "sigmoid_focal_loss"),
        ("Cross Entropy paddle", "paddle.cross_entropy"),
        ("crossentropy", "cross_entropy"),
        ("kullback leibler", "kl_div"),
        ("giou", "generalized_box_iou_loss"),
        ("preference", "dpo_loss"),
        ("generalised dice", "generalized_dice_loss"),
        ("tverski", "tversky_loss"),
    ],
)
def test_the_loss_that_is_meant_comes_first(query, first):
    assert found(query)[0] == first


def test_every_loss_module_of_torch_finds_the_function_that_it_calls():
    modules = {name: getattr(torch.nn, name) for name in dir(torch.nn) if name.endswith("Loss")}
    del modules["AdaptiveLogSoftmaxWithLoss"]  # a layer with weights of its own
    assert len(modules) > 20
    for name, module in modules.items():
        called = set(module.forward.__code__.co_names)
        assert found(f"nn.{name}")[0] in called, name


@pytest.mark.parametrize(("query", "prefix"), [("jax", "optax."), ("TensorFlow", "keras."), ("paddle.", "paddle.")])
def test_a_framework_is_found_by_the_names_of_its_users(query, prefix):
    assert found(query) == [name for name in BUILT_IN if name.startswith(prefix)]


def test_every_loss_is_the_first_found_by_its_own_name():
    assert [name for name in BUILT_IN if found(name)[0] != name] == []


def test_a_word_is_not_found_inside_another():
    assert "dice_loss" not in found("ce")
    assert found("zebra crossing") == []


@pytest.mark.parametrize(("typed", "meant"), [("BCELoss", "binary_cross_entropy"), ("mae", "l1_loss")])
def test_an_unknown_name_is_answered_with_what_the_search_finds(typed, meant):
    with pytest.raises(NotFoundError, match=f"did you mean {meant} or"):
        catalogue.find(typed)


def test_every_letter_of_a_formula_is_explained():
    greek = {rf"\{name}" for name in ("alpha", "beta", "gamma", "delta", "epsilon", "lambda", "mu", "sigma", "tau")}
    unexplained = {}
    for name, loss in BUILT_IN.items():
        formula = re.sub(r"_(\{[^}]*\}|\w)", " ", loss.formula)  # without the indices
        defined = " ".join(re.findall(r"\\quad\s+([^=]{1,10})=", formula))
        used = {letter for letter in letters(formula) if len(letter) == 1 or letter in greek} - {"e", "c"}
        if left := used - set(letters(" ".join([*legend(loss), defined]))):
            unexplained[name] = left
        cited = re.findall(r"`(\w+)`", " ".join(legend(loss).values()))
        assert {*cited} <= {*loss.inputs, *loss.params}, name
    assert unexplained == {}
