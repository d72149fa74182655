"""What the graph cannot hold, onnxruntime runs forward, in child processes that can be killed."""

from lossd.networks.onnx_runtime.model import OnnxModel, may_help, nominal_cost, refusal

__all__ = ["OnnxModel", "may_help", "nominal_cost", "refusal"]
