"""Two models on the same rows. Expected values come from numpy and torch."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

T_499 = 1.9647293909876649  # scipy.stats.t.ppf(0.975, 499)


def close(value, rel=1e-9):
    return pytest.approx(np.asarray(value).tolist(), rel=rel)


def put_linear(put_onnx, name, seed):
    weight = np.random.default_rng(seed).normal(size=(3, 3)).astype(np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    put_onnx(name, nodes, [("x", TensorProto.FLOAT, ["N", 3])], {"w": weight})
    return weight


def test_the_paired_difference(score, save, prices):
    old = prices["pred"] + np.random.default_rng(1).normal(1, 2, 500)
    save("d.parquet", **prices)
    np.save("old.npy", old)
    result = score("l1_loss d.parquet input=pred target=price --against input=old.npy --by region --worst 3")
    new_errors, old_errors = abs(prices["pred"] - prices["price"]), abs(old - prices["price"])
    differences, against = new_errors - old_errors, result["against"]
    margin = T_499 * differences.std(ddof=1) / 500**0.5
    assert [result["loss"], against["loss"]] == close([new_errors.mean(), old_errors.mean()])
    assert [against["difference"], *against["interval"]] == close(differences.mean() + np.array([0, -margin, margin]))
    assert [row["row"] - 1 for row in against["worst"]] == np.argsort(-differences)[:3].tolist()
    by_group = [differences[prices["region"] == each["group"]].mean() for each in result["groups"]]
    assert [each["against"]["difference"] for each in result["groups"]] == close(sorted(by_group, reverse=True))
    assert "kl" not in against


def test_the_comparison_is_printed_written_and_reported(cli):
    Path("a.csv").write_text("new,old,y\n1,2,0\n5,7,0\n9,12,0\n")
    words = "score l1_loss a.csv input=new target=y --against input=old --out rows.csv --report r.html"
    printed = " ".join(cli(*words.split()).out.split())
    assert "against input=old its loss 7 difference -2 95% interval -4.48414 to 0.484138 verdict No clear" in printed
    assert Path("rows.csv").read_text().split()[::3] == [
        "file,row,loss,against,difference,weight",
        "a.csv,3,9.0,12.0,-3.0,1.0",
    ]
    page = Path("r.html").read_text()
    assert page.index("-4.48414 to 0.484138") < page.index("<h2>")


def test_only_a_loss_that_can_be_negative_has_an_interval_below_zero(score, save):
    save("d.npz", input=[1, 2, 8, 9], target=[0] * 4, var=[1] * 4, g=list("abab"))
    result = score("l1_loss d.npz --by g")
    assert [each["interval"][0] for each in (result, *result["groups"])] == [0, 0, 0]
    assert score("gaussian_nll_loss d.npz")["interval"][0] < 0


def test_two_networks(put_onnx, score, save, pets):
    weights = [put_linear(put_onnx, name, seed) for seed, name in enumerate(["new", "old"])]
    pets["label"][:20] = -100
    save("d.npz", x=pets["logits"], target=pets["label"], stored=pets["logits"] @ weights[1])
    new, old = (torch.tensor(pets["logits"] @ each).log_softmax(1) for each in weights)
    losses = [functional.nll_loss(each, torch.tensor(pets["label"])) for each in (new, old)]
    against = score("cross_entropy d.npz --network new --against-network old")["against"]
    assert [against["loss"], against["difference"]] == close([losses[1], losses[0] - losses[1]], 1e-5)
    assert against["kl"] == close(functional.kl_div(new[20:], old[20:], reduction="batchmean", log_target=True), 1e-5)
    assert against["agreement"] == close((new.argmax(1) == old.argmax(1))[20:].double().mean())
    for words, sign in (("--network new --against input=stored", 1), ("input=stored --against-network new", -1)):
        assert sign * score(f"cross_entropy d.npz {words}")["against"]["difference"] == close(
            against["difference"], 1e-5
        )


def test_two_versions_of_a_binary_network(put_onnx, score, save, pets):
    weights = [put_linear(put_onnx, "net", seed) for seed in (0, 1)]
    save("d.npz", x=pets["logits"] / 9, target=np.eye(3)[pets["label"]])
    old, new = (torch.distributions.Bernoulli(logits=torch.tensor(pets["logits"] / 9 @ each)) for each in weights)
    words = "binary_cross_entropy_with_logits d.npz --network net --against-network net --against-version 1"
    against = score(words)["against"]
    assert against["kl"] == close(torch.distributions.kl_divergence(old, new).mean(), 1e-5)
    assert against["agreement"] == close(((old.logits > 0) == (new.logits > 0)).double().mean())


def test_classes_last_behind_a_network(put_onnx, score):
    put_onnx("same", [helper.make_node("Identity", ["x"], ["y"])], [("x", TensorProto.FLOAT, ["N", "T", 2])])
    Path("a.jsonl").write_text(json.dumps({"x": [[2, 0], [3, 1]], "tags": [0, 0]}))
    assert score("cross_entropy a.jsonl --network same target=tags --classes-last")["loss"] == close(0.126928, 1e-5)
