import csv
import json
import math
import os
import subprocess
import sys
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


def test_a_spreadsheet_runs_no_group(score, save):
    save("d.npz", input=[1, 2, 3], target=[0] * 3, g=["=1+1", "-2", 'a,"b"'])
    score("mse_loss d.npz --by g --out rows.csv")
    assert [row["group"] for row in read_rows(Path("rows.csv"))] == ["'=1+1", "-2", 'a,"b"']


def test_a_failed_run_leaves_the_old_file(refusal, save):
    save("a.npz", input=[1], target=[0])
    save("b.npz", input=[math.nan], target=[0])
    Path("rows.csv").write_text("old")
    refusal("mse_loss a.npz b.npz --out rows.csv")
    assert (Path("rows.csv").read_text(), len(list(Path().iterdir()))) == ("old", 3)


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

    prices["region"] = [MARKUP if name == "east" else name for name in prices["region"]]
    save("d.parquet", **prices)
    result = score("mse_loss d.parquet input=pred target=price --by region --report r.html")
    address, fetched = Path("r.html").absolute().as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address)
        assert page.locator("#groups td:first-child").all_inner_texts() == [x["group"] for x in result["groups"]]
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
