"""Every example in the OpenAPI document, with one of its values replaced by an odd one."""

import json
import random

import httpx
import pytest

from tests.fuzz.targets import ODD_VALUES
from tests.servers import serving

SAMPLE = 5000
NAMES = {"/v1/losses": "cross_entropy", "/v1/networks": "odd"}


def variations(value):
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key in value:
            yield from (value | {key: changed} for changed in variations(value[key]))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in variations(value[0]))


def requests_of(spec):
    schemas = spec["components"]["schemas"]

    def fields(schema):
        return schemas.get(schema.get("$ref", "").rpartition("/")[2], {}).get("properties", {})

    for template, operations in spec["paths"].items():
        path = template.replace("{name}", NAMES.get(template.partition("/{")[0], ""))
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            if not (example := body.get("example")):
                continue
            known = fields(body["schema"])
            for name in fields(known.get("params", {})):
                yield from ((method, path, example | {"params": example["params"] | {name: odd}}) for odd in ODD_VALUES)
            # The losses' routes share their other fields, so one of them stands for all.
            for name in known if "{" in template or path.endswith("/cross_entropy") else ["inputs"]:
                yield from ((method, path, example | {name: changed}) for changed in variations(example.get(name)))


@pytest.mark.extended
def test_no_odd_value_is_a_server_error(tmp_path):
    crashes = {}
    with serving(tmp_path, max_work=1e10) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        spec = http.get("/openapi.json").json()
        network = spec["paths"]["/v1/networks/{name}"]["put"]["requestBody"]["content"]["application/json"]["example"]
        http.put("/v1/networks/odd", json=network).raise_for_status()
        for method, path, document in random.Random(0).sample(list(requests_of(spec)), SAMPLE):
            response = http.request(method, path, content=json.dumps(document))
            if response.is_server_error:
                crashes.setdefault(path, json.dumps(document))
            elif method == "put" and response.is_success:
                http.put(path, json=network).raise_for_status()
    assert not crashes, "\n".join(f"{path} {document}" for path, document in crashes.items())
