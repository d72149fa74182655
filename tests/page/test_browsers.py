"""A whole visit by keyboard alone, in each browser, through nginx with a path prefix."""

import time
from contextlib import contextmanager
from functools import partial

import pytest

from tests.page.firefox import firefox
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


@pytest.fixture(params=["chromium", "firefox"])
def open_tab(request, tmp_path):
    if request.param == "chromium":
        yield partial(request.getfixturevalue("visit"), "")
        return
    with firefox(tmp_path) as tab:
        yield lambda url: tab.goto(f"{url}/") or tab


def text(page, selector):
    """Once nothing is being worked out."""
    read = f"document.querySelector('[aria-busy]') ? null : document.querySelector({selector!r})?.textContent"
    deadline = time.monotonic() + 120
    while (found := page.evaluate(read)) is None:
        assert time.monotonic() < deadline, page.evaluate("document.querySelector('main').innerText")
        time.sleep(0.1)
    return found


def tab_to(page, name, key="Tab"):
    """Fails where the keyboard cannot reach a control soon, or where that does not show that it has the focus."""
    focused = "(it => it.ariaLabel ?? (it.labels?.[0] ?? it).textContent)(document.activeElement)"
    text(page, "h1")
    for _ in range(16):
        if page.evaluate(focused) == name:
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
        page.keyboard.press(key)
    pytest.fail(f"{key} does not reach {name}")


def use(page, name, key="Enter", by="Tab"):
    tab_to(page, name, by)
    page.keyboard.press(key)


def retype(page, name, typed):
    use(page, name, "Control+a")
    page.keyboard.type(typed)


def test_a_visit(open_tab, proxy):
    with proxy() as url:
        page = open_tab(url)
        retype(page, "Search the losses", "nn.HuberLoss")
        assert "match" in text(page, "#found")
        for key in ("ArrowDown", "Enter"):
            page.keyboard.press(key)
        assert text(page, "main:focus h1.name") == "huber_loss"
        assert "otherwise" in text(page, "math")

        use(page, "Plot")
        text(page, ".chart canvas")
        use(page, "delta slider", "End")
        use(page, "Add")
        assert "keras.Huber" in text(page, ".curve + .curve")
        assert text(page, ".numbers tbody tr:last-child") == "4" + "84" * 2  # the error, then losses and gradients

        use(page, "Why is mine different?", by="Shift+Tab")
        text(page, ".own")
        retype(page, "input", "0.31 4.27")
        retype(page, "target", "0 0")
        retype(page, "Your loss", "loss: 3.81805")
        assert "sum-for-mean" in text(page, ".cause")

    retype(page, "Your loss", "1.909025")
    assert "the server does not answer" in text(page, ".result")
    with proxy():
        use(page, "Try again")
        assert "Yours agrees" in text(page, ".verdict")
        page.reload()
        assert "Yours agrees" in text(page, ".verdict")
        assert page.evaluate("document.querySelector('textarea').value") == "0.31 4.27"
        use(page, "Try")
        assert f"curl '{url}/v1/losses/huber_loss'" in text(page, "pre")
