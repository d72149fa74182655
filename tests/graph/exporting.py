"""The export calls of docs/onnx.md."""

import io
import warnings

import torch


def export(module, inputs, axes, opset=None, *, dynamo, tuned=True):
    """The bytes of a model. Unless `tuned`, the exporter keeps its defaults, and folds and renames weights."""
    common = {"input_names": list(inputs), "output_names": ["y"], "opset_version": opset, "dynamo": dynamo}
    arguments = tuple(inputs.values())
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = [axes] * len(inputs)
            program = torch.onnx.export(
                module, arguments, dynamic_shapes=shapes, optimize=not tuned, verbose=False, **common
            )
            return program.model_proto.SerializeToString()
        file = io.BytesIO()
        open_axes = dict.fromkeys(inputs, axes)
        torch.onnx.export(module, arguments, file, dynamic_axes=open_axes, do_constant_folding=not tuned, **common)
        return file.getvalue()
