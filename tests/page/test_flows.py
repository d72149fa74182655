import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from tests.programs import program
from tests.servers import serving

pytestmark = pytest.mark.extended

LOGITS, TARGET = torch.tensor([[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]]), torch.tensor([0, 2])
MARKUP = "<img src=x onerror=alert(1)>"
NETWORK = {
    "inputs": {"x": {"shape": [3, 12, 12]}},
    "layers": [
        {"name": "conv", "type": "conv2d", "filters": 4, "kernel": 3},
        {"name": "flat", "type": "flatten"},
        {"name": "dense", "type": "dense", "units": 4},
    ],
    "loss": {"name": "cross_entropy"},
}


def settle(page):
    page.wait_for_selector("h1")
    page.wait_for_selector("[aria-busy]", state="detached")


def box(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def rows(page, label):
    settle(page)
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f'[aria-label="{label}"] tr:has(td)').evaluate_all(script)


def points(page):
    return {float(x): [float(cell) for cell in cells] for x, *cells in rows(page, "Points")}


def run_snippets(curl, python, **variables):
    program("curl")
    options = {"capture_output": True, "text": True, "env": os.environ | variables}
    return subprocess.run(["sh", "-c", curl], **options), subprocess.run([sys.executable, "-c", python], **options)


def test_search_and_browse_by_keyboard(visit, expect):
    page = visit()
    settle(page)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Skip to the content")).to_be_in_viewport()
    for _ in range(5):
        page.keyboard.press("Tab")
    page.keyboard.type("Cross Entropy paddle")
    expect(page.locator("#matches h2")).to_have_text(["Paddle"])
    page.keyboard.press("Control+a")
    page.keyboard.type("huber")
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("huber_loss")
    expect(page.locator("main")).to_be_focused()
    expect(page.locator("math").first).to_contain_text("otherwise")
    assert rows(page, "Parameters")[0][:2] == ["delta", "1"]
    expect(page.locator(".card", has_text="paddle.huber_loss")).to_contain_text("residual")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("slider")).to_be_visible()
    expect(page.get_by_role("link", name="Plot", exact=True)).to_be_focused()


def test_overlay_and_slide(visit, expect):
    page = visit("losses/huber_loss/plot")
    page.get_by_label("Overlay").select_option("smooth_l1_loss")
    page.get_by_role("button", name="Add").click()
    page.get_by_label("beta slider").press("End")
    box(page, "delta").fill("2")
    huber_and_smooth = [2 * (4 - 1), 2, 4**2 / (2 * 5), 4 / 5]
    assert points(page)[4] == huber_and_smooth
    link = page.get_by_role("link", name="Link to this plot").get_attribute("href")
    assert points(visit(link.removeprefix("#/")))[4] == huber_and_smooth

    box(page, "delta").fill("-1")
    expect(box(page, "delta")).to_have_accessible_description(re.compile("delta.*0"))
    assert points(page)[4] == huber_and_smooth[2:]
    box(page, "delta").fill("1")
    page.get_by_role("button", name="Remove smooth_l1_loss").click()
    assert points(page)[4] == [3.5, 1]


def test_the_first_view_shows_what_it_says(visit):
    assert points(visit())[-80] == pytest.approx([80, -1, 64, -1, 16.118, 0], abs=1e-3)


def test_try_pasted_tensors_and_run_the_code(visit, expect):
    page = visit("losses/cross_entropy/try")
    logits = torch.tensor([[1.5, float("-inf"), 0.25], [0.5, 2, -3]], dtype=torch.float64, requires_grad=True)
    want = functional.cross_entropy(logits, TARGET, reduction="sum")
    want.backward()
    box(page, "input").fill(repr(logits))
    box(page, "target").fill("label\n0\n2\n")
    page.get_by_label("reduction").select_option("sum")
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


def test_why_is_mine_different(visit, expect):
    page = visit("losses/cross_entropy/why")
    verdict = page.get_by_role("region", name="Verdict")
    logits = LOGITS.clone().requires_grad_()
    mean, total = (functional.cross_entropy(logits, TARGET, reduction=each) for each in ("mean", "sum"))
    mean.backward()
    for value, gradient, words in [
        (mean.item(), "", "agrees.*float32"),
        (mean, logits.grad, "agrees.*as far as its digits go"),
        (total.item(), "", "differs.*sum-for-mean"),
        (total, "", "differs.*sum-for-mean"),
        (mean + 1e-4, "", "only slightly"),
        (mean, -logits.grad, r"differs.*gradient by input is wrong in 6 of 6"),
        (functional.cross_entropy(LOGITS, TARGET, reduction="none"), "", "should be one number"),
        (12.345678, "", "differs.*unexplained"),
    ]:
        box(page, "Your loss").fill(str(value))
        box(page, "Your gradient by input").fill(str(gradient))
        settle(page)
        assert re.search(words, verdict.text_content()), value

    box(page, "input").fill("[[0, 100]]")
    box(page, "target").fill("0")
    box(page, "Your loss").fill("64.0")
    matching = [call for call, value in rows(page, "Frameworks") if "matches yours" in value]
    assert len(matching) == 1 and re.match("paddle.cross_entropy.*floored at 64", matching[0])


def test_networks(visit, expect, http):
    for units in (4, 7):
        layers = [*NETWORK["layers"][:2], NETWORK["layers"][2] | {"units": units}]
        http.put("/v1/networks/page-shapes", json=NETWORK | {"layers": layers}).raise_for_status()
    page = visit("networks")
    page.get_by_role("link", name="page-shapes").click()
    expect(page.locator(".lead")).to_contain_text(f"Version 2, from JSON layers, with {112 + 577 * 7:,} parameters")
    assert [row[3] for row in rows(page, "Layers")] == ["[batch, 4, 12, 12]", "[batch, 576]", "[batch, 7]"]
    page.get_by_role("link", name="Version 1").click()
    expect(page.locator(".lead")).to_contain_text("Version 1")
    assert ["dense.weight", "parameter", "float32", "[4, 576]"] in rows(page, "Weights")


def test_an_onnx_network_shows_its_names_as_text(visit, http):
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 2]) for name in (MARKUP, "y"))
    graph = helper.make_graph([helper.make_node("Relu", [MARKUP], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    http.put("/v1/networks/page-onnx", content=model, headers={"Content-Type": "application/x-onnx"}).raise_for_status()
    page = visit("networks/page-onnx")
    assert rows(page, "Inputs and outputs")[0] == [MARKUP, "input", "float32", "[rows, 2]"]
    assert rows(page, "Layers")[0][:3] == ["y", "Relu", MARKUP]


def test_the_token_is_asked_for_and_never_shown(visit, expect, tmp_path):
    token = "s3cret-ключ"
    with serving(tmp_path, token=token) as server:
        page = visit("networks", server.url)
        page.get_by_label("Token", exact=True).press("Escape")
        page.get_by_role("button", name="Try again").click()
        for attempt, complaint in (("wrong", ""), (token, "That is not this server's token.")):
            expect(page.locator("#token-error")).to_have_text(complaint)
            page.get_by_label("Token", exact=True).fill(attempt)
            page.keyboard.press("Enter")
        command = page.locator("pre").text_content()
        assert token not in page.content()
        assert json.loads(run_snippets(command, "", LOSSD_TOKEN=token)[0].stdout)["version"] == 1
        page.reload()
        expect(page.get_by_role("link", name="first")).to_be_visible()
        page.goto(f"{server.url}/#/losses/l1_loss/try")
        expect(page.locator("output")).to_be_visible()
    box(page, "input").fill("[1, 2, 3]")
    expect(page.locator(".result")).to_contain_text("the server does not answer")


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_every_view_fits_a_phone(visit, expect, http, scheme, dark):
    http.put("/v1/networks/page-phone", json=NETWORK).raise_for_status()
    page = visit(viewport={"width": 340, "height": 700}, color_scheme=scheme)
    tabs = [f"losses/keras.SparseCategoricalFocalCrossentropy/{tab}" for tab in ("about", "plot", "try")]
    for address in ("", *tabs, "losses/cross_entropy/why", "losses/complete_box_iou_loss", "networks/page-phone"):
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
