"""Expected values come from numpy and torch."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn import functional

from lossd.files import blocks

PRICES = "input=pred target=price"
PETS = "input=logits target=label"


def close(value):
    return pytest.approx(float(value), rel=1e-12)


def cross_entropy(logits, labels, **options):
    return functional.cross_entropy(torch.tensor(logits), torch.tensor(labels), **options)


@pytest.mark.parametrize("name", ["d.csv", "d.tsv", "d.jsonl", "d.parquet", "d.npz", "year=2024/d.parquet"])
def test_every_format(score, save, pets, name):
    save(name, **pets)
    result = score(f"cross_entropy {name} input=logits target=animal --classes cat,dog,bird")
    expected = cross_entropy(pets["logits"], pets["label"])
    assert (result["loss"], result["perplexity"]) == (close(expected), close(expected.exp()))
    assert (result["rows"], result["totals"]) == (200, {"sum": close(200 * expected), "weight": 200})


def test_inputs_default_to_columns_of_their_names(score):
    save_file({"input": np.float32([1, 2]), "target": np.float64([0.1, 0])}, "d.safetensors")
    assert score("mse_loss d.safetensors")["loss"] == close((0.9**2 + 4) / 2)


def test_files_side_by_side(score, save, pets, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 50)  # so that the two files' blocks end at different rows
    np.save("logits.npy", pets["logits"])
    save("y.csv", label=pets["label"], animal=pets["animal"])
    expected = close(cross_entropy(pets["logits"], pets["label"]))
    assert score("cross_entropy input=logits.npy target=y.csv:label")["loss"] == expected
    result = score("cross_entropy y.csv input=logits.npy target=label --by animal")
    assert result["loss"] == expected
    assert {each["group"]: each["rows"] for each in result["groups"]}["dog"] == (pets["label"] == 1).sum()


def test_interval_groups_and_worst(score, save, prices):
    save("d.parquet", **prices)
    result = score(f"mse_loss d.parquet {PRICES} --by region --worst 7")
    errors = (prices["pred"] - prices["price"]) ** 2
    margin = 1.9647293909876649 * errors.std(ddof=1) / math.sqrt(500)  # scipy.stats.t.ppf(0.975, 499)
    assert result["interval"] == [close(errors.mean() - margin), close(errors.mean() + margin)]
    means = {name: errors[prices["region"] == name].mean() for name in ("north", "south", "east")}
    ranked = sorted(means, key=means.get, reverse=True)
    assert [(each["group"], each["loss"]) for each in result["groups"]] == [(x, close(means[x])) for x in ranked]
    worst = [(each["file"], each["row"], each["loss"], each["group"]) for each in result["worst"]]
    assert worst == [("d.parquet", at + 1, errors[at], prices["region"][at]) for at in np.argsort(-errors)[:7]]


@pytest.mark.parametrize("weight", ["", "weight=w"])
def test_batches_shards_and_order_change_nothing(score, save, prices, monkeypatch, weight):
    def essence(words):
        result = score(f"mse_loss {words} {PRICES} {weight} --by region --worst 9")
        parts = [result, *result["groups"]]
        exact = [(each["loss"], each["totals"], each["rows"]) for each in parts]
        return exact, [row["inputs"] for row in result["worst"]], [each["standard_error"] for each in parts]

    save("whole.parquet", **prices)
    order = np.random.default_rng(0).permutation(500)
    for name, rows in zip(["a.csv", "b.npz", "c.jsonl", "d.parquet"], np.split(order, [1, 170, 173]), strict=True):
        save(name, rows, **prices)
    exact, worst, errors = essence("whole.parquet")
    monkeypatch.setattr(blocks, "_BLOCK_ROWS", 64)
    for words in ("whole.parquet --batch-size 7", "a.csv b.npz c.jsonl d.parquet", "d.parquet c.jsonl [ab].*"):
        assert essence(words) == (exact, worst, pytest.approx(errors, rel=1e-12))


def test_equal_losses_are_listed_by_file_and_row(score, save, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_ROWS", 2)
    for name in ("a.npz", "b.npz"):
        save(name, input=[1, 0, 1, 1, 2], target=[0] * 5)
    worst = score("mse_loss b.npz a.npz --worst 4")["worst"]
    assert [(each["file"][0], each["row"]) for each in worst] == [("a", 5), ("b", 5), ("a", 1), ("a", 3)]


def test_the_worst_row_shows_a_wrong_label(cli, save, pets):
    pets["animal"][np.flatnonzero(pets["label"] == 0)[3]] = "dog"
    save("d.csv", animal=pets["animal"], **{f"logit_{place}": each for place, each in enumerate(pets["logits"].T)})
    ran = cli(
        "score", "cross_entropy", "d.csv", "input=logit_*", "target=animal", "--classes=cat,dog,bird", "--worst=1"
    )
    file, row, _, predicted, target = ran.out.splitlines()[-1].split()
    assert (file, int(row), predicted, target) == ("d.csv", np.flatnonzero(pets["label"] == 0)[3] + 1, "cat", "dog")


@pytest.mark.parametrize("weight", ["weight=[1,5,0.5]", "--constant weight=w.npy"])
def test_class_weights_and_ignored_rows(score, save, pets, weight):
    np.save("w.npy", [1, 5, 0.5])
    pets["label"][:40] = -100
    save("d.npz", **pets)
    result = score(f"cross_entropy d.npz {PETS} {weight} --batch-size 16 --worst 200")
    expected = cross_entropy(pets["logits"], pets["label"], weight=torch.tensor([1, 5, 0.5], dtype=torch.float64))
    assert (result["loss"], result["rows"], len(result["worst"]), result["warnings"]) == (close(expected), 200, 160, [])
    assert "perplexity" not in result


def test_perplexity_is_by_token(score, save):
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(9, 5, 5)), random.integers(0, 5, (9, 5))
    labels[np.arange(5) > random.integers(0, 5, (9, 1))] = -100
    save("d.parquet", input=logits, target=labels)
    result = score("cross_entropy d.parquet --classes-last --batch-size 2")
    assert result["perplexity"] == close(cross_entropy(logits.reshape(45, 5), labels.ravel()).exp())
    assert result["totals"]["weight"] == (labels >= 0).sum()


def test_a_weight_for_each_row_of_several_outputs(score, save):
    save("d.csv", a=[1, 0], b=[2, 4], zero=[0, 0], w=[3, 1])
    assert score("mse_loss d.csv input=a,b target=zero,zero weight=w")["loss"] == close((3 * 5 + 16) / 8)


def test_a_list_of_one_number_is_that_number(score, save):
    save("d.npz", flat=[1.0, 2.0], tall=[[0.0], [4.0]])
    assert (
        score("mse_loss d.npz input=flat target=tall")["loss"]
        == score("mse_loss d.npz input=tall target=flat")["loss"]
        == 2.5
    )


def test_a_sum_on_request(score, save):
    save("d.npz", input=[1, 2], target=[0, 0])
    result = score("mse_loss d.npz -p reduction=sum")
    assert (result["loss"], result["interval"]) == (5, None)


def test_ctc_has_its_rows_first_in_a_file(score, refusal, save):
    scores = torch.randn(6, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).log_softmax(2)
    rest = {"targets": [[1, 2], [3, 3], [2, 1]] * 2, "input_lengths": [6, 5, 4] * 2, "target_lengths": [2, 2, 1] * 2}
    save("d.npz", log_probs=scores.transpose(0, 1), **rest)
    assert score("ctc_loss d.npz")["loss"] == close(functional.ctc_loss(scores, *map(torch.tensor, rest.values())))
    assert "leave out reduction=sum" in refusal("ctc_loss d.npz -p reduction=sum")


def test_bad_rows_stop_the_run_or_are_counted(score, refusal):
    Path("d.csv").write_text("Results\n\npred;price;region\n1,5;1;a\n;2;a\n\n3;n/a;b\n4;;\n5;2;b\n")
    assert "d.csv, row 2, column pred: the cell is empty" in refusal(f"mse_loss d.csv {PRICES}")
    result = score(f"mse_loss d.csv {PRICES} --skip-bad --by region --worst 1")
    assert (result["loss"], result["rows"], result["skipped"]) == (4.625, 2, 3)
    assert [each["row"] for each in result["first_skipped"] + result["worst"]] == [2, 3, 4, 5]


def test_an_infinite_loss_is_located(score, save):
    save("d.npz", input=[1, math.inf, math.inf], target=[0, 0, math.inf])
    result = score("mse_loss d.npz --worst 2 --batch-size 1")
    assert [(each["row"], each["loss"]) for each in result["worst"]] == [(3, "NaN"), (2, "Infinity")]
    assert result["loss"] == "NaN"
    assert result["warnings"][0]["message"] == "the loss is not finite in 2 of the rows, first in d.npz, row 2"


@pytest.mark.parametrize(
    ("columns", "codes"),
    [
        ({"input": [[0.2, 0.3, 0.5]] * 90}, ["logits_sum_to_one"]),
        ({"target": [-100] * 90}, ["empty_mean"]),
        *(({"g": ["dev", "test", other] * 30}, ["similar_groups"]) for other in ("DEV", "dev.", "\uff44ev")),
        ({"target": [0] * 30 + [1] * 30 + [2] * 30}, []),  # one batch seems to count from 1, but the file does not
    ],
)
def test_warnings(score, save, columns, codes):
    save("d.npz", **{"input": [[1.0, 2.0, 3.0]] * 90, "target": [0, 1, 2] * 30, "g": ["dev"] * 90} | columns)
    assert [each["code"] for each in score("cross_entropy d.npz --by g --batch-size 30")["warnings"]] == codes


def test_batches_shrink_to_fit_the_limits(score, save, prices, monkeypatch):
    save("d.npz", **prices)
    expected = score(f"mse_loss d.npz {PRICES}")
    monkeypatch.setenv("LOSSD_MAX_MEMORY", "10KB")
    assert score(f"mse_loss d.npz {PRICES}") == expected


def test_a_server_gives_the_same(score, refusal, save, pets, server):
    save("d.csv", **pets)
    words = f"cross_entropy d.csv {PETS} --by animal --worst 3 weight=[1,2,3]"
    assert score(words, "--url", server.url) == score(words)
    assert "has no totals by row" in refusal(
        "npair_loss d.csv anchor=logits positive=logits labels=label --url", server.url
    )


@pytest.mark.extended
def test_against_scikit_learn(score, save):
    from sklearn import metrics

    random = np.random.default_rng(0)
    logits, label = random.normal(size=(150_000, 10)) * 3, random.integers(0, 10, 150_000)
    probabilities, w = torch.tensor(logits).softmax(1).numpy(), random.uniform(size=150_000)
    pred, price, yes = logits[:, 0], logits[:, 1], label % 2
    save("d.parquet", logits=logits, label=label, pred=pred, price=price, w=w, p=w, yes=yes)
    for words, expected in {
        f"cross_entropy d.parquet {PETS}": metrics.log_loss(label, probabilities),
        "binary_cross_entropy d.parquet input=p target=yes": metrics.log_loss(yes, w),
        f"mse_loss d.parquet {PRICES}": metrics.mean_squared_error(price, pred),
        f"mse_loss d.parquet {PRICES} weight=w": metrics.mean_squared_error(price, pred, sample_weight=w),
    }.items():
        assert score(words)["loss"] == close(expected)


def test_a_frameworks_own_answer(score, save):
    save("d.npz", pred=[[0.5, -2.0], [0.25, 0.5]], label=[[1, 1], [-1, 1]])
    result = score("megengine.hinge_loss d.npz --worst 2")
    assert (result["loss"], [row["loss"] for row in result["worst"]]) == (2.625, [3.5, 1.75])
