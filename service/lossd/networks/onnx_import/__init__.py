"""ONNX models into the graph form. This is the only part of lossd that imports onnx."""

from lossd.networks.onnx_import.files import read_model_file
from lossd.networks.onnx_import.model import import_model

__all__ = ["import_model", "read_model_file"]
