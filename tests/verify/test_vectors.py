import mpmath
import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.engine.catalogue import losses
from lossd.testing import assert_loss
from lossd.verify import vectors
from lossd_client.wire import json_form
from tests.verify.helpers import LIMITS, every_loss, vectors_of, verify

TORCH_HAS = [name for name in losses() if hasattr(functional, name)]
COMMON = ("cross_entropy", "binary_cross_entropy_with_logits", "huber_loss")
UNEXPOSED = {}

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


def unexposed(name, dtype):
    """The faults that no vector shows. Each vector's own answer must pass on the way."""
    made, hidden = vectors_of(name, dtype, strict=True), None
    for case, vector in made.items():
        twin = case.endswith("/forward") and case.removesuffix("/forward") in made
        if hidden != set() and not twin and vector["group"] != "large":
            reply = verify(name, vector["request"], vector["expect"])
            assert reply["verdict"] == "pass", vector["id"]
            hidden = set(reply["undetectable"]) if hidden is None else hidden & set(reply["undetectable"])
    return hidden


@pytest.mark.parametrize("name", every_loss("cross_entropy"))
def test_the_vectors_expose_every_fault_that_applies(name):
    assert unexposed(name, "float32") == UNEXPOSED.get(name, set())


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("name", [*COMMON, "binary_cross_entropy", "kl_div", "npair_loss", "triplet_margin_loss"])
def test_they_do_in_the_other_types_too(name, dtype):
    """A 16-bit result is allowed eight roundings, which can cover computing it in the other 16-bit type."""
    within_tolerance = set() if dtype == "float64" else {"lower-precision"}
    if dtype != "float64" and name == "triplet_margin_loss":  # its distances cancel, which is allowed for as well
        within_tolerance.add("half-precision-accumulation")
    assert unexposed(name, dtype) <= within_tolerance


@pytest.mark.parametrize("name", [each for each in every_loss("softmax") if each.values[0] in TORCH_HAS])
def test_torch_passes_the_default_vectors(name):
    assert_loss(getattr(functional, name), name, grad=name != "ctc_loss")


@pytest.mark.extended
def test_the_gradient_of_torchs_ctc_is_not_the_derivative():
    """Why the test above leaves it out. The loss is summed here over every alignment, at 50 digits."""
    vector = vectors_of("ctc_loss")["one-row"]
    inputs = {name: torch.tensor(array) for name, array in vector["request"]["inputs"].items()}
    logs, labels = inputs["log_probs"][:, 0].tolist(), inputs["targets"][0].tolist()

    def loss(step):
        ways = {((), 0): mpmath.mpf(1)}  # by what a path has spelt so far, and its last class
        for frame, row in enumerate(logs):
            before, ways = ways, {}
            for (spelt, last), chance in before.items():
                for label, log in enumerate(row):
                    key = (*spelt, label) if label not in (0, last) else spelt, label
                    ways[key] = ways.get(key, 0) + chance * mpmath.exp(log + step * ((frame, label) == (0, 0)))
        return -mpmath.log(sum(chance for (spelt, _), chance in ways.items() if list(spelt) == labels)) / len(labels)

    with mpmath.workdps(50):
        slope = float((loss(mpmath.mpf("1e-20")) - loss(0)) * mpmath.mpf("1e20"))
    leaf = inputs.pop("log_probs").requires_grad_()
    functional.ctc_loss(leaf, **inputs).backward()
    assert vector["expect"]["grads"]["log_probs"][0, 0, 0] == pytest.approx(slope, rel=1e-6)
    assert abs(leaf.grad[0, 0, 0] - slope) > 1e-3


@pytest.mark.extended
def test_the_strict_vectors_catch_torchs_soft_margin_overflowing():
    with pytest.raises(AssertionError, match="exp-overflow"):
        assert_loss(functional.soft_margin_loss, "soft_margin_loss", strict=True)
    vector = vectors_of("soft_margin_loss", strict=True)["extreme-unreduced"]
    x, y = (vector["request"]["inputs"][name].tolist() for name in ("input", "target"))
    exact = [float(mpmath.log1p(mpmath.exp(-score * sign))) for score, sign in zip(x, y, strict=True)]
    assert vector["expect"]["outputs"]["loss"] == pytest.approx(exact, rel=1e-6, abs=1e-37)


def test_a_seed_fixes_the_numbers():
    def lines(seed):
        return json_form.encode(vectors.prepare("l1_loss", "float16", seed, LIMITS).run())

    assert lines(1) == lines(1) != lines(2)


def test_each_option_appears_on_its_own():
    requests = [vector["request"] for vector in vectors_of("cross_entropy").values()]
    options = {frozenset({*each["params"], *each["inputs"]} - {"input", "target"}) for each in requests}
    assert options >= {frozenset({name}) for name in ("weight", "ignore_index", "label_smoothing", "reduction")}


def test_the_default_set_is_finite_and_part_of_the_strict_one():
    default, strict = vectors_of("cross_entropy"), vectors_of("cross_entropy", strict=True)
    assert default.keys() < strict.keys()
    assert all(np.isfinite(vector["expect"]["outputs"]["loss"]).all() for vector in default.values())
    assert np.isnan(strict["all-ignored"]["expect"]["outputs"]["loss"])


def test_allowed_is_tight_and_within_rtol_and_atol():
    for vector in vectors_of("l1_loss").values():
        for section, named in vector["expect"].items():
            for name, want in named.items():
                allowed = vector["allowed"][section][name]
                assert allowed.shape == want.shape
                assert (allowed <= (vector["atol"] + vector["rtol"] * np.abs(want, dtype=float)) * (1 + 1e-12)).all()
                assert (allowed <= 1e-4 * np.abs(want).max()).all()
