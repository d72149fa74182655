import re
from importlib.resources import files
from pathlib import Path
from urllib.parse import urljoin

import pytest

REFERENCE = re.compile(r"""(?:(?:src|href)="(?=page/)|from "(?=\.)|\burl\(["'](?!data:))([^"']+)""")


def test_everything_that_the_page_loads_is_served_and_nothing_else_is_shipped(http):
    waiting, seen = ["/"], set()
    while waiting:
        path = waiting.pop()
        reply = http.get(path)
        assert reply.status_code == 200, path
        if path.endswith(".js"):
            assert reply.headers["content-type"].startswith("text/javascript")
        found = {urljoin(path, target) for target in REFERENCE.findall(reply.text)} - seen
        seen |= found
        waiting += found
    folder = Path(str(files("lossd"))) / "page"
    shipped = {f"/page/{path.relative_to(folder).as_posix()}" for path in folder.rglob("*.*")}
    assert shipped - seen == {"/page/index.html", "/page/vendor/README.md"}


def test_each_vendored_library_has_its_licence(http):
    libraries = [each.name for each in (files("lossd") / "page/vendor").iterdir() if each.is_dir()]
    assert libraries
    for library in libraries:
        assert "Copyright" in http.get(f"/page/vendor/{library}/LICENSE").text


@pytest.mark.parametrize("path", ["/", "/page/index.html", "/page/icon.svg"])
def test_the_policy_allows_only_the_servers_own_files(http, path):
    policy = dict(rule.split(" ", 1) for rule in http.get(path).headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert {sources for name, sources in policy.items() if name.endswith("-src")} == {"'none'", "'self'"}


def test_an_unchanged_file_is_not_sent_twice(http):
    tag = http.get("/page/main.js").headers["etag"]
    assert http.get("/page/main.js", headers={"If-None-Match": tag}).status_code == 304


@pytest.mark.parametrize("path", ["", "views", "gone.js", "%2e%2e/settings.py", "main.js/x", "%00", "x" * 300])
def test_what_is_not_a_file_of_the_page_is_not_found(http, path):
    reply = http.get(f"/page/{path}")
    assert (reply.status_code, reply.json()["code"]) == (404, "not_found")
