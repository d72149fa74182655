"""python -m benchmarks.diagnosis [--count N] [--first-seed S] [--list] | --time"""

import argparse
import statistics
import time
import warnings
from dataclasses import replace

import torch

from benchmarks.diagnosis import kernels, problems, study

_HEADINGS = (
    *("Type", "False alarms", "by `assert_close`", "Missed faults", "by `assert_close`"),
    *("Cause in the first two", "Both of two causes"),
)
# Of every ten candidates, so many have no fault, one, and two.
_FAULT_COUNTS = (0, 0, 0, 0, 1, 1, 1, 1, 1, 2)


def rates(count: int, first_seed: int, types: list[str], listed: bool) -> None:
    print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    for name in types:
        dtype: torch.dtype = getattr(torch, name)
        trials: list[study.Trial] = []
        for index in range(count if dtype.itemsize > 2 else count // 3):
            fault_count = _FAULT_COUNTS[index % len(_FAULT_COUNTS)]
            seed = first_seed + sum(len(each.faults) == fault_count for each in trials)
            trials.append(each := study.trial(seed, dtype, fault_count))
            if listed and not (each.explained and (each.verdict == "pass") == (not each.faults)):
                print(each, flush=True)
        print(f"| {' | '.join([name, *study.summary(trials)])} |", flush=True)


def timings(rows: int, classes: int, repeats: int) -> None:
    """The slowest diagnosis is of numbers that nothing explains, since every variant and many pairs are tried."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, classes, generator=generator)
    inputs = {"input": logits, "target": torch.randint(classes, (rows,), generator=generator)}
    problem = problems.Problem(problems.CE, torch.float32, inputs, {"reduction": "mean"}, ["input"])
    answers = {
        "right": kernels.run(problem, (), 0),
        "one fault": kernels.run(problem, ["softmax-twice"], 0),
        "two faults": kernels.run(problem, ["sum-for-mean", "label-off-by-one"], 0),
    }
    answers["unexplained loss"] = replace(answers["right"], loss=answers["right"].loss * 1.2345)
    answers["unexplained gradient"] = replace(
        answers["right"], grads={"input": answers["right"].grads["input"] * 1.2345}
    )
    study.diagnose(problem, answers["right"])
    for name, answer in answers.items():
        seconds = []
        for _ in range(repeats):
            started = time.perf_counter()
            reply = study.diagnose(problem, answer)
            seconds.append(time.perf_counter() - started)
        found = ", ".join(cause["slug"] for cause in reply["causes"]) or reply["verdict"]
        print(
            f"{rows}x{classes}, {name}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s ({found})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--count", type=int, default=1000, help="candidates for each wide type; 16-bit types get a third"
    )
    parser.add_argument("--first-seed", type=int, default=200_000)
    parser.add_argument("--types", nargs="+", default=["float64", "float32", "float16", "bfloat16"])
    parser.add_argument("--list", action="store_true", help="print each candidate that was misjudged")
    parser.add_argument("--time", action="store_true", help="time diagnoses of cross-entropy with its gradient instead")
    parser.add_argument("--shape", type=int, nargs=2, default=[256, 1000], help="of the logits that are timed")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "reduction: 'mean'")  # torch's advice about kl_div
    if arguments.time:
        timings(arguments.shape[0], arguments.shape[1], arguments.repeats)
    else:
        rates(arguments.count, arguments.first_seed, arguments.types, arguments.list)


main()
