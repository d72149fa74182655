"""The OpenAPI document, the page that shows it, and requests made up from it."""

import re
import subprocess
import sys

import httpx
import pytest

from tests.servers import serving


@pytest.fixture(scope="module")
def spec(http):
    return http.get("/openapi.json").json()


def test_every_loss_has_a_typed_entry(http, spec):
    for entry in http.get("/v1/losses").json()["losses"]:
        assert spec["paths"][f"/v1/losses/{entry['name']}"]["post"]["requestBody"]
    delta = spec["components"]["schemas"]["HuberLossParams"]["properties"]["delta"]
    assert (delta["type"], delta["default"]) == ("number", 1)


def test_references_resolve_and_operations_have_ids_of_their_own(http, spec):
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', http.get("/openapi.json").text))
    assert referred and referred <= spec["components"]["schemas"].keys()
    ids = [operation["operationId"] for path in spec["paths"].values() for operation in path.values()]
    assert len(ids) == len(set(ids))


def test_the_docs_page_needs_nothing_from_elsewhere(http):
    page = http.get("/docs").text
    assert "://" not in page
    files = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert files and all(http.get(file).status_code == 200 for file in files)


@pytest.mark.extended
def test_schemathesis_finds_no_crash_and_no_reply_outside_the_schema(tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with serving(tmp_path, max_work=1e10, max_memory="500MB") as server:
        httpx.get(f"{server.url}/openapi.json", timeout=120)  # schemathesis will not wait for its first making
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", f"--checks={checks}"]
        command += ["--phases=examples,fuzzing", "--max-examples=4", "--seed=0", "--generation-database=none"]
        command += ["--request-timeout=120", "--warnings=off"]
        command += [r"--exclude-path-regex=\."]  # the prefixed losses, which tests/fuzz tries more cheaply
        ran = subprocess.run([*command, "--suppress-health-check=all"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-5000:] + ran.stderr[-2000:]
