"""What a framework's inputs are declared to hold, on which vectors, faults, metrics and warnings rely."""

import pytest

from lossd.engine.catalogue import losses
from lossd.frameworks.declaration import FRAMEWORK_LOSSES, Fixed
from tests.losses.calls import NAMES, PLAIN, call, codes, compute, example

FRAMEWORKS = [name for name in NAMES if name not in PLAIN]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_example_holds_what_its_roles_say(name):
    assert not codes(compute(name, *example(name)))


def test_an_input_that_is_passed_on_unchanged_holds_what_the_plain_one_does():
    compared, differing = 0, []
    for name in FRAMEWORKS:
        for mapping in FRAMEWORK_LOSSES[name].mappings:
            plain = losses()[mapping.counterpart].inputs
            fixed = {key: source.value for key, source in mapping.sources.items() if isinstance(source, Fixed)}
            for key, declared in losses()[name].inputs.items():
                if isinstance(source := mapping.sources.get(key, key), str) and source in plain:
                    compared += 1
                    if declared.role.resolved(fixed, False).content is not plain[source].role.content:
                        differing.append((name, key))
    assert compared > len(FRAMEWORKS) and not differing


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        (
            "keras.CategoricalCrossentropy",
            {"y_true": [[0, 1]], "y_pred": [[0.2, 0.8]], "from_logits": True},
            "logits_sum_to_one",
        ),
        ("keras.BinaryCrossentropy", {"y_true": [[0, 1]], "y_pred": [[-2, 3]]}, "out_of_range"),
        ("megengine.cross_entropy", {"pred": [[0.2, 0.8]], "label": [1]}, "logits_sum_to_one"),
        ("paddle.cross_entropy", {"input": [[0.2, 0.2]], "label": [1], "use_softmax": False}, "not_normalised"),
        (
            "optax.ctc_loss",
            {"logits": [[[0, 3]]], "logit_paddings": [[0]], "labels": [[2]], "label_paddings": [[0]]},
            "out_of_range",
        ),
    ],
)
def test_numbers_of_the_wrong_kind_get_a_warning(name, arguments, code):
    assert codes(call(name, **arguments)) == [code]
