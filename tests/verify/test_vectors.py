import numpy as np
import pytest

from benchmarks.verdicts.broken import BROKEN, passes
from lossd.engine.catalogue import find, losses
from lossd.verify import vectors
from lossd.verify.suite import SuiteResult, size_of
from lossd.verify.vectors.answers import answered, within_budget
from lossd.verify.vectors.requests import samples
from lossd_client.wire import json_form
from tests.verify.helpers import LIMITS, vectors_of, verify

FLOAT32 = np.dtype("float32")


def broken(dtype, *losses):
    chosen = [each for each in BROKEN if dtype in each.types and each.loss in losses]
    return [(each, dtype) for each in sorted(chosen, key=lambda each: (each.strict, each.loss))]


@pytest.fixture
def verdicts_only(monkeypatch):
    monkeypatch.setattr(SuiteResult, "_diagnose", lambda *_: None)


def test_a_sound_tiled_kernel_passes():
    assert passes("cross_entropy", "", "float32")


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        pytest.param(
            each,
            dtype,
            id=f"{each.loss}-{each.fault}-{dtype}",
            marks=pytest.mark.extended
            if (each.loss, dtype, each.strict) != ("cross_entropy", "float32", False)
            else (),
        )
        for each, dtype in broken("float32", "cross_entropy", "linear_cross_entropy", "softmax", "mse_loss")
        + [pair for pair in broken("float16", "cross_entropy") if not pair[0].strict]
    ],
)
def test_a_broken_tiled_kernel_fails(kernel, dtype, verdicts_only):
    assert not passes(kernel.loss, kernel.fault, dtype, strict=kernel.strict)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "dtype", "hidden"),
    [
        ("cross_entropy", "float32", set()),
        ("huber_loss", "float64", set()),
        # Computing in one 16-bit type is within the rounding of the other.
        ("cross_entropy", "bfloat16", {"lower-precision"}),
    ],
)
def test_the_vectors_expose_every_known_fault_that_applies(name, dtype, hidden):
    """Each vector's own answer must pass on the way."""
    made, unseen = vectors_of(name, dtype, strict=True), None
    for case, vector in made.items():
        twin = case.endswith("/forward") and case.removesuffix("/forward") in made
        if unseen != hidden and not twin and size_of(vector["request"]) < 1 << 15:
            reply = verify(name, vector["request"], vector["expect"])
            assert reply["verdict"] == "pass", vector["id"]
            unseen = set(reply["undetectable"]) if unseen is None else unseen & set(reply["undetectable"])
    assert unseen <= hidden


@pytest.mark.parametrize("name", ["cross_entropy", "causal_lm_loss", "linear_cross_entropy", "distillation_loss"])
def test_vocabularies_cross_the_widths_of_indices(name):
    loss = find(name)
    kept = within_budget(loss, samples(loss, FLOAT32, 0, strict=False, grad=None))
    sizes = {size for each in kept for array in each.request["inputs"].values() for size in array.shape}
    assert {2**15 + 1, 2**16 + 1, 2**17 + 1} <= sizes


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name, loss in losses().items() if not loss.plain])
def test_a_frameworks_name_has_vectors_that_it_answers(name):
    loss = find(name)
    first = next(samples(loss, FLOAT32, 0, strict=False, grad=None))
    vector, *_ = answered(loss, [first], LIMITS)
    want, allowed = (vector[field]["outputs"][loss.outputs[0]] for field in ("expect", "allowed"))
    assert 0 < allowed.max() < 1e-3 * np.abs(want).max()


def test_a_seed_fixes_the_numbers():
    def lines(seed):
        loss = find("l1_loss")
        first = next(samples(loss, np.dtype("float16"), seed, strict=False, grad=None))
        return json_form.encode({"vectors": list(answered(loss, [first], LIMITS))})

    assert lines(1) == lines(1) != lines(2)


def test_the_vectors_fit_in_a_repository():
    assert 5e6 < sum(len(json_form.encode(each)) for each in vectors_of("cross_entropy").values()) < 20e6


def test_each_option_appears_on_its_own():
    requests = [vector["request"] for vector in vectors_of("cross_entropy").values()]
    options = {frozenset({*each["params"], *each["inputs"]} - {"input", "target"}) for each in requests}
    assert options >= {frozenset({name}) for name in ("weight", "ignore_index", "label_smoothing", "reduction")}


def test_the_default_set_is_finite():
    assert all(np.isfinite(each["expect"]["outputs"]["loss"]).all() for each in vectors_of("cross_entropy").values())


@pytest.mark.extended
def test_the_strict_set_holds_the_default_one():
    strict = vectors_of("cross_entropy", "float32", strict=True)
    assert vectors_of("cross_entropy").keys() < strict.keys()
    assert np.isnan(strict["all-ignored"]["expect"]["outputs"]["loss"])


def test_allowed_is_tight_and_within_rtol_and_atol():
    for case, vector in vectors_of("cross_entropy").items():
        for section, named in vector["expect"].items():
            for name, want in named.items():
                allowed = vector["allowed"][section][name]
                assert allowed.shape == want.shape
                assert (allowed <= (vector["atol"] + vector["rtol"] * np.abs(want, dtype=float)) * (1 + 1e-12)).all()
                assert vector["group"] != "ordinary" or (allowed <= 3e-4 * np.abs(want).max()).all(), case


def test_a_bad_gradient_name_is_refused():
    with pytest.raises(ValueError, match="did you mean input"):
        vectors.prepare("mse_loss", "float32", 0, LIMITS, grad=["inptu"])
