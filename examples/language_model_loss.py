"""The loss of a language model on a paragraph, and its gradient, from lossd and from transformers.

Start a server, then: python examples/language_model_loss.py
"""

import os

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lossd_client import Client

MODEL = "distilbert/distilgpt2"
PARAGRAPH = (
    "The ferry left an hour late, and by the time it rounded the headland the fog had closed in behind it. "
    "Nobody on deck said much. The captain, who had made the crossing every day for thirty years, slowed the "
    "engines and listened for the bell that marks the entrance to the harbour."
)


def main() -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(PARAGRAPH, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reference = model(tokens, labels=tokens)
    (reference_grad,) = torch.autograd.grad(reference.loss, reference.logits)

    # Each position predicts the next token, so the last has no label and the first token has no prediction.
    inputs = {"input": reference.logits[0, :-1], "target": tokens[0, 1:]}
    with Client(os.environ.get("LOSSD_URL", "http://127.0.0.1:8000")) as lossd:
        result = lossd.compute("cross_entropy", inputs, grad=["input"])

    grad, expected_grad = result.grads["input"], reference_grad[0, :-1].numpy()
    print(f"{tokens.shape[1]} tokens, logits of shape {tuple(grad.shape)}")
    print(f"loss: lossd {result.loss:.6f}, transformers {reference.loss.item():.6f}")
    print(f"gradient: largest difference from torch {np.abs(grad - expected_grad).max():.1e}")
    np.testing.assert_allclose(result.loss, reference.loss.item(), rtol=1e-5)
    np.testing.assert_allclose(grad, expected_grad, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    main()
