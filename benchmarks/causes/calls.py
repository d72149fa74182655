"""A random call of each function in formulas.py."""

from typing import Any

import torch
from torch import Tensor


def draw(formula: str, seed: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inputs, in order, and the parameters."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def unit(*shape: int) -> Tensor:
        return 0.05 + 0.9 * torch.rand(shape, generator=generator)

    def bits(*shape: int) -> Tensor:
        """Each row has both values."""
        return (unit(*shape).argsort(-1) % 2).float()

    def boxes() -> Tensor:
        low = 2 * unit(7, 2)
        return torch.cat([low, low + 1 + 3 * unit(7, 2)], 1)

    logps, labels = -3 * unit(5, 6), unit(9).argsort() % 5
    mask = torch.arange(6) < torch.tensor([[6], [2], [4], [5], [3]])
    answers = ("chosen_logps", "rejected_logps", "ref_chosen_logps", "ref_rejected_logps")
    regions = {"input": unit(2, 3, 11), "target": (unit(2, 3, 11).argsort(-1) < torch.tensor([[2], [5], [8]])).float()}
    policy = {"per_token_logps": logps, "advantages": normal(5), "completion_mask": mask}
    policy |= {
        name: (logps + 0.3 * normal(5, 6)).clamp(max=-0.01) for name in ("old_per_token_logps", "ref_per_token_logps")
    }
    calls: dict[str, tuple[dict[str, Tensor], dict[str, Any]]] = {
        "mse_loss": ({"input": normal(7), "target": normal(7), "weight": 2 * unit(7)}, {}),
        "huber_loss": ({"input": 2 * normal(13), "target": normal(13)}, {"delta": 1.3}),
        "binary_cross_entropy": ({"input": unit(7), "target": bits(7)}, {}),
        "cross_entropy": ({"input": 2 * normal(9, 5), "target": labels}, {"ignore_index": 0, "label_smoothing": 0.1}),
        "sigmoid_focal_loss": (
            {"inputs": 2 * normal(5, 3), "targets": bits(5, 3)},
            {"alpha": 0.25, "gamma": 2.0, "reduction": "mean"},
        ),
        "focal_loss": (
            {"pred": 2 * normal(9, 5), "target": labels, "weight": 2 * unit(5)},
            {"gamma": 2.0, "reduction": "sum"},
        ),
        "dice_loss": (regions, {"squared_pred": False, "jaccard": False}),
        "generalized_dice_loss": (regions, {}),
        "distance_box_iou_loss": ({"boxes1": boxes(), "boxes2": boxes()}, {"reduction": "mean"}),
        "grpo_loss": (policy, {"loss_type": "bnpo", "beta": 0.04, "use_bias_correction_kl": False}),
        "dpo_loss": ({name: 3 * normal(7) - 20 for name in answers}, {"beta": 0.3}),
        "triplet_margin_loss": ({name: normal(7, 5) for name in ("anchor", "positive", "negative")}, {"margin": 0.7}),
        "contrastive_loss": ({"input1": normal(7, 3), "input2": normal(7, 3), "target": bits(7)}, {"margin": 2.5}),
        "margin_ranking_loss": ({"input1": normal(7), "input2": normal(7), "target": 2 * bits(7) - 1}, {"margin": 0.3}),
        "distillation_loss": (
            {"student_logits": normal(5, 7), "teacher_logits": 2 * normal(5, 7)},
            {"temperature": 3.0},
        ),
        "js_div": ({"pred": normal(5, 7).softmax(1), "target": normal(5, 7).softmax(1)}, {}),
        "gaussian_nll_loss": ({"input": normal(7), "target": normal(7), "var": 3 * unit(7)}, {"full": True}),
        "binary_cross_entropy_with_logits": (
            {"input": 2 * normal(5, 3), "target": unit(5, 3), "weight": 2 * unit(5, 3), "pos_weight": 1 + 3 * unit(3)},
            {},
        ),
        "tversky_loss": (regions, {"alpha": 0.3, "beta": 0.7}),
        "box_iou_loss": ({"boxes1": boxes(), "boxes2": boxes()}, {"reduction": "mean"}),
        "info_nce_loss": (
            {"query": normal(5, 3), "positive_key": normal(5, 3), "negative_keys": normal(7, 3)},
            {"temperature": 0.3},
        ),
        "supervised_contrastive_loss": ({"embeddings": normal(9, 5), "labels": labels % 3}, {"temperature": 0.3}),
        "nt_xent": ({"first": normal(5, 3), "second": normal(5, 3)}, {"temperature": 0.3}),
        "causal_lm_loss": ({"logits": 2 * normal(5, 6, 7), "labels": (7 * unit(5, 6)).long().where(mask, -100)}, {}),
        "latent_kl": ({"mean": normal(5, 3), "log_std": normal(5, 3) / 2}, {}),
        "masked_latent_kl": ({"mean": normal(5, 6, 3), "log_var": normal(5, 6, 3) / 2, "mask": mask}, {}),
        "binomial_deviance": ({"score": normal(7), "sign": 2 * bits(7) - 1}, {}),
        "barlow_twins": ({"first": normal(9, 5), "second": normal(9, 5)}, {"strength": 0.3}),
    }
    return calls[formula]
