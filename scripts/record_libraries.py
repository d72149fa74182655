"""Record tests/cases/libraries.jsonl from the libraries whose arguments the plain losses outside torch take.

    pip install torchvision monai kornia info-nce-pytorch pytorch-metric-learning scikit-learn trl==0.24.0
    python -m scripts.record_libraries

Use an environment of its own. Nothing here imports lossd.
"""

import json
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

CASES = Path(__file__).parents[1] / "tests/cases/libraries.jsonl"


class Recipe(NamedTuple):
    loss: str
    package: str
    function: Callable[..., Tensor]
    inputs: dict[str, Tensor]
    options: list[dict[str, Any]]


def torchvision() -> Iterator[Recipe]:
    ops = import_module("torchvision.ops")
    binary = {"inputs": torch.randn(3, 4) * 2, "targets": torch.rand(3, 4)}
    options: list[dict[str, Any]] = [{}, {"alpha": -1, "gamma": 0.5, "reduction": "mean"}, {"gamma": 0, "alpha": 0.6}]
    for inputs in binary, binary | {"targets": binary["targets"].round()}:
        yield Recipe("sigmoid_focal_loss", "torchvision", ops.sigmoid_focal_loss, inputs, options)

    def iou(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
        return torch.as_tensor(1 - ops.box_iou(boxes1, boxes2).diagonal())

    def ciou(constant_alpha: bool, **arguments: Any) -> Tensor:
        return torch.as_tensor(ops.complete_box_iou_loss(**arguments))

    boxes = {key: torch.rand(8, 2, 2).mul(10).sort(1).values.flatten(1) for key in ("boxes1", "boxes2")}
    options = [{}, {"reduction": "mean", "eps": 0.1}]
    yield Recipe("box_iou_loss", "torchvision", iou, boxes, [{"eps": 0}])
    for name in "generalized_box_iou_loss", "distance_box_iou_loss":
        yield Recipe(name, "torchvision", getattr(ops, name), boxes, options)
    # torchvision passes this loss's eps to its alpha alone, so only the default is comparable.
    options = [{"constant_alpha": True}, {"constant_alpha": True, "reduction": "mean"}]
    yield Recipe("complete_box_iou_loss", "torchvision", ciou, boxes, options)


def monai() -> Iterator[Recipe]:
    def through(module: str) -> Callable[..., Tensor]:
        build = getattr(import_module("monai.losses"), module)
        return lambda input, target, **options: build(**options)(input, target)

    masks = {"input": torch.rand(2, 3, 2, 2), "target": torch.rand(2, 3, 2, 2)}
    ids = {"input": torch.randn(2, 3, 4), "target": torch.randint(3, (2, 1, 4))}
    shared: list[dict[str, Any]] = [
        {},
        {"reduction": "none", "include_background": False},
        {"sigmoid": True, "batch": True, "reduction": "none"},
        {"soft_label": True, "smooth_nr": 0.0, "smooth_dr": 0.5, "reduction": "sum"},
    ]
    one_hot = [{"to_onehot_y": True, "softmax": True, "include_background": flag} for flag in (True, False)]
    dice = [{"squared_pred": True}, {"jaccard": True}, {"squared_pred": True, "jaccard": True, "soft_label": True}]
    tversky = [options | {"alpha": 0.2, "beta": 0.9} for options in shared]
    yield Recipe("dice_loss", "monai", through("DiceLoss"), masks, shared + dice)
    yield Recipe("dice_loss", "monai", through("DiceLoss"), masks | {"weight": torch.rand(3)}, [{}, shared[2]])
    yield Recipe("dice_loss", "monai", through("DiceLoss"), ids, one_hot)
    yield Recipe("tversky_loss", "monai", through("TverskyLoss"), masks, [{}, *tversky])
    yield Recipe("tversky_loss", "monai", through("TverskyLoss"), ids, one_hot)


def kornia() -> Iterator[Recipe]:
    losses = import_module("kornia.losses")
    pixels = {"pred": torch.randn(2, 3, 3), "target": torch.tensor([[0, 2, 1], [1, -100, 0]])}
    options: list[dict[str, Any]] = [{"alpha": None}, {"alpha": 0.25, "gamma": 1.5, "reduction": "mean"}]
    for inputs in pixels, pixels | {"weight": torch.rand(3)}:
        yield Recipe("focal_loss", "kornia", losses.focal_loss, inputs, options)

    def js(pred: Tensor, target: Tensor, **options: Any) -> Tensor:
        return torch.as_tensor(losses.js_div_loss_2d(pred[:, :, None], target[:, :, None], **options))

    maps = {key: torch.randn(2, 2, 4).softmax(-1) for key in ("pred", "target")}
    yield Recipe("js_div", "kornia", js, maps, [{}, {"reduction": "none"}])


def contrastive() -> Iterator[Recipe]:
    info_nce = import_module("info_nce").info_nce
    pairs = {"query": torch.randn(4, 3), "positive_key": torch.randn(4, 3)}
    variants: list[tuple[dict[str, Tensor], list[dict[str, Any]]]] = [
        ({}, [{}, {"temperature": 0.5, "reduction": "none"}]),
        ({"negative_keys": torch.randn(5, 3)}, [{"reduction": "sum"}]),
        ({"negative_keys": torch.randn(4, 2, 3)}, [{"negative_mode": "paired"}]),
    ]
    for negatives, options in variants:
        yield Recipe("info_nce_loss", "info-nce-pytorch", info_nce, pairs | negatives, options)

    def supcon(embeddings: Tensor, labels: Tensor, **options: Any) -> Tensor:
        return torch.as_tensor(
            import_module("pytorch_metric_learning.losses").SupConLoss(**options)(embeddings, labels)
        )

    batch = {"embeddings": torch.randn(6, 3), "labels": torch.tensor([0, 1, 0, 7, 1, 0])}
    yield Recipe("supervised_contrastive_loss", "pytorch-metric-learning", supcon, batch, [{}, {"temperature": 0.7}])


def trl() -> Iterator[Recipe]:
    def dpo(reduction: str, beta: float = 0.1, label_smoothing: float = 0.0, **arguments: Any) -> Tensor:
        trainer = SimpleNamespace(
            accelerator=SimpleNamespace(device="cpu"),
            reference_free=False,
            f_divergence_type=None,
            beta=beta,
            label_smoothing=label_smoothing,
        )
        return torch.as_tensor(import_module("trl").DPOTrainer.dpo_loss(trainer, **arguments)[0])

    def distillation(temperature: float, **logits: Tensor) -> Tensor:
        divergence = import_module("trl").GKDTrainer.generalized_jsd_loss(**logits, beta=0, temperature=temperature)
        return torch.as_tensor(divergence * temperature**2)

    logs = {
        f"{model}{answer}_logps": torch.rand(5) * -20 for model in ("", "ref_") for answer in ("chosen", "rejected")
    }
    options: list[dict[str, Any]] = [
        {},
        {"beta": 0.5, "label_smoothing": 0.2},
        {"loss_type": "hinge"},
        {"loss_type": "ipo"},
    ]
    yield Recipe("dpo_loss", "trl", dpo, logs, [each | {"reduction": "none"} for each in options])
    logits = {key: torch.randn(3, 4) * 2 for key in ("student_logits", "teacher_logits")}
    yield Recipe("distillation_loss", "trl", distillation, logits, [{"temperature": 1.0}, {"temperature": 3.0}])


def scikit_learn() -> Iterator[Recipe]:
    def pinball(alpha: float, **inputs: Tensor) -> Tensor:
        arrays = {key: tensor.detach().numpy() for key, tensor in inputs.items()}
        return torch.tensor(import_module("sklearn.metrics").mean_pinball_loss(**arrays, alpha=alpha))

    for shape in (5,), (5, 2):
        inputs = {"y_true": torch.randn(shape), "y_pred": torch.randn(shape), "sample_weight": torch.rand(5)}
        yield Recipe("quantile_loss", "scikit-learn", pinball, inputs, [{"alpha": 0.5}, {"alpha": 0.9}])


def record(recipe: Recipe, params: dict[str, Any], number: int) -> dict[str, Any]:
    inputs = {
        key: tensor.clone().requires_grad_(tensor.is_floating_point() and "weight" not in key)
        for key, tensor in recipe.inputs.items()
    }
    output = recipe.function(**inputs, **params)
    if output.requires_grad:
        output.sum().backward()
    grads = {key: tensor.grad for key, tensor in inputs.items() if tensor.grad is not None}
    return {
        "id": f"{recipe.loss}/{number}",
        "source": f"{recipe.package} {version(recipe.package)}",
        "loss": recipe.loss,
        "request": {"inputs": written(inputs), "params": params, "grad": list(grads)},
        "expect": {"outputs": written({"loss": output}), "grads": written(grads)},
        "rtol": 1e-9,
        "atol": 1e-12,
    }


def written(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        key: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape, "data": tensor.ravel().tolist()}
        for key, tensor in tensors.items()
    }


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    libraries = torchvision, monai, kornia, contrastive, trl, scikit_learn
    calls = [(recipe, params) for library in libraries for recipe in library() for params in recipe.options]
    cases = (record(recipe, params, number) for number, (recipe, params) in enumerate(calls))
    CASES.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))


if __name__ == "__main__":
    main()
