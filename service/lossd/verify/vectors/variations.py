"""Vectors from a call that the user brings, and from variations of it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from lossd.engine.call import bind
from lossd.engine.evaluation import evaluate
from lossd.limits import Limits
from lossd.spec import Kind, Params
from lossd.spec.declaration import Loss
from lossd.verify.grading import AnswerError, candidate_of, worst_miss
from lossd.verify.python_function import PythonFunction
from lossd.verify.user_function import FunctionLoss, example_array
from lossd.verify.vectors.answers import answered, check_choices
from lossd.verify.vectors.requests import Sample, upstream
from lossd_client.wire.dtypes import DTYPES, FLOATS, Array
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import UntypedTensor, read_tensor

_SCALES = {"seed-1": 1, "scale-30": 30, "seed-2": 1, "scale-0.05": 0.05, "scale-6": 6, "scale-100": 100}
_MOST_ELEMENTS = 1 << 21  # in all the variations beyond the first two


def of_call(
    loss: Loss,
    inputs: Mapping[str, Any],
    params: Params,
    limits: Limits,
    *,
    dtype: str | None = None,
    seed: int = 0,
    grad: Collection[str] | None = None,
) -> Iterator[Document]:
    """A user's function has no declaration to draw vectors from, so its call is also varied."""
    check_choices(loss, dtype or "float32", seed, grad)
    own = loss if isinstance(loss, FunctionLoss) else None
    arrays = {name: _typed(loss, name, value, dtype) for name, value in inputs.items()}
    request: Document = {"inputs": arrays, "params": own.options(params) if own else dict(params)}
    call = bind(loss, request | {"grad": True if grad is None else list(grad)}, limits, "cpu")
    usual = [name for name in call.grad if call.roles[name].kind is Kind.PREDICTION and not call.roles[name].frozen]
    request["grad"] = usual if grad is None else list(call.grad)
    if own and not own.differentiable:
        if grad:
            own.require_gradients()
        request["grad"] = []
    random = np.random.default_rng(seed)
    samples = [Sample("given", "given", request, any_answer=True)]
    if request["grad"]:
        shape = evaluate(bind(loss, request | {"grad": []}, limits, "cpu")).outputs[loss.outputs[0]].shape
        upstreams = {loss.outputs[0]: upstream(shape, arrays[loss.prediction].dtype, random)}
        samples.append(Sample("given-upstream", "ordinary", request | {"grad_outputs": upstreams}))
    yield from answered(loss, samples, limits)
    if own:
        yield from _variations(own, request, random, limits)


def _typed(loss: Loss, name: str, value: Any, dtype: str | None) -> Array:
    """Floats keep their type unless one is asked for. Bare ones are float32."""
    array = example_array(name, value, first=name == loss.prediction)
    bare = isinstance(read_tensor(value, f"inputs.{name}"), UntypedTensor)
    return array.astype(DTYPES[dtype or "float32"]) if array.dtype in FLOATS and (dtype or bare) else array


def _variations(
    loss: FunctionLoss, request: Document, random: np.random.Generator, limits: Limits
) -> Iterator[Document]:
    size = sum(array.size for array in request["inputs"].values())
    for name, scale in list(_SCALES.items())[: 2 + _MOST_ELEMENTS // max(size, 1)]:
        inputs = {
            key: _varied(array, scale, random) if loss.inputs[key].role.kind is Kind.PREDICTION else array
            for key, array in request["inputs"].items()
        }
        sample = Sample(name, "extreme" if scale > 1 else "ordinary", request | {"inputs": inputs})
        try:
            made = list(answered(loss, [sample], limits))
        except (RuntimeError, ValueError):  # the reference refuses such numbers
            continue
        yield from (vector for vector in made if _is_fair(loss, vector))


def _is_fair(loss: FunctionLoss, vector: Document) -> bool:
    """Whether the function passes in the inputs' own types. No candidate need do better than that."""
    try:
        answer = PythonFunction(loss.original, loss, "torch", constants=loss.constants).answer(vector)
        return answer is None or worst_miss(vector, candidate_of(vector, answer)).excess <= 1
    except AnswerError:  # it need only run in float64
        return True


@np.errstate(over="ignore")
def _varied(array: Array, scale: float, random: np.random.Generator) -> Array:
    """Numbers of one sign may be probabilities, variances or their logarithms, so their rows only change places."""
    wide = array.astype(np.float64)
    # Masks, such as -inf or -1e9, stay where they are.
    sizes = np.abs(wide[np.isfinite(wide) & (wide != 0)])
    usual = np.abs(wide) <= (1e3 * np.median(sizes) if sizes.size else 0)
    if (wide[usual] < 0).any() and (wide[usual] > 0).any():
        fresh = scale * random.normal(wide[usual].mean(), wide[usual].std(), wide.shape)
        return np.where(usual, fresh, wide).astype(array.dtype)
    return random.permutation(array) if array.ndim else array
