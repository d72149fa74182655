"""The soak's requests. Each is on a connection of its own, and checks its answer against numpy."""

import gzip
import json
import socket
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException
from random import Random
from typing import Any

import numpy as np
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

_MSE = "/v1/losses/mse_loss"
_BINARY = {"content-type": "application/x-safetensors"}
_WRITTEN, _UNTRAINED = "/v1/networks/written", "/v1/networks/untrained"
_LINE = {
    "inputs": {"x": {"shape": [1]}},
    "layers": [{"name": "y", "type": "dense", "units": 1}],
    "loss": {"name": "mse_loss"},
}
_ENDLESS = {"inputs": {"x": [[1]]}, "targets": {"target": [[0]]}, "optimizer": {"name": "sgd", "lr": 0.1}}


class RefusedError(Exception):
    """The server was overloaded, and said so."""


class Caller:
    CUT_OFF = (ConnectionError, HTTPException)

    def __init__(self, port: int) -> None:
        self.port = port
        self.written: list[tuple[int, int]] = []  # each acknowledged version, and the slope that it was given
        self.calls: list[Callable[[Random], None]] = [self.write, self.read, self.leave_early, self.leave_training]
        self.calls += [self.small, self.small, self.large, self.compressed, self.bad] * 2
        for network in (_WRITTEN, _UNTRAINED):
            self._send("PUT", network, _LINE)

    def small(self, chance: Random) -> None:
        logits, labels = _normal(chance, 8, 5), [chance.randrange(5) for _ in range(8)]
        request = {"inputs": {"input": logits.tolist(), "target": labels}}
        reply = json.loads(self._send("POST", "/v1/losses/cross_entropy", request))
        want = np.mean(np.logaddexp.reduce(logits.astype(float), 1) - logits[range(8), labels])
        np.testing.assert_allclose(reply["outputs"]["loss"]["data"], want, rtol=1e-12)

    def large(self, chance: Random, encoding: str = "identity", most: int = 1_500_000) -> None:
        given, target = _normal(chance, 2, chance.randrange(10_000, most))
        body = _saved(given, target, grad=["input"])
        body = gzip.compress(body, 1) if encoding == "gzip" else body
        reply = safetensors.numpy.load(self._send("POST", _MSE, body, _BINARY | {"content-encoding": encoding}))
        difference = given.astype(float) - target
        np.testing.assert_allclose(reply["outputs.loss"], np.mean(difference**2), rtol=1e-6)
        np.testing.assert_allclose(reply["grads.input"], 2 * difference / len(given), rtol=1e-6)

    def compressed(self, chance: Random) -> None:
        self.large(chance, "gzip", 100_000)

    def bad(self, chance: Random) -> None:
        ones = np.ones(chance.randrange(2, 1_000_000), np.float32)
        kinds: list[Callable[[], tuple[int, str, bytes, dict[str, str]]]] = [
            lambda: (400, _MSE, _saved(ones, ones)[:-1], _BINARY),
            lambda: (400, _MSE, b'{"inputs": {"input": [' + b"1," * (len(ones) // 10), {}),
            lambda: (403, _MSE, _saved(ones, ones), _BINARY | {"origin": "http://other.test"}),
            lambda: (404, "/v1/networks/none/forward", _saved(ones, ones), _BINARY),
            lambda: (413, _MSE, gzip.compress(bytes(21_000_000), 1), _BINARY | {"content-encoding": "gzip"}),
            lambda: (422, _MSE, _saved(ones, ones[1:]), _BINARY),
            lambda: (422, _MSE, _saved(ones, ones, params={"reduction": "most"}), _BINARY),
            lambda: (422, "/v1/losses/binary_cross_entropy", _saved(ones + 1, ones), _BINARY),
        ]
        status, path, body, headers = chance.choice(kinds)()
        self._send("POST", path, body, headers, status)

    def write(self, chance: Random) -> None:
        slope = chance.randrange(1 << 24)
        reply = self._send("PUT", f"{_WRITTEN}/weights", {"weights": {"y.weight": [[slope]], "y.bias": [0]}})
        self.written.append((json.loads(reply)["version"], slope))

    def read(self, chance: Random) -> None:
        if self.written:
            version, slope = chance.choice(self.written)
            np.testing.assert_equal(self._slope(version), slope)

    def leave_early(self, chance: Random) -> None:
        """During the upload, the computation or the download, perhaps with more requests behind."""
        ones = np.ones(chance.randrange(1, 1_000_000), np.float32)
        request = _raw(_MSE, _saved(ones, ones, grad=True), _BINARY["content-type"])
        self._leave(chance.choice([request[: chance.randrange(len(request))], request]), chance)

    def leave_training(self, chance: Random) -> None:
        self._leave(_raw(f"{_UNTRAINED}/train", json.dumps(_ENDLESS | {"epochs": 100_000}).encode()), chance)

    def audit(self) -> Iterator[str]:
        for version, slope in self.written:
            if (found := self._slope(version)) != slope:
                yield f"version {version} was given the slope {slope}, and has {found}"
        if json.loads(self._send("GET", _UNTRAINED))["versions"] != [1]:
            yield "an abandoned training was stored"
        families = text_string_to_metric_families(self._send("GET", "/metrics").decode())
        samples = [sample for family in families for sample in family.samples if sample.value]
        yield from (f"{each.name} is {each.value}" for each in samples if each.name.startswith("lossd_in_flight"))
        if not any(each.labels.get("status") == "499" and "train" in each.labels["route"] for each in samples):
            yield "no training began, so none was abandoned"

    def _slope(self, version: int) -> float:
        reply = self._send("POST", f"{_WRITTEN}/forward?version={version}", {"inputs": {"x": [[1]]}})
        return float(json.loads(reply)["outputs"]["y"]["data"][0])

    def _leave(self, request: bytes, chance: Random) -> None:
        behind = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n" * chance.choice([0, 1, 100])
        with socket.create_connection(("127.0.0.1", self.port), timeout=120) as connection:
            connection.sendall(request + behind)
            time.sleep(chance.uniform(0, 0.05))

    def _send(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None, status: int = 200
    ) -> bytes:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            content = response.read()
        finally:
            connection.close()
        if response.status == 503 and json.loads(content)["code"] == "overloaded":
            raise RefusedError
        if response.status != status:
            raise ValueError(f"{path} got {response.status}, not {status}: {content[:200]!r}")
        return content


def _normal(chance: Random, *shape: int) -> Any:
    return np.random.default_rng(chance.getrandbits(32)).standard_normal(shape, np.float32)


def _saved(given: Any, target: Any, **options: object) -> bytes:
    return bytes(safetensors.numpy.save({"input": given, "target": target}, {"lossd": json.dumps(options)}))


def _raw(path: str, body: bytes, media_type: str = "application/json") -> bytes:
    head = (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {media_type}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
