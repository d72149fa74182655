"""The two published models: each as a torch module and as an ONNX file, with real inputs."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer, ResNetForImageClassification

Inputs = dict[str, Any]

_SENTENCES = (
    "The night train to the coast was late again, so we waited on the platform and counted the freight cars.",
    "Preheat the oven, then whisk three eggs with the sugar until the mixture is pale and thick.",
    "Shares fell sharply on Tuesday after the central bank raised interest rates for the third time this year.",
    "A short one.",
    "Most of the world's fresh water is locked in the ice sheets of Antarctica and Greenland, which are melting.",
    "Why does my port of this model give other numbers than the original, although the weights are the same?",
)


class Model(NamedTuple):
    module: torch.nn.Module
    onnx: bytes
    draw_inputs: Callable[[np.random.Generator], Inputs]


def resnet(side: int) -> Model:
    module = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    file, photos = io.BytesIO(), load_sample_images().images
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.zeros(1, 3, side, side),),
            file,  # type: ignore[arg-type]
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamo=False,
            do_constant_folding=False,
        )

    def draw(random: np.random.Generator) -> Inputs:
        photo = photos[random.integers(len(photos))]
        top, left = (random.integers(size - side) for size in photo.shape[:2])
        pixels = (photo[top : top + side, left : left + side] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}

    return Model(module, file.getvalue(), draw)


def minilm(rows: int) -> Model:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    module, tokenizer = AutoModel.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)

    def draw(random: np.random.Generator) -> Inputs:
        texts = [" ".join(random.choice(_SENTENCES, 2, replace=False)) for _ in range(rows)]
        return dict(tokenizer(texts, padding="max_length", max_length=64, return_tensors="np"))

    return Model(module, Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes(), draw)
