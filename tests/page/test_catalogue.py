"""What must hold for every loss, so that a new one cannot break the page."""

import re

import numpy as np
import pytest

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def losses(client):
    return [client.describe(loss["name"]) for loss in client.losses()]


def test_every_formula_is_typeset(module, losses):
    body = """const typeset = (loss) => m.formula(loss.formula);
              const broken = (element) => !element.querySelector("math") || /\\\\/.test(element.textContent);
              return given.filter((loss) => broken(typeset(loss))).map((loss) => loss.name)"""
    assert module("formula.js", body, [*losses, {"name": "broken", "formula": r"\frak{x"}]) == ["broken"]


def test_every_loss_is_described(module, losses):
    body = """const views = await Promise.all(given.map(m.aboutView));
              return views.map((view) => view.flat(Infinity).map((element) => element?.textContent).join(" "))"""
    for loss, text in zip(losses, module("views/about.js", body, losses), strict=True):
        assert all(name in text for name in (*loss["inputs"], *loss["params"], *loss["related"])), loss["name"]
        assert not re.search(r"undefined[A-Z,]|\[object|`", text), loss["name"]


def test_every_form_starts_from_the_example(module, http, losses):
    body = """const view = m.callView(given, (request) => JSON.stringify(request));
              await new Promise((resolve) => setTimeout(resolve));
              return JSON.parse(view.querySelector(".result").textContent)"""
    for loss in losses:
        path, request = f"/v1/losses/{loss['name']}", module("views/call.js", body, loss)
        reply = http.post(path, json=request)
        assert reply.is_success and reply.json() == http.post(path, json=loss["example"]).json(), loss["name"]


def test_every_curve_has_the_slope_of_its_values(module, losses):
    step, xs = 0.01, np.array([-2.3, -0.4, 0.7, 1.6])
    body = "return m.kindOf(given[0]) && m.sweep(...given)"
    switches = ("from_logits", "with_logits", "use_softmax")
    plotted = 0
    for loss in losses:
        required = {name: value for name, value in loss["example"]["params"].items() if name not in loss["defaults"]}
        flipped = {name: not value for name, value in loss["defaults"].items() if name in switches}
        for params in [required] + [required | flipped] * bool(flipped):
            if curve := module("plots/sweeps.js", body, [loss, params, [*xs - step, *xs, *xs + step]]):
                below, _, above = np.reshape(curve["values"], (3, -1))
                slopes = np.reshape(curve["slopes"], (3, -1))[1]
                np.testing.assert_allclose(slopes, (above - below) / (2 * step), atol=2e-3, err_msg=loss["name"])
                assert slopes[0] < 0, loss["name"]
                if "cross" in loss["name"].lower() and "focal" not in loss["name"].lower():
                    np.testing.assert_allclose(below, np.logaddexp(0, step - xs), rtol=1e-4, err_msg=loss["name"])
                plotted += 1
    assert plotted > 60
