"""`lossd score` beside pandas with scikit-learn, on Parquet files. It reads memory from /proc, so it needs Linux.

    python -m benchmarks.scoring [--rows 10000000] [--repeats 3]

Every run is a new process. "Imports aside" counts time and peak memory from the moment its libraries are loaded.
lossd then scores a file ten times as long, to show that its memory stays flat.
"""

import argparse
import contextlib
import io
import json
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

LOSSD, PANDAS = "lossd", "pandas + scikit-learn"
SQUARED, LOGITS = "squared error", "ten logits"
CLASSES = 10
ROW_GROUP = 1 << 20  # what pandas writes
COLUMNS = {
    "seconds": "s, imports aside",
    "mib": "MiB, imports aside",
    "all_seconds": "s, whole",
    "all_mib": "MiB, whole",
}


def write_data(path: Path, task: str, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet

    random = np.random.default_rng(0)

    def table(count: int) -> pa.Table:
        if task == SQUARED:
            price = random.normal(300, 60, count)
            return pa.table({"pred": price + random.normal(0, 10, count), "price": price})
        label = random.integers(0, CLASSES, count)
        logits = {f"logit_{c}": (random.normal(size=count) + 3 * (label == c)).astype("f4") for c in range(CLASSES)}
        return pa.table({**logits, "label": label})

    with pyarrow.parquet.ParquetWriter(path, table(0).schema) as writer:
        for start in range(0, rows, ROW_GROUP):
            writer.write_table(table(min(ROW_GROUP, rows - start)))


def with_lossd(task: str, path: str) -> Callable[[], float]:
    from lossd.cli import app
    from lossd.engine.catalogue import losses

    losses()
    for module in ("lossd.engine.compute", "lossd.files.tables"):
        import_module(module)
    loss, *inputs = (
        ("mse_loss", "input=pred", "target=price")
        if task == SQUARED
        else ("cross_entropy", "input=logit_*", "target=label")
    )

    def run() -> float:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            app(["score", loss, path, *inputs, "--json", "--url="], standalone_mode=False)
        return float(json.loads(printed.getvalue())["loss"])

    return run


def with_pandas(task: str, path: str) -> Callable[[], float]:
    pandas, metrics, special = map(import_module, ("pandas", "sklearn.metrics", "scipy.special"))
    for module in ("pyarrow.parquet", "pyarrow.dataset", "pyarrow.pandas_compat"):
        import_module(module)

    def run() -> float:
        frame = pandas.read_parquet(path)
        if task == SQUARED:
            return float(metrics.mean_squared_error(frame["price"], frame["pred"]))
        probabilities = special.softmax(frame.filter(like="logit_").to_numpy(), axis=1)
        return float(metrics.log_loss(frame["label"], probabilities, labels=range(CLASSES)))

    return run


def mebibytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def run_here(contender: str, task: str, path: str) -> None:
    run = (with_lossd if contender == LOSSD else with_pandas)(task, path)
    loaded, started = mebibytes("VmRSS"), time.perf_counter()
    loss = run()
    seconds, peak = time.perf_counter() - started, mebibytes("VmHWM")
    print(json.dumps({"loss": loss, "seconds": seconds, "mib": peak - loaded, "all_mib": peak}))


def run_apart(contender: str, task: str, path: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scoring", "--run", contender, task, str(path)]
    started = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return {**json.loads(printed), "all_seconds": time.perf_counter() - started}


def compare(task: str, rows: int, contenders: list[str], repeats: int) -> None:
    """The contenders take turns, so that a noisy moment hits both."""
    with TemporaryDirectory() as folder:
        write_data(path := Path(folder, "data.parquet"), task, rows)
        rounds = [{name: run_apart(name, task, path) for name in contenders} for _ in range(repeats)]
    medians = {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in ("loss", *COLUMNS)}
        for name in contenders
    }
    for name, found in medians.items():
        if not math.isclose(found["loss"], medians[LOSSD]["loss"], rel_tol=1e-5):  # scikit-learn stays in float32
            sys.exit(f"{task}: {name} gives {found['loss']}, but lossd {medians[LOSSD]['loss']}")
        print_row(task, f"{rows:,}", name, *(f"{found[key]:.{2 if 'seconds' in key else 0}f}" for key in COLUMNS))
    if PANDAS in medians:
        print_row(
            "", "", "pandas over lossd", *(f"{medians[PANDAS][key] / medians[LOSSD][key]:.2f}x" for key in COLUMNS)
        )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_here(*options.run)
    print_row("Loss", "Rows", "Program", *COLUMNS.values())
    print_row(*["---"] * (3 + len(COLUMNS)))
    for task in (SQUARED, LOGITS):
        compare(task, options.rows, [LOSSD, PANDAS], options.repeats)
    return compare(SQUARED, 10 * options.rows, [LOSSD], 1)


if __name__ == "__main__":
    main()
