"""Losses as people write them in torch. Each takes the arguments of lossd's loss of the same name, if there is one."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def mse_loss(input: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    errors = weight * (input - target) ** 2
    return errors.sum() / weight.sum()


def huber_loss(input: Tensor, target: Tensor, delta: float) -> Tensor:
    error = input - target
    inside = (error.abs() <= delta).float()
    outside = (error.abs() > delta).float()
    linear = delta * (error.abs() - delta / 2)
    return (inside * error**2 / 2 + outside * linear).mean()


def binary_cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    return -(target * input.log() + (1 - target) * (1 - input).log()).mean()


def cross_entropy(input: Tensor, target: Tensor, ignore_index: int, label_smoothing: float) -> Tensor:
    log_probs = input.log_softmax(-1)
    kept = target != ignore_index
    nll = -log_probs.gather(1, target[:, None])[:, 0] * kept
    uniform = -log_probs.mean(-1) * kept
    return ((1 - label_smoothing) * nll + label_smoothing * uniform).sum() / kept.sum()


def sigmoid_focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str) -> Tensor:
    p = inputs.sigmoid()
    positive = alpha * targets * (1 - p) ** gamma * p.log()
    negative = (1 - alpha) * (1 - targets) * p**gamma * (1 - p).log()
    return -(positive + negative).mean()


def focal_loss(pred: Tensor, target: Tensor, weight: Tensor, gamma: float, reduction: str) -> Tensor:
    nll = functional.cross_entropy(pred, target, reduction="none")
    p_true = torch.exp(-nll)
    return (weight[target] * (1 - p_true) ** gamma * nll).sum()


def dice_loss(input: Tensor, target: Tensor, squared_pred: bool, jaccard: bool) -> Tensor:
    intersection = (input * target).sum(2)
    total = (input**2 + target**2).sum(2) if squared_pred else (input + target).sum(2)
    denominator = 2 * (total - intersection) if jaccard else total
    score = (2 * intersection + 1e-5) / (denominator + 1e-5)
    return (1 - score).mean()


def generalized_dice_loss(input: Tensor, target: Tensor) -> Tensor:
    weights = 1 / target.sum(2) ** 2
    intersection = (weights * (input * target).sum(2)).sum(1)
    total = (weights * (input + target).sum(2)).sum(1)
    return (1 - (2 * intersection + 1e-5) / (total + 1e-5)).mean()


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str) -> Tensor:
    low1, high1, low2, high2 = boxes1[:, :2], boxes1[:, 2:], boxes2[:, :2], boxes2[:, 2:]
    intersection = (torch.minimum(high1, high2) - torch.maximum(low1, low2)).clamp(min=0).prod(1)
    union = (high1 - low1).prod(1) + (high2 - low2).prod(1) - intersection
    distance = (((low1 + high1) / 2 - (low2 + high2) / 2) ** 2).sum(1)
    diagonal = ((torch.maximum(high1, high2) - torch.minimum(low1, low2)) ** 2).sum(1)
    return (1 - intersection / (union + 1e-7) + distance / (diagonal + 1e-7)).mean()


def grpo_loss(
    per_token_logps: Tensor,
    advantages: Tensor,
    completion_mask: Tensor,
    old_per_token_logps: Tensor,
    ref_per_token_logps: Tensor,
    loss_type: str,
    beta: float,
    use_bias_correction_kl: bool,
    num_items_in_batch: float | None = None,
) -> Tensor:
    ratio = (per_token_logps - old_per_token_logps).exp()
    gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    gap = ref_per_token_logps - per_token_logps
    kl = gap.exp() - gap - 1
    losses = (beta * kl - gain) * completion_mask
    if loss_type == "grpo":
        return (losses.sum(1) / completion_mask.sum(1)).mean()
    return losses.sum() / (num_items_in_batch or completion_mask.sum())


def dpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor,
    ref_rejected_logps: Tensor,
    beta: float,
    loss_type: str = "sigmoid",
) -> Tensor:
    chosen, rejected = chosen_logps - ref_chosen_logps, rejected_logps - ref_rejected_logps
    if loss_type == "hinge":
        return (1 - beta * (chosen - rejected)).relu().mean()
    if loss_type == "sppo_hard":
        aim = 1 / (2 * beta)
        return ((chosen - aim) ** 2 + (rejected + aim) ** 2).mean()
    return -functional.logsigmoid(beta * (chosen - rejected)).mean()


def triplet_margin_loss(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    near, far = functional.pairwise_distance(anchor, positive), functional.pairwise_distance(anchor, negative)
    return (near - far + margin).relu().mean()


def contrastive_loss(input1: Tensor, input2: Tensor, target: Tensor, margin: float) -> Tensor:
    distance: Tensor = (input1 - input2).norm(dim=1)
    return 0.5 * (target * distance**2 + (1 - target) * (margin - distance).relu() ** 2).mean()


def margin_ranking_loss(input1: Tensor, input2: Tensor, target: Tensor, margin: float) -> Tensor:
    return (margin - target * (input1 - input2)).relu().mean()


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    student = functional.log_softmax(student_logits / temperature, dim=1)
    teacher = functional.softmax(teacher_logits / temperature, dim=1)
    return functional.kl_div(student, teacher, reduction="batchmean") * temperature**2


def js_div(pred: Tensor, target: Tensor) -> Tensor:
    middle = (pred + target) / 2
    first = functional.kl_div(middle.log(), pred, reduction="batchmean")
    second = functional.kl_div(middle.log(), target, reduction="batchmean")
    return (first + second) / 2


def gaussian_nll_loss(input: Tensor, target: Tensor, var: Tensor, full: bool) -> Tensor:
    misfit = (input - target) ** 2 / (2 * var)
    return (var.sqrt().log() + misfit + math.log(2 * math.pi) / 2).mean()


def latent_kl(mean: Tensor, log_std: Tensor) -> Tensor:
    terms = mean**2 + log_std.exp() ** 2 - 2 * log_std - 1
    return 0.5 * terms.sum(1).mean()


def masked_latent_kl(mean: Tensor, log_var: Tensor, mask: Tensor) -> Tensor:
    kl = -0.5 * (1 + log_var - mean**2 - log_var.exp()).sum(-1)
    return (kl * mask).sum()


def binomial_deviance(score: Tensor, sign: Tensor) -> Tensor:
    return (1 + (-2 * sign * score).exp()).log().sum()


def barlow_twins(first: Tensor, second: Tensor, strength: float) -> Tensor:
    first, second = (first - first.mean(0)) / first.std(0), (second - second.mean(0)) / second.std(0)
    correlation = first.T @ second / len(first)
    diagonal = correlation.diagonal()
    redundancy = (correlation**2).sum() - (diagonal**2).sum()
    return ((1 - diagonal) ** 2).sum() + strength * redundancy


def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, weight: Tensor, pos_weight: Tensor) -> Tensor:
    hit, miss = functional.logsigmoid(input), functional.logsigmoid(-input)
    return -(weight * (pos_weight * target * hit + (1 - target) * miss)).mean()


def tversky_loss(input: Tensor, target: Tensor, alpha: float, beta: float) -> Tensor:
    hits = (input * target).sum(2)
    false_alarms = (input * (1 - target)).sum(2)
    misses = ((1 - input) * target).sum(2)
    return (1 - (hits + 1e-5) / (hits + alpha * false_alarms + beta * misses + 1e-5)).mean()


def box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str) -> Tensor:
    low1, high1, low2, high2 = boxes1[:, :2], boxes1[:, 2:], boxes2[:, :2], boxes2[:, 2:]
    intersection = (torch.minimum(high1, high2) - torch.maximum(low1, low2)).clamp(min=0).prod(1)
    union = (high1 - low1).prod(1) + (high2 - low2).prod(1) - intersection
    return (1 - intersection / (union + 1e-7)).mean()


def info_nce_loss(query: Tensor, positive_key: Tensor, negative_keys: Tensor, temperature: float) -> Tensor:
    query, positive_key, negative_keys = (functional.normalize(x, dim=1) for x in (query, positive_key, negative_keys))
    positive = (query * positive_key).sum(1, keepdim=True) / temperature
    negatives = query @ negative_keys.T / temperature
    return (torch.cat([positive, negatives], 1).logsumexp(1, keepdim=True) - positive).mean()


def supervised_contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    unit = functional.normalize(embeddings, dim=1)
    scores, others = unit @ unit.T / temperature, 1 - torch.eye(len(unit))
    log_probs = scores - (scores.exp() * others).sum(1, keepdim=True).log()
    positives = (labels[:, None] == labels) * others
    return -((positives * log_probs).sum(1) / positives.sum(1)).mean()


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    first, second = functional.normalize(first, dim=1), functional.normalize(second, dim=1)
    views = torch.cat([first, second])
    others = (views @ views.T / temperature).exp().sum(1) - math.exp(1 / temperature)
    positives = ((first * second).sum(1) / temperature).exp().repeat(2)
    return -(positives / others).log().mean()


def causal_lm_loss(logits: Tensor, labels: Tensor) -> Tensor:
    scores, targets = logits[:, :-1], labels[:, 1:]
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())
