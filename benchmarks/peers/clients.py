"""Each server's own Python client, tensor in to tensor out, run in that server's environment.

    python -m benchmarks.peers.clients CLIENT WORKLOAD LOSS

Each line of input makes two calls, and prints the seconds that the second took. Its whole answer is checked.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, tensor

from benchmarks.peers.computation import PORT, check, compute, inputs

Ask = Callable[[], dict[str, Any]]
ADDRESS = f"127.0.0.1:{PORT}"


def lossd(given: dict[str, Tensor], loss: str) -> Ask:
    from lossd_client import Client

    client = Client(f"http://{ADDRESS}")

    def ask() -> dict[str, Any]:
        result = client.compute(loss, {"input": given["logits"], "target": given["labels"]}, grad=["input"])
        return {"loss": result.loss, "grad": result.grads["input"]}

    return ask


def fastapi(given: dict[str, Tensor], loss: str, path: str = "/binary") -> Ask:
    import httpx
    from safetensors.torch import load, save

    http = httpx.Client(base_url=f"http://{ADDRESS}", timeout=120, params={"loss": loss})
    return lambda: load(http.post(path, content=save(given)).raise_for_status().content)


def mosec(given: dict[str, Tensor], loss: str) -> Ask:
    return fastapi(given, loss, "/inference")


def mlserver(given: dict[str, Tensor], _: str) -> Ask:
    import grpc
    from mlserver.grpc import dataplane_pb2 as messages
    from safetensors.torch import load, save

    channel = grpc.insecure_channel(f"127.0.0.1:{PORT + 1}", [("grpc.max_receive_message_length", 1 << 30)])
    infer = channel.unary_unary(
        "/inference.GRPCInferenceService/ModelInfer", None, messages.ModelInferResponse.FromString
    )

    def encode() -> Any:
        request = messages.ModelInferRequest(model_name="loss")
        request.inputs.add(name="blob", datatype="BYTES", shape=[1]).contents.bytes_contents.append(save(given))
        return request.SerializeToString()

    encoded = None if given["grad"] else encode()  # W3 times a body that is ready
    return lambda: load(infer(encoded or encode()).outputs[0].contents.bytes_contents[0])


def triton(given: dict[str, Tensor], _: str) -> Ask:
    from tritonclient.http import InferenceServerClient, InferInput

    client = InferenceServerClient(ADDRESS)

    def ask() -> dict[str, Any]:
        sent = [
            InferInput(name, list(each.shape), "FP32" if name == "logits" else "INT64") for name, each in given.items()
        ]
        reply = client.infer("loss", [each.set_data_from_numpy(given[each.name()].numpy()) for each in sent])
        return {"loss": reply.as_numpy("loss"), "grad": reply.as_numpy("dlogits")}

    return ask


def main(client: str, workload: str, loss: str) -> None:
    warnings.simplefilter("ignore")
    logits, labels = inputs(workload, loss)
    given = {"logits": logits, "labels": labels, "grad": tensor([int(workload == "W4")])}
    ask, want = globals()[client](given, loss), compute(logits, labels, given["grad"], loss)

    def timed(*, checked: bool) -> float:
        start = time.perf_counter()
        answer = ask()
        seconds = time.perf_counter() - start
        check(answer, want if checked else {"loss": want["loss"]})
        return seconds

    for _ in sys.stdin:
        timed(checked=False)
        print(timed(checked=True), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
