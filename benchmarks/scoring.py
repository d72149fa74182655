"""`lossd score` beside pandas with scikit-learn, on the same files. It reads memory from /proc, so it needs Linux.

    python -m benchmarks.scoring [squared logits wide against join long] [--scale 1] [--repeats 3]

Every run is a new process. "Imports aside" counts time and peak memory from the moment its libraries are loaded.
On the wide CSV file pandas only reads. `against` and `join` are to be set beside lossd's own `squared`, and `long` and
`join` show that memory stays flat.
"""

import argparse
import contextlib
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

LOSSD, PANDAS = "lossd", "pandas + scikit-learn"
CLASSES, WIDE_CLASSES = 10, 1000
ROW_GROUP = 1 << 20  # what pandas writes
COLUMNS = {
    "seconds": "s, imports aside",
    "mib": "MiB, imports aside",
    "all_seconds": "s, whole",
    "all_mib": "MiB, whole",
}


class Case(NamedTuple):
    title: str
    rows: tuple[int, ...]
    arguments: str
    beside_pandas: bool = False


SQUARED = "mse_loss data.parquet input=pred target=price"
CASES = {
    "squared": Case("squared error", (10_000_000,), SQUARED, True),
    "logits": Case("ten logits", (10_000_000,), "cross_entropy data.parquet input=logit_* target=label", True),
    "wide": Case("1,000 logits in CSV", (10_000,), "cross_entropy data.csv input=logit_* target=label", True),
    "against": Case("squared error, --against", (10_000_000,), f"{SQUARED} --against input=old"),
    "join": Case(
        "squared error, --join",
        (2_000_000, 8_000_000),
        "mse_loss data.parquet input=pred target=y.parquet:price --join id",
    ),
    "long": Case("squared error", (100_000_000,), SQUARED),
}


def write_data(folder: Path, case: str, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)

    def table(start: int, count: int) -> pa.Table:
        if case in ("logits", "wide"):
            label = random.integers(0, classes := WIDE_CLASSES if case == "wide" else CLASSES, count)
            logits = {f"logit_{c}": (random.normal(size=count) + 3 * (label == c)).astype("f4") for c in range(classes)}
            return pa.table({**logits, "label": label})
        price = random.normal(300, 60, count)
        more = {
            "against": {"old": price + random.normal(0, 11, count)},
            "join": {"id": np.arange(start, start + count)},
        }
        return pa.table({"pred": price + random.normal(0, 10, count), "price": price, **more.get(case, {})})

    if case == "wide":
        pyarrow.csv.write_csv(table(0, rows), folder / "data.csv")
        return
    with pyarrow.parquet.ParquetWriter(folder / "data.parquet", table(0, 0).schema) as writer:
        for start in range(0, rows, ROW_GROUP):
            writer.write_table(table(start, min(ROW_GROUP, rows - start)))
    if case == "join":
        targets = pyarrow.parquet.read_table(folder / "data.parquet", columns=["id", "price"])
        pyarrow.parquet.write_table(targets.take(random.permutation(rows)), folder / "y.parquet")


def with_lossd(case: str) -> Callable[[], float]:
    from lossd.cli import app
    from lossd.engine.catalogue import losses

    losses()
    for module in ("lossd.local.routes", "lossd.engine.compute", "lossd.files.tables", "lossd.scoring.run"):
        import_module(module)

    def run() -> float:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            app(["score", *CASES[case].arguments.split(), "--json"], standalone_mode=False)
        return float(json.loads(printed.getvalue())["loss"])

    return run


def with_pandas(case: str) -> Callable[[], float]:
    pandas, metrics, special = map(import_module, ("pandas", "sklearn.metrics", "scipy.special"))
    for module in ("pyarrow.parquet", "pyarrow.dataset", "pyarrow.pandas_compat"):
        import_module(module)

    def run() -> float:
        if case == "wide":
            pandas.read_csv("data.csv")
            return math.nan
        frame = pandas.read_parquet("data.parquet")
        if case == "squared":
            return float(metrics.mean_squared_error(frame["price"], frame["pred"]))
        probabilities = special.softmax(frame.filter(like="logit_").to_numpy(), axis=1)
        return float(metrics.log_loss(frame["label"], probabilities, labels=range(CLASSES)))

    return run


def mebibytes(field: str) -> float:
    [kibibytes] = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def run_here(contender: str, case: str, folder: str) -> None:
    run = (with_lossd if contender == LOSSD else with_pandas)(case)
    os.chdir(folder)
    os.environ.pop("LOSSD_URL", None)
    loaded, started = mebibytes("VmRSS"), time.perf_counter()
    loss = run()
    seconds, peak = time.perf_counter() - started, mebibytes("VmHWM")
    print(json.dumps({"loss": loss, "seconds": seconds, "mib": peak - loaded, "all_mib": peak}))


def run_apart(contender: str, case: str, folder: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scoring", "--run", contender, case, folder]
    started = time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return {**json.loads(printed), "all_seconds": time.perf_counter() - started}


def compare(case: str, rows: int, repeats: int) -> None:
    """The contenders take turns, so that a noisy moment hits both."""
    contenders = [LOSSD, PANDAS] if CASES[case].beside_pandas else [LOSSD]
    with TemporaryDirectory() as folder:
        write_data(Path(folder), case, rows)
        rounds = [{name: run_apart(name, case, folder) for name in contenders} for _ in range(repeats)]
    medians = {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in ("loss", *COLUMNS)}
        for name in contenders
    }
    for name, found in medians.items():
        if abs(found["loss"] / medians[LOSSD]["loss"] - 1) > 1e-5:  # scikit-learn stays in float32
            sys.exit(f"{case}: {name} gives {found['loss']}, but lossd {medians[LOSSD]['loss']}")
        print_row(
            CASES[case].title, f"{rows:,}", name, *(f"{found[key]:.{2 if 'seconds' in key else 0}f}" for key in COLUMNS)
        )
    if PANDAS in medians:
        print_row(
            "", "", "pandas over lossd", *(f"{medians[PANDAS][key] / medians[LOSSD][key]:.2f}x" for key in COLUMNS)
        )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the numbers of rows")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_here(*options.run)
    print_row("Loss", "Rows", "Program", *COLUMNS.values())
    print_row(*["---"] * (3 + len(COLUMNS)))
    for case in options.cases or CASES:
        for rows in CASES[case].rows:
            compare(case, int(rows * options.scale), options.repeats)
    return None


if __name__ == "__main__":
    main()
