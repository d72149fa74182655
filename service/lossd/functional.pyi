"""The built-in losses' signatures. Written by scripts/stubs.py from their declarations; do not edit."""

from lossd_client._stubs import Losses

_losses: Losses

keras = _losses.keras
megengine = _losses.megengine
optax = _losses.optax
paddle = _losses.paddle
pml = _losses.pml
singa = _losses.singa
torch = _losses.torch
binary_cross_entropy = _losses.binary_cross_entropy
binary_cross_entropy_with_logits = _losses.binary_cross_entropy_with_logits
box_iou_loss = _losses.box_iou_loss
brier_score_loss = _losses.brier_score_loss
causal_lm_loss = _losses.causal_lm_loss
complete_box_iou_loss = _losses.complete_box_iou_loss
contrastive_loss = _losses.contrastive_loss
cosine_embedding_loss = _losses.cosine_embedding_loss
cross_entropy = _losses.cross_entropy
ctc_loss = _losses.ctc_loss
dice_loss = _losses.dice_loss
distance_box_iou_loss = _losses.distance_box_iou_loss
distillation_loss = _losses.distillation_loss
dpo_loss = _losses.dpo_loss
focal_loss = _losses.focal_loss
gaussian_nll_loss = _losses.gaussian_nll_loss
generalized_box_iou_loss = _losses.generalized_box_iou_loss
generalized_dice_loss = _losses.generalized_dice_loss
generalized_jsd_loss = _losses.generalized_jsd_loss
grpo_loss = _losses.grpo_loss
hinge_embedding_loss = _losses.hinge_embedding_loss
huber_loss = _losses.huber_loss
info_nce_loss = _losses.info_nce_loss
js_div = _losses.js_div
kl_div = _losses.kl_div
l1_loss = _losses.l1_loss
linear_cross_entropy = _losses.linear_cross_entropy
log_cosh_loss = _losses.log_cosh_loss
log_loss = _losses.log_loss
log_softmax = _losses.log_softmax
margin_ranking_loss = _losses.margin_ranking_loss
mse_loss = _losses.mse_loss
multi_margin_loss = _losses.multi_margin_loss
multilabel_margin_loss = _losses.multilabel_margin_loss
multilabel_soft_margin_loss = _losses.multilabel_soft_margin_loss
nll_loss = _losses.nll_loss
npair_loss = _losses.npair_loss
poisson_nll_loss = _losses.poisson_nll_loss
quantile_loss = _losses.quantile_loss
reverse_huber_loss = _losses.reverse_huber_loss
sigmoid_focal_loss = _losses.sigmoid_focal_loss
smooth_l1_loss = _losses.smooth_l1_loss
soft_margin_loss = _losses.soft_margin_loss
softmax = _losses.softmax
supervised_contrastive_loss = _losses.supervised_contrastive_loss
triplet_margin_loss = _losses.triplet_margin_loss
triplet_margin_with_distance_loss = _losses.triplet_margin_with_distance_loss
tversky_loss = _losses.tversky_loss
tweedie_deviance = _losses.tweedie_deviance
