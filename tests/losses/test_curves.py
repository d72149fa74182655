"""A loss as a function of one number."""

import numpy as np
import pytest
from torch import Tensor

from lossd.engine import abscissas, catalogue, curves
from lossd.limits import Limits
from lossd.spec import BinaryLogits, ClassIds, Logits, Prediction, Target, TargetProbabilities, Terms
from lossd.spec.declaration import Loss
from lossd_client import InvalidError

PLOTTED = [loss for loss in catalogue.losses().values() if abscissas.abscissa_of(loss)]
X = np.linspace(-2.35, 1.55, 4)  # away from every kink


def curve(loss, shift=0.0, **request):
    loss = catalogue.find(loss) if isinstance(loss, str) else loss
    request = {"start": X[0] + shift, "stop": X[-1] + shift, "points": len(X)} | request
    return curves.prepare(loss, request, Limits.model_construct(), "cpu").run()


def switches(loss):
    """The example's options, and with each that changes what an input holds."""
    cases = [case for declared in loss.inputs.values() for case in declared.role.when if isinstance(case.value, bool)]
    params = {name: value for name, value in loss.example_params.items() if name != "reduction"}
    return [params, *(params | {case.option: case.value} for case in cases)]


@pytest.mark.parametrize("loss", PLOTTED, ids=lambda loss: loss.name)
def test_each_derivative_is_the_slope_of_the_one_before(loss):
    step = 1e-5 if loss.plain else 1e-2
    for params in switches(loss):
        held = {"held": dict.fromkeys(abscissas.describe_curve(loss)["held"], 0.75)} if params.get("log_target") else {}
        below, at, above = (curve(loss, shift, params=params, **held) for shift in (-step, 0, step))
        assert np.isfinite(at["values"]).all() and np.any(at["slopes"])
        for lower, higher in (("values", "slopes"), ("slopes", "second_derivatives")):
            if at[higher] is not None:
                want = np.subtract(above[lower], below[lower]) / (2 * step)
                np.testing.assert_allclose(at[higher], want, rtol=step, atol=step / 2, err_msg=str(params))


@pytest.mark.parametrize(
    "loss", [loss for loss in PLOTTED if "cross" in loss.name.lower() and "focal" not in loss.name.lower()]
)
def test_every_cross_entropy_has_the_same_curve(loss):
    for params in switches(loss):
        reply = curve(loss, params=params)
        np.testing.assert_allclose(reply["values"], np.logaddexp(0, -X), rtol=1e-5, err_msg=loss.name)
        np.testing.assert_allclose(reply["slopes"], -1 / (1 + np.exp(X)), rtol=1e-5, err_msg=loss.name)


def test_most_losses_have_a_curve():
    assert len(PLOTTED) > 90


@pytest.mark.parametrize(
    ("name", "request_", "want"),
    [
        ("mse_loss", {"held": {"target": 100}}, X**2),
        ("gaussian_nll_loss", {"held": {"var": 4}}, (np.log(4) + X**2 / 4) / 2),
        ("poisson_nll_loss", {"held": {"target": 3}}, np.exp(X) - 3 * X),
        ("poisson_nll_loss", {"params": {"log_input": False, "eps": 0}}, np.exp(X) - X),
        ("dpo_loss", {"params": {"beta": 2}}, np.logaddexp(0, -2 * X)),
        ("box_iou_loss", {"params": {"eps": 0}}, 1 - (1 - abs(X)).clip(0) / (1 + abs(X)).clip(max=2)),
    ],
)
def test_values(name, request_, want):
    np.testing.assert_allclose(curve(name, **request_)["values"], want, rtol=1e-10)


def summed(truth: Target, guess: Prediction) -> Terms:
    return Terms((guess - truth) ** 4, "sum")


def averaged(guess: Prediction, truth: Target) -> Terms:
    return Terms((guess - truth) ** 4, "mean")


def classes_first(scores: Logits, ids: ClassIds) -> Tensor:
    return -scores.log_softmax(0).gather(0, ids[None])[0]


def tempered(scores: BinaryLogits, truth: TargetProbabilities, heat: Target) -> Tensor:
    return ((scores / heat).sigmoid() - truth).square().mean(-1)


@pytest.mark.parametrize(
    ("loss", "request_", "values", "slopes"),
    [
        (Loss("a", summed, "", "truth: B, guess: B", {"truth": [1.0], "guess": [2.0]}), {}, X**4, 4 * X**3),
        (Loss("b", averaged, "", "guess: B K, truth: B K", {"guess": [[1.0]], "truth": [[2.0]]}), {}, X**4, 4 * X**3),
        (
            Loss("c", classes_first, "", "scores: K B, ids: B", {"scores": [[1.0], [2.0]], "ids": [0]}, rows="B"),
            {},
            np.logaddexp(0, -X),
            -1 / (1 + np.exp(X)),
        ),
        (
            Loss("d", tempered, "", "scores: B K, truth: B K, heat: ", {"scores": [[1]], "truth": [[1]], "heat": 2}),
            {"held": {"heat": 2}},
            (1 + np.exp(X / 2)) ** -2,
            -np.exp(X / 2) * (1 + np.exp(X / 2)) ** -3,
        ),
    ],
)
def test_a_loss_that_nobody_listed_has_a_curve(loss, request_, values, slopes):
    reply = curve(loss, **request_)
    np.testing.assert_allclose([reply["values"], reply["slopes"]], [values, slopes], rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "request_", "cause"),
    [
        ("ctc_loss", {}, "not a function of one number"),
        ("dpo_loss", {"params": {"loss_type": "aot"}}, "sorts the batch"),
        ("mse_loss", {"held": {"targt": 1}}, "did you mean target"),
        ("huber_loss", {"params": {"delta": -1}}, "delta"),
        ("mse_loss", {"params": {"reduction": "sum"}}, "takes no reduction"),
        ("mse_loss", {"points": 10**6}, "points"),
    ],
)
def test_refusals(name, request_, cause):
    with pytest.raises(InvalidError, match=cause):
        curve(name, **request_)


def test_over_http_what_is_not_finite_is_spelt_out_and_warned_of(http):
    reply = http.post("/v1/losses/binary_cross_entropy/curve", json={"start": -1000, "stop": 0, "points": 2}).json()
    assert curves.CurveReply(**reply).values == ["Infinity", pytest.approx(np.log(2))]
    assert [warning["code"] for warning in reply["warnings"]] == ["not_finite"]
