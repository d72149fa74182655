"""Building, importing and running models in process."""

import numpy as np
import torch
from onnx import helper, numpy_helper

from lossd.devices import CPU, to_torch
from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.onnx_import import import_model, parse_model
from lossd.networks.operators import Spec

LIMITS = Limits()
node = helper.make_node


def model_of(nodes, inputs, tensors=None, outputs=("y",), opset=21):
    """A model whose inputs have the types and ranks of these arrays, and any sizes."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (tensors or {}).items()]
    graph = helper.make_graph(
        nodes, "test", declared, [*map(helper.make_empty_tensor_value_info, outputs)], initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


class Imported:
    def __init__(self, model, limits=LIMITS, device=CPU):
        body = model if isinstance(model, bytes) else model.SerializeToString()
        self.graph, weights = import_model(parse_model(body, limits), limits)
        self.weights = {name: to_torch(array, device) for name, array in weights.items()}
        self.parameters = {name: self.weights[name].requires_grad_() for name in self.graph.parameters}
        self.executor, self.limits, self.device = Executor(self.graph, limits), limits, device

    def run(self, inputs, generator=None, **options):
        """Every run also checks that the plan foresaw the shape and type of each output."""
        inputs = {name: each if torch.is_tensor(each) else to_torch(np.asarray(each)) for name, each in inputs.items()}
        plan = self.executor.plan(inputs, **options)
        self.limits.admit(plan.cost)
        result = plan.run(inputs | self.weights, self.device, generator)
        assert {name: Spec.of(tensor) for name, tensor in result.outputs.items()} == plan.outputs
        return result


def run(nodes, inputs, tensors=None, opset=21, **options):
    arrays = {name: each.detach().numpy() if torch.is_tensor(each) else each for name, each in inputs.items()}
    return Imported(model_of(nodes, arrays, tensors, opset=opset)).run(inputs, **options).outputs["y"]
