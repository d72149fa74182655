"""Valid networks, spoilt at random. Whatever comes of it must run as planned, or be refused."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from onnx import AttributeProto, defs

from lossd.devices import CPU, to_torch
from lossd.limits import Limits
from lossd.networks.execution import Executor
from lossd.networks.graph import Graph
from lossd.networks.layers import lower_definition
from lossd.networks.layers.options import LAYER_TYPES
from lossd.networks.onnx_import import import_model, parse_model
from lossd.networks.operators import Spec
from lossd_client.errors import LossdError
from lossd_client.wire import json_form, safetensors
from lossd_client.wire.dtypes import DTYPES, FLOATS
from tests.graph.operator_cases import CASES

LIMITS = Limits(max_memory="64MB", max_work=2e9, max_reply="16MB")

_EXTREMES = [10**5, 10**9, 2**30 - 1, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]
_REALS = [0.0, 0.5, 1.0, 2.0, -1.0, 1.5, 0.3, 1e-30, 1e30, 3e38, np.inf, -np.inf, np.nan]
_WORDS = """SAME_UPPER SAME_LOWER VALID none sum mean add mul max min constant reflect edge wrap nearest linear cubic
    asymmetric align_corners pytorch_half_pixel floor ceil round_prefer_ceil tanh DCR CRD same valid relu gelu elu
    ...,... ijk,ijk-> ijk,ilk iii,jjj ...i,...j->...ij ijk,lmn->nmlkji"""
_RICH = [case for case in CASES if case.attributes or len(case.arrays) > 1]


def _integer(random):
    return random.choice(_EXTREMES) if random.random() < 0.15 else random.choice([0, 0, 1, 1, 1, 2, 2, 3, 5, -1, -2])


def _changed_array(array, random):
    array = array.copy()
    match random.randrange(6):
        case 0:
            return array.astype(random.choice(list(DTYPES.values())))
        case 1:
            return array[None] if random.random() < 0.5 or not array.ndim else np.resize(array, array.shape[1:])
        case 2 if array.ndim:
            shape = list(array.shape)
            shape[random.randrange(array.ndim)] = random.randrange(3)
            return np.resize(array, shape)
    if array.size:
        array.flat[random.randrange(array.size)] = np.array(
            random.choice(_REALS) if array.dtype in FLOATS else _integer(random)
        ).astype(array.dtype)
    return array


def _changed_attribute(case, random):
    known = defs.get_schema(case.op, case.opset).attributes
    if not known:
        return {}
    name = random.choice(sorted(known))
    match known[name].type:
        case AttributeProto.INT:
            return {name: _integer(random)}
        case AttributeProto.FLOAT:
            return {name: random.choice(_REALS)}
        case AttributeProto.STRING:
            return {name: random.choice(_WORDS.split())}
    length = max(np.ndim(case.arrays[0]) - 2, 1) * (1 + (name == "pads"))
    values = case.attributes.get(name)
    values = list(values) if isinstance(values, list) else [1] * length
    values[random.randrange(len(values))] = _integer(random)
    return {name: values}


def changed_case(random):
    case = random.choice(random.choice([CASES, _RICH]))
    for _ in range(random.randint(1, 4)):
        arrays, attributes = list(case.arrays), dict(case.attributes)
        place = random.randrange(len(arrays))
        with np.errstate(all="ignore"):
            match random.randrange(8):
                case 0:  # one size, wherever it occurs
                    old, new = random.randint(1, 6), random.choice([0, 1, 1, 2, 7])
                    arrays = [
                        each if each is None else np.resize(each, [new if size == old else size for size in each.shape])
                        for each in arrays
                    ]
                case 1:  # one type, wherever it occurs
                    dtype = random.choice(list(DTYPES.values()))
                    like = getattr(arrays[place], "dtype", "")
                    arrays = [
                        each.astype(dtype) if each is not None and each.dtype == like else each for each in arrays
                    ]
                case 2 | 3 if arrays[place] is not None:
                    arrays[place] = _changed_array(arrays[place], random)
                case 4 if place:
                    arrays[place] = None
                case _:
                    attributes |= _changed_attribute(case, random)
        case = replace(case, arrays=arrays, attributes=attributes)
    return case


def try_operator(random):
    case = changed_case(random)
    return _try_model(case.model(stored=random.random() < 0.5).SerializeToString(), case.inputs, random)


def try_damaged_file(random):
    case = random.choice(_RICH)
    body = bytearray(case.model(stored=True).SerializeToString())
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(body))
        body[at : at + random.choice([0, 1, 1, 1, 1, 9])] = random.randbytes(1)
    return _try_model(bytes(body), case.inputs, random)


def try_layers(random):
    shape = random.choice([[2, 5, 6], [2, 5, 6], [2, None, None], [4], [3, 4], [], [_integer(random), 1, 1]])
    names, layers = ["x"], []
    for index in range(random.randint(1, 3)):
        kind = random.choice(sorted(LAYER_TYPES))
        options = {name: each for name, each in LAYER_TYPES[kind].model_fields.items() if name not in ("name", "type")}
        layer = {name: 2 for name, each in options.items() if each.is_required()}
        for name in random.choices(sorted(options), k=random.randrange(3)):
            values = [random.choice(_REALS), random.choice(_WORDS.split()), True, None, [_integer(random), 2], {}]
            layer[name] = _integer(random) if random.random() < 0.6 else random.choice(values)
        layer.pop("sources", None)
        if kind in ("merge", "concat") or random.random() < 0.1:
            layer["from"] = random.choices(names, k=2)
        names.append(f"layer{index}")
        layers.append(layer | {"name": names[-1], "type": kind})
    dtype = random.choice(["float32", "float32", "float64", "float16", "bfloat16"])
    with suppress(LossdError):
        lowered = lower_definition({"inputs": {"x": {"shape": shape}}, "layers": layers, "dtype": dtype}, LIMITS)
        graph = lowered.graph
        weights = sum(np.prod(port.shape, dtype=float) for port in (graph.parameters | graph.buffers).values())
        LIMITS.check("max_reply", 8 * weights + 8 * np.prod([size or 3 for size in shape], dtype=float), "the tensors")
        x = np.ones([random.randrange(3), *(size or 3 for size in shape)], DTYPES[graph.inputs["x"].dtype])
        return _run(graph, lowered.initial_weights(), {"x": x}, random)
    return False


def _try_model(body, arrays, random):
    with suppress(LossdError):
        graph, weights = import_model(parse_model(body, LIMITS), LIMITS)
        return _run(graph, weights, {name: each for name, each in arrays.items() if name in graph.inputs}, random)
    return False


def _run(graph, weights, arrays, random):
    """Through the stored form, forward and back."""
    document, constants = graph.dump()
    constants, _ = safetensors.decode(b"".join(safetensors.encode(constants)))
    graph = Graph.load(json_form.decode(json_form.encode(document)), constants)
    inputs = {name: to_torch(array) for name, array in arrays.items()}
    if random.random() < 0.3:  # as a Transpose before the node would leave them
        inputs = {name: each.mT.contiguous().mT if each.dim() > 1 else each for name, each in inputs.items()}
    dtype = random.choice([None, None, None, torch.float64, torch.bfloat16])
    plan = Executor(graph, LIMITS).plan(inputs, training=random.random() < 0.3, gradients=True, dtype=dtype)
    LIMITS.admit(plan.cost)
    tensors = inputs | {name: to_torch(array) for name, array in weights.items()}
    leaves = [each.requires_grad_() for name, each in tensors.items() if each.is_floating_point()]
    outputs = plan.run(tensors, CPU).outputs
    assert {name: Spec.of(tensor) for name, tensor in outputs.items()} == plan.outputs
    if roots := [each for each in outputs.values() if each.requires_grad]:
        torch.autograd.grad(roots, leaves, [torch.ones_like(each) for each in roots], allow_unused=True)
    return True


TRIALS = [try_operator, try_damaged_file, try_layers]
