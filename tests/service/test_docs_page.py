"""`/docs` in a browser, and the whole server behind a proxy that gives it a path prefix."""

import re
from pathlib import Path

import httpx
import pytest

from tests.programs import free_ports, nginx, program
from tests.servers import serving
from tests.service.calls import SMALL, loss

pytestmark = pytest.mark.extended

TOKEN = "pässwörd-鍵"
MANUAL = Path(__file__).parents[2] / "docs/deployment.md"


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    """The address of a server with a token, behind the manual's configuration for a prefix."""
    folder, [port] = tmp_path_factory.mktemp("prefixed"), free_ports(1)
    [location] = re.findall(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    with serving(folder, token=TOKEN) as server:
        config = f"server {{ listen 127.0.0.1:{port}; {location.replace(':8000', f':{server.port}')} }}"
        with nginx(config, folder, f"http://127.0.0.1:{port}/lossd/readyz"):
            yield f"http://127.0.0.1:{port}/lossd"


def test_calls_and_redirects_stay_under_the_prefix(prefixed):
    with httpx.Client(headers={"authorization": f"Bearer {TOKEN}".encode()}, follow_redirects=True, timeout=60) as http:
        assert loss(http.post(f"{prefixed}/v1/losses/mse_loss/", json=SMALL)) == 2.5
        assert http.get(f"{prefixed}/docs/").url == f"{prefixed}/docs"
        assert "<html" in http.get(prefixed).text


def test_a_browser_can_try_routes_with_a_token_of_any_letters(prefixed):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        page, elsewhere = browser.new_page(), []
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(prefixed), lambda route: elsewhere.append(route) or route.abort())
        page.goto(f"{prefixed}/docs")
        page.get_by_role("button", name="Authorize").click()
        page.locator(".auth-container input").fill(TOKEN)
        page.locator(".auth-container button.authorize").click()
        page.locator(".auth-container button.btn-done").click()
        for tag, path, shown in ("plain losses", "huber_loss", '"totals"'), ("verify", "{name}/vectors", '"allowed"'):
            page.locator(f'.opblock-tag[data-tag="{tag}"]').click()
            route = page.locator(".opblock", has=page.locator(f'[data-path="/v1/losses/{path}"]'))
            route.locator(".opblock-summary-control").click()
            route.get_by_role("button", name="Try it out").click()
            for name in route.get_by_placeholder("name").all():
                name.fill("mse_loss")  # whose vectors are quick to make
            route.get_by_role("button", name="Execute").click()
            expect(route.locator(".live-responses-table")).to_contain_text(shown, timeout=120_000)
    assert not elsewhere
