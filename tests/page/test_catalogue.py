"""What must hold for every loss, so that a new one cannot break the page."""

import re

import pytest

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def losses(client):
    return [client.describe(loss["name"]) for loss in client.losses()]


def test_every_formula_is_typeset(module, losses):
    body = """const { h } = await import("./page/dom.js");
              const typeset = (loss) => h("div", {}, m.formula(loss));
              const broken = (element) => !element.querySelector("math") || /\\\\/.test(element.textContent);
              return given.filter((loss) => broken(typeset(loss))).map((loss) => loss.name)"""
    assert module("formula.js", body, [*losses, {"name": "broken", "formula": r"\frak{x", "symbols": {}}]) == ["broken"]


def test_every_loss_is_described(module, losses):
    body = """const views = await Promise.all(given.map((loss) => m.aboutView(loss, {})));
              return views.map((view) => view.flat(Infinity).map((element) => element?.textContent).join(" "))"""
    for loss, text in zip(losses, module("views/about.js", body, losses), strict=True):
        assert all(name in text for name in (*loss["inputs"], *loss["params"], *loss["related"])), loss["name"]
        assert not re.search(r"undefined[A-Z,]|\[object|`", text), loss["name"]


def test_every_mark_in_a_shape_is_explained(visit, expect, losses):
    page = visit("losses/torch.huber_loss")
    page.get_by_text("Shapes").click()
    marks = {mark for loss in losses for shapes in loss["shapes"] for mark in re.findall(r"[^\w\s:,]", shapes)}
    expect(page.locator("main details .hint code")).to_have_count(len(marks))
    assert set(page.locator("main details .hint code").all_text_contents()) == marks


def test_every_form_starts_from_the_examples_inputs_and_the_default_parameters(module, http, losses):
    body = """const { draftOf } = await import("./page/drafts.js");
              return given.map((loss) => m.callForm(loss, draftOf([loss.name])).read())"""
    for loss, read in zip(losses, module("views/call-form.js", body, losses), strict=True):
        request = {"inputs": {name: each["tensor"] for name, each in read["inputs"].items()}, "params": read["params"]}
        assert request["inputs"] == loss["example"]["inputs"], loss["name"]
        assert request["params"].keys() == loss["params"].keys() - loss["defaults"].keys(), loss["name"]
        assert http.post(f"/v1/losses/{loss['name']}", json=request).is_success, loss["name"]


def test_every_curve_is_drawn_at_both_ends_of_each_slider(module, losses):
    body = """const refused = [];
              for (const loss of given) {
                const curve = m.curve(loss, () => undefined);
                const drawn = () => curve.points({ points: 3 });
                if (!(await drawn())) refused.push(loss.name);
                for (const slider of curve.element.querySelectorAll("[type=range]")) {
                  const start = slider.nextSibling.value;
                  for (const end of ["min", "max"]) {
                    slider.value = slider[end];
                    slider.dispatchEvent(new Event("input"));
                    if (!(await drawn())) refused.push(`${loss.name}: ${slider.ariaLabel} at ${slider.value}`);
                  }
                  slider.nextSibling.value = start;
                }
              }
              return refused"""
    assert module("plots/curve.js", body, [loss for loss in losses if loss["curve"]]) == []


@pytest.mark.parametrize(
    ("typed", "first", "groups"),
    [
        ("BCEWithLogitsLoss", "binary_cross_entropy_with_logits", None),
        ("nn.HuberLoss", "huber_loss", None),
        ("mean squared error", "mse_loss", None),
        ("jax", "optax.cosine_distance", ["Optax"]),
        ("Cross Entropy paddle", "paddle.cross_entropy", ["Paddle"]),
    ],
)
def test_search(visit, expect, typed, first, groups):
    page = visit("networks")
    page.get_by_role("searchbox").fill(typed)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(first)
    assert groups in (None, page.locator("#matches h2").all_text_contents())
