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

START, END = "<!-- Written by `python -m scripts.accuracy`, from here. -->", "<!-- To here. -->"
METHOD = f"""\
These are inputs on which {TORCH} on a CPU is wrong. "True" is the textbook formula in {DIGITS}-digit arithmetic
(mpmath), with -1e5 standing in for -inf. Losses are reduced by `mean`, and a gradient's row shows its first element.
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
    tensors = {key: torch.tensor(array, requires_grad=key in asked) for key, array in arrays.items()}
    with warnings.catch_warnings(action="ignore"):  # of unnormalised inputs, and of the default reduction of kl_div
        ours = lossd.compute(case.loss, arrays, grad=asked, device="cpu")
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
    sections = (f"### {title}\n\n{table(HEADER, list(map(row, cases)))}\n" for title, cases in KINDS.items())
    written = PAGE.read_text(encoding="utf-8")
    return "\n".join([written.partition(START)[0] + START + "\n", METHOD, *sections, END + written.partition(END)[2]])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
