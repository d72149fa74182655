"""The losses that take scikit-learn's arguments, against scikit-learn itself."""

import numpy as np
import pytest

from lossd import LossdError
from tests.losses.calls import assert_close, call, codes, main_output

RANDOM = np.random.default_rng(0)
IDS, BITS, WEIGHTS = np.arange(12) % 3, np.arange(12) % 2, RANDOM.random(12)
ROWS, COLUMN = RANDOM.dirichlet(np.ones(3), 12), RANDOM.random(12)
CLASSIFIED = [
    (IDS, ROWS, {}),
    (np.eye(3)[IDS], ROWS, {}),
    (IDS * 2 + 1, ROWS, {"labels": [1, 3, 5]}),
    (BITS, COLUMN, {}),
    (BITS, COLUMN[:, None], {}),
    (BITS, np.stack([1 - COLUMN, COLUMN], 1), {}),
]


@pytest.fixture
def metrics():
    from sklearn import metrics

    return metrics


@pytest.mark.extended
@pytest.mark.parametrize("weights", [{}, {"sample_weight": WEIGHTS}])
def test_gives_scikit_learns_numbers(metrics, weights):
    for truth, p, options in [
        *CLASSIFIED,
        (2 * BITS - 1, COLUMN, {"labels": [-1, 1]}),
        (IDS, ROWS, {"normalize": False}),
    ]:
        got = call("log_loss", False, y_true=truth, y_pred=p, **options, **weights)
        assert_close(main_output(got), metrics.log_loss(truth, p, **options, **weights))
        assert codes(got) == []
    for truth, p, options in [*CLASSIFIED, (BITS + 4, COLUMN, {"pos_label": 4}), (IDS, ROWS, {"scale_by_half": True})]:
        got = call("brier_score_loss", False, y_true=truth, y_proba=p, **options, **weights)
        assert_close(main_output(got), metrics.brier_score_loss(truth, p, **options, **weights))
    for power, truth in [(-1, IDS - 1), (0, IDS - 1), (1, IDS), (1.3, IDS), (2, IDS + 1), (3.5, IDS + 1)]:
        got = call("tweedie_deviance", False, y_true=truth, y_pred=COLUMN, power=power, **weights)
        assert_close(main_output(got), metrics.mean_tweedie_deviance(truth, COLUMN, power=power, **weights))


@pytest.mark.parametrize(
    ("name", "arguments", "field"),
    [
        ("log_loss", {"y_true": IDS + 1, "y_pred": ROWS}, "inputs.y_true"),
        ("log_loss", {"y_true": BITS + 1, "y_pred": COLUMN}, "inputs.y_true"),
        ("log_loss", {"y_true": IDS, "y_pred": ROWS, "labels": [0, 1, 3]}, "inputs.y_true"),
        ("log_loss", {"y_true": IDS, "y_pred": ROWS, "labels": [2, 1, 0]}, "params.labels"),
        ("brier_score_loss", {"y_true": IDS, "y_proba": COLUMN, "pos_label": 1}, "inputs.y_true"),
        ("brier_score_loss", {"y_true": IDS, "y_proba": ROWS, "pos_label": 1}, "params.pos_label"),
        ("tweedie_deviance", {"y_true": IDS, "y_pred": COLUMN, "power": 2}, "inputs.y_true"),
        ("tweedie_deviance", {"y_true": IDS, "y_pred": -COLUMN, "power": 1}, "inputs.y_pred"),
    ],
)
def test_labels_are_never_guessed_and_domains_hold(name, arguments, field):
    with pytest.raises(LossdError) as refusal:
        call(name, **arguments)
    assert refusal.value.field == field
