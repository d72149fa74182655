import pytest

from tests.programs import program

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    """Not for longer than a module: while Playwright is open, no other test can run an event loop."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def visit(browser, server):
    """Opens an address of the page in a new tab. An exception, a breach of the policy or a foreign request fails."""
    tabs, faults = [], []

    def open_tab(address="", url=server.url, **options):
        page = browser.new_page(**options)
        tabs.append(page)
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        page.on("response", lambda reply: reply.status < 400 or "/v1/" in reply.url or faults.append(reply.url))
        page.goto(f"{url}/#/{address}")
        return page

    yield open_tab
    for page in tabs:
        page.close()
    assert not faults


@pytest.fixture(scope="module")
def module(browser, server):
    """Runs `body` on the exports of one of the page's modules, as `m`, and on `given`."""
    page = browser.new_page()
    page.goto(f"{server.url}/#/networks")

    def run(path, body, given=None):
        return page.evaluate(f"async (given) => {{ const m = await import('./page/{path}'); {body} }}", given)

    return run
