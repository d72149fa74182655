"""`lossd score` beside pandas with scikit-learn, on the same files. It reads memory from /proc, so it needs Linux.

    python -m benchmarks.scoring [CASE ...] [--scale 1] [--repeats 3] [--cpu]

Every run is a new process. "Imports aside" counts time and peak memory from the moment its libraries are loaded.

squared, logits  ten million rows of Parquet, beside pandas
wide             10,000 rows of 1,000 logits in CSV, which pandas only reads
against          the time that a second model adds
join, long       whether memory stays flat as the rows grow
columns, files   whether time grows no faster than they do
"""

import argparse
import contextlib
import gc
import io
import json
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

ROW_GROUP = 1 << 20  # what pandas writes
COLUMNS = {
    "seconds": "s, imports aside",
    "mib": "MiB, imports aside",
    "all_seconds": "s, whole",
    "all_mib": "MiB, whole",
}


class Run(NamedTuple):
    """One line of the table. `arguments` are those of `lossd score`; without them, pandas does the work."""

    title: str
    data: str
    rows: int
    arguments: str | None
    classes: int = 0
    files: int = 1


SQUARED = "mse_loss data-*.parquet input=pred target=price"
LOGITS = "cross_entropy data-0.{} input=logit_* target=label"
JOINED = "mse_loss data-0.parquet input=pred target=y.parquet:price --join id"
MILLION = 1_000_000


def beside_pandas(run: Run) -> tuple[Run, Run]:
    return run, run._replace(title="the same by pandas", arguments=None)


# Each case is two runs, and the second is shown as a multiple of the first.
CASES = {
    "squared": beside_pandas(Run("squared error", "prices", 10 * MILLION, SQUARED)),
    "logits": beside_pandas(Run("ten logits", "logits", 10 * MILLION, LOGITS.format("parquet"), 10)),
    "wide": beside_pandas(Run("1,000 logits in CSV", "csv", 10_000, LOGITS.format("csv"), 1000)),
    "against": (
        Run("squared error", "prices", 10 * MILLION, SQUARED),
        Run("with --against", "prices", 10 * MILLION, f"{SQUARED} --against input=old"),
    ),
    "join": tuple(Run("with --join", "keyed", rows * MILLION, JOINED) for rows in (2, 8)),
    "long": tuple(Run("squared error", "prices", rows * MILLION, SQUARED) for rows in (10, 40)),
    "columns": tuple(Run(f"{n:,} logits in CSV", "csv", 500, LOGITS.format("csv"), n) for n in (2000, 8000)),
    "files": tuple(Run(f"{n:,} files", "prices", 100 * n, SQUARED, files=n) for n in (250, 1000)),
}
DEFAULT_CASES = ("squared", "wide", "against")


def write_data(folder: Path, run: Run, case: str) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)

    def table(start: int, count: int) -> pa.Table:
        if run.classes:
            label = random.integers(0, run.classes, count)
            logits = (random.normal(size=count) + 3 * (label == each) for each in range(run.classes))
            return pa.table({**{f"logit_{n}": each.astype("f4") for n, each in enumerate(logits)}, "label": label})
        price = random.normal(300, 60, count)
        columns = {"pred": price + random.normal(0, 10, count), "price": price}
        if case == "against":
            columns["old"] = price + random.normal(0, 11, count)
        return pa.table(columns | ({"id": np.arange(start, start + count)} if run.data == "keyed" else {}))

    if run.data == "csv":
        pyarrow.csv.write_csv(table(0, run.rows), folder / "data-0.csv")
        return
    rows = run.rows // run.files
    for file in range(run.files):
        with pyarrow.parquet.ParquetWriter(folder / f"data-{file}.parquet", table(0, 0).schema) as writer:
            for start in range(0, rows, ROW_GROUP):
                writer.write_table(table(start, min(ROW_GROUP, rows - start)))
    if run.data == "keyed":
        targets = pyarrow.parquet.read_table(folder / "data-0.parquet", columns=["id", "price"])
        pyarrow.parquet.write_table(targets.take(random.permutation(rows)), folder / "y.parquet")


def with_lossd(arguments: str) -> Callable[[], float]:
    from lossd.cli import app

    gc.disable()  # as the command does while it imports
    for module in ("lossd.local.routes", "llvmlite.binding", "llvmlite.ir", "lossd.files.tables", "lossd.scoring.run"):
        import_module(module)
    import_module("lossd.engine.catalogue").find(arguments.split()[0])

    def run() -> float:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            app(["score", *arguments.split(), "--json"], standalone_mode=False)
        return float(json.loads(printed.getvalue())["loss"])

    return run


def with_pandas(data: str) -> Callable[[], float]:
    pandas, metrics, special = map(import_module, ("pandas", "sklearn.metrics", "scipy.special"))
    for module in ("pyarrow.parquet", "pyarrow.dataset", "pyarrow.pandas_compat"):
        import_module(module)

    def run() -> float:
        if data == "csv":
            pandas.read_csv("data-0.csv")
            return math.nan
        frame = pandas.read_parquet("data-0.parquet")
        if data == "prices":
            return float(metrics.mean_squared_error(frame["price"], frame["pred"]))
        probabilities = special.softmax(frame.filter(like="logit_").to_numpy(), axis=1)
        return float(metrics.log_loss(frame["label"], probabilities, labels=range(probabilities.shape[1])))

    return run


def mebibytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def run_here(case: str, place: int, folder: str, clock: Callable[[], float]) -> None:
    run = CASES[case][place]
    work = with_lossd(run.arguments) if run.arguments else with_pandas(run.data)
    os.chdir(folder)
    os.environ.pop("LOSSD_URL", None)
    loaded, started = mebibytes("VmRSS"), clock()
    loss = work()
    seconds, peak = clock() - started, mebibytes("VmHWM")
    print(json.dumps({"loss": loss, "seconds": seconds, "mib": peak - loaded, "all_mib": peak}))


def run_apart(case: str, place: int, folder: Path, cpu: bool) -> dict[str, float]:
    def clock() -> float:
        return os.times().children_user + os.times().children_system if cpu else time.perf_counter()

    command = [sys.executable, "-m", "benchmarks.scoring", case, "--run", str(place), str(folder), *["--cpu"] * cpu]
    started = clock()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return {**json.loads(printed), "all_seconds": clock() - started}


def compare(case: str, scale: float, repeats: int, cpu: bool) -> None:
    """The two runs take turns, so that a noisy moment hits both."""
    runs = [run._replace(rows=int(run.rows * scale)) for run in CASES[case]]
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"{run.rows}-{run.classes}") for run in runs]
        for folder, run in dict(zip(folders, runs, strict=True)).items():
            folder.mkdir()
            write_data(folder, run, case)
        rounds = [[run_apart(case, *each, cpu) for each in enumerate(folders)] for _ in range(repeats)]
    first, second = (
        {key: statistics.median(each[key] for each in results) for key in ("loss", *COLUMNS)}
        for results in zip(*rounds, strict=True)
    )
    if folders[0] == folders[1] and abs(second["loss"] / first["loss"] - 1) > 1e-5:  # scikit-learn stays in float32
        sys.exit(f"{case}: the losses are {first['loss']} and {second['loss']}")
    for run, found in zip(runs, (first, second), strict=True):
        print_row(run.title, f"{run.rows:,}", *(f"{found[key]:.{2 if 'seconds' in key else 0}f}" for key in COLUMNS))
    print_row("", "ratio", *(f"{second[key] / first[key]:.2f}x" for key in COLUMNS))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help=f"by default {', '.join(DEFAULT_CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the numbers of rows")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a machine that is busy")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        place, folder = options.run
        run_here(options.cases[0], int(place), folder, time.process_time if options.cpu else time.perf_counter)
        return
    print_row("Run", "Rows", *COLUMNS.values())
    print_row(*["---"] * (2 + len(COLUMNS)))
    for case in options.cases:
        compare(case, options.scale, options.repeats, options.cpu)


if __name__ == "__main__":
    main()
