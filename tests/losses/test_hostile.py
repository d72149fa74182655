"""Whatever the shapes, values and options, every name answers or refuses. Nothing else is raised."""

import math
import zlib
from itertools import permutations
from typing import Any

import numpy as np
import pytest

from lossd.engine import catalogue
from lossd.engine.compute import prepare
from lossd_client import LossdError
from lossd_client.errors import LimitError
from tests.losses.calls import LIMITS, NAMES, PLAIN, codes, compute, example, main_output, tensors

LOSSES = catalogue.losses()
NUMBERS = [0, -1, 1, 2, 0.5, -0.5, 1e-300, 1e30, -1e300, 10**9, -(2**63), 2**63 - 1]
FLOATS = [0.0, 1.0, -1.0, 1e-40, 3e38, -3e38, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, 3, -100, 10**7, 2**63 - 1, -(2**63)]


def pick(random, options):
    return options[random.integers(len(options))]


def options_of(schema):
    kinds: dict[str, list[Any]] = {"boolean": [True, False], "null": [None], "array": [[], [0], [0, -1], [1, 1], [9]]}
    alternatives = [option for part in schema.get("anyOf", ()) for option in options_of(part)]
    return alternatives or schema.get("enum") or kinds.get(schema.get("type"), NUMBERS)


def reshaped(random, inputs):
    """Mostly alike in all the inputs, since a call that is refused for its shapes tests little."""
    size = pick(random, [size for array in inputs.values() for size in array.shape] or [1])
    new, extra = pick(random, [0, 0, 1, 1, 2, 5]), pick(random, [0, 1, 2])
    change = pick(
        random,
        [
            lambda shape: [new if old == size else old for old in shape],
            lambda shape: [new if old == size else old for old in shape],
            lambda shape: [*shape[:-1], new] if len(shape) > 1 else shape,
            lambda shape: [new, *shape[1:]],
            lambda shape: [*shape, extra],
            lambda shape: [extra, *shape],
            lambda shape: shape[1:],
            lambda shape: [],
        ],
    )
    return {
        key: np.resize(array, change(array.shape)) if random.random() < 0.9 else array for key, array in inputs.items()
    }


def mutated(random, name, schemas):
    inputs, params = example(name, pick(random, [np.float64, np.float32, np.float16]))
    sizes = [size for array in inputs.values() for size in array.shape]
    shapes = [(), *((size,) for size in sizes), *(array.shape for array in inputs.values())]
    for key in LOSSES[name].inputs:
        if key not in inputs and random.random() < 0.25:
            inputs[key] = random.integers(2, size=pick(random, shapes)).astype(float)
    for _ in range(pick(random, [0, 1, 1, 2])):
        inputs = reshaped(random, inputs)
    if (array := pick(random, list(inputs.values()))).size and random.random() < 0.5:
        with np.errstate(over="ignore"):
            array.flat[random.integers(array.size)] = pick(random, FLOATS if array.dtype.kind == "f" else INTEGERS)
    for key, schema in schemas.items():
        if random.random() < min(0.5, 1.5 / len(schemas)):
            params[key] = pick(random, options_of(schema))
    return inputs, params


def fuzz(name, rounds):
    random, answered = np.random.default_rng(zlib.crc32(name.encode())), 0
    schemas = catalogue.describe(LOSSES[name])["params"]
    for _ in range(rounds):
        inputs, params = mutated(random, name, schemas)
        try:
            reply = compute(name, inputs, params, grad=True)
        except LossdError as error:
            assert len(str(error)) < 400
            continue
        except Exception as error:
            error.add_note(f"shapes { ({key: array.shape for key, array in inputs.items()}) }, params {params}")
            raise
        answered += 1
        assert np.isfinite(main_output(reply).astype(float)).all() or codes(reply), (inputs, params)
    return answered


@pytest.mark.parametrize("name", NAMES)
def test_answers_or_refuses(name):
    fuzz(name, 10)


@pytest.mark.extended
@pytest.mark.parametrize("name", NAMES)
def test_answers_or_refuses_at_length(name):
    assert fuzz(name, 400) > 10


VAST = 10**12


def hollow_calls(inputs):
    """The inputs with a vast axis beside an empty one, which costs the sender nothing."""
    sizes = {size for array in inputs.values() for size in array.shape}
    changes = [
        lambda shape, vast=vast, empty=empty: tuple({vast: VAST, empty: 0}.get(size, size) for size in shape)
        for vast, empty in permutations(sizes, 2)
    ]
    for both in (VAST, 0), (0, VAST):
        changes += [
            lambda shape, both=both: (*both, *shape),
            lambda shape, both=both: (*shape[:1], *both, *shape[1:]),
            lambda shape, both=both: (*shape, *both),
            lambda shape, both=both: both[: len(shape)] + shape[2:],
        ]
    for change in changes:
        shapes = {key: change(array.shape) for key, array in inputs.items()}
        if all(shape.count(VAST) <= (0 in shape) for shape in shapes.values()):
            yield {key: np.ones(shape, inputs[key].dtype) for key, shape in shapes.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_vast_axis_is_priced_even_beside_an_empty_one(name):
    inputs, params = example(name)
    priced = 0
    for hollow in hollow_calls(inputs):
        try:
            reply = compute(name, hollow, params, grad=True)
        except LossdError as error:
            priced += isinstance(error, LimitError)
            continue
        priced += 1
        assert all(tensor.size < 100 for tensor in tensors(reply).values())
    assert priced, "every call was refused for its shapes, before it had a price"


def zeros(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


MANY = 500_000


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("npair_loss", {"anchor": zeros(MANY, 1), "positive": zeros(MANY, 1), "labels": zeros(MANY)}),
        ("supervised_contrastive_loss", {"embeddings": zeros(MANY, 0), "labels": zeros(MANY)}),
        ("info_nce_loss", {"query": zeros(MANY, 1), "positive_key": zeros(MANY, 1)}),
        ("info_nce_loss", {key: zeros(MANY, 1) for key in ("query", "positive_key", "negative_keys")}),
        ("linear_cross_entropy", {"input": zeros(MANY, 1), "linear_weight": zeros(MANY, 1), "target": zeros(MANY)}),
        (
            "ctc_loss",
            {"log_probs": zeros(MANY, 2), "targets": zeros(MANY) + 1, "input_lengths": MANY, "target_lengths": MANY},
        ),
    ],
)
def test_quadratic_work_is_refused_before_it_starts(name, inputs):
    with pytest.raises(LimitError):
        prepare(name, {"inputs": inputs}, LIMITS)


@pytest.mark.parametrize("name", PLAIN)
def test_a_nan_prediction_is_never_dropped(name):
    inputs, params = example(name)
    for key in compute(name, inputs, params, grad=True)["grads"]:
        reply = compute(name, inputs | {key: np.full_like(inputs[key], np.nan)}, params)
        assert np.isnan(main_output(reply)).any(), key
        assert any(key in warning["message"] for warning in reply["warnings"]), key
