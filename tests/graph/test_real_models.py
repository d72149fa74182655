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
    generator, labels = torch.Generator().manual_seed(0), torch.tensor([281, 999])
    # In float32, rounding puts a few of the millions of ReLUs on the other side of zero; float64 shows the rest.
    for dtype, side, tolerance in [("float32", 224, 2e-3), ("float64", 64, 1e-10)]:
        images = torch.randn(2, 3, side, side, generator=generator, dtype=getattr(torch, dtype))
        parameters = dict(module.to(images.dtype).named_parameters())
        loss = F.cross_entropy(module(images).logits, labels)
        wanted = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
        batch = {"inputs": {"pixel_values": images}, "targets": {"target": labels}, "loss": "cross_entropy"}
        result = client.evaluate("resnet-50", **batch, grad=True, dtype=dtype)
        assert result.grads.keys() == wanted.keys()
        error = np.max(
            [(want - torch.tensor(result.grads[name])).norm() / want.norm() for name, want in wanted.items()]
        )
        print(f"{dtype}: loss {result.loss} against {loss.item()}; {len(wanted)} gradients within {error:.1e}")
        assert result.loss == pytest.approx(loss.item(), rel=min(tolerance, 1e-5))
        assert error < tolerance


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
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
    half = client.forward("minilm", inputs, dtype="float16").outputs["last_hidden_state"]
    np.testing.assert_allclose(half, want, atol=0.05)
