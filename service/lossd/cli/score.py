"""`lossd score`."""

import csv
import gc
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.cells import cell_len, set_cell_size

from lossd.cli import common
from lossd.cli.common import AsJson, Device, DType, Force, ParamList, Url
from lossd.files import STANDARD_INPUT, files_in, is_file_spec, read_argument, split_spec, tidy
from lossd.scoring import wording
from lossd_client import InvalidError
from lossd_client.errors import clip
from lossd_client.output_files import is_stream, output_file
from lossd_client.wire.json_form import Document
from lossd_client.wire.tensors import WireTensor

commands = typer.Typer()

_WORST_IN_REPORT = 20
_WORSENED_BY_DEFAULT = 5
_MOST_WORST = 100_000


@commands.command()
def score(
    context: typer.Context,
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
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="A weight for each row.")] = None,
    join: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Match the files' rows by this key; may be repeated.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also score each group of rows; may be repeated.")
    ] = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COLUMNS", help="Compare with a model that has this input instead.")
    ] = None,
    against_network: Annotated[str | None, typer.Option(metavar="NAME", help="Compare with this network.")] = None,
    against_version: Annotated[int | None, typer.Option(help="That network's version; by default the newest.")] = None,
    worst: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=_MOST_WORST, help="List the rows with the highest loss.")
    ] = None,
    fail_above: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if the loss is above X, or NaN.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write every row's loss: .csv, .tsv, .jsonl or .parquet.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write a self-contained HTML page.")] = None,
    force: Force = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count rows with an empty or unreadable cell.")
    ] = False,
    network: Annotated[str | None, typer.Option(metavar="NAME", help="A stored network that predicts.")] = None,
    version: Annotated[int | None, typer.Option(help="The network's version; by default the newest.")] = None,
    output: Annotated[str | None, typer.Option(metavar="NAME", help="The network's output to score.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder or s3://BUCKET/PREFIX, when running in process.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=1 << 20, help="The most rows in one call.")] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the files over a Dask cluster.")] = None,
    dtype: DType = None,
    device: Device = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Score a whole data set: stored predictions, or a stored network, against targets.

    Files may be CSV, TSV, xlsx, Parquet, Feather, JSON Lines, .npy, .npz or safetensors, a folder of them, or - for
    standard input. COLUMNS is one column, which may hold lists, or several (a,b,c or logit_*), or FILE[:COLUMNS] whose
    rows line up with the others.

    \b
    Examples:
      lossd score mse_loss part-*.parquet input=pred target=price --by region --worst 20 --report report.html
      lossd score cross_entropy input=logits.npy target=labels.csv:animal --classes cat,dog,bird
      lossd score l1_loss test.csv input=new target=y --against input=old
      lossd score --network digits test.csv 'x=pixel_*' target=label
    """
    # Arrow is slow to import, and no other command needs these.
    from lossd.scoring import choices
    from lossd.scoring.backend import EngineAddress
    from lossd.scoring.model import ScoredModel
    from lossd.scoring.network import ScoredNetwork
    from lossd.scoring.request import ScoreRequest
    from lossd.scoring.run import run
    from lossd.scoring.shards import find_shards
    from lossd.scoring.summary import summarize

    by, join = by or [], join or []
    common.check_force(force, out, report)
    for flag, value, needed, present in (
        ("--version", version, "--network", network),
        ("--against-version", against_version, "--against-network", against_network),
        ("--output", output, "--network", network or against_network),
        ("--store", store, "--network", network or against_network or url),
    ):
        if value is not None and not present:
            raise InvalidError(f"{flag} has no effect without {needed}")
    for flag, columns in (("--by", by), ("--join", join)):
        if len(set(columns)) < len(columns):
            raise InvalidError(f"{flag} names a column twice")
    if fail_above is not None and math.isnan(fail_above):
        raise InvalidError("--fail-above needs a number")
    name, patterns, inputs = _sort_arguments(arguments)
    specs, constants = _sources(inputs, constant or ())
    baseline_specs, baseline_constants = _sources(against or (), ())

    backend = EngineAddress(url, store)
    engine = context.with_resource(backend.open())
    with _importing():
        chosen = ((network, version), (against_network, against_version))
        described = [engine.describe_network(each, version=number) if each else None for each, number in chosen]
        loss = choices.find_loss(engine, name, common.params(param), described[0] or described[1])
    if classes_last:
        choices.check_classes_last(loss)
    first, second = (
        ScoredNetwork.feeding(each, loss.name, loss.prediction, output) if each else None for each in described
    )
    models = [ScoredModel(loss, first, constants, _class_names(classes), classes_last, dtype, device)]
    if against or second:
        models.append(choices.baseline_of(models[0], baseline_specs, baseline_constants, second))
    model, *baseline = choices.with_networks_classes(models, specs.get(loss.labels or "", loss.labels))
    listed = (_WORST_IN_REPORT if report else 0) if worst is None else worst
    request = ScoreRequest(
        model,
        backend,
        specs,
        baseline=baseline[0] if baseline else None,
        baseline_specs=baseline_specs,
        by=by,
        weight=weight,
        batch_size=batch_size,
        skip_bad=skip_bad,
        worst=listed,
        worsened=listed or (_WORSENED_BY_DEFAULT if worst is None else 0),
        distribution=bool(report),
    )
    shards = find_shards(patterns, request.columns(), join)
    read = [*(path for shard in shards for path in shard.paths), *_files_of(constant or ())]

    with _drafts(out, report, read, force) as (rows_draft, report_draft):
        with _progress_bar() as advance:
            tally = run(engine, request, shards, out=rows_draft, dask=dask, advance=advance)
        summary = summarize(request, shards, tally)
        if report_draft:
            from lossd.scoring.report import write_report

            write_report(report_draft, summary, tally.distribution, by)
    with redirect_stdout(sys.stderr if any(path and is_stream(path) for path in (out, report)) else sys.stdout):
        if as_json:
            common.print_json(summary)
        else:
            _print(summary, by)
    if fail_above is not None and not summary["loss"] <= fail_above:
        print(f"lossd: the loss is {summary['loss']}, and --fail-above is {fail_above}", file=sys.stderr)
        raise typer.Exit(1)


def _sort_arguments(arguments: Sequence[str]) -> tuple[str | None, list[str], list[str]]:
    """The loss, the files, and the NAME=VALUE pairs. A file's path may have an equals sign too: year=2024/a.csv."""
    from lossd.scoring.shards import expand

    if not all(map(str.strip, arguments)):
        raise InvalidError("an argument is empty")
    first = arguments[0]
    name = None if "=" in first or is_file_spec(first) else first
    rest = arguments[name is not None :]
    inputs = [
        each for each in rest if "=" in each and not (expand(each) and (is_file_spec(each) or Path(each).is_dir()))
    ]
    return name, [each for each in rest if each not in inputs], inputs


def _sources(inputs: Iterable[str], constants: Iterable[str]) -> tuple[dict[str, str], dict[str, WireTensor]]:
    """The columns of each input, and the tensors of those that are the same for every row."""
    fixed = common.pairs(constants)
    sources = common.pairs([*inputs, *constants])
    for name, source in sources.items():
        if not source.strip() or (source.endswith(":") and is_file_spec(source)):
            raise InvalidError(f"{clip(name)}={clip(source)} names no column")
        if source.startswith("[") and source.endswith("]"):
            fixed[name] = source
    specs = {name: source for name, source in sources.items() if name not in fixed}
    return specs, {name: read_argument(name, source) for name, source in fixed.items()}


def _files_of(constants: Iterable[str]) -> list[Path]:
    sources: Mapping[str, str] = common.pairs(constants)
    return [path for source in sources.values() if is_file_spec(source) for path in files_in(split_spec(source)[0])]


def _class_names(listed: str | None) -> tuple[str, ...]:
    if listed is None:
        return ()
    names = tuple(tidy(name) for row in csv.reader(listed.splitlines(), skipinitialspace=True) for name in row)
    if not names or not all(names) or len(set(names)) < len(names):
        raise InvalidError(f"--classes needs a different name for each class, as in cat,dog,bird, not {clip(listed)!r}")
    return names


@contextmanager
def _importing() -> Iterator[None]:
    """torch makes many objects that last. Searching them for garbage, also at exit, would take a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _drafts(
    out: Path | None, report: Path | None, read: Sequence[Path], force: bool
) -> Iterator[tuple[Path | None, Path | None]]:
    """Either output is refused before the work, and appears only after it."""
    inputs = [Path("/dev/stdin") if path == STANDARD_INPUT else path for path in read]
    rows_draft = report_draft = None
    with ExitStack() as opened:
        if report:
            from lossd.scoring.report import is_report  # Jinja is slow to import

            report_draft = opened.enter_context(output_file(report, is_ours=is_report, inputs=inputs, force=force))
            inputs = [*inputs, report]
        if out:
            from lossd.scoring.row_file import check_format, is_row_file  # and so is DuckDB

            check_format(out)
            rows_draft = opened.enter_context(output_file(out, is_ours=is_row_file, inputs=inputs, force=force))
        yield rows_draft, report_draft


@contextmanager
def _progress_bar() -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("scoring", total=1)
        yield lambda fraction: bar.advance(task, fraction)


def _print(summary: Document, by: Sequence[str]) -> None:
    against = summary.get("against")
    sections = [(wording.title(summary), wording.facts(summary))]
    if against:
        verdict = {"verdict": wording.verdict(against)}
        sections.append((f"against {wording.baseline(against)}", wording.comparison(against) | verdict))
    width = max(12, *(len(name) for _, facts in sections for name in facts))
    for title, facts in sections:
        print(title)
        for name, value in facts.items():
            print(f"  {name:{width}}  {value}")
    if summary["groups"]:
        _print_table(wording.group_table(summary["groups"], by))
    if against and against["worst"]:
        _print_table(wording.row_table(against["worst"], by), "rows that got worse most")
    if summary["worst"]:
        _print_table(wording.row_table(summary["worst"], by), "rows with the highest loss" if against else None)
    common.print_warnings(summary["warnings"])


def _print_table(table: wording.TextTable, title: str | None = None) -> None:
    """Never folded to the terminal's width, so that a file's path can be copied."""
    print(f"\n{title}" if title else "")
    lines = [table.headings, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(set_cell_size, line, widths)).rstrip())
