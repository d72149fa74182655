"""mosec: a Rust front and one Python worker, taking JSON or safetensors."""

from typing import Any

import mosec
import orjson
import safetensors.torch

from benchmarks.peers.computation import as_lists, compute


class Loss(mosec.Worker):  # type: ignore[misc]
    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data) if data[:2] == b'{"' else {**safetensors.torch.load(bytes(data)), "binary": True}

    def forward(self, given: dict[str, Any]) -> bytes:
        answer = compute(given["logits"], given["labels"], given["grad"])
        return safetensors.torch.save(answer) if "binary" in given else orjson.dumps(as_lists(answer))

    def serialize(self, data: bytes) -> bytes:
        return data


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Loss, num=1)
    server.run()
