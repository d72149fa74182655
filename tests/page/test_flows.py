import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests.page.reading import MARKUP, NETWORK, box, paste, points, rows, settle, verdict
from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.extended

TOKEN = "s3cret-ключ"
TARGET = torch.tensor([0, 2])


def run_snippets(curl, python, **variables):
    program("curl")
    options = {"capture_output": True, "text": True, "env": os.environ | variables}
    return subprocess.run(["sh", "-c", curl], **options), subprocess.run([sys.executable, "-c", python], **options)


def test_try_pasted_tensors_and_run_the_code(visit, expect):
    page = visit("losses/cross_entropy/try")
    logits = torch.tensor([[1.5, float("-inf"), 0.25], [0.5, 2, -3]], dtype=torch.float64, requires_grad=True)
    want = functional.cross_entropy(logits, TARGET, reduction="sum")
    want.backward()
    box(page, "input").fill(repr(logits))
    box(page, "target").fill("label\n0\n2\n")
    page.get_by_label("reduction").select_option("sum")
    page.get_by_label("Second derivatives by input").check()
    p = logits.detach().softmax(1).float()
    second = [[float(cell) for cell in row] for row in rows(page, "second derivatives by input")]
    torch.testing.assert_close(torch.tensor(second), p * (1 - p))
    gradient = [[float(cell) for cell in row] for row in rows(page, "gradient by input")]
    torch.testing.assert_close(torch.tensor(gradient), logits.grad.float())
    expect(page.get_by_text("Read as shape [2], without the heading")).to_be_visible()
    curl, python = run_snippets(*page.locator("pre").all_text_contents())
    answers = page.locator("output").inner_text(), json.loads(curl.stdout)["outputs"]["loss"]["data"][0]
    assert [*map(float, answers), float(python.stdout.split()[0])] == pytest.approx([want.item()] * 3, rel=1e-14)

    box(page, "input").fill("0.7\t0.2\t0.1\n0.1\t0.1\t0.8")
    expect(page.locator(".notice.warning")).to_contain_text("probabilities")
    page.get_by_role("link", name="Why is mine different?").click()
    expect(box(page, "Your loss")).to_be_visible()
    expect(box(page, "target")).to_have_value("label\n0\n2\n")


def test_an_error_stands_at_its_field_and_no_answer_is_left(visit, expect):
    page = visit("losses/cross_entropy/try")
    for label, text, cause in [
        ("target", "[0, 7]", "3 classes"),
        ("target", "", "required"),
        ("input", f"[{MARKUP}]", "“<img” is not a number"),
        ("label_smoothing", "2", "label_smoothing.*1"),
        ("label_smoothing", "0,1", "such as 0.5"),
    ]:
        field = box(page, label)
        good = field.input_value()
        field.fill(text)
        expect(field).to_have_accessible_description(re.compile(cause))
        assert (page.locator("[aria-invalid=true]").count(), page.locator("output").count()) == (1, 0)
        field.fill(good)
        expect(page.locator("output")).to_be_visible()
        assert page.locator("[aria-invalid=true]").count() == 0


def test_text_stays_text(visit, expect, module, http):
    page = visit(f"losses/{MARKUP}")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0

    text = "'$(echo a)`echo b`\"\\\n'"
    request = {"inputs": {"input": [1.0], "target": [0.0]}, "params": {text: None}}
    body = "return [m.asCurl('v1/losses/l1_loss', given), m.asPython('l1_loss', given)]"
    snippets = module("snippets.js", body, request)
    curl, python = run_snippets(*snippets)
    refusal = http.post("/v1/losses/l1_loss", json=request).json()
    assert "$(echo a)" in refusal["error"]
    assert json.loads(curl.stdout) == refusal
    assert refusal["error"] in python.stderr


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with a token and the example plug-in."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "examples/plugin"), prepend=os.pathsep)
        with serving(tmp_path_factory.mktemp("guarded"), token=TOKEN, plugins="acme_losses") as server:
            yield server


def test_a_plug_in_is_found_described_plotted_and_verified(visit, expect, guarded):
    page = visit("", guarded.url)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    settle(page)
    page.get_by_role("searchbox").fill("lorentzian")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("acme.cauchy")
    expect(page.locator(".symbols dd")).to_have_text(["input", "target", "scale"])
    page.get_by_role("link", name="Plot", exact=True).click()
    box(page, "scale").fill("2")
    assert points(page)[4] == pytest.approx([math.log(5), 0.4])
    page.get_by_role("link", name="Why is mine different?").click()
    paste(page, {"input": "[1, 3]", "target": "[0, 0]", "Your loss": math.log(20)})
    assert "sum-for-mean" in verdict(page)
    page.goto(f"{guarded.url}/#/losses/acme.poly1/plot?with=cross_entropy")
    expect(page.get_by_label("epsilon slider")).to_be_visible()
    assert points(page)[0] == pytest.approx([math.log(2) + 0.5, -0.75, math.log(2), -0.5])


def test_the_token_is_asked_for_and_never_shown(visit, expect, guarded):
    page = visit("networks", guarded.url)
    page.get_by_label("Token", exact=True).press("Escape")
    page.get_by_role("button", name="Try again").click()
    for attempt, complaint in (("wrong", ""), (TOKEN, "That is not this server's token.")):
        expect(page.locator("#token-error")).to_have_text(complaint)
        page.get_by_label("Token", exact=True).fill(attempt)
        page.keyboard.press("Enter")
    command = page.locator("pre").text_content()
    assert TOKEN not in page.content()
    assert json.loads(run_snippets(command, "", LOSSD_TOKEN=TOKEN)[0].stdout)["version"] == 1
    page.reload()
    expect(page.get_by_role("link", name="first")).to_be_visible()


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_every_view_fits_a_phone(visit, expect, http, scheme, dark):
    http.put("/v1/networks/page-phone", json=NETWORK).raise_for_status()
    page = visit(viewport={"width": 340, "height": 700}, color_scheme=scheme)
    tabs = [f"losses/keras.SparseCategoricalFocalCrossentropy/{tab}" for tab in ("about", "plot", "try")]
    for address in (
        "",
        *tabs,
        "losses/cross_entropy/why",
        "losses/complete_box_iou_loss",
        "networks/page-phone",
        "networks/page-phone/verify",
    ):
        page.evaluate(
            "address => { location.hash = address; return new Promise(requestAnimationFrame) }", f"/{address}"
        )
        settle(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 340, address
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.findall(r"\d+", background)[0]) < 128) == dark
    page.get_by_text("Find a loss").click()
    page.get_by_role("searchbox").fill("bce")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("binary_cross_entropy")
    expect(page.get_by_role("searchbox")).to_be_hidden()
