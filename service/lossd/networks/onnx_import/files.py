"""Reading a model from the user's own disk. The server never does this: it opens no file that a model names."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx.checker import ValidationError

from lossd_client.errors import LimitError, UnreadableError, clip


def read_model_file(path: Path) -> bytes:
    """The bytes of a model, with the weights that it keeps in files beside it put inside."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise UnreadableError(f"{path.name} is not an ONNX model, or is cut short") from None
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (ValidationError, OSError, ValueError, TypeError) as error:
        problem = f"{path.name} keeps its weights in another file, which must be an intact, regular file beside it"
        raise UnreadableError(f"{problem}: {clip(error, 300)}") from None
    try:
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError):
        raise LimitError(f"with its weights {path.name} is over 2 GiB, the most that one ONNX file can hold") from None
