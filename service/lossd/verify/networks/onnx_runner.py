"""Running a model that only onnxruntime can, rewired so that each layer reads the candidate's values."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from onnx import ModelProto, helper
from torch import Tensor

from lossd.devices import NUMPY_DTYPES, to_numpy, to_torch
from lossd.networks.graph import Node
from lossd.networks.onnx_runtime import OnnxModel
from lossd.networks.operators import Spec
from lossd.networks.passes import Pass
from lossd.verify.networks.noise import Noise
from lossd.verify.networks.request import Key
from lossd.verify.networks.runner import Runner

_TERMS = 256  # onnxruntime does not say how long a node's sums are


class OnnxRunner(Runner):
    """It computes in the model's own types, and noise reaches only the inputs and the candidate's values."""

    runtime = "onnxruntime"

    def __init__(self, call: Pass, nodes: Sequence[Node], values: Sequence[str]) -> None:
        self.call, self.nodes, self._model = call, nodes, call.network.onnx_model(values)
        inputs = {name: to_numpy(tensor) for name, tensor in call.inputs.items()}
        results = self._model.run(inputs, values, call.network.limits)
        self.specs = {name: Spec.of(to_torch(array)) for name, array in results.items()}
        self.terms = {name: _TERMS for node in nodes for name in node.outputs}
        self._rewired = lru_cache(1)(self._rewire)

    def run(
        self, keys: Collection[Key], dtype: torch.dtype, noise: Noise | None = None, changes: Mapping[str, Any] = {}
    ) -> Iterator[tuple[Key, Tensor]]:
        def fetched(name: str, tensor: Tensor, due: torch.dtype) -> Any:
            return to_numpy(
                (noise.moved(name, tensor.to(dtype)) if noise and due.is_floating_point else tensor).to(due)
            )

        if not keys:
            return
        read = {name for node in self.nodes for name in node.inputs}
        forced = tuple(name for name in self.forced if name in read and name in self.terms)
        inputs = {name: fetched(name, tensor, tensor.dtype) for name, tensor in self.call.inputs.items()}
        inputs |= {_given(name): fetched(name, self.forced[name].got, self.specs[name].dtype) for name in forced}
        model = self._rewired(forced) if forced else self._model
        for name, array in model.run(inputs, [name for _, name in keys], self.call.network.limits).items():
            tensor = to_torch(array)
            yield ("outputs", name), tensor.to(dtype) if tensor.is_floating_point() else tensor

    def _rewire(self, forced: tuple[str, ...]) -> OnnxModel:
        def read() -> list[bytes | memoryview]:
            model, renamed = ModelProto.FromString(b"".join(self._model.read())), {n: _given(n) for n in forced}
            for node in model.graph.node:
                node.input[:] = [renamed.get(name, name) for name in node.input]
            for name in forced:
                code = helper.np_dtype_to_tensor_dtype(NUMPY_DTYPES[self.specs[name].dtype])
                model.graph.input.append(helper.make_tensor_value_info(_given(name), code, None))
            return [model.SerializeToString()]

        return OnnxModel((self._model.key, forced), read, self._model.classes)


def _given(name: str) -> str:
    return f"{name}::candidate"
