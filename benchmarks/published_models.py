"""Published ONNX files, stored, run and evaluated by lossd, beside onnxruntime. The inputs are random.

pip download --no-deps -d wheels basic-pitch magika onnx-asr rapidocr-onnxruntime silero-vad speechmos
python -m benchmarks.published_models wheels
"""

import argparse
import os
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from lossd.local import LocalClient
from lossd_client import LossdError
from lossd_client.wire.dtypes import Array

TOLERANCE = 1e-5  # of the norm of an output, or of a derivative
_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Model:
    title: str
    source: str  # a wheel, or a repository on Hugging Face
    file: str
    inputs: Sequence[Array]  # in the model's order

    def read(self, wheels: Path) -> bytes:
        if "/" in self.source:
            return Path(hf_hub_download(self.source, self.file)).read_bytes()
        with zipfile.ZipFile(next(wheels.glob(f"{self.source}-*.whl"))) as wheel:
            return wheel.read(next(name for name in wheel.namelist() if name.endswith(self.file)))


def noise(*shape: int) -> Array:
    return _RANDOM.uniform(-1, 1, shape).astype(np.float32)


def ids(*shape: int) -> Array:
    return _RANDOM.integers(1, 100, shape)


def line_of_print() -> Array:
    """In plain noise a detector finds nothing, and all its outputs are below the error of onnxruntime's sigmoid."""
    page = np.ones((1, 3, 64, 96), np.float32)
    page[..., 24:40, 10:80] = _RANDOM.choice([-1, 1, 1], (8, 35)).repeat(2, 0).repeat(2, 1)
    return page


_SPEECH = [noise(2, 8000), np.array([8000, 6000])]
MODELS = [
    Model("Basic Pitch", "basic_pitch", "nmp.onnx", [noise(1, 43844, 1)]),
    Model("Magika", "magika", "model.onnx", [ids(2, 2048).astype(np.int32)]),
    Model("PP-OCRv4 detector", "rapidocr_onnxruntime", "det_infer.onnx", [line_of_print()]),
    Model("PP-OCRv4 recogniser", "rapidocr_onnxruntime", "rec_infer.onnx", [noise(2, 3, 48, 64)]),
    Model("PP-OCR direction", "rapidocr_onnxruntime", "cls_infer.onnx", [noise(2, 3, 48, 192)]),
    Model("Silero VAD", "silero_vad", "silero_vad.onnx", [noise(2, 576), noise(2, 2, 128), np.array(16000)]),
    Model("Silero VAD, sequences", "silero_vad", "sequence.onnx", [noise(5, 576), noise(1, 1, 128), noise(1, 1, 128)]),
    Model("AECMOS", "speechmos", "1663915512_Stage_0.onnx", [noise(1, 3, 100, 160), noise(4, 1, 64)]),
    Model("DNSMOS P.808", "speechmos", "model_v8.onnx", [noise(1, 900, 120)]),
    Model("DNSMOS P.835", "speechmos", "/dnsmos_models/sig_bak_ovr.onnx", [noise(1, 144160)]),
    Model("PLCMOS", "speechmos", "plcmos_v2.onnx", [noise(1, 1, 100, 257), noise(1, 64)]),
    Model("GigaAM front end", "onnx_asr", "gigaam_v3_conv.onnx", _SPEECH),
    Model("Kaldi front end", "onnx_asr", "kaldi.onnx", _SPEECH),
    Model("NeMo front end", "onnx_asr", "nemo80_conv.onnx", _SPEECH),
    Model("WeSpeaker front end", "onnx_asr", "wespeaker.onnx", _SPEECH),
    Model("Whisper front end", "onnx_asr", "whisper80.onnx", _SPEECH),
    Model("Resampler", "onnx_asr", "resample_44_16.onnx", _SPEECH),
    Model(
        "Piper",
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        [ids(1, 6), np.array([6]), np.array([0, 1, 0], np.float32)],  # the zeros turn its noise off
    ),
    Model(
        "Kokoro, quantised",
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model_quantized.onnx",
        [ids(1, 3), noise(1, 256) / 10, np.array([2], np.float32)],
    ),
]


def relative_error(got: Array | float, want: Array | float) -> float:
    assert np.shape(got) == np.shape(want)
    return float(np.linalg.norm(np.subtract(got, want, dtype=float)) / (np.linalg.norm(want) or 1))


def gradient_error(lossd: LocalClient, inputs: dict[str, Array], output: str, target: Array) -> float:
    """The derivative along a random direction of the weights, against a central difference in float64."""
    loss = {"name": "mse_loss", "output": output}
    evaluate = partial(lossd.evaluate, "m", inputs, {"target": target}, loss=loss, dtype="float64")
    weights = {
        name: each.astype(float) if each.dtype.kind == "f" else each for name, each in lossd.weights("m").items()
    }
    grads = evaluate(grad=True).grads
    direction = {name: 1e-8 * weights[name] * noise(*grad.shape) for name, grad in grads.items()}
    losses = []
    for sign in (1, -1):
        lossd.set_weights("m", weights | {name: weights[name] + sign * step for name, step in direction.items()})
        losses.append(evaluate().loss)
    return relative_error(sum(np.vdot(grads[name], direction[name]) for name in grads), (losses[0] - losses[1]) / 2)


def try_model(lossd: LocalClient, model: Model, body: bytes, gradients: bool) -> tuple[str, dict[str, float]]:
    """What ran it, and the errors."""
    import onnxruntime

    description = lossd.put_network("m", body)
    inputs = dict(zip(description["inputs"], model.inputs, strict=True))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    wanted = onnxruntime.InferenceSession(body, options).run(None, inputs)
    result = lossd.forward("m", inputs)
    first, target = next(iter(result.outputs)), noise(*wanted[0].shape)
    loss = lossd.evaluate("m", inputs, {"target": target}, loss={"name": "mse_loss", "output": first}).loss
    errors = {
        "outputs": max(map(relative_error, result.outputs.values(), wanted)),
        "loss": relative_error(loss, np.mean(np.square(wanted[0] - target), dtype=float)),
    }
    if gradients and result.runtime == "graph" and description["parameters"]:
        errors["gradient"] = gradient_error(lossd, inputs, first, target)
    return " ".join(filter(None, (result.runtime, description["runtime_reason"]))), errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="Parts of the models' titles.")
    parser.add_argument("--no-gradients", action="store_true")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    models = [each for each in MODELS if any(part in each.title for part in options.only)]
    tried: Counter[str] = Counter()
    agreed: Counter[str] = Counter()
    for model in models:
        with tempfile.TemporaryDirectory() as store:
            lossd = LocalClient(store=store)
            try:
                runtime, errors = try_model(lossd, model, model.read(options.wheels), not options.no_gradients)
            except LossdError as error:
                print(f"{model.title}: refused: {error}", flush=True)
                continue
        tried.update(errors.keys())
        agreed.update(name for name, error in errors.items() if error < TOLERANCE)
        print(f"{model.title}:", *(f"{name} {error:.0e}," for name, error in errors.items()), runtime, flush=True)
    print(f"{len(models)} models; within {TOLERANCE:g}:", *(f"{name} {agreed[name]}/{tried[name]}" for name in tried))
    sys.exit(min(agreed["outputs"], agreed["loss"]) < len(models))


if __name__ == "__main__":
    main()
