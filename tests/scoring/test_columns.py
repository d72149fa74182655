"""Labels, groups, weights and keys. Expected values come from numpy and torch."""

import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch.nn import functional

from lossd.files import blocks
from lossd.scoring import join

MSE = "mse_loss a.csv input=pred target=y"


def write(name, text):
    Path(name).write_text(text.replace(" / ", "\n") + "\n")


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("z_ham,z_spam,y / 2,0,ham / 0,3,spam", "cross_entropy input=z_ham,z_spam --classes ham,spam", 0.0877577),
        ("a,b,y / 3,0,1.0 / 0,3,2.0", "cross_entropy input=a,b --classes 1,2", 0.0485874),
        ("z_3,z_8,y / 3,0,3 / 0,3,8", "cross_entropy input=z_* --classes 3,8", 0.0485874),
        ("z_1,z_2,y / 3,0,0 / 0,3,1", "cross_entropy input=z_*", 0.0485874),
        ("z_1,z_2,y / 3,0,1 / 0,3,2", "cross_entropy input=z_* --classes 1,2", 0.0485874),
        ("a,b,y / 3,0,ham / 0,3,-100", "cross_entropy input=a,b --classes ham,spam", 0.0485874),
        ("a,b,y / 3,0,False / 0,3,TRUE", "cross_entropy input=a,b --classes 0,1", 0.0485874),
        ("p,y,, / 2,1,, / 5,2,,check this", "mse_loss input=p", 5),
        ("s,y / 0.6,ham / -2,ham / 0.4,spam", "soft_margin_loss input=s --classes ham,spam", 0.559144),
        ("z,y / [2. 0. 1.],0 / [0.5 1.5 0. ],1", "cross_entropy input=z", 0.435987),
        ("p,y,w / 0.9,1,10 / 0.6,0,30", "binary_cross_entropy input=p --weight w", 0.713558),
        ("p,y,w / 2,1,1 / inf,0,0", "huber_loss input=p --weight w", 0.5),
        ("rating,p,y / good,4,4 / average,1,5", "mse_loss input=p --skip-bad", 8),
        ("p,y / 2,1 / p,y / 5,2", "mse_loss input=p --skip-bad", 5),
        ("p,y / [1 2],[0 0] / [3],[0] / [1 1],[0]", "mse_loss input=p --skip-bad", 14 / 3),
    ],
)
def test_the_loss_of_a_small_table(score, text, words, expected):
    write("a.csv", text)
    assert score(f"{words} a.csv target=y")["loss"] == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(
    ("text", "words", "complaint"),
    [
        ("z_ham,z_spam,y / 2,0,ham", "cross_entropy input=z_ham,z_spam --classes spam,ham", "take z_ham for spam"),
        ("P(Ham),spamScore,y / 2,0,ham", "cross_entropy input=P(Ham),spamScore --classes spam,ham", "in the order"),
        ("p_ham,y / 0.9,ham", "binary_cross_entropy input=p_ham --classes ham,spam", "give --classes spam,ham"),
        ("z_0,z_2,z_3,y / 3,0,0,0", "cross_entropy input=z_*", "z_1 is missing"),
        ("z_0,z_2,z_3,y / 3,0,0,a", "cross_entropy input=z_* --classes a,b,c", "neither count up"),
        ("z_1,z_2,y / 3,0,1", "cross_entropy input=z_*", "class 0 may be missing"),
        ("a,b,y / 3,0,0", "cross_entropy input=a,a", "a is listed for two classes"),
        ("a,b,y / 3,0,cat", "cross_entropy input=a,b", "list them with --classes"),
        ("p_0,p_2,t_0,t_1,y / 1,2,1,3,[0 0]", "mse_loss input=p_* weight=t_*", "but weight has t_0, t_1"),
        ("s,y / 0.6,a", "soft_margin_loss input=s --classes a,b,c", "has two classes"),
        ("p,y,w / 2,1,9 / w,p,y / 9,5,2", "mse_loss input=p --skip-bad", "row 2: it is a second header"),
        ("p,y,w / 2,1,1 / 2,1,-1", "mse_loss input=p --weight w", "a.csv, row 2, column w: the weight is -1"),
        ("p,y / [1 2],[0 0] / [1 1],[0]", "mse_loss input=p", "a.csv, row 2: target has shape [1, 1]"),
        (
            "z,y / [1 2],0 / [1 2],0 / [1 2 3],0",
            "cross_entropy input=z",
            "row 3, column z: '[1 2 3]' is not a list of 2",
        ),
    ],
)
def test_a_small_table_is_refused(refusal, text, words, complaint):
    write("a.csv", text)
    assert complaint in refusal(f"{words} a.csv target=y")


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("p,y / 0.9,1 / 0.6,0", "y_pred=p", 0.510826),
        ("p,y / 0.9,1 / 0.6,0", "y_pred=p -p normalize=false", 2 * 0.510826),
        ("p,y / 0.9,spam / 0.6,ham", "y_pred=p --classes ham,spam", 0.510826),
        ("p_0,p_1,y / 0.1,0.9,1 / 0.4,0.6,0", "y_pred=p_*", 0.510826),
        ("p_3,p_7,y / 0.1,0.9,7 / 0.4,0.6,3", "y_pred=p_* -p labels=[3,7]", 0.510826),
    ],
)
def test_log_loss(score, text, words, expected):
    write("a.csv", text)
    assert score(f"log_loss a.csv y_true=y {words}")["loss"] == pytest.approx(expected, rel=2e-6)


def test_a_json_document_holds_columns(score):
    write("a.json", '{"z": [[2, 0], [1, 5]], "y": [0, 1]}')
    assert score("cross_entropy a.json input=z target=y")["loss"] == pytest.approx(0.072539, rel=1e-5)


def test_boolean_labels(score, save):
    save("a.parquet", input=[[3.0, 0.0], [0.0, 3.0]], target=[False, True])
    assert score("cross_entropy a.parquet")["loss"] == pytest.approx(0.0485874, rel=1e-5)


def test_sequences_of_different_lengths(score):
    random = np.random.default_rng(0)
    rows = [(random.normal(size=(n, 3)), random.integers(0, 3, n)) for n in (2, 5, 2, 3, 5)]
    Path("a.jsonl").write_text("".join(json.dumps({"input": z.tolist(), "target": y.tolist()}) + "\n" for z, y in rows))
    losses = [functional.cross_entropy(torch.tensor(z), torch.tensor(y), reduction="none") for z, y in rows]
    result = score("cross_entropy a.jsonl --classes-last --worst 1")
    assert result["loss"] == pytest.approx(float(torch.cat(losses).mean()), rel=1e-12)
    assert result["worst"][0]["row"] == 1 + np.argmax([each.mean() for each in losses])


def test_classes_last_leaves_an_image_of_labels_as_it_is(score, save):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(4, 3, 3, 3)), random.integers(0, 3, (4, 3, 3))
    save("a.npz", input=logits, target=labels)
    expected = functional.cross_entropy(torch.tensor(logits.reshape(-1, 3)), torch.tensor(labels.ravel()))
    assert score("cross_entropy a.npz --classes-last")["loss"] == pytest.approx(float(expected), rel=1e-12)


def test_groups_of_several_columns_and_of_blanks(score):
    write("a.csv", "pred,y,shop,day,w / 1,0,a,mon,1 / 2,0,b,mon,1 / 3,0,a,,1 / 5,0,a, ,3")
    result = score(f"{MSE} --by shop --by day --weight w --worst 1 --out rows.csv")
    groups = [(each["group"], each["loss"]) for each in result["groups"]]
    assert groups == [(["a", None], (9 + 75) / 4), (["b", "mon"], 4), (["a", "mon"], 1)]
    assert (result["worst"][0]["group"], result["worst"][0]["loss"]) == (["a", None], 25)
    assert Path("rows.csv").read_text().splitlines()[4] == 'a.csv,4,"[""a"",null]",25.0,3.0'
    assert [each["group"] for each in score(f"{MSE} --by day")["groups"]] == [None, "mon"]


def test_one_number_spelt_in_two_ways_is_one_group(score):
    write("a.csv", "pred,y,g / 1,0,7 / 3,0,7.0 / 2,0,1.0")
    assert [(x["group"], x["loss"]) for x in score(f"{MSE} --by g")["groups"]] == [("7", 5), ("1.0", 4)]


@pytest.mark.parametrize("files", ["out", "out/*/*.parquet"])
def test_a_partitioned_folder(score, refusal, files):
    table = pa.table({"pred": [1, 2, 3], "y": [0, 0, 0], "shop": ["a/b", None, "a/b"]})
    pyarrow.parquet.write_to_dataset(table, "out", partition_cols=["shop"])
    Path("out/_SUCCESS").touch()
    result = score(f"mse_loss {files} input=pred target=y --by shop")
    assert [(each["group"], each["loss"]) for each in result["groups"]] == [("a/b", 5), (None, 4)]
    write("y.csv", "y / 1 / 2 / 3")
    assert "have no order" in refusal("mse_loss input=out:pred target=y.csv:y")


def test_two_series_with_pandas_header(score, refusal):
    write("p.csv", "0 / 0.9 / 0.2 / 1e-05")
    write("y.csv", "0 / 1 / 0 / 0")
    assert "may be pandas' header" in refusal("binary_cross_entropy input=p.csv target=y.csv")
    assert score("binary_cross_entropy input=p.csv:* target=y.csv:0")["loss"] == pytest.approx(0.109505, rel=1e-5)


def test_standard_input(score, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"pred,y\n2,1\n5,2\n")))
    result = score("mse_loss - input=pred target=y --worst 1")
    assert (result["loss"], result["worst"][0]["file"]) == (5, "-")


@pytest.mark.parametrize(("limit", "status"), [("5", 0), ("4.9", 1)])
def test_fail_above(cli, limit, status):
    write("a.csv", "pred,y / 2,1 / 5,2")
    ran = cli("score", *MSE.split(), "--fail-above", limit, "--json", "--out", "rows.csv")
    assert (ran.status, json.loads(ran.out)["loss"], Path("rows.csv").exists()) == (status, 5, True)
    write("a.csv", "pred,y / inf,inf")
    assert cli("score", *MSE.split(), "--fail-above", "inf").status == 1


def test_rows_are_matched_by_their_keys(score, save, prices, monkeypatch):
    monkeypatch.setattr(join, "_RUN_BYTES", 4000)
    monkeypatch.setattr(blocks, "_BLOCK_ROWS", 64)
    ids, order = np.arange(500) + 2**60, np.random.default_rng(0).permutation(500)
    save("whole.parquet", **prices)
    for name, rows in (("p-1.csv", slice(200)), ("p-2.csv", slice(200, None))):
        save(name, rows, id=ids, pred=prices["pred"])
    save("y.parquet", order, id=ids, price=prices["price"], region=prices["region"])
    joined = score("mse_loss p-*.csv input=pred target=y.parquet:price --by y.parquet:region --join id --worst 3")
    whole = score("mse_loss whole.parquet input=pred target=price --by region --worst 3")
    for one, other in zip([joined, *joined["groups"]], [whole, *whole["groups"]], strict=True):
        assert one["totals"] == other["totals"]
    rows = [row["row"] + 200 * (row["file"] == "p-2.csv") for row in joined["worst"]]
    assert rows == [row["row"] for row in whole["worst"]]


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ("2.0,1 / 1,0", None),
        ("1,0", "p.csv, row 2, column id: the key '2' is missing from y.csv"),
        ("2,1 / 3,0 / 1,0", "y.csv, row 2, column id: the key '3' is missing from p.csv"),
        ("2,1 / 1,0 / 2,0", "y.csv, row 3, column id: the key '2' is also that of y.csv, row 1"),
        ("2,1 / ,0", "y.csv, row 2, column id: the key is empty"),
        ("2,7 / 1,0", "y.csv, row 1, column y: target is 7"),
    ],
)
def test_every_key_is_in_every_file_once(score, refusal, labels, complaint):
    write("p.csv", "id,a,b / 1,3,0 / 2,0,3")
    write("y.csv", f"id,y / {labels}")
    words = "cross_entropy input=p.csv:a,b target=y.csv:y --join id"
    if complaint:
        assert complaint in refusal(words)
    else:
        assert score(words)["loss"] == pytest.approx(0.0485874, rel=1e-5)


def test_a_key_of_two_columns_in_several_files(score, refusal):
    write("p.csv", "shop,day,pred / a,11,1 / a1,1,5")
    write("y-1.csv", "day,shop,y / 1,a1,5")
    write("y-2.csv", "shop,day,y / a,11.0,2")
    words = "mse_loss p.csv input=pred target=y-*.csv:y --join shop --join day"
    assert score(words)["loss"] == 0.5
    write("y-2.csv", "shop,day,y / a,1,2")
    assert "p.csv, row 1, column shop,day: the key 'a', '11' is missing from y-*.csv" in refusal(words)
    write("y-2.csv", "shop,day,y / a,,2")
    assert "y-2.csv, row 1, column shop,day: the key is empty" in refusal(words)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ([*range(1, 300), 777], "the key '(0|777)' is missing from"),
        ([*range(300), 150], "y.csv, row 301, column id: the key '150' is also that of y.csv, row 151"),
        ([], "is missing from y.csv"),
    ],
)
def test_a_flawed_key_among_many(refusal, save, monkeypatch, keys, complaint):
    monkeypatch.setattr(join, "_RUN_BYTES", 1000)
    save("p.csv", id=range(300), pred=range(300))
    save("y.csv", id=keys, y=keys)
    assert re.search(complaint, refusal("mse_loss p.csv input=pred target=y.csv:y --join id"))
