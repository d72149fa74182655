"""Write docs/accuracy.md by running lossd, torch and mpmath on the same inputs: `python -m scripts.accuracy`."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import lossd
from lossd.engine.catalogue import losses
from scripts.reference import table
from tests.losses.truth import DIGITS, truth

PAGE = Path(__file__).parents[1] / "docs/accuracy.md"
TORCH = f"torch {torch.__version__.partition('+')[0]}"
INF = math.inf

INTRODUCTION = f"""\
# Accuracy

<!-- Written by `python -m scripts.accuracy`. Edit that script, not this page. -->

A plain name such as `cross_entropy` gives the true value and the true derivative. Below are inputs on which {TORCH}
on a CPU does not. For torch's own answer, ask for `torch.cross_entropy`.

"True" is the textbook formula in {DIGITS}-digit arithmetic (mpmath), differentiated numerically, with -1e5 standing
in for -inf. Losses are reduced by `mean`. A gradient's row shows its first element. The script fails if lossd is wrong
or torch is right.
"""

CLOSING = """\
## What is promised

Plain losses compute in float64 and round once to the type of the call, or take a faster path where that costs
no more than a few roundings.
`tests/losses/test_magnitudes.py` holds every one of them, in value and gradient, to these errors on seeded inputs:

| Type of the call | Magnitudes | Error allowed, relative to each element of the result |
|---|---|---|
| float32, bfloat16 | 1e-30 to 1e30 | The type's epsilon |
| float16 | 1e-3 to 2e3 | The type's epsilon |
| float64 | 1e-30 to 1e30 | 1.1e-13, for results above 1e-87 |

The limits:

- float64 has no wider type behind it. Where a result is itself a small difference of large terms (`kl_div` of nearly
  equal distributions, a gradient of the softmax functions or of a contrastive or triplet loss), its error is relative
  to those terms.
- `linear_cross_entropy` multiplies in float32 once a call in a narrower type than float64 has over 2^26 multiply-adds.
  Its error is then relative to the largest logit of the row.
- At a kink the slope is torch's. At a distance of 0, and beside a zero vector, it is 0.

## Calls that torch takes and a plain name refuses

| Call | What torch does |
|---|---|
| Prediction and target of different shapes, such as `[N, 1]` and `[N]` | Broadcasts them, and compares every pair |
| Target probabilities outside 0 to 1 | Answers, perhaps with a negative loss |
| Signs other than 1 and -1 | Answers |
| A CTC label outside the classes | Reads out of bounds |
"""


class Case(NamedTuple):
    loss: str
    arguments: dict[str, Any]  # floats take the type below, and whole numbers stay whole
    gradient: str | None = None  # the input whose gradient is shown, instead of the value
    dtype: str = "float32"


HEADER = ["Loss", "Arguments", "Result", "torch", "lossd", "True"]
FRAMES = {"log_probs": [[[-1.0, -0.5]], [[-0.25, -1.5]]], "targets": [[1]], "input_lengths": [2], "target_lengths": [1]}
KINDS = {
    "Tiny losses round to 0": [
        Case("cross_entropy", {"input": [[20.0, 0.0]], "target": [0]}),
        Case("cross_entropy", {"input": [[20.0, 0.0]], "target": [0]}, "input"),
        Case("cross_entropy", {"input": [[45.0, 0.0]], "target": [0]}, dtype="float64"),
        Case("binary_cross_entropy_with_logits", {"input": [-20.0], "target": [0.0]}),
        Case("binary_cross_entropy_with_logits", {"input": [20.0], "target": [1.0]}, "input"),
    ],
    "0 times infinity": [
        Case("cross_entropy", {"input": [[0.5, -INF, 2.0]], "target": [[0.75, 0.0, 0.25]]}),
        Case("cross_entropy", {"input": [[-INF, -INF], [0.0, 1.0]], "target": [-100, 0]}, "input"),
        Case("binary_cross_entropy_with_logits", {"input": [-INF, 1.5], "target": [0.0, 1.0]}),
        Case("kl_div", {"input": [-INF, -0.25], "target": [0.0, 1.0]}),
        Case("poisson_nll_loss", {"input": [-INF, 0.5], "target": [0.0, 2.0]}),
    ],
    "Overflow and underflow on the way": [
        Case("soft_margin_loss", {"input": [-100.0], "target": [1]}),
        Case("mse_loss", {"input": [300.0, 1.0], "target": [0.0, 0.0]}, dtype="float16"),
        Case("cross_entropy", {"input": [[0.0, 40000.0], [0.0, 40000.0]], "target": [0, 0]}, dtype="float16"),
        Case("cosine_embedding_loss", {"input1": [[3e20, 4e20]], "input2": [[4e20, 3e20]], "target": [1]}),
        Case("triplet_margin_loss", {"anchor": [[0.0, 0.0]], "positive": [[3e20, 4e20]], "negative": [[0.0, 1.0]]}),
    ],
    "Cancellation": [
        Case("cosine_embedding_loss", {"input1": [[1.0, 0.0]], "input2": [[1.0, 1e-4]], "target": [1]}),
        Case("triplet_margin_loss", {"anchor": [[1e8]], "positive": [[0.0]], "negative": [[2.0]]}),
        Case("poisson_nll_loss", {"input": [1e-9], "target": [1.0]}, "input"),
    ],
    "Clamps and epsilons": [
        Case("binary_cross_entropy", {"input": [1e-20], "target": [1.0]}, "input"),
        Case("binary_cross_entropy", {"input": [1e-60], "target": [1.0]}, dtype="float64"),
        Case("cosine_embedding_loss", {"input1": [[3e-8, 4e-8]], "input2": [[4e-8, 3e-8]], "target": [1]}),
        Case("gaussian_nll_loss", {"input": [0.0], "target": [0.0], "var": [1e-9]}, "var"),
    ],
    "The gradient of something else": [Case("ctc_loss", FRAMES, "log_probs")],
}


def row(case: Case) -> list[str]:
    arrays = {key: np.array(value) for key, value in case.arguments.items()}
    arrays = {key: array if array.dtype == int else array.astype(case.dtype) for key, array in arrays.items()}
    asked = [case.gradient] if case.gradient else []
    ours = lossd.compute(case.loss, arrays, grad=asked, device="cpu")

    tensors = {key: torch.tensor(array, requires_grad=key in asked) for key, array in arrays.items()}
    with warnings.catch_warnings(action="ignore"):  # kl_div objects to its own default reduction
        theirs = getattr(torch.nn.functional, case.loss)(**tensors)

    finite = {
        key: np.nan_to_num(array.astype(float), neginf=-1e5) for key, array in arrays.items() if array.dtype != int
    }
    values, slopes = truth(case.loss, arrays | finite, {}, 1, asked)
    if case.gradient:
        theirs = torch.autograd.grad(theirs, tensors[case.gradient])[0]
        found, want = ours.grads[case.gradient].flat[0], slopes[case.gradient].flat[0] / values.size
    else:
        found, want = ours.loss, values.mean()
    numbers = theirs.flatten()[0].item(), float(found), float(want)

    tolerance = 4 * float(np.finfo(case.dtype).eps)
    if [math.isclose(number, want, rel_tol=tolerance) for number in numbers] != [False, True, True]:
        raise SystemExit(f"{case}: torch, lossd and the truth are {numbers}")
    arguments = ", ".join(f"{key}={case.arguments[key]}" for key in losses()[case.loss].inputs if key in arrays)
    result = f"gradient of `{case.gradient}`" if case.gradient else "loss"
    return [f"`{case.loss}`", f"`{arguments}`", f"{result}, {case.dtype}", *(f"{number + 0:.4g}" for number in numbers)]


def page() -> str:
    sections = (f"## {title}\n\n{table(HEADER, list(map(row, cases)))}\n" for title, cases in KINDS.items())
    return "\n".join([INTRODUCTION, *sections, CLOSING])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
