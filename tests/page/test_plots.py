import re

import pytest

from tests.page.reading import box, points, settle

pytestmark = pytest.mark.extended


def overlay(page, name):
    cards = page.locator(".curve")
    settle(page)
    count = cards.count()
    page.get_by_label("Overlay").select_option(name)
    page.get_by_role("button", name="Add").click()
    cards.nth(count).wait_for()
    return cards.nth(count)


def test_the_address_is_the_plot(visit, expect):
    page = visit("losses/huber_loss/plot")
    overlay(page, "smooth_l1_loss")
    box(page, "delta").fill("2")
    page.get_by_label("To", exact=True).fill("16")
    page.get_by_label("beta slider").press("End")
    expect(page).to_have_url(re.compile("beta=5"))
    box(overlay(page, "huber_loss"), "delta").fill("3")
    want = [2 * (4 - 1), 2, 4**2 / (2 * 5), 4 / 5, 3 * (4 - 1.5), 3]
    assert points(page)[4] == want
    copy = visit(page.url.partition("#/")[2])
    assert points(copy) == points(page)

    page.get_by_role("button", name="Remove smooth_l1_loss").click()
    page.reload()
    assert points(page)[4] == want[:2] + want[4:]


def test_a_refused_parameter_takes_away_only_its_own_curve(visit, expect):
    page = visit("losses/huber_loss/plot?with=l1_loss&huber_loss.delta=-1")
    expect(box(page, "delta")).to_have_accessible_description(re.compile("delta.*0"))
    assert points(page)[4] == [4, 1]


@pytest.mark.parametrize("query", ["with=", "with=,,", "with=nonsense,cross_entropy", "huber_loss.delta=&zzz"])
def test_a_damaged_address_still_gives_the_plot(visit, query):
    page = visit(f"losses/huber_loss/plot?{query}")
    assert points(page)[4] == [3.5, 1]
    assert page.get_by_text("Left out: nonsense, cross_entropy").count() == ("nonsense" in query)


def test_an_overlay_of_the_same_loss_coincides_with_it(visit):
    assert points(visit("losses/huber_loss/plot?with=paddle.huber_loss,torch.huber_loss"))[4] == [3.5, 1] * 3
    page = visit("losses/huber_loss/plot?huber_loss.delta=3")
    overlay(page, "keras.Huber")
    assert points(page)[4] == [7.5, 3] * 2


def test_the_first_view_shows_what_it_says(visit, expect):
    page = visit()
    assert points(page)[-80] == pytest.approx([80, -1, 64, -1, 16.118, 0], abs=1e-3)
    expect(page.get_by_text("Second derivative")).to_be_hidden()
    page.get_by_label("from_logits").check()
    page.reload()
    assert points(page)[-80][4:] == [80, -1]


def test_axes_are_labelled_with_all_their_digits(visit, expect):
    page = visit("networks")
    page.evaluate("""() => {
        const draw = CanvasRenderingContext2D.prototype.fillText;
        window.labels = new Set();
        CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
            labels.add(text);
            draw.call(this, text, x, y);
        };
        location.hash = "/losses/mse_loss/plot?from=250000&to=250001";
    }""")
    expect(page.get_by_role("img", name="Second derivative against the error")).to_be_visible()
    settle(page)
    page.wait_for_function("() => labels.has('250000.5')")
    losses = {float(label) for label in page.evaluate("[...labels]") if "e+10" in label}
    assert len(losses) > 2 and all(250_000**2 - 2e5 <= loss <= 250_001**2 + 2e5 for loss in losses)
