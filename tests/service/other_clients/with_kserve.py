"""The README's request through KServe's client, as JSON and as bytes."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


async def main(url):
    results = []
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "cross_entropy") and not await client.is_model_ready(url, "none")
        for binary in (False, True):
            inputs = [InferInput("input", [2, 2], "FP32"), InferInput("target", [2], "INT64")]
            inputs[0].set_data_from_numpy(np.float32([[0, 50], [0, -150]]), binary)
            inputs[1].set_data_from_numpy(np.int64([0, 1]), binary)
            outputs = [RequestedOutput(name, {"binary_data": binary}) for name in ("loss", "grads.input")]
            request = InferRequest("cross_entropy", inputs, parameters={"reduction": "mean"}, request_outputs=outputs)
            loss, grad = (await client.infer(url, request, model_name="cross_entropy")).outputs
            results.append([loss.as_numpy().item(), grad.as_numpy().ravel().tolist()])
    print(json.dumps(results))


asyncio.run(main(sys.argv[1]))
