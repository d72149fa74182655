"""What the fuzzer feeds. A target may refuse its bytes, but must not crash, and must agree with a second opinion."""

import json
from types import SimpleNamespace

import numpy as np
import safetensors.numpy

from lossd.engine import compute
from lossd.server.routes.open_inference import codec, models
from lossd.server.transport.messages import Incoming, as_asked
from lossd.settings import Settings
from lossd_client.errors import LossdError
from lossd_client.wire.safetensors import MEDIA_TYPE
from tests.wire.oracles import assert_bulk_json_is_strict, assert_safetensors_is_the_librarys

LOSS = "cross_entropy"
SETTINGS = Settings(max_memory="100MB", max_work=1e9, device="cpu")
WORDS = [
    *("inputs", "input", "target", "weight", "params", "parameters", "grad", "grad_outputs", "loss", "outputs", "name"),
    *("dtype", "datatype", "shape", "data", "data_offsets", "binary_data_size", "binary_data", "__metadata__"),
    *("reduction", "none", "ignore_index", "label_smoothing", "device", "row_totals", "NaN", "-Infinity", "lossd.bare"),
    *("float16", "bfloat16", "int64", "uint8", "bool", "F16", "BF16", "I8", "BOOL", "FP16", "UINT64", "grads.input"),
]
ODD_VALUES = [None, True, [], {}, "", "\ud800", 0, 1, -1, 0.5, 1e39, float("nan"), 2**53 + 1, 2**63, 2**64, [0], [[]]]


def json_tensors(data):
    assert_bulk_json_is_strict(data)
    _compute(Incoming({}, data))


def safetensors_file(data):
    """The header ends at the first newline, so that a change to it need not also guess its length."""
    header, _, tensors = data.partition(b"\n")
    for file in (data, len(header).to_bytes(8, "little") + header + tensors):
        if assert_safetensors_is_the_librarys(file):
            _compute(Incoming({b"content-type": MEDIA_TYPE.encode()}, file))


def open_inference(data):
    header, _, tensors = data.partition(b"\n")
    incoming = Incoming({b"inference-header-content-length": b"%d" % len(header)}, header + tensors)
    service = SimpleNamespace(settings=SETTINGS)
    _answer(incoming, lambda: models.infer(service, LOSS, None, *codec.decode(incoming, SETTINGS)), codec.encode)


def _compute(incoming):
    _answer(incoming, lambda: compute.prepare(LOSS, incoming.document(), SETTINGS, "cpu"), as_asked)


def _answer(incoming, prepare, encode):
    try:
        encode(prepare().run(), incoming)
    except LossdError as error:
        assert len(json.dumps(error.document(), ensure_ascii=False).encode()) < 2000


def _framed(file):
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end] + b"\n" + file[end:]


_LOGITS, _LABELS = np.float32([[0, 5], [1, -2]]), np.int64([0, 1])
_OPTIONS = {"params": {"reduction": "none", "label_smoothing": 0.1}, "grad": ["input"]}
_TYPED = {"dtype": "float32", "shape": [2, 2], "data": [0, 5, 1, -2]}
_INFER = {
    "id": "1",
    "parameters": {"reduction": "sum", "binary_data_output": True},
    "inputs": [
        {"name": "input", "shape": [2, 2], "datatype": "FP32", "parameters": {"binary_data_size": 16}},
        {"name": "target", "shape": [2], "datatype": "INT64", "data": [0, 1]},
    ],
    "outputs": [{"name": "loss", "parameters": {"binary_data": False}}, {"name": "grads.input"}],
}
SEEDS = {
    json_tensors: [
        json.dumps(
            {"inputs": {"input": logits, "target": [0, 1.0]}, "grad_outputs": {"loss": [1, 2]}} | _OPTIONS
        ).encode()
        for logits in (_LOGITS.tolist(), _TYPED)
    ],
    safetensors_file: [
        _framed(safetensors.numpy.save({"input": _LOGITS, "inputs.target": _LABELS}, metadata))
        for metadata in (None, {"lossd": json.dumps(_OPTIONS)})
    ],
    open_inference: [json.dumps(_INFER).encode() + b"\n" + _LOGITS.tobytes()],
}
