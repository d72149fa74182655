import csv
import json
import math
import os
import subprocess
import sys
import types
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.programs import program

MARKUP = "<img src=x onerror=alert(1)>"


def read_rows(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    lines = path.read_text().splitlines()
    if path.suffix == ".jsonl":
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return list(csv.DictReader(lines, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.jsonl", "rows.parquet"])
def test_every_row_is_written_in_order(score, save, name):
    save("a.npz", input=[1, math.nan, 3, 4], target=[0] * 4, w=[2, 1, 0, 1])
    save("b.npz", input=[math.inf], target=[0], w=[1])
    score(f"mse_loss b.npz a.npz weight=w --skip-bad --out {name}")
    numbers = ("row", "loss", "weight")
    found = [
        (row["file"], *(None if row[x] in ("", None) else float(row[x]) for x in numbers))
        for row in read_rows(Path(name))
    ]
    assert found == [
        ("a.npz", 1, 1, 2),
        ("a.npz", 2, None, None),
        ("a.npz", 3, None, 0),
        ("a.npz", 4, 16, 1),
        ("b.npz", 1, math.inf, 1),
    ]
    assert {path.name for path in Path().iterdir()} == {"a.npz", "b.npz", name}


def test_pandas_half_imported_by_another_thread(score, save, monkeypatch):
    """Arrow imports it to write one file's rows while the next file is scored."""
    save("a.npz", input=[3], target=[0])
    monkeypatch.setitem(sys.modules, "pandas", types.ModuleType("pandas"))
    assert score("mse_loss a.npz")["loss"] == 9


def test_a_spreadsheet_runs_no_group(score, save):
    save("d.npz", input=[1, 2, 3], target=[0] * 3, g=["=1+1", "-2", 'a,"b"'])
    score("mse_loss d.npz --by g --out rows.csv")
    assert [row["group"] for row in read_rows(Path("rows.csv"))] == ["'=1+1", "-2", 'a,"b"']


def test_a_failed_run_leaves_the_old_file(refusal, save):
    save("a.npz", input=[1], target=[0])
    save("b.npz", input=[math.nan], target=[0])
    Path("rows.csv").write_text("old")
    assert "b.npz, row 1" in refusal("mse_loss a.npz b.npz --out rows.csv --force")
    assert (Path("rows.csv").read_text(), len(list(Path().iterdir()))) == ("old", 3)


@pytest.mark.parametrize(
    "output", ["--report r.html", "--out r.csv", "--out r.tsv", "--out r.jsonl", "--out r.parquet"]
)
def test_only_an_earlier_output_is_replaced(score, refusal, save, output):
    path = Path(output.split()[1])
    save("a.npz", input=[1], target=[0], g=["a"])
    save(path.name, input=[1], target=[0])
    theirs = path.read_bytes()
    assert "--force" in refusal(f"mse_loss a.npz {output}")
    assert path.read_bytes() == theirs
    for more in ("--force", "--by g --against input=target", ""):
        score(f"mse_loss a.npz {output} {more}")
        assert path.read_bytes() != theirs
        theirs = path.read_bytes()


def test_an_input_is_never_replaced(refusal, save):
    save("a.npz", input=[1], target=[0])
    Path("w.csv").write_text("2\n")
    assert "already an input" in refusal("mse_loss a.npz --constant weight=w.csv --out w.csv --force")
    assert "already an input or an output" in refusal("mse_loss a.npz --out r.csv --report r.csv")


@pytest.mark.parametrize(
    ("losses", "shown"),
    [
        ([1, 2, 8, 9], ["<dt>median</dt><dd>5</dd>", "<dd>0 to 11.4961</dd>"]),
        ([1, 4, 9, 10000], ["<dt>median</dt><dd>6.5</dd>"]),
        ([n * n for n in range(100)], ["<dt>99.9%</dt><dd>9781.5</dd>"]),  # numpy.quantile
        ([1000 + n / 10 for n in range(20)], [">1000</span>", ">1001.9</span>"]),
        ([1700000001, 1700000005], ["<td>1700000001</td>", "<td>1700000005</td>"]),
    ],
)
def test_the_reports_numbers(score, save, losses, shown):
    save("d.npz", input=losses, target=[0] * len(losses))
    score("l1_loss d.npz --report r.html")
    assert [each for each in shown if each not in Path("r.html").read_text()] == []


@pytest.mark.parametrize("predictions", [[1, 2, 30], [1, 1, 1], [0, 0, 0], [math.inf] * 3, [1e-160, 1, 1e150]])
def test_the_report_keeps_text_as_text(score, save, predictions):
    save("d.npz", input=predictions, target=[0] * 3, g=[MARKUP, MARKUP, "b"])
    score("mse_loss d.npz --by g --report r.html")
    page = Path("r.html").read_text()
    assert "<img" not in page
    assert page.count("&lt;img src=x") == 3  # one group, and two of the worst rows


@pytest.mark.extended
def test_the_report_in_a_browser(score, save, prices):
    from playwright.sync_api import sync_playwright

    renamed = {"east": MARKUP, "north": "a   b\u202e" + "c" * 500}
    prices["region"] = [renamed.get(name, name) for name in prices["region"]]
    save("d.parquet", **prices)
    result = score("mse_loss d.parquet input=pred target=price --by region --report r.html")
    address, fetched = Path("r.html").absolute().as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address)
        names = [each["group"].replace("\u202e", r"\u202e") for each in result["groups"]]
        assert page.locator("#groups td:first-child").all_inner_texts() == names
        assert all(table.bounding_box()["width"] <= 960 for table in page.locator("table").all())
        assert page.locator("#worst td:nth-child(2)").all_inner_texts() == [str(x["row"]) for x in result["worst"]]
        bars = [bar.get_attribute("title") for bar in page.locator(".bars div").all()]
        assert sum(int(bar.split()[0]) for bar in bars) == 500
        assert max(bar.bounding_box()["height"] for bar in page.locator(".bars span").all()) > 100
    assert fetched == [address]


@pytest.mark.extended
def test_a_terminal_gets_a_progress_bar(save, prices):
    save("d.npz", **prices)
    terminal, its_end = os.openpty()
    command = [sys.executable, "-m", "lossd", "score", "mse_loss", "d.npz", "input=pred", "target=price", "--json"]
    ran = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=its_end, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(its_end)
    with os.fdopen(terminal, "rb", buffering=0) as screen:
        assert b"scoring" in screen.read(1 << 16)
    assert json.loads(ran.stdout)["rows"] == 500


def test_the_terminal_gets_whole_paths_and_no_control_codes(cli, save):
    name = "long" * 30 + ".npz"
    save(name, input=[1], target=[0], g=["\x1b[2Jred"])
    ran = cli("score", "mse_loss", name, "--by=g", "--worst=1")
    assert ran.out.splitlines()[-1].split() == [name, "1", "1", r"\x1b[2Jred", "1", "0"]
