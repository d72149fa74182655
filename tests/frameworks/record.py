"""Record what a framework answers to the seeded calls of `draws`. Run it where that framework is installed:

    python -m tests.frameworks.record keras 24 | xz > tests/frameworks/recorded/keras.jsonl.xz

A line holds a name, a seed, and the outputs and gradients, or the framework's refusal.
"""

import json
import os
import sys
import warnings

import numpy as np

from tests.frameworks.draws import DRAWS, draw

CONSTANTS = {"weight", "pos_weight", "sample_weight", "normalizer", "logit_paddings", "label_paddings"}


def upstream(shape, dtype):
    """Uneven, so that the gradient of a softmax is not 0."""
    return (1 + np.arange(int(np.prod(shape))) % 3).reshape(shape).astype(dtype)


def differentiated(name, inputs):
    signs = {"torch.hinge_embedding_loss", "torch.cosine_embedding_loss", "torch.soft_margin_loss"}
    # Paddle's gradient by these labels leaves out the part that goes through its kernel.
    labelled = {"paddle.npair_loss", "paddle.cross_entropy", "paddle.sigmoid_focal_loss"}
    fixed = CONSTANTS | ({"target"} if name in signs else {"label", "labels"} if name in labelled else set())
    return [key for key, array in inputs.items() if array.dtype.kind == "f" and key not in fixed]


def through_torch(function, inputs, names):
    import torch

    tensors = {key: torch.tensor(array, requires_grad=key in names) for key, array in inputs.items()}
    value = function(tensors)
    if value.requires_grad:
        value.backward(torch.tensor(upstream(value.shape, "float32")).to(value.dtype))
    grads = {key: tensors[key].grad for key in names}
    return value.detach().numpy(), {key: grad.numpy() for key, grad in grads.items() if grad is not None}


def through_jax(function, inputs, names):
    import jax

    tensors = {key: jax.numpy.asarray(array) for key, array in inputs.items()}
    value, back = jax.vjp(lambda moving: function(tensors | moving), {key: tensors[key] for key in names})
    return np.asarray(value), back(upstream(value.shape, value.dtype))[0]


def tuples(params):
    return {key: tuple(value) if key == "axis" and isinstance(value, list) else value for key, value in params.items()}


def ask_torch(function, inputs, params, names):
    import torch

    params = params | ({"dtype": getattr(torch, params["dtype"])} if "dtype" in params else {})
    return through_torch(lambda tensors: getattr(torch.nn.functional, function)(**tensors, **params), inputs, names)


def ask_pml(function, inputs, params, names):
    from pytorch_metric_learning import losses

    return through_torch(lambda tensors: getattr(losses, function)(**params)(**tensors), inputs, names)


def ask_keras(function, inputs, params, names):
    os.environ["KERAS_BACKEND"] = "jax"
    from keras import losses

    return through_jax(lambda tensors: getattr(losses, function)(**tuples(params))(**tensors), inputs, names)


def ask_optax(function, inputs, params, names):
    import jax
    from optax import losses

    jax.config.update("jax_enable_x64", True)
    return through_jax(lambda tensors: getattr(losses, function)(**tensors, **tuples(params)), inputs, names)


def ask_paddle(function, inputs, params, names):
    import paddle

    tensors = {key: paddle.to_tensor(array, stop_gradient=key not in names) for key, array in inputs.items()}
    if function == "huber_loss":
        value = paddle._C_ops.huber_loss(tensors["input"], tensors["label"], params["delta"])
    else:
        value = getattr(paddle.nn.functional, function)(**tensors, **params)
    value.backward(paddle.to_tensor(upstream(value.shape, value.numpy().dtype)))
    return value.numpy(), {key: tensors[key].grad.numpy() for key in names if tensors[key].grad is not None}


def ask_megengine(function, inputs, params, names):
    import megengine

    tensors = {key: megengine.Tensor(array) for key, array in inputs.items()}
    with megengine.autodiff.GradManager().attach([tensors[key] for key in names]) as manager:
        value = getattr(megengine.functional.nn, function)(**tensors, **params)
        manager.backward(value, megengine.Tensor(upstream(value.shape, "float32")))
    return value.numpy(), {key: tensors[key].grad.numpy() for key in names if tensors[key].grad is not None}


def record(name, seed):
    return {"name": name, "seed": seed} | answer_to(name, *draw(name, seed))


def answer_to(name, inputs, params):
    framework, _, function = name.partition(".")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value, grads = globals()[f"ask_{framework}"](function, inputs, params, differentiated(name, inputs))
    except Exception as error:
        return {"refused": type(error).__name__}
    return {"value": listed(value), "grads": {key: listed(grads[key]) for key in grads}}


def listed(array):
    """With no more digits than the tests look at."""
    if not array.size:
        return array  # nested lists would lose its shape
    digits = 12 if array.dtype == np.float64 else 7
    return np.array([float(f"{each:.{digits}g}") for each in np.ravel(array)]).reshape(np.shape(array)).tolist()


if __name__ == "__main__":
    for name in sorted(name for name in DRAWS if name.startswith(sys.argv[1])):
        for seed in range(int(sys.argv[2])):
            print(json.dumps(record(name, seed), separators=(",", ":")), flush=True)
