"""A valid use of every operator. Each becomes a model of one node, and the seed of random ones."""

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, defs, numpy_helper

from tests.graph.running import model_of, node

_RANDOM = np.random.default_rng(0)


@dataclass
class Case:
    op: str
    arrays: list  # None for an input that is left out
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    opset: int = 24

    @property
    def inputs(self):
        return {f"x{place}": array for place, array in enumerate(self.arrays) if array is not None}

    def model(self, stored=False):
        """With `stored`, all but the first input are initializers."""
        names = ["" if array is None else f"x{place}" for place, array in enumerate(self.arrays)]
        outputs = [f"y{place}" for place in range(self.outputs)]
        tensors = {name: array for name, array in self.inputs.items() if stored and name != "x0"}
        inputs = {name: array for name, array in self.inputs.items() if name not in tensors}
        return model_of([node(self.op, names, outputs, **self.attributes)], inputs, tensors, outputs, self.opset)


def case(op, *arrays, outputs=1, opset=24, **attributes):
    opset = opset if defs.has(op, opset) else defs.get_schema(op).since_version
    return Case(op, [None if each is None else np.asarray(each) for each in arrays], attributes, outputs, opset)


def reals(*shape):
    return _RANDOM.normal(size=shape).astype(np.float32)


def fractions(*shape):
    return _RANDOM.uniform(0.1, 0.9, shape).astype(np.float32)


def integers(*shape, below=4):
    return _RANDOM.integers(0, below, shape)


def bools(*shape):
    return _RANDOM.random(shape) < 0.7


def floats(values):
    return np.array(values, np.float32)


_OF_REALS = """Abs Neg Sign Asinh Atan Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish Mish Round Sigmoid Sin Sinh Softplus
    Softsign Tanh Relu Selu Gelu Swish Identity Size IsNaN IsInf NonZero Transpose Flatten Shape Dropout"""
_OF_FRACTIONS = "Acos Asin Atanh Log Log1p Reciprocal Sqrt Tan"
_OF_TWO = "Add Sub Mul Div Pow Equal Greater GreaterOrEqual Less LessOrEqual Sum Mean Max Min"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_IMAGE = reals(2, 4, 5, 6)

CASES = [
    *(case(op, reals(2, 3)) for op in _OF_REALS.split()),
    *(case(op, fractions(2, 3)) for op in _OF_FRACTIONS.split()),
    *(case(op, fractions(2, 1, 3), fractions(4, 1)) for op in _OF_TWO.split()),
    *(case(op, bools(2, 3), bools(3)) for op in ("And", "Or", "Xor")),
    *(case(f"Bitwise{op}", integers(2, 3), integers(3)) for op in ("And", "Or", "Xor")),
    *(case(op, reals(2, 3), alpha=0.5) for op in ("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "HardSigmoid")),
    *(case(f"Reduce{op}", fractions(2, 3, 4), [0, -1], keepdims=0) for op in _REDUCTIONS.split()),
    *(case(op, reals(2, 3, 4), axis=1) for op in ("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "LpNormalization")),
    *(case(op, _IMAGE) for op in ("GlobalAveragePool", "GlobalMaxPool")),
    case("Acosh", 1 + fractions(3)),
    case("Not", bools(3)),
    case("BitwiseNot", integers(3)),
    case("Div", [7, -7, 6], [2, 2, -1]),
    case("Mod", [7, -7, 6], [2, 2, -4]),
    case("Mod", reals(4), fractions(4), fmod=1),
    case("Clip", reals(2, 3), floats(-0.5), floats(0.5)),
    case("Where", bools(2, 3), reals(3), reals(2, 1)),
    case("PRelu", reals(2, 3, 4), reals(3, 1)),
    case("Cast", 4 * reals(3), to=TensorProto.INT32),
    case("CastLike", integers(3), reals(2)),
    case("ConstantOfShape", [2, 3], value=numpy_helper.from_array(floats([1.5]))),
    case("EyeLike", reals(3, 4), k=1),
    case("Range", 7, 1, -2),
    case("Range", floats(0), floats(1), floats(0.3)),
    case("Reshape", reals(2, 3, 4), [0, -1, 2]),
    case("Squeeze", reals(2, 1, 3), [1]),
    case("Squeeze", reals(2, 1, 3), axes=[-2], opset=11),
    case("Unsqueeze", reals(2, 3), [0, -1]),
    case("Unsqueeze", reals(2, 3), axes=[1], opset=11),
    case("ReduceMean", reals(2, 3, 4), axes=[1], opset=11),
    case("Transpose", reals(2, 3, 4), perm=[1, 2, 0]),
    case("Expand", reals(3, 1), [2, 1, 4]),
    case("Tile", reals(2, 3), [2, 3]),
    case("Concat", reals(2, 3), reals(2, 4), axis=-1),
    case("Split", reals(2, 5), [2, 3], axis=1, outputs=2),
    case("Split", reals(5, 2), num_outputs=3, outputs=3),
    case("Split", reals(5, 2), split=[1, 4], outputs=2, opset=11),
    case("Trilu", reals(2, 3, 4), 1, upper=0),
    case("DepthToSpace", reals(2, 8, 3, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", reals(2, 3, 4, 6), blocksize=2),
    case("Slice", reals(4, 5), [1, -1], [9, 0], [0, 1], [2, -2]),
    case("Gather", reals(3, 4, 2), [[0, -1], [3, 0]], axis=1),
    case("GatherElements", reals(3, 4), integers(3, 2), axis=1),
    case("GatherND", reals(2, 4, 5, 3), integers(2, 6, 2), batch_dims=1),
    case("ScatterElements", reals(2, 4), [[1, 1], [3, 0]], reals(2, 2), axis=1, reduction="add"),
    case("ScatterND", reals(4, 5, 3), [[0, 1], [3, 2]], reals(2, 3)),
    case("OneHot", [[0, -1], [2, 7]], 3, reals(2), axis=1),
    case("CumSum", reals(2, 4), 1, exclusive=1, reverse=1),
    case("TopK", reals(2, 5), [3], outputs=2),
    case("MatMul", reals(2, 1, 3, 4), reals(5, 4, 2)),
    case("MatMul", reals(3, 4), reals(4)),
    case("Gemm", reals(4, 3), reals(2, 4), reals(3, 1), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("Einsum", reals(2, 3, 4), reals(2, 5, 4), equation="...qd,...kd->...qk"),
    case("Attention", reals(2, 4, 3, 5), reals(2, 2, 6, 5), reals(2, 2, 6, 5), reals(3, 6)),
    case("Attention", *(reals(2, 3, 4) for _ in "qkv"), q_num_heads=2, kv_num_heads=2, is_causal=1),
    case("RotaryEmbedding", reals(2, 3, 5, 4), reals(6, 2), reals(6, 2), integers(2, 5)),
    case("RotaryEmbedding", reals(2, 3, 8), reals(2, 3, 2), reals(2, 3, 2), num_heads=2, interleaved=1),
    case("Conv", _IMAGE, reals(6, 2, 3, 2), reals(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    case("Conv", reals(2, 3, 7), reals(4, 3, 2), auto_pad="SAME_LOWER"),
    case("Conv", reals(1, 2, 3, 4, 5), reals(2, 2, 2, 3, 2), pads=[1] * 6),
    case("ConvTranspose", reals(2, 4, 3, 3), reals(4, 2, 3, 2), reals(2), strides=[2, 1], pads=[1, 0, 1, 0]),
    case("MaxPool", _IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("MaxPool", reals(2, 3, 7), kernel_shape=[2], dilations=[2]),
    case("AveragePool", _IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 1]),
    case("AveragePool", reals(1, 2, 3, 4, 5), kernel_shape=[2, 2, 2], count_include_pad=1),
    case("BatchNormalization", reals(2, 3, 4), reals(3), reals(3), reals(3), fractions(3)),
    case("LayerNormalization", reals(2, 3, 4), reals(3, 4), reals(3, 4), axis=1, outputs=3),
    case("RMSNormalization", reals(2, 3, 4), reals(4)),
    case("GroupNormalization", reals(2, 4, 3), reals(4), reals(4), num_groups=2),
    case("RNN", reals(3, 2, 4), reals(1, 5, 4), reals(1, 5, 5), reals(1, 10), hidden_size=5, outputs=2),
    case("GRU", reals(3, 2, 4), reals(1, 6, 4), reals(1, 6, 2), reals(1, 12), hidden_size=2, outputs=2),
    case("GRU", reals(2, 3, 4), reals(1, 6, 4), reals(1, 6, 2), hidden_size=2, linear_before_reset=1, layout=1),
    case("LSTM", reals(3, 2, 4), reals(1, 8, 4), reals(1, 8, 2), reals(1, 16), hidden_size=2, outputs=2),
    case("InstanceNormalization", reals(2, 4, 3), reals(4), reals(4)),
    case("Pad", reals(3, 4), [1, 0, 2, 1], floats(0.5)),
    case("Pad", reals(3, 4), [2, 1], None, [1], mode="reflect"),
    case("Resize", reals(1, 2, 3, 4), None, floats([1, 1, 2, 1.5])),
    case("Resize", reals(1, 2, 3, 4), None, None, [1, 2, 5, 7], mode="linear"),
    case("Resize", reals(1, 2, 3, 4), None, None, [1, 2, 5, 3], mode="cubic"),
    case("NegativeLogLikelihoodLoss", reals(3, 4, 2), integers(3, 2), fractions(4), ignore_index=1),
    case("SoftmaxCrossEntropyLoss", reals(3, 4), integers(3), fractions(4), reduction="sum", outputs=2),
]
