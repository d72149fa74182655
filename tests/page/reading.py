"""Reading the page as its user does."""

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


def paste(page, texts):
    for label, text in texts.items():
        box(page, label).fill(str(text))


def verdict(page):
    settle(page)
    return page.get_by_role("region", name="Verdict").text_content()
