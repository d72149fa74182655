"""Why is mine different? The verdicts are the server's, on numbers as torch prints them."""

import json
import re

import pytest
import torch
from torch.nn import functional

from tests.page.reading import box, paste, rows, settle, verdict

pytestmark = pytest.mark.extended

LOGITS, TARGET = torch.tensor([[2.0, 0.5, -1.0], [0.1, 0.2, 3.0]]), torch.tensor([0, 2])


def matching(page):
    return [call for call, value in rows(page, "Frameworks") if "matches yours" in value]


def test_verdicts_and_causes(visit):
    page = visit("losses/cross_entropy/why")
    logits = LOGITS.clone().requires_grad_()
    mean, total = (functional.cross_entropy(logits, TARGET, reduction=each) for each in ("mean", "sum"))
    mean.backward()
    for value, gradient, words in [
        (mean.item(), "", "agrees.*assumed-float32"),
        (repr(mean), logits.grad, "agrees.*printed-digits"),
        (f"loss: {total:.4f}", "", "differs.*sum-for-mean"),
        ([mean.item() + 1e-4], "", "differs.*is 0.17"),
        (repr(mean), -logits.grad, r"differs.*gradient by input is wrong in 6 of 6"),
        (functional.cross_entropy(LOGITS, TARGET, reduction="none"), "", "should be one number"),
    ]:
        paste(page, {"Your loss": value, "Your gradient by input": gradient})
        assert re.search(words, verdict(page)), value


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_what_torch_prints_passes_and_a_wrong_print_does_not(visit, dtype):
    page, random = visit("losses/mse_loss/why"), torch.Generator().manual_seed(0)
    x, y = (10 * torch.randn(2, 4, generator=random)).to(dtype)
    loss = functional.mse_loss(x, y)
    paste(page, {"input": repr(x), "target": repr(y)})
    for value, words in [
        (repr(loss), "Yours agrees"),
        (loss.item(), "Yours agrees"),
        (repr(loss * 4), "Yours differs"),
    ]:
        paste(page, {"Your loss": value})
        assert words in verdict(page), value


def test_the_zeros_at_the_end_of_a_print_count(visit):
    page = visit("losses/l1_loss/why")
    for x, printed, words in [
        ("[1.774321]", "1.7700", "Yours differs"),
        ("[3.00002]", "loss: 3.0000", "Yours agrees"),
        ("tensor([15.4100])", "15.410039901733398", "Yours agrees"),
        ("[15.41]", "15.410039901733398", "Yours differs"),
    ]:
        paste(page, {"input": x, "target": "[0]", "Your loss": printed})
        assert words in verdict(page), (x, printed)
    paste(page, {"Inputs' decimals": 2})
    assert "Yours agrees" in verdict(page)


def test_the_page_shows_whatever_verdict_the_server_gives(visit):
    page = visit("losses/l1_loss/why")
    page.route("**/verify", lambda route: route.fulfill(json=route.fetch().json() | {"verdict": "suspect"}))
    paste(page, {"input": "[1]", "target": "[0]", "Your loss": 1})
    assert "may be wrong" in verdict(page)


def test_the_frameworks_compute_in_the_type_of_the_verdict(visit, expect):
    page, logits = visit("losses/cross_entropy/why"), [[12.0, 0, 1], [0, 11, 2]]
    mine = functional.cross_entropy(torch.tensor(logits), torch.tensor([0, 1])).item()
    paste(page, {"input": logits, "target": "0 1", "Your loss": mine})
    assert any(call.startswith("torch.") for call in matching(page))
    assert not any(call.startswith("cross_entropy") for call in matching(page))
    page.get_by_label("Computed in").select_option("float64")
    assert not any(call.startswith("torch.") for call in matching(page))
    (_, reference), *others = (re.split("float", value, maxsplit=1)[::-1] for _, value in rows(page, "Frameworks"))
    assert all(digits != reference for badges, digits in others if "value differs" in badges)

    page.get_by_label("Computed in").select_option("automatic")
    paste(page, {"input": "[[0, 100]]", "target": 0, "Your loss": "64.0"})
    (only,) = matching(page)
    assert re.match("paddle.cross_entropy.*floored at 64", only)
    page.get_by_role("link", name="paddle.cross_entropy").last.click()
    expect(page.locator("h1")).to_have_text("paddle.cross_entropy")
    expect(box(page, "label")).to_have_value("0")
    assert "Yours agrees" in verdict(page)
    page.go_back()
    expect(box(page, "target")).to_have_value("0")


def test_no_parameter_is_in_force_out_of_sight(visit, expect):
    page = visit("losses/huber_loss/why", viewport={"width": 400, "height": 800})
    x, y = torch.tensor([0.5, 3.25, -7.0]), torch.zeros(3)
    paste(page, {"input": x.tolist(), "target": y.tolist(), "Your loss": functional.huber_loss(x, y).item()})
    assert "Yours agrees" in verdict(page)
    page.get_by_text("Parameters").click()
    box(page, "delta").fill("2")
    page.reload()
    expect(box(page, "delta")).to_be_hidden()
    expect(page.locator("summary", has_text="Parameters")).to_contain_text("delta=2")
    assert "Yours differs" in verdict(page)
    page.get_by_role("button", name="Back to the example").click()
    expect(page.locator("summary", has_text="Parameters")).to_contain_text("all at their defaults")


def test_one_edit_shows_the_line_before_and_after(visit, http):
    corners = torch.rand(2, 6, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    one, other = torch.cat([corners[..., :2], corners[..., :2] + 1 + 3 * corners[..., 2:]], -1)

    def area(low, high):
        return (high - low).prod(-1)

    shared = area(one[:, :2].maximum(other[:, :2]), one[:, 2:].minimum(other[:, 2:]))
    hull = area(one[:, :2].minimum(other[:, :2]), one[:, 2:].maximum(other[:, 2:]))
    union = area(one[:, :2], one[:, 2:]) + area(other[:, :2], other[:, 2:]) - shared
    mine = 1 - shared / (union + 1e-7) + (hull - union) / (union + 1e-7)
    inputs = {"boxes1": one.tolist(), "boxes2": other.tolist()}
    request = {"inputs": inputs, "candidate": {"outputs": {"loss": mine.tolist()}}}
    cause = http.post("/v1/losses/generalized_box_iou_loss/verify", json=request).json()["causes"][0]

    page = visit("losses/generalized_box_iou_loss/why")
    paste(page, inputs | {"Your loss": mine.tolist()})
    assert "one-edit" in verdict(page) and verdict(page).count(cause["before"]) == 1
    assert page.locator(".edit dd").all_text_contents()[:2] == [cause["before"], cause["after"]]
    assert page.locator(".edit mark").all_text_contents()[:2] == ["hull", "union"]


def test_where_two_causes_fit_an_input_is_given_that_tells_them_apart(visit):
    page = visit("losses/mse_loss/why")
    paste(page, {"input": "[1.5, 3.25]", "target": "[0.25, 0]", "Your loss": 12.125})
    results = dict(rows(page, "What each cause would give"))
    lines = (line.split(" = ") for line in page.locator(".result pre").text_content().splitlines())
    inputs = {name: torch.tensor(json.loads(value)) for name, value in lines}
    assert float(results["sum-for-mean"]) == pytest.approx(functional.mse_loss(**inputs, reduction="sum").item())
    assert float(results["half-factor"]) == pytest.approx(2 * functional.mse_loss(**inputs).item())


def test_second_derivatives_are_checked(visit):
    page = visit("losses/mse_loss/why")
    page.get_by_text("Other derivatives").click()
    paste(page, {"input": "[1, 2]", "target": "[0, 0]", "Your second derivatives by input": "[1, 1]"})
    assert "Yours agrees" in verdict(page)
    paste(page, {"Your second derivatives by input": "[1, 7]"})
    assert "second derivative by input is wrong in 1 of 2" in verdict(page)


def test_a_request_that_hangs_leaves_no_verdict_and_can_be_made_again(visit, expect):
    page = visit("losses/l1_loss/why")
    paste(page, {"input": "[1]", "target": "[0]", "Your loss": 1})
    assert "Yours agrees" in verdict(page)
    page.route("**/verify", lambda route: None, times=1)
    with page.expect_request("**/verify"):
        paste(page, {"Your loss": 2})
    expect(page.locator(".result")).to_contain_text("The server has not answered yet")
    expect(page.get_by_text("Yours agrees")).to_have_count(0)
    page.get_by_role("button", name="Try again").click()
    assert "Yours differs" in verdict(page)


def test_what_the_browser_cannot_keep_is_said_to_be_at_risk(visit, expect):
    page = visit("losses/l1_loss/why")
    settle(page)
    page.evaluate("""() => {
        for (let size = 2 ** 22, key = 0; size >= 1; key++) {
            try { sessionStorage.setItem(key, "x".repeat(size)) } catch { size /= 2 }
        }
    }""")
    paste(page, {"input": json.dumps([1] * 30), "target": json.dumps([0] * 30), "Your loss": 1})
    expect(page.get_by_text("a reload will lose it")).to_be_visible()
    assert "Yours agrees" in verdict(page)
