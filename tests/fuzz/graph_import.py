"""Fuzz the two ways into a graph, ONNX and JSON layers, with atheris; the flags are libFuzzer's.

python -m tests.fuzz.graph_import -max_total_time=300
"""

import sys
import warnings
from random import Random

import atheris

with atheris.instrument_imports(include=["lossd.networks"]):
    import lossd.networks.layers
    import lossd.networks.onnx_import  # noqa: F401

from tests.graph.random_graphs import TRIALS


class Guided(Random):
    """Makes its choices by the fuzzer's bytes."""

    def __init__(self, data):
        super().__init__(0)
        self._bytes = atheris.FuzzedDataProvider(data)

    def getrandbits(self, k):
        return self._bytes.ConsumeUInt((k + 7) // 8) % 2**k

    def random(self):
        return self.getrandbits(8) / 256


def one_input(data):
    random = Guided(data)
    random.choice(TRIALS)(random)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup([*sys.argv, "-max_len=128", "-len_control=0"], one_input)
    atheris.Fuzz()
