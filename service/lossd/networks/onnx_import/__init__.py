"""Reading ONNX models. This is the only part of lossd that imports onnx."""

from lossd.networks.onnx_import.files import read_model_file
from lossd.networks.onnx_import.model import import_model
from lossd.networks.onnx_import.protos import parse_model
from lossd.networks.onnx_import.upload import additions, read_upload

__all__ = ["additions", "import_model", "parse_model", "read_model_file", "read_upload"]
