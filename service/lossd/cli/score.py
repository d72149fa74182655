"""`lossd score`."""

import csv
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import Progress

from lossd.cli import common
from lossd.cli.common import AsJson, Device, DType, ParamList, Url
from lossd.files import is_file_spec, read_argument, tidy
from lossd.scoring import wording
from lossd.scoring.backend import Backend
from lossd.scoring.formula import Formula, find_loss
from lossd.scoring.job import Job
from lossd.scoring.run import run, summarize
from lossd.scoring.shards import Shard, expand, find_shards
from lossd_client import InvalidError
from lossd_client.errors import clip
from lossd_client.wire.json_form import Document

commands = typer.Typer()

_WORST_IN_REPORT = 20
_MOST_WORST = 100_000


@commands.command()
def score(
    arguments: Annotated[
        list[str], typer.Argument(metavar="LOSS FILE... NAME=COLUMNS...", help="The loss, the files and its inputs.")
    ],
    param: ParamList = None,
    constant: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE|JSON", help="An input that is the same for every row.")
    ] = None,
    classes: Annotated[str | None, typer.Option(metavar="A,B,...", help="The labels' names, in order.")] = None,
    classes_last: Annotated[
        bool, typer.Option("--classes-last", help="Each row is (tokens, classes), not (classes, tokens).")
    ] = False,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also score each group of rows.")] = None,
    worst: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=_MOST_WORST, help="List the rows with the highest loss.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write every row's loss: .csv, .tsv, .jsonl or .parquet.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page.")] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count rows with an empty or unreadable cell.")
    ] = False,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="A stored network that predicts.")] = None,
    version: Annotated[int | None, typer.Option(help="The network's version; by default the newest.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder or s3://BUCKET/PREFIX, when running in process.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=1 << 20, help="The most rows in one call.")] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the files over a Dask cluster.")] = None,
    dtype: DType = None,
    device: Device = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Score a whole data set: stored predictions, or a stored network, against targets.

    Files may be CSV, TSV, Parquet, JSON Lines, .npy, .npz or safetensors. COLUMNS is one column, which may hold
    lists, or several (a,b,c or logit_*), or FILE[:COLUMNS] whose rows line up with the others.

    \b
    Examples:
      lossd score mse_loss part-*.parquet input=pred target=price --by region --worst 20 --report report.html
      lossd score cross_entropy input=logits.npy target=labels.csv:animal --classes cat,dog,bird
      lossd score --network digits test.csv 'x=pixel_*' target=label
    """

    if url and store:
        raise InvalidError("a server has its own store; give --store, or --url (or LOSSD_URL), but not both")
    if not network and version is not None:
        raise InvalidError("--version is a network's; name the network with --network")
    name, files, inputs = _sort_arguments(arguments)
    typed = [each for each in inputs if each.partition("=")[2].startswith("[") and each.endswith("]")]
    fixed = common.pairs([*typed, *(constant or ())])
    specs = {name: spec for name, spec in common.pairs([*inputs, *(constant or ())]).items() if name not in fixed}
    constants = {name: read_argument(name, source) for name, source in fixed.items()}
    backend = Backend(url, store)
    with backend.open() as engine:
        described = engine.describe_network(network, version=version) if network else None
        loss = find_loss(engine, name, described)
    formula = Formula(loss, common.params(param), constants, described, classes_last, dtype, device)
    listed = (_WORST_IN_REPORT if report else 0) if worst is None else worst
    job = Job(formula, backend, _class_names(classes), batch_size, skip_bad, listed, distribution=bool(report))
    shards = find_shards(files, job.columns(specs, by))
    _check_outputs([path for path in (out, report) if path], shards)

    with _progress_bar() as advance:
        tally = run(job, shards, out=out, dask=dask, advance=advance)
    summary = summarize(job, shards, tally)
    if as_json:
        common.print_json(summary)
    else:
        _print(summary, by or "")
    if report:
        from lossd.scoring.report import write_report  # Jinja is slow to import

        write_report(report, summary, tally.distribution, by or "")


def _sort_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str], list[str]]:
    """The loss, the files, and the NAME=VALUE pairs. A file's path may have an equals sign too: year=2024/a.csv."""

    first = arguments[0]
    name = None if "=" in first or is_file_spec(first) else first
    rest = arguments[name is not None :]
    inputs = [each for each in rest if "=" in each and not (is_file_spec(each) and expand(each))]
    return name, [each for each in rest if each not in inputs], inputs


def _class_names(listed: str | None) -> tuple[str, ...]:

    if listed is None:
        return ()
    names = tuple(tidy(name) for row in csv.reader(listed.splitlines(), skipinitialspace=True) for name in row)
    if not names or not all(names) or len(set(names)) < len(names):
        raise InvalidError(f"--classes needs a different name for each class, as in cat,dog,bird, not {clip(listed)!r}")
    return names


def _check_outputs(outputs: Sequence[Path], shards: Sequence[Shard]) -> None:
    """Before the work, not after it."""
    taken = {path.resolve() for shard in shards for path in shard.files}
    for path in outputs:
        if path.resolve() in taken:
            raise InvalidError(f"{path} is already an input or an output; write to another file")
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise InvalidError(f"{path} cannot be written: name a file in a folder that exists")
        taken.add(path.resolve())


@contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("scoring", total=1)
        yield lambda fraction: bar.advance(task, fraction)


def _print(summary: Document, by: str) -> None:

    print(wording.title(summary))
    for name, value in wording.facts(summary).items():
        print(f"  {name:12}  {value}")
    for rows, table in ((summary["groups"], wording.group_table), (summary["worst"], wording.worst_table)):
        if rows:
            print()
            _print_table(table(rows, by))
    common.print_warnings(summary["warnings"])


def _print_table(table: wording.Table) -> None:
    """Never folded to the terminal's width, so that a file's path can be copied."""
    lines = [table.headings, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())
