"""The general causes, on faults that are written here in torch and share no code with the search."""

import inspect
import math
import time

import pytest
import torch
from torch.nn import functional

from benchmarks.causes import calls, formulas, luck
from benchmarks.causes.reports import FORMS, REFERENCES, REPORTS
from lossd.engine.catalogue import example, find
from lossd.limits import Deadline, Limits, under
from lossd.spec import Prediction, Reduction, Target, Terms, loss
from lossd.spec.declaration import LOSSES
from lossd.testing import verify
from lossd.verify import diagnosis

# Against the built-in loss if there is one, from a float32 loss. These are several changes away from its formula.
UNEXPLAINED_REPORTS = {
    *("marlbenchmark/on-policy#47", "awslabs/sockeye#200", "pytorch/vision#5786", "FluxML/model-zoo#147"),
    *("open-mmlab/mmdetection3d#2766", "allenai/open-instruct#535", "piEsposito/blitz-bayesian-deep-learning#15"),
    *("HobbitLong/SupContrast#106", "alexis-jacq/Pytorch-DPPO#3", "julimueller/tl_ssd#4", "ericjang/draw#6"),
    "DeepRegNet/DeepReg#734",  # off by a few roundings, which is too little evidence
}
TESTED_REPORTS = [each for each in REPORTS if each.source not in UNEXPLAINED_REPORTS]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def judged(reference, inputs, params, value, *by):
    grads = dict(zip(by, torch.autograd.grad(value, [inputs[name] for name in by]), strict=True)) if by else {}
    return verify(reference, inputs, params, candidate={"outputs": {"loss": value.detach()}, "grads": grads})


def slugs(verdict):
    return [cause["slug"] for cause in verdict.causes]


def codes(verdict):
    return [warning["code"] for warning in verdict.warnings]


def location_of(function, text):
    lines, first = inspect.getsourcelines(function)
    number = first + next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getfile(function).rpartition('/')[2]}:{number}"


@pytest.fixture
def cauchy():
    @loss("acme.cauchy_for_causes", formula="", shapes="guess: *S, truth: *S", example={"guess": [1], "truth": [0]})
    def cauchy(guess: Prediction, truth: Target, *, scale: float = 1.0, reduction: Reduction = "mean") -> Terms:
        """A robust loss."""
        residual = (guess - truth) / scale
        return Terms(residual.square().log1p(), reduction)

    yield "acme.cauchy_for_causes"
    del LOSSES["acme.cauchy_for_causes"]


def log1p_square(x):
    return (1 + x * x).log().mean()


@pytest.mark.parametrize(
    ("port", "slug", "words"),
    [
        (lambda x, y: log1p_square((x - y) / 1.7) * 1.7**2, "constant-factor", "times scale squared"),
        (lambda x, y: log1p_square((x - y) / 1.7) + math.log(2), "constant-offset", "plus ln 2"),
        (lambda x, y: log1p_square((x - y) * 1.7), "other-option", "its inverse"),
        (lambda x, y: (x - y).cosh().log().mean(), "other-loss", "log_cosh_loss"),
        (lambda x, y: log1p_square((x.sigmoid() - y) / 1.7), "other-input", "guess passed through a sigmoid"),
        (lambda x, y: (1 + ((x - y) / 1.7).abs()).log().mean(), "one-edit", "residual.abs().log1p()"),
        (lambda x, y: log1p_square(x - y / 1.7), "one-edit", "residual = guess - truth / scale"),
    ],
)
def test_each_general_cause_is_found_for_a_plug_in(cauchy, port, slug, words):
    inputs = {"guess": normal(11).requires_grad_(), "truth": normal(11, seed=1)}
    verdict = judged(cauchy, inputs, {"scale": 1.7}, port(*inputs.values()), "guess")
    assert (slugs(verdict)[0], words in verdict.causes[0]["explanation"]) == (slug, True)


def test_an_edit_shows_the_line_of_the_users_function():
    inputs, params = calls.draw("gaussian_nll_loss", 1)
    x, target, var = inputs.values()
    wrong = (var.sqrt().log() + (x - target) ** 2 / var + math.log(2 * math.pi) / 2).mean()
    cause = judged(formulas.gaussian_nll_loss, inputs, params, wrong).causes[0]
    assert cause["location"] == location_of(formulas.gaussian_nll_loss, "misfit =")
    assert cause["before"] == "misfit = (input - target) ** 2 / (2 * var)"
    assert cause["after"] == "misfit = (input - target) ** 2 / var"


def test_another_input_points_at_the_line_that_first_reads_it():
    inputs, params = calls.draw("contrastive_loss", 1)
    wrong = formulas.contrastive_loss(**inputs | {"target": 1 - inputs["target"]}, **params)
    cause = judged(formulas.contrastive_loss, inputs, params, wrong).causes[0]
    assert (cause["slug"], cause["location"]) == ("other-input", location_of(formulas.contrastive_loss, "return"))


def test_a_function_that_works_in_place_is_searched_and_leaves_its_inputs_alone():
    def reference(x, y):
        x -= y
        x.abs_()
        x[0] = 0
        return (x + 1).log().sum()

    inputs = {"x": normal(7), "y": normal(7, seed=1)}
    cause = judged(reference, inputs, {}, ((inputs["x"] - inputs["y"])[1:].abs() + 0.5).log().sum() - math.log(2))
    assert cause.causes[0]["after"] == "(x + 0.5).log().sum()"
    assert torch.equal(inputs["x"], normal(7))


def test_a_detached_step_is_found_in_the_gradient():
    inputs, params = calls.draw("sigmoid_focal_loss", 1)
    logits, targets = inputs["inputs"].requires_grad_(), inputs["targets"]
    fade = (targets - logits.sigmoid()).abs().detach() ** 2
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    verdict = judged("sigmoid_focal_loss", inputs, params, ((0.75 - targets / 2) * fade * entropy).mean(), "inputs")
    assert verdict.checks["outputs.loss"]["ok"]
    assert slugs(verdict)[0] == "one-edit" and ".detach()" in verdict.causes[0]["after"]


def test_a_fault_beside_a_slightly_different_constant_is_named_with_what_it_leaves():
    inputs = {"input": normal(9).requires_grad_(), "target": normal(9, seed=1)}
    wrong = (1.00013 * (inputs["input"] - inputs["target"].abs()) ** 2).mean()
    cause = judged("mse_loss", inputs, {}, wrong, "input").causes[0]
    assert "without its sign" in cause["explanation"] and "That leaves" in cause["explanation"]


def huber_by_minimum(input, target, delta):
    size = (input - target).abs()
    quadratic = size.clamp(max=delta)
    return (0.5 * quadratic**2 + delta * size).mean()


def stable_bce_without_abs(input, target):
    return (input.clamp(min=0) - input * target + (-input).exp().log1p()).mean()


def focal_with_gamma_as_a_factor(inputs, targets, alpha, gamma, reduction):
    p = inputs.sigmoid()
    positive, negative = alpha * (1 - p) * gamma * p.log(), (1 - alpha) * p**gamma * (1 - p).log()
    return -torch.where(targets == 1, positive, negative).mean()


def dice_of_whole_rows(input, target, **_):
    return (1 - (2 * (input * target).sum((1, 2)) + 1e-5) / ((input + target).sum((1, 2)) + 1e-5)).mean()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "port", "words"),
    [
        ("huber_loss", huber_by_minimum, "The term `quadratic` is left out"),
        ("binary_cross_entropy_with_logits", stable_bce_without_abs, "The step `abs` is left out"),
        ("sigmoid_focal_loss", focal_with_gamma_as_a_factor, "Only where targets is 1, `*` is used in place of `**`"),
        ("dice_loss", dice_of_whole_rows, "`sum` runs along axes (1, 2)"),
    ],
)
def test_a_slip_is_found_in_a_port_that_is_written_otherwise_than_the_formula(name, port, words):
    inputs, params = calls.draw(name, 1)
    inputs = dict(list(inputs.items())[:2])
    assert words in judged(name, inputs, params, port(**inputs, **params)).causes[0]["explanation"]


@pytest.mark.extended
def test_slips_in_two_terms_are_both_named():
    inputs, _ = calls.draw("latent_kl", 1)
    mean, log_std = (each.requires_grad_() for each in inputs.values())
    wrong = 0.5 * (mean.abs() + log_std.exp() ** 2 + 2 * log_std - 1).sum(1).mean()
    causes = judged(formulas.latent_kl, inputs, {}, wrong).causes
    assert len(causes) == 2 and all("one of two causes" in cause["explanation"] for cause in causes)
    assert "abs(mean)" in str(causes) and "+ 2 * log_std" in str(causes)


def next_token(logits, labels, shift=1, **options):
    end = labels.shape[1] - shift
    return functional.cross_entropy(logits[:, :end].flatten(0, 1), labels[:, shift:].flatten(), **options)


def by_pieces(logits, labels, rows):
    return torch.stack([next_token(*each) for each in zip(logits.split(rows), labels.split(rows), strict=True)]).mean()


@pytest.mark.parametrize("reference", ["causal_lm_loss", formulas.causal_lm_loss], ids=REFERENCES)
@pytest.mark.parametrize(
    ("port", "slug", "words"),
    [
        (lambda x, y: next_token(x, y, 0), "target-shifted", "missing"),
        (lambda x, y: next_token(x, y, 2), "target-shifted", "twice"),
        (lambda x, y: by_pieces(x, y, 1), "mean-of-batch-means", "Each sequence was averaged"),
        (lambda x, y: by_pieces(x, y, 3), "mean-of-batch-means", "means of several batches"),
        (lambda x, y: next_token(x, y, reduction="none").mean(), "ignored-counted-in-mean", "ignored ones"),
        (lambda x, y: next_token(x, y, reduction="sum"), "sum-for-mean", "added up"),
    ],
)
def test_the_mistakes_of_language_models_are_named(reference, port, slug, words):
    inputs, _ = calls.draw("causal_lm_loss", 1)
    cause = judged(reference, inputs, {}, port(*inputs.values())).causes[0]
    assert (cause["slug"], words in cause["explanation"]) == (slug, True)


@pytest.mark.parametrize(
    ("asked", "computed", "slug"),
    [
        ({"loss_type": "grpo"}, {"loss_type": "bnpo"}, "mean-by-token"),
        ({"loss_type": "bnpo"}, {"loss_type": "grpo"}, "mean-of-batch-means"),
        ({"loss_type": "dapo", "num_items_in_batch": 47}, {"loss_type": "dapo"}, "mean-of-batch-means"),
    ],
)
def test_the_normalisations_of_policy_losses_are_told_apart(asked, computed, slug):
    inputs, params = calls.draw("grpo_loss", 1)
    assert (
        slugs(judged("grpo_loss", inputs, params | asked, formulas.grpo_loss(**inputs, **params | computed)))[0] == slug
    )


def test_causes_that_coincide_get_a_call_that_tells_them_apart():
    inputs = {"input": 3 * normal(9), "target": normal(9, seed=1)}
    verdict = judged("huber_loss", inputs, {"delta": 2.0}, functional.smooth_l1_loss(*inputs.values(), beta=2.0))
    assert "ambiguous" in codes(verdict)
    request = verdict.tiebreak["request"]
    x, y = (torch.tensor(each, dtype=torch.float64) for each in request["inputs"].values())
    delta, results = (
        request["params"]["delta"],
        {each["slug"]: each["outputs.loss"] for each in verdict.tiebreak["results"]},
    )
    assert results["huber-vs-smooth-l1"] == pytest.approx(float(functional.smooth_l1_loss(x, y, beta=delta)))
    assert results["half-factor"] == pytest.approx(float(functional.huber_loss(x, y, delta=delta)) / 2)
    assert delta != 2


def test_too_few_digits_give_a_guess_and_no_cause():
    inputs, params = calls.draw("huber_loss", 0)
    size = (inputs["input"] - inputs["target"]).abs()
    wrong = torch.where(size <= 1.3, size**2 / 2, 1.3 * (size - 1.3)).mean()
    (cause,) = verify("huber_loss", inputs, params, candidate={"outputs": {"loss": round(float(wrong), 4)}}).causes
    assert (cause["slug"], cause["detail"]) == ("unexplained", "too few digits")
    assert "delta * (size - delta)" in cause["explanation"]


def test_printed_terms_are_enough_where_their_mean_is_not():
    inputs, params = calls.draw("huber_loss", 0)
    size = (inputs["input"] - inputs["target"]).abs()
    printed = [round(term, 4) for term in torch.where(size <= 1.3, size**2 / 2, 1.3 * (size - 1.3)).tolist()]
    verdict = verify("huber_loss", inputs, params | {"reduction": "none"}, candidate={"outputs": {"loss": printed}})
    assert slugs(verdict)[0] == "one-edit"


def test_one_float16_number_that_fits_bfloat16_proves_nothing():
    inputs = {"input": torch.tensor([1.0, 2.25]).half(), "target": torch.tensor([0.1, 0.4]).half()}
    verdict = verify("l1_loss", inputs, candidate={"outputs": {"loss": torch.tensor(1.3984375).half()}})
    assert verdict.verdict == "fail" and "lower-precision" not in slugs(verdict)


def test_a_factor_that_is_not_plain_is_no_cause_but_is_pointed_out():
    inputs = {"input": normal(5).requires_grad_(), "target": normal(5, seed=1)}
    (cause,) = judged("mse_loss", inputs, {}, 1.2345 * functional.mse_loss(*inputs.values()), "input").causes
    assert cause["slug"] == "unexplained" and "1.2345 times" in cause["explanation"]


def test_a_search_stops_near_the_deadline_and_says_so():
    request = example(find("complete_box_iou_loss")) | {"grad": False, "candidate": {"outputs": {"loss": [0.31, 7.7]}}}
    task = diagnosis.prepare("complete_box_iou_loss", request, Limits(), "cpu")
    with under(Deadline(1000, started=time.monotonic() - 900)):
        reply = task.run()
    assert reply["verdict"] == "fail" and "search-cut-short" in [warning["code"] for warning in reply["warnings"]]


@pytest.mark.extended
def test_an_edit_is_found_in_a_large_call():
    inputs = {"student_logits": 2 * normal(256, 1000), "teacher_logits": 2 * normal(256, 1000, seed=1)}
    wrong = 9 * functional.cross_entropy(inputs["student_logits"] / 3, (inputs["teacher_logits"] / 3).softmax(1))
    assert judged("distillation_loss", inputs, {"temperature": 3.0}, wrong).causes[0]["after"] == "p * -log_q"


@pytest.mark.extended
@pytest.mark.parametrize("report", TESTED_REPORTS, ids=lambda report: report.source)
def test_faults_from_public_reports_are_explained(report):
    reference, form = next((a, b) for a in REFERENCES for b in FORMS if report.can_be_put(a, b))
    assert report.verdict(reference, form, mended=True).verdict == "pass"
    verdict = report.verdict(reference, form)
    assert report.is_explained_by(verdict), str(verdict)


@pytest.mark.extended
def test_random_wrong_numbers_get_no_cause():
    assert not any(luck.named_causes("float32", 5))
