"""Bodies that cannot be read, or that do not make a request."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.service.calls import (
    BINARY,
    MSE,
    SMALL,
    connection,
    head,
    loss,
    post,
    refused,
    response_on,
    saved,
    typed,
)

TEXT = json.dumps(SMALL).encode()


@pytest.mark.parametrize(
    ("tensor", "code", "cause"),
    [
        ("[[1,2],[3]]", "shape", "input[1]"),
        ("[[],[3]]", "shape", "input[1]"),
        ("[[1,2,3],[4],[5,6]]", "shape", "input[1]"),
        ("[1,[2]]", "shape", "input[1]"),
        ("[]", "shape", "[0]"),
        ("null", "dtype", "input is null"),
        ("[1,null]", "dtype", "input[1] is null"),
        ('"hello"', "dtype", "'hello'"),
        ('[1,"1_0"]', "dtype", "input[1]"),
        ('[1,"2"]', "dtype", "input[1]"),
        ("[true,false]", "dtype", "bool"),
        ("[" * 200 + "1" + "]" * 200, "shape", "deep"),
        ('{"dtype":"int32","shape":[2],"data":[1,2]}', "dtype", "int32"),
        ('{"dtype":"float","shape":[2],"data":[1,2]}', "dtype", "float64"),
        ('{"dtype":"float32","shape":[3],"data":[1,2]}', "shape", "[3]"),
        ('{"dtype":"float32","shape":[-1],"data":[1,2]}', "shape", "shape"),
        ('{"dtype":"float32","shape":[1180591620717411303424],"data":[1,2]}', "shape", "shape"),
        ('{"dtype":"float32","shape":[1,2],"data":[[1],[2]]}', "shape", "[2, 1]"),
        ('{"dtype":"float32","data":[1,2]}', "dtype", "shape"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_tensor_is_refused_with_its_position(http, tensor, code, cause):
    response = http.post(MSE, content=f'{{"inputs": {{"input": {tensor}, "target": [0, 0]}}}}')
    refused(response, 422, cause, code=code)


def test_nesting_beyond_any_stack_is_refused(http):
    refused(http.post(MSE, content='{"inputs": {"input": ' + "[" * 100_000 + "]" * 100_000 + "}}"), 422, "nested")


@pytest.mark.parametrize(
    ("change", "field", "fix"),
    [
        ({"params": {"reducton": "sum"}}, "params.reducton", "did you mean reduction?"),
        ({"params": {"reduction": "max"}}, "params.reduction", "'mean'"),
        ({"param": {"reduction": "sum"}}, "param", "did you mean params?"),
        ({"inputs": {"input": [1], "targets": [1]}}, "inputs.targets", "did you mean target?"),
        ({"params": {"weight": [1, 1]}}, "params.weight", "belongs under inputs"),
        ({"reduction": "sum"}, "reduction", "belongs under params"),
        ({"inputs": {"input": [1]}}, "inputs.target", "required"),
        ({"inputs": [[1], [1]]}, "inputs", "object"),
        ({"grad": ["inptu"]}, "grad", "did you mean input?"),
        ({"dtype": "int32"}, "dtype", "float32"),
        ({"device": "cuda:99"}, "device", "not on this machine"),
    ],
)
def test_a_bad_option_is_refused_with_its_fix(http, change, field, fix):
    refused(http.post(MSE, json=SMALL | change), 422, fix, field=field)


@pytest.mark.parametrize("delta", ["2", True, [1, 2], float("nan"), "NaN"], ids=repr)
def test_an_option_is_never_coerced(http, delta):
    refused(post(http, "huber_loss", SMALL["inputs"], params={"delta": delta}), 422, code="param", field="params.delta")


@pytest.mark.parametrize(
    "body",
    [
        '{"inputs": {"input": [1], "target": [0], "target": [1]}}',
        '{"inputs": {"input": [1], "target": [0]}, "params": {"reduction": "sum", "reduc\\u0074ion": "mean"}}',
    ],
)
def test_a_duplicate_key_is_refused(http, body):
    refused(http.post(MSE, content=body), 400, "twice")


@pytest.mark.parametrize(
    ("document", "status"),
    [
        ({"inputs": {"input": [None] * 100_000, "target": [0]}}, 422),
        (SMALL | {"grad": [None] * 10_000}, 422),
        (SMALL | {"grad": [0] * 300_000}, 413),
        (SMALL | {"params": {str(number): 0 for number in range(10_000)}}, 422),
        (SMALL | {"x" * 100_000: 1}, 422),
        (SMALL | {"device": "x" * 100_000}, 422),
        (SMALL | {"device": "\ud800", "grad": ["\ud800"]}, 422),
        (SMALL | {"\ud800": 1}, 422),
        ({"inputs": {"\ud800": None}}, 422),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_an_error_stays_short_whatever_was_sent(http, document, status):
    response = http.post(MSE, content=json.dumps(document))
    refused(response, status)
    assert len(response.content) < 600


@pytest.mark.parametrize("body", [b"", b"[1]", TEXT[:-1], TEXT + b"x", b"\xff\xfe\x00", TEXT.decode().encode("utf-16")])
def test_what_is_not_a_json_object_is_unreadable(http, body):
    refused(http.post(MSE, content=body), 400, "JSON", code="unreadable")


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain", "Application/JSON; x=y"])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_any_other_content_type_is_json_with_or_without_a_byte_order_mark(http, kind, mark):
    assert loss(http.post(MSE, content=mark + TEXT, headers={"content-type": kind} if kind else {})) == 2.5


@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_is_inflated(http, coding, pack):
    headers = {"content-encoding": coding}
    assert loss(http.post(MSE, content=pack(TEXT), headers=headers)) == 2.5
    for damaged in (pack(TEXT)[:-5], pack(TEXT) + b"x", TEXT):
        refused(http.post(MSE, content=damaged, headers=headers), 400, coding)


def test_a_chunked_body_is_read(http):
    assert loss(http.post(MSE, content=iter([TEXT[:9], TEXT[9:]]))) == 2.5


def test_an_offer_of_http_2_is_declined_and_the_body_is_still_read(server):
    """Java's HttpClient makes this offer by default, as does `curl --http2`."""
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQAAP__")
    with connection(server, head(len(TEXT), *offer) + TEXT) as opened:
        assert loss(response_on(opened)) == 2.5


@pytest.mark.parametrize("request_text", [b"hello\r\n\r\n", head(-1), head(None) + b"zz\r\n"])
def test_what_is_not_http_gets_an_error_like_any_other(server, request_text):
    with connection(server, request_text) as opened:
        refused(response_on(opened), 400, "HTTP", code="unreadable")


def test_an_unknown_name_or_route_says_what_there_is(http):
    for near in ("hubber_loss", "huber", "hubr", "Huber_Loss"):
        refused(post(http, near, {}), 404, "did you mean huber_loss", code="not_found")
    refused(http.get("/v1/lossess"), 404, "/docs")
    refused(http.delete(MSE), 405, "DELETE")


def test_words_in_a_request_cannot_choose_its_status(http):
    refused(http.post(MSE, json=SMALL | {"device": "can't allocate memory"}), 422, code="device")


def file_of(entries, data=bytes(16), padding=0):
    """Two tensors of two float32 zeros, unless the arguments spoil them."""
    usual = {"input": [0, 8], "target": [8, 16]}
    header = {name: {"dtype": "F32", "shape": [2], "data_offsets": offsets} for name, offsets in usual.items()}
    text = json.dumps({name: entry | entries.get(name, {}) for name, entry in header.items()}).encode()
    text += b" " * (-len(text) % 8 + padding)
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        (file_of({"target": {"data_offsets": [4, 12]}}, bytes(12)), 400, "overlap"),
        (file_of({"target": {"data_offsets": [12, 20]}}, bytes(20)), 400, "hole"),
        (file_of({}, bytes(15)), 400, "cut short"),
        (file_of({}, bytes(17)), 400, "after its last tensor"),
        (file_of({})[:20], 400, "header"),
        (b"\xff" * 8 + b"{}", 400, "header"),
        (b"", 400, "header"),
        (TEXT, 400, "not a safetensors file"),
        (file_of({"input": {"shape": [2**61, 2**61]}}), 400, "input"),
        (file_of({"input": {"shape": [2**64]}}), 400, "input"),
        (file_of({"input": {"data_offsets": [False, 8]}}), 400, "input"),
        (file_of({}).replace(b'"target"', b'"input" '), 400, "twice"),
        (file_of({"input": {"shape": [1] * 999 + [2]}}), 422, "1000 axes"),
        (
            file_of(
                {"input": {"shape": [10**9, 0], "data_offsets": [0, 0]}, "target": {"data_offsets": [0, 8]}}, bytes(8)
            ),
            413,
            "empty",
        ),
        (file_of({"input": {"dtype": "F4", "shape": [16]}}), 422, "F4"),
        (file_of({"target": {"dtype": "BOOL", "shape": [8]}}, b"\2" * 16), 400, "BOOL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_file_is_refused(http, file, status, cause):
    refused(http.post(MSE, content=file, headers=BINARY), status, cause)


@pytest.mark.parametrize("padding", [1, 2, 3])
def test_misaligned_tensors_are_read(http, padding):
    file = file_of({}, np.float32([1, 2, 0, 0]).tobytes(), padding)
    assert loss(http.post(MSE, content=file, headers=BINARY)) == 2.5


def test_safetensors_without_its_content_type_is_told_so(http):
    refused(http.post(MSE, content=saved(input=np.float32([1, 2]), target=np.zeros(2))), 400, "Content-Type")


def test_an_option_that_needs_unboxing_leaves_typed_tensors_alone(http):
    inputs = {"input": typed("float32", [1, 2]), "target": typed("float32", [0, 0])}
    response = post(http, "mse_loss", inputs, params={"reduction": ["sum"]})
    assert response.json()["outputs"]["loss"] == {"dtype": "float32", "shape": [], "data": [5]}
