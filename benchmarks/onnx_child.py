"""A warm `forward` through the onnxruntime child, beside onnxruntime in this process. The target is 1.2 times its time.

The model is the quantised MiniLM, which lossd's graph cannot hold.

python -m benchmarks.onnx_child
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.rounds import interleaved
from lossd.cpu_quota import cpu_quota
from lossd.limits import Limits
from lossd.networks import Networks
from lossd.store import open_store
from lossd_client.wire.dtypes import Array

TARGET = 1.2


def contenders(path: Path, folder: str) -> dict[str, Callable[[dict[str, Array]], Array]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_quota()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    networks = Networks(open_store(folder, Limits()), Limits(), "cpu")
    assert networks.put_onnx("minilm", path.read_bytes()).run()["runtime"] == "onnxruntime"
    return {
        "onnxruntime": lambda inputs: session.run(None, inputs)[0],
        "lossd": lambda inputs: networks.forward("minilm", {"inputs": inputs}).run()["outputs"]["last_hidden_state"],
    }


def seconds(run: Callable[[dict[str, Array]], Array], inputs: dict[str, Array]) -> float:
    time.sleep(0.1)  # onnxruntime's threads spin after a run, which would slow whichever contender came next
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = contenders(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")), folder)
        print(f"threads: {cpu_quota()}; medians of {options.rounds}; the target is {TARGET}x")
        print("| Batch | onnxruntime | lossd | Ratio |\n|---|---|---|---|")
        for batch in options.batch:
            ids = np.random.default_rng(0).integers(1000, 20_000, (batch, options.tokens))
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            np.testing.assert_allclose(runs["lossd"](inputs), runs["onnxruntime"](inputs), atol=1e-5)
            took = interleaved({name: partial(seconds, run, inputs) for name, run in runs.items()}, options.rounds)
            theirs, ours = 1000 * took["onnxruntime"], 1000 * took["lossd"]
            print(f"| {batch} x {options.tokens} | {theirs:.1f} ms | {ours:.1f} ms | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main()
