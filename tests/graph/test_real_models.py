"""Published models, through the command and a real server."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.extended


def test_resnet_50_gives_torchs_loss_and_every_gradient(cli, server, client, tmp_path):
    from benchmarks.resnet import export, load

    module = load()
    export(module, tmp_path / "resnet.onnx")
    assert (tmp_path / "resnet.onnx.data").exists()
    assert cli("network", "put", "resnet-50", tmp_path / "resnet.onnx", "--url", server.url).status == 0
    images, labels = (
        torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0)),
        torch.tensor([1, 281, 999]),
    )
    loss = F.cross_entropy(module(images).logits, labels)
    loss.backward()

    result = client.evaluate("resnet-50", {"pixel_values": images}, {"target": labels}, loss="cross_entropy", grad=True)
    parameters = dict(module.named_parameters())
    assert result.grads.keys() == parameters.keys()
    errors = [
        np.abs(result.grads[name] - each.grad.numpy()).max() / each.grad.abs().max()
        for name, each in parameters.items()
    ]
    print(f"loss {result.loss} against {loss.item()}; {len(errors)} gradients, off by {max(errors):.1e} of the largest")
    assert result.loss == pytest.approx(loss.item(), rel=1e-5)
    assert np.max(errors) < 1e-4


def test_minilm_gives_onnxruntimes_embeddings(client):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    path = hf_hub_download(repository, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    session = onnxruntime.InferenceSession(path)
    client.put_network("minilm", Path(path).read_bytes())

    for sentences in (["A loss is one number."], ["Short.", "A longer sentence, so that the others are padded.", "Hi"]):
        encoded = tokenizer.encode_batch(sentences)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {name: np.array([getattr(each, field) for each in encoded]) for name, field in fields.items()}
        [want] = session.run(None, inputs)
        got = client.forward("minilm", inputs).outputs["last_hidden_state"]
        print(f"off by {np.abs(got - want).max():.1e}")
        np.testing.assert_allclose(got, want, atol=2e-5, strict=True)
    half = client.forward("minilm", inputs, dtype="float16").outputs["last_hidden_state"]
    np.testing.assert_allclose(half, want, atol=0.05)
