"""What is not data is left out or refused, by `score` and `compute` alike. Expected values come from pandas."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(5, 2, (12, 2)), np.random.default_rng(1).permutation(99)[:12], ["pred", "y"]
)
MEAN = float(((FRAME.pred - FRAME.y) ** 2).mean())
TWO_FILES = "mse_loss input=p.csv target=y.csv"


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text.replace(" / ", "\n") + "\n")


@pytest.fixture(params=["score", "compute"])
def either(request, cli):
    """The mean loss, or the complaint."""

    def run(words):
        ran = cli(request.param, *words.split(), "--json")
        assert ran.status in (0, 2)
        if ran.status:
            return ran.err
        totals = json.loads(ran.out)["totals"]
        return totals["sum"] / totals["weight"]

    return run


def test_series_as_pandas_saves_them_by_default(either):
    FRAME.pred.rename(None).to_csv("p.csv")
    FRAME.y.rename(None).to_csv("y.csv")
    assert either(TWO_FILES) == pytest.approx(MEAN)


@pytest.mark.parametrize(
    ("name", "rows", "complaint"),
    [
        (None, 12, "first column numbers each row"),
        ("sample_id", 2, "sample_id looks like an index"),
        ("PassengerId", 2, "PassengerId looks like an index"),
        ("user", 2, "input has the columns user, pred, but target has user, y"),
    ],
)
def test_an_index_of_any_name(either, name, rows, complaint):
    for file, column in (("p.csv", "pred"), ("y.csv", "y")):
        FRAME[column][:rows].rename_axis(name).to_csv(file, header=name is not None)
    assert complaint in either(TWO_FILES)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_same_index_in_another_order(either, kind):
    def scored(targets):
        getattr(FRAME[["pred"]], f"to_{kind}")(f"p.{kind}")
        getattr(targets[["y"]], f"to_{kind}")(f"y.{kind}")
        return either(TWO_FILES.replace("csv", kind))

    assert "the same index in another order" in scored(FRAME.sort_index())
    assert scored(FRAME) == scored(FRAME.reset_index(drop=True)) == pytest.approx(MEAN)


def test_an_index_that_parquet_only_declares(either, score):
    frame = FRAME.set_axis(pd.RangeIndex(5, 17, name="id"))
    frame[["pred"]].to_parquet("p.parquet")
    frame[["y"]][::-1].to_parquet("y.parquet")
    assert "the same index in another order" in either("mse_loss input=p.parquet target=y.parquet")
    assert score("mse_loss input=p.parquet target=y.parquet --join id")["loss"] == pytest.approx(MEAN)


def test_a_long_index_in_another_order(either, monkeypatch):
    monkeypatch.setattr("lossd.files.blocks._BLOCK_ROWS", 5)
    monkeypatch.setattr("lossd.files.alignment._FIRST_KEYS", 7)
    FRAME[["pred"]].to_parquet("p.parquet")
    FRAME[["y"]].iloc[[*range(6), *range(11, 5, -1)]].to_csv("y.csv")
    assert "the same index in another order" in either("mse_loss input=p.parquet target=y.csv")


def test_indexes_with_the_same_digits_are_not_the_same(either):
    write("p.csv", ",pred / 12,2 / 34,5")
    write("y.csv", ",y / 32,1 / 14,2")
    assert either(TWO_FILES) == 5


def test_a_single_number_in_a_json_file(cli):
    write("p.json", "3")
    write("y.json", "1")
    assert json.loads(cli("compute", "mse_loss", "input=p.json", "target=y.json", "--json").out)["totals"]["sum"] == 4


@pytest.mark.parametrize("command", ["score", "compute"])
def test_a_column_named_like_a_key_gets_a_warning(cli, command):
    write("p.csv", "id,pred / a,1 / b,5")
    for rows, is_shuffled in (("b,5 / a,2", True), ("a,2 / b,5", False)):
        write("y.csv", f"id,y / {rows}")
        ran = cli(command, "mse_loss", "input=p.csv:pred", "target=y.csv:y")
        assert (ran.status, "the same values of id in another order" in ran.err) == (0, is_shuffled)


@pytest.mark.parametrize(
    ("first", "second", "words", "complaint"),
    [
        ("pred / 1,5 / 2,25", "y / 1,25 / 3,5", TWO_FILES, "may head one column with decimal commas"),
        ("z_0,z_1,label / 3,0,0", "y / 0", "cross_entropy input=p.csv target=y.csv", "label is not one of z_*"),
        ("cat,dog,y / 3,0,0", "", "cross_entropy input=p.csv target=p.csv:y", "y would count in two inputs"),
        ("cat,dog / .9,.1", "dog,cat / 0,1", "mse_loss input=p.csv:cat,dog target=y.csv", "but target has dog, cat"),
        ("cat,dog / .9,.1", "cat,owl / 0,1", TWO_FILES, "but target has cat, owl"),
        ("p;y / 1.200;950 / 2.500;1.100", "", "mse_loss input=p.csv:p target=p.csv:y", "no thousands separator"),
        ("n,p,y / Total,7,3 / a,2,1 / b,5,2", "", "mse_loss input=p.csv:p target=p.csv:y", "totals of the rows below"),
    ],
)
def test_what_may_not_be_data(either, first, second, words, complaint):
    write("p.csv", first)
    write("y.csv", second)
    assert complaint in either(words)


@pytest.mark.parametrize(
    ("first", "second"),
    [("p_0,p_1 / 2,5", "t_1,t_2 / 1,2"), ("p_1,p_7 / 2,5", "1,2"), ("grid,void / 2,5", "a,b / 1,2")],
)
def test_names_that_say_nothing_against_each_other(either, first, second):
    write("p.csv", first)
    write("y.csv", second)
    assert either(TWO_FILES.replace("p.csv", "p.csv:" + first.partition(" ")[0])) == 5


def test_totals_count_the_rows_that_are_skipped(score):
    write("a.csv", "name,pred,y / a,2,1 / b,5,2 / c,4, / Total,11,3")
    result = score("mse_loss a.csv input=pred target=y --skip-bad")
    assert (result["loss"], result["skipped"]) == (5, 2)


def test_keys_groups_and_weights_are_found_and_not_scored(score, refusal):
    write("p.csv", "user,pred / 7,1 / 9,5")
    write("y.csv", "user,y,shop / 9,5,a / 7,2,b")
    result = score(f"{TWO_FILES} --join user --by shop")
    assert [(each["group"], each["loss"]) for each in result["groups"]] == [("b", 1), ("a", 0)]
    assert score("mse_loss input=p.csv:pred target=y.csv:y --join user --weight y")["loss"] == 2 / 7
    assert "both have the column user" in refusal(f"{TWO_FILES} --join user --by user")


@pytest.mark.parametrize(
    ("first", "second", "columns"),
    [("z_0,z_1,z_2,y / 3,0,0,0", "z_0,z_1,y / 3,0,0", "z_*"), ("z,y / [3 0 0],0", "z,y / [3 0],0", "z")],
)
def test_every_file_has_the_same_classes(refusal, first, second, columns):
    write("1.csv", first)
    write("2.csv", second)
    complaint = refusal(f"cross_entropy 1.csv 2.csv input={columns} target=y")
    assert "input has 3 classes in 1.csv, but 2 classes in 2.csv" in complaint


def test_a_folder_from_spark(score, refusal):
    write("out/day=1/part-0.json", '{"z": [3, 0], "y": 0}')
    write("out/day=2/part-1.json", '{"z": [0, 3], "y": 1} / {"z": [0, 3], "y": 1}')
    Path("out/day=2/part-2.json").touch()
    assert "one entry for each row" in refusal("cross_entropy out input=z target=y")
    Path("out/_SUCCESS").touch()
    result = score("cross_entropy out input=z target=y")
    assert (result["loss"], result["rows"]) == (pytest.approx(0.0485874, rel=1e-5), 3)
