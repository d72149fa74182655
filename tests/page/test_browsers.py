"""A whole visit by keyboard alone, in each browser, through nginx with a path prefix."""

from contextlib import contextmanager

import pytest

from tests.page.reading import box, points, settle, verdict
from tests.programs import free_ports, program, running

pytestmark = pytest.mark.extended

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port};
    location /tools/lossd/ {{ proxy_pass {server}/; proxy_set_header Host $http_host; }}
  }}
}}
"""


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, playwright):
    if request.param == "chromium":
        launched = playwright.chromium.launch(executable_path=program("chromium"))
    else:  # this channel drives a stock Firefox, over WebDriver BiDi
        launched = playwright.firefox.launch(channel="moz-firefox", executable_path=program("firefox-esr"))
    yield launched
    launched.close()


@pytest.fixture
def proxy(server, tmp_path):
    (port,) = free_ports(1)
    url, config = f"http://127.0.0.1:{port}/tools/lossd", tmp_path / "nginx.conf"
    config.write_text(NGINX.format(folder=tmp_path, port=port, server=server.url))

    @contextmanager
    def start():
        with running([program("nginx"), "-e", "stderr", "-c", config], tmp_path / "nginx.log", f"{url}/healthz"):
            yield url

    return start


def tab_to(page, target, key="Tab"):
    """Fails where the keyboard cannot reach it soon, or where it does not show that it has the focus."""
    settle(page)
    for _ in range(16):
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") != "none"
            return
        page.keyboard.press(key)
    pytest.fail(f"{key} does not reach {target}")


def retype(page, label, text):
    tab_to(page, box(page, label))
    page.keyboard.press("Control+a")
    page.keyboard.type(text)


def test_a_visit(visit, expect, proxy):
    unemulated = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")
    with proxy() as url:
        page = visit("", url, **unemulated)  # Firefox ESR cannot emulate those
        tab_to(page, page.get_by_role("searchbox"))
        page.keyboard.type("nn.HuberLoss")
        settle(page)
        for key in ("ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text("huber_loss")
        expect(page.locator("main")).to_be_focused()
        expect(page.locator("math").first).to_contain_text("otherwise")

        tab_to(page, page.get_by_role("link", name="Plot", exact=True))
        page.keyboard.press("Enter")
        tab_to(page, page.get_by_label("delta slider"))
        page.keyboard.press("End")
        tab_to(page, page.get_by_role("button", name="Add"))
        page.keyboard.press("Enter")
        expect(page.locator(".curve")).to_have_count(2)
        assert points(page)[4] == [8, 4] * 2
        expect(page.get_by_role("img", name="Loss against the error")).to_be_visible()

        tab_to(page, page.get_by_role("link", name="Why is mine different?"), "Shift+Tab")
        page.keyboard.press("Enter")
        retype(page, "input", "0.31 4.27")
        retype(page, "target", "0 0")
        retype(page, "Your loss", "loss: 3.81805")
        assert "sum-for-mean" in verdict(page)

    retype(page, "Your loss", "1.909025")
    expect(page.locator(".result")).to_contain_text("the server does not answer")
    with proxy():
        tab_to(page, page.get_by_role("button", name="Try again"))
        page.keyboard.press("Enter")
        assert "Yours agrees" in verdict(page)
        page.reload()
        expect(box(page, "input")).to_have_value("0.31 4.27")
        assert "Yours agrees" in verdict(page)
        tab_to(page, page.get_by_role("link", name="Try", exact=True))
        page.keyboard.press("Enter")
        expect(page.locator("pre").first).to_contain_text(f"curl '{url}/v1/losses/huber_loss'")
