import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

TEXTS = [[5, 1, 8], [2, 6], [], [3], [7, 7, 0, 4, 1], [0, 2]]
WORDS = "causal_lm_loss a.jsonl input_ids=ids labels=ids"


def save_texts(texts):
    Path("a.jsonl").write_text("".join(json.dumps({"ids": ids}) + "\n" for ids in texts))


@pytest.fixture
def put_model(put_onnx):
    """Stores a model whose logits depend on each token, its position and its mask, and gives it as a function."""

    def put(name, seed, length="T"):
        tokens, positions = np.random.default_rng(seed).normal(size=(2, 9, 9)).astype(np.float32)
        nodes = [
            helper.make_node("Gather", ["tokens", "input_ids"], ["embedded"]),
            helper.make_node("Mul", ["position_ids", "attention_mask"], ["masked"]),
            helper.make_node("Gather", ["positions", "masked"], ["placed"]),
            helper.make_node("Add", ["embedded", "placed"], ["logits"]),
        ]
        inputs = [(each, TensorProto.INT64, ["N", length]) for each in ("input_ids", "attention_mask", "position_ids")]
        put_onnx(name, nodes, inputs, {"tokens": tokens, "positions": positions}, ["embedded", "logits"])
        return torch.cat([torch.tensor(tokens[ids] + positions[: len(ids)])[:-1] for ids in TEXTS]).double()

    return put


@pytest.mark.parametrize("length", ["T", 6])
def test_perplexity_from_rows_of_any_length(score, put_model, length):
    logits = put_model("lm", 0, length)
    save_texts(TEXTS)
    expected = float(functional.cross_entropy(logits, torch.tensor([token for ids in TEXTS for token in ids[1:]])))
    result = score(f"{WORDS} --network lm")
    assert (result["perplexity"], result["totals"]["weight"]) == (pytest.approx(math.exp(expected), rel=1e-6), 8)
    assert (result["rows"], result["warnings"]) == (6, [])
    assert "perplexity" not in score(f"{WORDS} --network lm -p lse_square_scale=0.1")


def test_padding_that_would_be_scored(score, put_model):
    put_model("lm", 0)
    rows = [([5, 1, 8], [1, 1, 1], [5, 1, 8]), ([2, 6, 0], [1, 1, 0], [2, 6, -100])]
    Path("a.jsonl").write_text("".join(json.dumps({"ids": x, "mask": m, "y": y}) + "\n" for x, m, y in rows))
    words = "causal_lm_loss a.jsonl --network lm input_ids=ids attention_mask=mask"
    assert score(f"{words} labels=y")["warnings"] == []
    [warning] = score(f"{words} labels=ids")["warnings"]
    assert warning["message"].startswith("a.jsonl, row 2: its mask marks padding")


def test_two_models_are_compared_on_the_predicted_tokens(score, put_model):
    new, old = put_model("new", 0).log_softmax(1), put_model("old", 1).log_softmax(1)
    save_texts(TEXTS)
    against = score(f"{WORDS} --network new --against-network old")["against"]
    kl = functional.kl_div(new, old, reduction="batchmean", log_target=True)
    assert against["kl"] == pytest.approx(float(kl), rel=1e-6)
    assert against["agreement"] == float((new.argmax(1) == old.argmax(1)).double().mean())


def test_what_cannot_be_scored_names_its_row(refusal, put_model):
    put_model("lm", 0)
    save_texts([[1, 2], [1, 2, 3], [1, 99]])
    assert "a.jsonl, row 3" in refusal(f"{WORDS} --network lm")
    save_texts(TEXTS)
    assert "leave out num_items_in_batch=99" in refusal(f"{WORDS} --network lm -p num_items_in_batch=99")


@pytest.mark.extended
def test_against_transformers(cli, score):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

        def forward(self, input_ids, attention_mask, position_ids):
            return self.model(
                input_ids, attention_mask=attention_mask, position_ids=position_ids, use_cache=False
            ).logits

    module, tokenizer = Logits().eval(), AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sentences = ["Hello there", "The loss of a model is the mean of its errors.", "It rained all day, so we stayed in."]
    texts = tokenizer([*sentences, " ".join(sentences * 4)])["input_ids"]
    save_texts(texts)
    example, names = torch.ones(2, 5, dtype=torch.int64), ["input_ids", "attention_mask", "position_ids"]
    torch.onnx.export(
        module,
        (example, example.clone(), example.cumsum(1) - 1),
        "m.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_shapes={name: {0: "rows", 1: "tokens"} for name in names},
        external_data=False,
        optimize=False,
    )
    ran = cli("network", "put", "gpt2", "m.onnx")
    assert ran.status == 0, ran.err
    tokenizer.pad_token = tokenizer.eos_token
    padded = tokenizer.pad({"input_ids": texts}, return_tensors="pt")
    with torch.no_grad():
        loss = module.model(**padded, labels=padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)).loss
    assert score(f"{WORDS} --network gpt2")["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)
