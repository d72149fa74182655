"""MLServer: Open Inference JSON on PORT. Its fastest binary is safetensors in a BYTES element, by gRPC on PORT + 1."""

from typing import Any

import numpy as np
import safetensors.torch
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse, ResponseOutput

from benchmarks.peers.computation import PORT, compute


class Loss(MLModel):  # type: ignore[misc]
    async def predict(self, payload: Any) -> Any:
        given = {tensor.name: tensor for tensor in payload.inputs}
        if "blob" in given:
            blob = safetensors.torch.save(compute(**safetensors.torch.load(given["blob"].data[0])))
            outputs = [ResponseOutput(name="blob", shape=[1], datatype="BYTES", data=[blob])]
        else:
            logits, labels = NumpyCodec.decode_input(given["logits"]), np.array(given["labels"].data.root)
            answer = compute(logits, labels, given["grad"].data[0])
            outputs = [NumpyCodec.encode_output(name, tensor.numpy()) for name, tensor in answer.items()]
        return InferenceResponse(model_name=self.name, outputs=outputs)


async def main() -> None:
    settings = Settings(
        host="127.0.0.1",
        http_port=PORT,
        grpc_port=PORT + 1,
        metrics_endpoint=None,
        debug=False,
        gzip_enabled=False,
        grpc_max_message_length=1 << 30,
        parallel_workers=0,  # its worker pool is slower
    )
    await MLServer(settings).start([ModelSettings(name="loss", implementation=f"{__spec__.name}.Loss")])


if __name__ == "__main__":
    uvloop.run(main())
