"""A call of about four million elements for every plain loss, and the same call in eager torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lossd.engine.catalogue import losses
from lossd.numerics import binary, elementary, softmax, vectors
from lossd.numerics.primitives import Primitive, substituting
from lossd.spec import Content, Kind, Role
from lossd.spec.declaration import Loss
from lossd_client.wire.dtypes import Array

Shape = tuple[int, ...]
ROWS, WIDTH = 512, 8192
MATRIX, IMAGE, VECTORS, BOXES = (ROWS, WIDTH), (8, 21, 160, 160), (8192, 512), (1 << 20, 4)


@dataclass(frozen=True)
class Case:
    """A required input that `shapes` leaves out has the shape `usual`."""

    name: str
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    usual: Shape = MATRIX
    variant: str = ""
    dtype: str = "float32"

    @property
    def label(self) -> str:
        return f"{self.name}, {self.variant}" if self.variant else self.name

    @property
    def loss(self) -> Loss:
        return losses()[self.name]

    @property
    def is_torchs(self) -> bool:
        return hasattr(functional, self.name)


_IDS, _PIXELS = {"target": (ROWS,)}, {"target": (8, 160, 160)}
_ROLLOUTS = {"advantages": (ROWS,), "old_per_token_logps": MATRIX, "ref_per_token_logps": MATRIX}
_OVERLAPS = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")
_SHAPED = [
    Case("cross_entropy", _IDS),
    Case("cross_entropy", variant="soft targets"),
    Case("cross_entropy", _IDS, {"label_smoothing": 0.1}, variant="smoothing"),
    Case("cross_entropy", _IDS | {"weight": (WIDTH,)}, variant="class weights"),
    Case("cross_entropy", _PIXELS, usual=IMAGE, variant="8x21x160x160"),
    Case("cross_entropy", {"target": (400_000,)}, usual=(400_000, 10), variant="10 classes"),
    Case("cross_entropy", {"target": (40_000,)}, usual=(40_000, 100), variant="100 classes"),
    Case("cross_entropy", _IDS, variant="bfloat16", dtype="bfloat16"),
    Case("nll_loss", _IDS),
    Case("softmax", params={"dim": -1}),
    Case("log_softmax", params={"dim": -1}),
    Case("focal_loss", _IDS, {"reduction": "mean"}),
    Case("multi_margin_loss", _IDS),
    Case("causal_lm_loss", {"labels": (4, 128)}, usual=(4, 128, WIDTH)),
    Case("log_loss", {"y_true": (ROWS,)}),
    Case("brier_score_loss", {"y_true": (ROWS,)}),
    Case("kl_div", params={"reduction": "batchmean"}),
    Case("distillation_loss", params={"temperature": 2.0}),
    Case("tweedie_deviance", params={"power": 1.5}),
    Case("grpo_loss", _ROLLOUTS, {"beta": 0.04}),
    Case("cosine_embedding_loss", {"target": VECTORS[:1]}, usual=VECTORS),
    Case("contrastive_loss", {"target": VECTORS[:1]}, {"margin": 32.0}, usual=VECTORS),
    Case("triplet_margin_loss", usual=VECTORS),
    Case("triplet_margin_with_distance_loss", usual=VECTORS),
    Case("dice_loss", params={"sigmoid": True}, usual=IMAGE),
    Case("dice_loss", {"target": (8, 1, 160, 160)}, {"softmax": True, "to_onehot_y": True}, IMAGE, "softmax"),
    Case("tversky_loss", params={"sigmoid": True}, usual=IMAGE),
    Case("generalized_dice_loss", params={"sigmoid": True}, usual=IMAGE),
    *(Case(f"{kind}_loss", params={"reduction": "mean"}, usual=BOXES) for kind in _OVERLAPS),
    # These compare 2048 rows with 2048 others.
    Case("npair_loss", {"labels": (2048,)}, usual=(2048, 128)),
    Case("info_nce_loss", usual=(2048, 128)),
    Case("supervised_contrastive_loss", {"labels": (2048,)}, usual=(2048, 128)),
    Case("linear_cross_entropy", {"input": (ROWS, 256), "linear_weight": (WIDTH, 256), "target": (ROWS,)}),
    Case("ctc_loss", {"targets": (32, 40), "input_lengths": (32,), "target_lengths": (32,)}, usual=(256, 32, 512)),
]  # fmt: skip


def cases() -> list[Case]:
    """A loss that is not listed above takes matrices."""
    listed = {case.name for case in _SHAPED}
    others = [Case(name) for name, loss in losses().items() if loss.plain and name not in listed]
    return sorted(_SHAPED + others, key=lambda case: case.name)


def draw(case: Case) -> tuple[dict[str, Array], list[str]]:
    """The inputs, and those that training differentiates by."""
    loss, random = case.loss, np.random.default_rng(0)
    shapes = {name: case.usual for name, each in loss.inputs.items() if each.required} | dict(case.shapes)
    params = {name: each.default for name, each in loss.params.items()} | dict(case.params)
    layout = loss.layout(params, shapes)
    roles = loss.roles(params, layout)
    classes = max(layout.classes, case.usual[-1] if layout.classes == 1 else 0)
    inputs = {
        name: _values(role, shapes[name], layout.class_axes.get(name, -1), classes, case, random)
        for name, role in roles.items()
    }
    trained = [name for name, role in roles.items() if role.kind is Kind.PREDICTION and not role.frozen]
    return {name: it.astype(case.dtype) if it.dtype.kind == "f" else it for name, it in inputs.items()}, trained


def _values(role: Role, shape: Shape, axis: int, classes: int, case: Case, random: np.random.Generator) -> Array:
    normal = random.standard_normal(shape, np.float32)
    match role.content:
        case Content.CLASS_IDS | Content.GROUPS:
            return random.integers(classes, size=shape)
        case Content.CLASS_ID_LISTS:
            return np.where(np.arange(classes) < 8, random.integers(classes, size=shape), -1)
        case Content.TRANSCRIPTS:
            return random.integers(1, classes, shape)
        case Content.INPUT_LENGTHS | Content.TARGET_LENGTHS:
            return np.full(shape, case.usual[0] if role.content is Content.INPUT_LENGTHS else 40)
        case Content.MASK:
            return normal > -1
        case Content.SIGNS:
            return np.where(normal > 0, 1.0, -1.0)
        case Content.POSITIVE | Content.WEIGHTS:
            return np.exp(normal / 2)
        case Content.PROBABILITIES:
            return random.uniform(0.01, 0.99, shape)
        case Content.DISTRIBUTION:
            return torch.from_numpy(normal).softmax(axis).numpy()
        case Content.LOG_DISTRIBUTION:
            return torch.from_numpy(normal).log_softmax(axis).numpy()
        case Content.LOG_LIKELIHOODS:
            return normal / 8 - 2
        case Content.BOXES:
            return np.concatenate([normal[..., :2], normal[..., :2] + np.exp(normal[..., 2:])], -1)
    return normal if role.content in (Content.EMBEDDINGS, Content.REAL) else 2 * normal


# What someone who writes a formula in torch would call, and not write out.
_BUILT_IN: dict[Primitive[..., Any], Callable[..., Tensor]] = {
    softmax.log_softmax: lambda logits, dim=-1: logits.log_softmax(dim),
    softmax.softmax: lambda logits, dim=-1: logits.softmax(dim),
    softmax.logsumexp: lambda logits, dim=-1: logits.logsumexp(dim, keepdim=True),
    elementary.softplus: functional.softplus,
    binary.logistic_loss: lambda x, y: functional.binary_cross_entropy_with_logits(x, y, reduction="none"),
    vectors.unit: lambda x: functional.normalize(x, dim=-1),
}


def in_torch(case: Case, inputs: Mapping[str, Tensor]) -> Tensor:
    """torch's own function where it has one. Otherwise the textbook formula, over torch's own softmax and the like."""
    if case.is_torchs:
        found: Tensor = getattr(functional, case.name)(**inputs, **case.params)
        return found
    params = {name: each.default for name, each in case.loss.params.items()} | dict(case.params)
    with substituting(lambda each: _BUILT_IN.get(each, each.textbook_form)):
        terms = case.loss.terms(inputs, params)
    if terms.reduction == "none":
        return terms.values
    weight = terms.values.numel() if terms.weights is None else terms.weights.sum()
    return terms.addends.sum() / (weight if terms.reduction == "mean" else 1)
