import math
import statistics
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossd.scoring import totals
from lossd.scoring.distribution import Distribution
from lossd.scoring.totals import RunningTotals, t_quantile
from lossd_client.errors import LimitError


def merged(sums, weights=None, cuts=()):
    whole = RunningTotals()
    for part in np.split(np.arange(len(sums)), cuts):
        whole.merge(RunningTotals.of(np.array(sums, float)[part], None if weights is None else weights[part]))
    return whole.estimates()[()]


@given(st.lists(st.floats(-1e280, 1e280), min_size=1), st.integers(0, 10))
def test_sum_and_mean_are_rounded_once(sums, cut):
    exact, found = sum(map(Fraction, sums)), merged(sums, cuts=[cut])
    assert (found["totals"]["sum"], found["loss"]) == (float(exact), float(exact / len(sums)))


def test_a_full_block_of_groups_is_exact():
    random = np.random.default_rng(0)
    sums, groups = random.uniform(0.99, 1, 1 << 16) * 10.0 ** random.choice([0, -30], 1 << 16), np.arange(1 << 16) % 2
    found = RunningTotals.of(sums, None, groups, ["a", "b", "unused"]).estimates()
    assert {name: each["totals"]["sum"] for name, each in found.items()} == {
        "a": math.fsum(sums[::2]),
        "b": math.fsum(sums[1::2]),
    }


@pytest.mark.parametrize(
    ("sums", "mean"),
    [([1, math.inf], math.inf), ([math.inf, -math.inf], math.nan), ([math.nan, 1], math.nan), ([1e308, 0], 5e307)],
)
def test_extremes(sums, mean):
    found = merged(sums, cuts=[1])
    np.testing.assert_equal(found["loss"], mean)
    assert found["interval"] is None


def test_the_spread_survives_a_large_mean():
    sums = (1e9 + np.random.default_rng(0).normal(size=100)).tolist()
    assert merged(sums, cuts=[1, 40])["standard_error"] == pytest.approx(statistics.stdev(sums) / 10, rel=1e-6)


def test_the_interval_of_a_weighted_mean_covers_the_truth():
    """Rows are texts of different lengths whose tokens share one loss, which averages 2."""
    random, covered = np.random.default_rng(0), 0
    for _ in range(600):
        lengths = random.integers(1, 50, 60).astype(float)
        low, high = merged(lengths * random.normal(2, 0.5, 60), lengths, cuts=[7])["interval"]
        covered += low < 2 < high
    assert 0.92 < covered / 600 < 0.975


@pytest.mark.parametrize("freedom", [*range(1, 11), 30, 10_000])
def test_t_quantile(freedom):
    tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t_quantile(freedom) ** 2), regularized=True)
    assert float(tails) == pytest.approx(0.05, abs=2e-6)


def test_groups_are_limited(monkeypatch):
    monkeypatch.setattr(totals, "MAX_GROUPS", 2)
    with pytest.raises(LimitError, match="over 2 groups"):
        RunningTotals().merge(RunningTotals.of(np.ones(3), None, np.arange(3), "abc"))


@pytest.mark.parametrize("shape", [np.exp, np.negative, np.zeros_like, np.ones_like, lambda x: x.clip(0), np.sign])
def test_the_distribution_keeps_every_row(shape):
    losses, distribution = shape(np.random.default_rng(0).normal(1, 3, 1001)), Distribution()
    for part in np.split(losses, [300]):
        distribution.add(np.append(part, math.inf))
    assert distribution.histogram().counts.sum() == 1001
    for share in (0.5, 0.999):
        assert distribution.quantile(share) == pytest.approx(np.quantile(losses, share), rel=1e-12)


def test_many_losses_are_counted_with_fewer_digits_in_any_order(monkeypatch):
    monkeypatch.setattr("lossd.scoring.distribution._MOST_VALUES", 500)
    losses, medians = np.random.default_rng(0).normal(1000, 1, 9000), set()
    for parts in (np.split(losses, 9), np.split(np.sort(losses), 2)):
        whole = Distribution()
        for part in parts:
            (one := Distribution()).add(part)
            whole.merge(one)
        assert not whole.is_exact
        medians.add(whole.quantile(0.5))
    assert list(medians) == [pytest.approx(np.median(losses), abs=0.05)]
