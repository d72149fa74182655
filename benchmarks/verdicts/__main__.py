"""python -m benchmarks.verdicts [broken | torch | torch-quirks | optax | keras]... [--types ...] [--only NAME...]"""

import argparse
import io
import time
import warnings
from collections import Counter
from contextlib import redirect_stdout
from unittest.mock import patch

from benchmarks.verdicts.broken import BROKEN, LOSSES, TYPES, passes
from benchmarks.verdicts.libraries import FAULTS, LIBRARIES, Real
from lossd.testing import assert_loss
from lossd.verify.suite import SuiteResult


def broken(dtype: str, seed: int) -> None:
    counts = Counter[str]()
    for loss in LOSSES:
        for each in (None, *(each for each in BROKEN if each.loss == loss and dtype in each.types)):
            with redirect_stdout(io.StringIO()):
                passed = passes(loss, each.fault if each else "", dtype, strict=bool(each and each.strict), seed=seed)
            counts[f"{'broken' if each else 'sound'} {'passed' if passed else 'failed'}"] += 1
            if passed == bool(each):
                print(f"  misjudged: {each or loss}")
    print(f"tiled kernels in {dtype}: {dict(counts)}", flush=True)


def library(name: str, dtype: str, seed: int, only: list[str]) -> None:
    chosen = (each for each in LIBRARIES[name]() if not only or each.name.rpartition(".")[2] in only)
    print(f"{name} in {dtype}: {dict(Counter(_outcome(each, dtype, seed) for each in chosen))}", flush=True)


def _outcome(real: Real, dtype: str, seed: int) -> str:
    try:
        with redirect_stdout(io.StringIO()):
            assert_loss(real.function, real.name, arrays=real.arrays, dtype=dtype, seed=seed)
    except AssertionError as error:
        if "it skipped every vector" in str(error):
            return "lack the type"
        known = FAULTS.get((real.name, dtype))
        print(f"  {real.name}: {known}" if known else error, flush=True)
        return "have a known fault" if known else "failed"
    return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=["broken", "torch"])
    parser.add_argument("--types", nargs="+", default=["float32"], choices=TYPES)
    parser.add_argument("--only", nargs="+", default=[], help="of a library's losses")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time", action="store_true", help="time assert_loss on a tiled cross-entropy instead")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "reduction: 'mean'")  # torch's advice about kl_div
    if arguments.time:
        started = time.perf_counter()
        passes("cross_entropy", "", "float32")
        return print(f"{time.perf_counter() - started:.1f} s")
    # Only verdicts are counted, and the search for causes would take most of the time.
    with patch.object(SuiteResult, "_diagnose"):
        for study in arguments.studies:
            for dtype in arguments.types:
                if study == "broken":
                    broken(dtype, arguments.seed)
                else:
                    library(study, dtype, arguments.seed, arguments.only)
    return None


main()
