"""The layer types and their options. Defaults are torch's, where the contract names none."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_args

from pydantic import Field

from lossd.validation import Model, parse
from lossd_client.errors import InvalidError, clip, suggest

Name = Annotated[str, Field(pattern=r"^\w[\w./-]*$", max_length=128)]
Size = Annotated[int, Field(ge=1, le=2**31)]
_Axis = Annotated[int, Field(ge=-32, le=32, description="Counted as torch counts: the batch axis is 0.")]
_Step = Annotated[int, Field(ge=1, le=2**16)]
_Margin = Annotated[int, Field(ge=0, le=2**16)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Real = Annotated[float, Field(ge=-1e30, le=1e30)]
_Epsilon = Annotated[float, Field(gt=0, le=1e30)]
Pair: TypeAlias = _Step | Annotated[list[_Step], Field(min_length=2, max_length=2)]
Padding: TypeAlias = Literal["same", "valid"] | _Margin | Annotated[list[_Margin], Field(min_length=2, max_length=2)]


class _Layer(Model):
    name: Name
    sources: list[Name] | None = Field(
        None,
        alias="from",
        min_length=1,
        max_length=4096,
        description="Inputs or earlier layers; by default the layer before.",
    )

    spellings: ClassVar[dict[str, str]] = {}  # other frameworks' names for the options


class Activation(_Layer):
    """A function of each element."""

    type: Literal["activation"]
    function: Literal[
        "relu", "sigmoid", "tanh", "gelu", "silu", "leaky_relu", "elu", "selu", "softplus", "mish", "hardswish"
    ] = "relu"
    alpha: _Real | None = Field(None, description="Of leaky_relu (0.01 by default) and elu (1).")
    approximate: Literal["none", "tanh"] | None = Field(None, description="Of gelu.")

    spellings: ClassVar = {"negative_slope": "alpha", "mode": "function", "activation": "function"}


class Dense(_Layer):
    """`torch.nn.Linear`, over the last axis."""

    type: Literal["dense"]
    units: Size
    bias: bool = True
    in_features: Size | None = Field(None, description="Checked against the input, if given.")

    spellings: ClassVar = {"out_features": "units", "num_output": "units", "use_bias": "bias"}


class Conv2d(_Layer):
    """`torch.nn.Conv2d`, on (channels, height, width)."""

    type: Literal["conv2d"]
    filters: Size
    kernel: Pair = 3
    stride: Pair = 1
    padding: Padding = "same"
    dilation: Pair = 1
    groups: Size = 1
    bias: bool = True
    in_channels: Size | None = Field(None, description="Checked against the input, if given.")

    spellings: ClassVar = {
        "out_channels": "filters",
        "nb_kernels": "filters",
        "kernel_size": "kernel",
        "strides": "stride",
        "pad": "padding",
        "border_mode": "padding",
        "dilation_rate": "dilation",
        "use_bias": "bias",
    }


class _Pool(_Layer):
    kernel: Pair = 2
    stride: Pair | None = Field(None, description="By default the kernel's size.")
    padding: Padding = 0
    ceil_mode: bool = False

    spellings: ClassVar = {"kernel_size": "kernel", "pool_size": "kernel", "strides": "stride", "pad": "padding"}


class MaxPool2d(_Pool):
    """`torch.nn.MaxPool2d`."""

    type: Literal["max_pool2d"]
    dilation: Pair = 1


class AvgPool2d(_Pool):
    """`torch.nn.AvgPool2d`."""

    type: Literal["avg_pool2d"]
    count_include_pad: bool | None = Field(None, description='By default true, unless padding is "same".')


class Flatten(_Layer):
    """Joins the axes from `axis` on."""

    type: Literal["flatten"]
    axis: _Axis = 1

    spellings: ClassVar = {"start_dim": "axis"}


class Merge(_Layer):
    """Adds two or more sources of one shape."""

    type: Literal["merge"]


class Split(_Layer):
    """Hands copies of its source to several layers."""

    type: Literal["split"]
    copies: Size | None = Field(None, description="How many layers may read it; any number by default.")

    spellings: ClassVar = {"num_output": "copies"}


class Identity(_Layer):
    """Gives its source another name."""

    type: Literal["identity"]


class Concat(_Layer):
    """Joins its sources along an axis."""

    type: Literal["concat"]
    axis: _Axis = 1

    spellings: ClassVar = {"dim": "axis"}


class BatchNorm(_Layer):
    """`torch.nn.BatchNorm1d`, `2d` or `3d`, with the channels first."""

    type: Literal["batch_norm"]
    eps: _Epsilon = 1e-5
    momentum: _Fraction = Field(0.1, description="The share of the new batch in the running statistics.")
    affine: bool = True
    num_features: Size | None = Field(None, description="Checked against the input, if given.")

    spellings: ClassVar = {"epsilon": "eps"}


class LayerNorm(_Layer):
    """`torch.nn.LayerNorm`."""

    type: Literal["layer_norm"]
    normalized_shape: Size | Annotated[list[Size], Field(min_length=1, max_length=32)] | None = Field(
        None, description="The sizes of the last axes; by default the last one."
    )
    eps: _Epsilon = 1e-5
    affine: bool = True
    bias: bool = True

    spellings: ClassVar = {"epsilon": "eps", "elementwise_affine": "affine"}


class Dropout(_Layer):
    """`torch.nn.Dropout`."""

    type: Literal["dropout"]
    p: _Fraction = 0.5

    spellings: ClassVar = {"rate": "p", "ratio": "p"}


class Embedding(_Layer):
    """`torch.nn.Embedding`."""

    type: Literal["embedding"]
    num_embeddings: Size
    embedding_dim: Size
    padding_idx: int | None = None

    spellings: ClassVar = {
        "vocab": "num_embeddings",
        "vocab_size": "num_embeddings",
        "vocabulary": "num_embeddings",
        "input_dim": "num_embeddings",
        "dim": "embedding_dim",
        "units": "embedding_dim",
        "output_dim": "embedding_dim",
    }


class Softmax(_Layer):
    """Probabilities along an axis, or their logarithms."""

    type: Literal["softmax", "log_softmax"]
    axis: _Axis = -1

    spellings: ClassVar = {"dim": "axis"}


Layer: TypeAlias = (
    Activation
    | Dense
    | Conv2d
    | MaxPool2d
    | AvgPool2d
    | Flatten
    | Merge
    | Split
    | Identity
    | Concat
    | BatchNorm
    | LayerNorm
    | Dropout
    | Embedding
    | Softmax
)
LAYER_TYPES: dict[str, type[Layer]] = {
    name: model for model in get_args(Layer) for name in get_args(model.model_fields["type"].annotation)
}
_FUNCTIONS = get_args(Activation.model_fields["function"].annotation)
_KNOWN_ELSEWHERE_AS = {"linear": "dense", "add": "merge", "dummy": "identity", "cat": "concat"}


def read_layer(given: Any, at: str) -> Layer:
    """Read one entry of `layers`, whose options may be spelt as torch, Keras or SINGA spell them."""
    if not isinstance(given, Mapping) or not isinstance(given.get("type"), str):
        raise InvalidError(f'{at} should be an object with a "name" and a "type"', at)
    model = _model_of(given["type"], f"{at}.type")
    known = [field.alias or name for name, field in model.model_fields.items()]
    options: dict[str, Any] = {}
    for spelt, value in given.items():
        option, field = model.spellings.get(spelt, spelt), f"{at}.{clip(spelt)}"
        if option not in known:
            hint = "add an activation layer" if spelt == "activation" else suggest(spelt, [*known, *model.spellings])
            raise InvalidError(f"{field} is not an option of {given['type']}; {hint}", field, "param")
        if option in options:
            raise InvalidError(f"{field} gives {option} a second time", field, "param")
        options[option] = value
    if isinstance(options.get("from"), str):
        options["from"] = [options["from"]]
    if model is BatchNorm and options.get("momentum", 0) is None:  # which torch reads as a plain average
        raise InvalidError(f"{at}.momentum must be a number from 0 to 1", f"{at}.momentum", "param")
    return parse(model, options, at)


def _model_of(name: str, field: str) -> type[Layer]:
    if name in LAYER_TYPES:
        return LAYER_TYPES[name]
    hint = suggest(_KNOWN_ELSEWHERE_AS.get(name.lower(), name), LAYER_TYPES)
    if name.lower() in _FUNCTIONS:
        hint = f'use "type": "activation" with "function": "{name.lower()}"'
    raise InvalidError(f"the layer type {clip(name)} is unknown; {hint}", field, "param")
