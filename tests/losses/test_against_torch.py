"""On ordinary inputs a plain name is `torch.nn.functional`, with every option and in every shape."""

import inspect
import math
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn import functional

from lossd.engine.catalogue import losses
from tests.losses.calls import assert_close, compute, main_output, split

random = np.random.default_rng(0)
SHAPES = [(), (4,), (3, 4), (2, 3, 1, 2)]
CLASS_SHAPES = [(4,), (3, 4), (4, 4), (3, 4, 2), (2, 4, 1, 3)]
# Deprecated aliases of `reduction`, and what a request cannot carry or has no need of.
LEFT_OUT = {"size_average", "reduce", "_stacklevel", "distance_function", "options"}
TORCH_LOSSES = [
    name
    for name in dir(functional)
    if not name.startswith("_") and name.endswith(("_loss", "cross_entropy", "_with_logits", "kl_div"))
]


def real(shape):
    return np.asarray(random.normal(size=shape) * 2)


def unit(shape):
    return np.asarray(random.uniform(0.05, 0.95, shape))


def signs(shape):
    return np.asarray(random.choice([-1, 1], shape))


def ids(shape):
    return np.asarray(random.integers(4, size=shape[:1] + shape[2:] if len(shape) > 1 else ()))


def grid(fixed, **choices):
    """Every mix of the choices, each of which may also be left out."""
    for mix in product(*([None, *options] for options in choices.values())):
        yield fixed | {name: option for name, option in zip(choices, mix, strict=True) if option is not None}


def class_targets(shape, scores, ignorable=True, **choices):
    yield from grid(scores | {"target": ids(shape)}, ignore_index=[2] * (len(shape) > 1 and ignorable), **choices)


def elementwise_calls(shape):
    pair, weights = {"input": real(shape), "target": real(shape)}, [unit(shape)]
    binary, spread = pair | {"target": unit(shape)}, [unit(shape), unit(shape[-1:])]
    yield "mse_loss", grid(pair, weight=weights)
    yield "l1_loss", grid(pair, weight=weights)
    yield "huber_loss", grid(pair, weight=weights, delta=[2.5])
    yield "smooth_l1_loss", grid(pair, beta=[0.0, 2.5])
    yield "binary_cross_entropy", grid(binary | {"input": unit(shape)}, weight=spread)
    yield "binary_cross_entropy_with_logits", grid(binary, weight=spread, pos_weight=spread)
    yield "multilabel_soft_margin_loss", grid(binary, weight=spread) if shape else ()
    yield "soft_margin_loss", grid(pair | {"target": signs(shape)})
    yield "hinge_embedding_loss", grid(pair | {"target": signs(shape)}, margin=[-0.5, 0.0, 2.0])
    scores = {"input1": real(shape), "input2": real(shape), "target": signs(shape)}
    yield "margin_ranking_loss", grid(scores, margin=[-0.5, 2.0])
    yield "kl_div", grid(binary, log_target=[True], reduction=["batchmean"])
    counts = {"input": unit(shape), "target": np.asarray(unit(shape) * 4)}
    yield "poisson_nll_loss", grid(counts, log_input=[False], full=[True], eps=[0.0, 0.1])
    for variances in {shape, shape[:-1], (*shape[:-1], 1)} if len(shape) > 1 else [shape]:
        yield "gaussian_nll_loss", grid(pair | {"var": unit(variances)}, full=[True], eps=[0.01])
    for name in "softmax", "log_softmax":
        yield name, [{"input": real(shape), "dim": dim} for dim in range(-len(shape), len(shape) or 1)]
    if shape:
        triplets = {key: real(shape) for key in ("anchor", "positive", "negative")}
        yield "triplet_margin_loss", grid(triplets, p=[0.5, 1, 3, -2, math.inf], eps=[0.1], swap=[True], margin=[3.0])
        yield "triplet_margin_with_distance_loss", grid(triplets, swap=[True], margin=[3.0])
    if len(shape) in (1, 2):
        vectors = {"input1": real(shape), "input2": real(shape), "target": signs(shape[:-1])}
        yield "cosine_embedding_loss", grid(vectors, margin=[-0.9, 0.3])


def class_calls(shape):
    scores, options = {"input": real(shape)}, {"weight": [unit(4)], "label_smoothing": [0.2, 1.0]}
    yield "cross_entropy", class_targets(shape, scores, **options)
    yield "cross_entropy", grid(scores | {"target": unit(shape)}, **options)
    yield "nll_loss", class_targets(shape, scores, weight=[unit(4)])
    rows, classes = (shape[:1], shape[1:]) if len(shape) > 1 else ((), shape)
    layer = {"input": real((*rows, 5)), "linear_weight": real((*classes, 5))}
    yield "linear_cross_entropy", class_targets(shape, layer, linear_bias=[real(classes)], **options)
    yield "linear_cross_entropy", grid(layer | {"target": unit(shape)}, **options)
    if len(shape) < 3:
        yield "multi_margin_loss", class_targets(shape, scores, False, weight=[unit(4)], p=[2], margin=[-0.3, 2.0])
        yield "multilabel_margin_loss", [scores | {"target": random.integers(-1, 4, shape)} for _ in range(5)]
    if len(shape) == 1:
        yield "multi_margin_loss", [scores | {"target": np.array([1])}]


def ctc_calls():
    frames, lengths = np.array([6, 4, 5, 2]), np.array([3, 2, 0, 2])
    batch = {"log_probs": real((6, 4, 5)), "input_lengths": frames, "target_lengths": lengths}
    for labels in [[1, 1, 2], [3, 2, 0], [0, 0, 0], [2, 3, 0]], [1, 1, 2, 3, 2, 2, 3]:
        yield from grid(batch | {"targets": np.array(labels)}, blank=[4], zero_infinity=[True])
    yield batch | {"targets": np.array([1, 1, 2, 3, 2, 2, 2]), "zero_infinity": True}
    for shape in (), (1,):
        row = {"input_lengths": np.full(shape, 5), "target_lengths": np.full(shape, 2)}
        yield row | {"log_probs": real((6, 5)), "targets": np.array([2, 2])}


CALLS = {"ctc_loss": list(ctc_calls())}
for family in [*map(elementwise_calls, SHAPES), *map(class_calls, CLASS_SHAPES)]:
    for name, calls in family:
        CALLS.setdefault(name, []).extend(calls)


def in_torch(name, inputs, params, differentiated, upstream):
    leaves = {key: torch.tensor(value, requires_grad=key in differentiated) for key, value in inputs.items()}
    output = getattr(functional, name)(**leaves, **params)
    assert output.shape == upstream.shape, (inputs, params)
    grads = torch.autograd.grad(output, [leaves[key] for key in differentiated], torch.tensor(upstream))
    return output.detach(), dict(zip(differentiated, grads, strict=True))


@pytest.mark.parametrize("name", TORCH_LOSSES)
def test_takes_torchs_arguments_and_defaults(name):
    theirs, ours = (inspect.signature(f).parameters for f in (getattr(functional, name), losses()[name].function))
    defaults = {key: argument.default for key, argument in theirs.items() if key not in LEFT_OUT}
    if name == "linear_cross_entropy":
        defaults["ignore_index"] = -100  # which is what its None stands for
        defaults |= {"softcap": None, "lse_square_scale": 0.0}  # Liger's
    assert {key: argument.default for key, argument in ours.items()} == defaults
    assert name in CALLS


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("name", [name for name in CALLS if hasattr(functional, name)])
def test_agrees_with_torch(name):
    for index, arguments in enumerate(CALLS[name]):
        inputs, params = split(name, arguments)
        if "reduction" in losses()[name].params:
            params.setdefault("reduction", ("none", "mean", "sum", "mean", "none")[index % 5])
        if name == "ctc_loss":  # torch's gradient is that of the logits, which sum to 0 over each frame
            inputs["log_probs"] = torch.tensor(inputs["log_probs"]).log_softmax(-1).numpy()
        output = main_output(compute(name, inputs, params))
        upstream = np.asarray(np.random.default_rng(index).uniform(0.5, 2, output.shape))
        grads = compute(name, inputs, params, grad=True, grad_outputs={losses()[name].outputs[0]: upstream})["grads"]
        if name == "ctc_loss":
            grads["log_probs"] -= np.exp(inputs["log_probs"]) * grads["log_probs"].sum(-1, keepdims=True)
        want, want_grads = in_torch(name, inputs, params, list(grads), upstream)
        note = f"{params} on { ({key: value.shape for key, value in inputs.items()}) }"
        assert_close(output, want, 1e-10, 1e-11, note)
        for key, grad in want_grads.items():
            assert_close(grads[key], grad, 1e-10, 1e-11, f"the gradient of {key}: {note}")
