"""The built-in losses' signatures. Written by scripts/stubs.py from their declarations; do not edit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypeAlias

TensorLike: TypeAlias = Any  # a number, nested lists, a torch tensor or anything array-like
DTypeLike: TypeAlias = Any  # a float type's name, or numpy's or torch's own
Number: TypeAlias = SupportsFloat
Integer: TypeAlias = SupportsIndex


class _Keras:
    def BinaryCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        from_logits: bool = False,
        label_smoothing: Number = 0.0,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Binary cross-entropy of probabilities or logits."""

    def BinaryFocalCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        apply_class_balancing: bool = False,
        alpha: Number = 0.25,
        gamma: Number = 2.0,
        from_logits: bool = False,
        label_smoothing: Number = 0.0,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Binary cross-entropy, scaled down where the prediction is already good."""

    def CategoricalCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        from_logits: bool = False,
        label_smoothing: Number = 0.0,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Cross-entropy against one-hot or soft labels."""

    def CategoricalFocalCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        alpha: Number | Sequence[Number] = 0.25,
        gamma: Number = 2.0,
        from_logits: bool = False,
        label_smoothing: Number = 0.0,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Cross-entropy against one-hot or soft labels, scaled down where the prediction is already good."""

    def CategoricalHinge(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """A hinge between the true class and the best wrong one."""

    def CosineSimilarity(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        axis: Integer | Sequence[Integer] | None = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """The negative cosine of the angle between prediction and truth."""

    def Dice(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        axis: Integer | Sequence[Integer] | None = None,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """One minus the Dice overlap."""

    def Hinge(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Hinge loss against labels of 1 and -1."""

    def Huber(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        delta: Number = 1.0,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Squared error near the target, absolute error beyond `delta`."""

    def KLDivergence(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Kullback-Leibler divergence between two sets of probabilities."""

    def LogCosh(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """The logarithm of the hyperbolic cosine of the error."""

    def MeanAbsoluteError(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Absolute error."""

    def MeanAbsolutePercentageError(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Absolute error as a percentage of the true value."""

    def MeanSquaredError(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Squared error."""

    def MeanSquaredLogarithmicError(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Squared error between the logarithms of one plus each value."""

    def Poisson(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Negative log-likelihood of counts under Poisson rates, without the constant."""

    def SparseCategoricalCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        from_logits: bool = False,
        ignore_class: Integer | None = None,
        label_smoothing: Number = 0.0,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Cross-entropy against class ids."""

    def SparseCategoricalFocalCrossentropy(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        alpha: Number | Sequence[Number] = 0.25,
        gamma: Number = 2.0,
        from_logits: bool = False,
        ignore_class: Integer | None = None,
        axis: Integer = -1,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """Cross-entropy against class ids, scaled down where the prediction is already good."""

    def SquaredHinge(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """The square of the hinge loss."""

    def Tversky(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        alpha: Number = 0.5,
        beta: Number = 0.5,
        axis: Integer | Sequence[Integer] | None = None,
        reduction: Literal["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none"]
        | None = "sum_over_batch_size",
    ) -> Any:
        """One minus the Tversky index: Dice with its own weight on false positives and on false negatives."""


class _Megengine:
    def binary_cross_entropy(
        self,
        pred: TensorLike,
        label: TensorLike,
        *,
        with_logits: bool = True,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Binary cross-entropy of logits or probabilities."""

    def cross_entropy(
        self,
        pred: TensorLike,
        label: TensorLike,
        *,
        axis: Integer = 1,
        with_logits: bool = True,
        label_smooth: Number | None = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of logits or probabilities against class ids."""

    def hinge_loss(
        self,
        pred: TensorLike,
        label: TensorLike,
        *,
        norm: Literal["L1", "L2"] = "L1",
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Hinge loss, or its square, against labels of 1 and -1."""

    def l1_loss(
        self, pred: TensorLike, label: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Absolute error."""

    def logsoftmax(self, inp: TensorLike, axis: Integer | Sequence[Integer]) -> Any:
        """The logarithm of a softmax."""

    def square_loss(
        self, pred: TensorLike, label: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Squared error."""


class _Optax:
    def cosine_distance(
        self,
        predictions: TensorLike,
        targets: TensorLike,
        where: TensorLike = None,
        *,
        epsilon: Number = 0.0,
        axis: Integer | Sequence[Integer] | None = -1,
    ) -> Any:
        """One minus the cosine of the angle between prediction and target."""

    def ctc_loss(
        self,
        logits: TensorLike,
        logit_paddings: TensorLike,
        labels: TensorLike,
        label_paddings: TensorLike,
        *,
        blank_id: Integer = 0,
        log_epsilon: Number = -100000,
    ) -> Any:
        """Connectionist temporal classification: the negative log-likelihood of a label sequence over all
        alignments."""

    def hinge_loss(self, predictor_outputs: TensorLike, targets: TensorLike) -> Any:
        """Hinge loss against labels of 1 and -1."""

    def huber_loss(self, predictions: TensorLike, targets: TensorLike = None, *, delta: Number = 1.0) -> Any:
        """Squared error near the target, absolute error beyond `delta`."""

    def kl_divergence(
        self,
        log_predictions: TensorLike,
        targets: TensorLike,
        where: TensorLike = None,
        *,
        axis: Integer | Sequence[Integer] | None = -1,
    ) -> Any:
        """Kullback-Leibler divergence of log-probabilities from a target distribution."""

    def l2_loss(self, predictions: TensorLike, targets: TensorLike = None) -> Any:
        """Half the squared error."""

    def log_cosh(self, predictions: TensorLike, targets: TensorLike = None) -> Any:
        """The logarithm of the hyperbolic cosine of the error."""

    def ntxent(self, embeddings: TensorLike, labels: TensorLike, *, temperature: Number = 0.07) -> Any:
        """Cross-entropy of each positive pair's cosine against those of its anchor's negatives."""

    def sigmoid_binary_cross_entropy(self, logits: TensorLike, labels: TensorLike) -> Any:
        """Binary cross-entropy of logits."""

    def sigmoid_focal_loss(
        self, logits: TensorLike, labels: TensorLike, *, alpha: Number | None = None, gamma: Number = 2.0
    ) -> Any:
        """Binary cross-entropy of logits, scaled down where the prediction is already good."""

    def softmax_cross_entropy(
        self,
        logits: TensorLike,
        labels: TensorLike,
        where: TensorLike = None,
        *,
        axis: Integer | Sequence[Integer] | None = -1,
    ) -> Any:
        """Softmax cross-entropy against class probabilities."""

    def softmax_cross_entropy_with_integer_labels(
        self,
        logits: TensorLike,
        labels: TensorLike,
        where: TensorLike = None,
        *,
        axis: Integer | Sequence[Integer] = -1,
    ) -> Any:
        """Softmax cross-entropy against class ids."""

    def squared_error(self, predictions: TensorLike, targets: TensorLike = None) -> Any:
        """Squared error."""

    def triplet_margin_loss(
        self,
        anchors: TensorLike,
        positives: TensorLike,
        negatives: TensorLike,
        *,
        axis: Integer | Sequence[Integer] | None = -1,
        norm_degree: Number = 2,
        margin: Number = 1.0,
        eps: Number = 1e-06,
    ) -> Any:
        """A hinge that wants each anchor nearer its positive than its negative."""


class _Paddle:
    def binary_cross_entropy(
        self,
        input: TensorLike,
        label: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Binary cross-entropy of probabilities."""

    def binary_cross_entropy_with_logits(
        self,
        logit: TensorLike,
        label: TensorLike,
        weight: TensorLike = None,
        pos_weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Binary cross-entropy of logits."""

    def cross_entropy(
        self,
        input: TensorLike,
        label: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
        soft_label: bool = False,
        axis: Integer = -1,
        use_softmax: bool = True,
        label_smoothing: Number = 0.0,
    ) -> Any:
        """Cross-entropy of logits or probabilities against class ids or soft labels."""

    def ctc_loss(
        self,
        log_probs: TensorLike,
        labels: TensorLike,
        input_lengths: TensorLike,
        label_lengths: TensorLike,
        *,
        blank: Integer = 0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        norm_by_times: bool = False,
        zero_infinity: bool = False,
    ) -> Any:
        """Negative log-likelihood of label sequences, over all their alignments to the frames."""

    def dice_loss(self, input: TensorLike, label: TensorLike, *, epsilon: Number = 1e-05) -> Any:
        """One minus the Dice overlap of each sample, averaged."""

    def huber_loss(self, input: TensorLike, label: TensorLike, *, delta: Number) -> Any:
        """The Huber loss of each element, and its residual."""

    def kl_div(
        self,
        input: TensorLike,
        label: TensorLike,
        *,
        reduction: Literal["mean", "batchmean", "sum", "none"] = "mean",
        log_target: bool = False,
    ) -> Any:
        """Kullback-Leibler divergence of log-probabilities from a target distribution."""

    def l1_loss(
        self, input: TensorLike, label: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Absolute error."""

    def log_loss(self, input: TensorLike, label: TensorLike, *, epsilon: Number = 0.0001) -> Any:
        """Binary cross-entropy of a column of probabilities, unreduced."""

    def log_softmax(self, x: TensorLike, axis: Integer | None = -1, *, dtype: DTypeLike | None = None) -> Any:
        """The logarithm of a softmax."""

    def margin_ranking_loss(
        self,
        input: TensorLike,
        other: TensorLike,
        label: TensorLike,
        *,
        margin: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """A hinge on which of two scores should be the higher."""

    def mse_loss(
        self, input: TensorLike, label: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Squared error."""

    def nll_loss(
        self,
        input: TensorLike,
        label: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of class ids under log-probabilities."""

    def npair_loss(
        self, anchor: TensorLike, positive: TensorLike, labels: TensorLike, *, l2_reg: Number = 0.002
    ) -> Any:
        """Cross-entropy of each anchor's dot products with the positives, spread over equal labels."""

    def sigmoid_focal_loss(
        self,
        logit: TensorLike,
        label: TensorLike,
        normalizer: TensorLike = None,
        *,
        alpha: Number = 0.25,
        gamma: Number = 2.0,
        reduction: Literal["mean", "sum", "none"] = "sum",
    ) -> Any:
        """Binary cross-entropy of logits, scaled down where the prediction is already good."""

    def smooth_l1_loss(
        self,
        input: TensorLike,
        label: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        delta: Number = 1.0,
        is_huber: bool = True,
    ) -> Any:
        """The Huber loss, or smooth L1."""

    def triplet_margin_loss(
        self,
        input: TensorLike,
        positive: TensorLike,
        negative: TensorLike,
        *,
        margin: Number = 1.0,
        p: Number = 2,
        epsilon: Number = 1e-06,
        swap: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """The input should be nearer to the positive than to the negative, by the margin."""


class _Pml:
    def CircleLoss(self, embeddings: TensorLike, labels: TensorLike, *, m: Number = 0.4, gamma: Number = 80.0) -> Any:
        """A soft hinge between each anchor's positives and negatives, weighing pairs by how far they are from ideal."""

    def ContrastiveLoss(
        self, embeddings: TensorLike, labels: TensorLike, *, pos_margin: Number = 0.0, neg_margin: Number = 1.0
    ) -> Any:
        """Hinges that pull positive pairs within one margin and push negative pairs beyond another."""

    def MultiSimilarityLoss(
        self,
        embeddings: TensorLike,
        labels: TensorLike,
        *,
        alpha: Number = 2.0,
        beta: Number = 50.0,
        base: Number = 0.5,
    ) -> Any:
        """Soft hinges that pull positives' cosines above `base` and push negatives' below it."""

    def NPairsLoss(self, embeddings: TensorLike, labels: TensorLike) -> Any:
        """Cross-entropy of one anchor of each class against one positive of each."""

    def NTXentLoss(self, embeddings: TensorLike, labels: TensorLike, *, temperature: Number = 0.07) -> Any:
        """Cross-entropy of each positive pair's cosine against those of its anchor's negatives."""

    def SupConLoss(self, embeddings: TensorLike, labels: TensorLike, *, temperature: Number = 0.1) -> Any:
        """Supervised contrastive loss: each anchor's positives against all the other rows."""

    def TripletMarginLoss(
        self,
        embeddings: TensorLike,
        labels: TensorLike,
        *,
        margin: Number = 0.05,
        swap: bool = False,
        smooth_loss: bool = False,
    ) -> Any:
        """A hinge that wants each anchor nearer its positives than its negatives."""


class _Singa:
    def SoftmaxCrossEntropy(self, x: TensorLike, y: TensorLike) -> Any:
        """Softmax cross-entropy of each row of logits."""


class _Torch:
    def binary_cross_entropy(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of predicted probabilities."""

    def binary_cross_entropy_with_logits(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        pos_weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of the sigmoid of logits."""

    def cosine_embedding_loss(
        self,
        input1: TensorLike,
        input2: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Pairs should point the same way where the target is 1, and apart where it is -1."""

    def cross_entropy(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
        label_smoothing: Number = 0.0,
    ) -> Any:
        """Softmax cross-entropy of logits against class ids or probabilities."""

    def ctc_loss(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike,
        target_lengths: TensorLike,
        *,
        blank: Integer = 0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        zero_infinity: bool = False,
    ) -> Any:
        """Negative log-likelihood of transcripts, over all their alignments to the frames."""

    def gaussian_nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        var: TensorLike,
        *,
        full: bool = False,
        eps: Number = 1e-06,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of targets under Gaussians with predicted means and variances."""

    def hinge_embedding_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Distances should be small where the target is 1, and beyond the margin where it is -1."""

    def huber_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        delta: Number = 1.0,
    ) -> Any:
        """Squared error near the target, absolute error beyond `delta`."""

    def kl_div(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        reduction: Literal["mean", "batchmean", "sum", "none"] = "mean",
        log_target: bool = False,
    ) -> Any:
        """Kullback-Leibler divergence of log-probabilities from a target distribution."""

    def l1_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Absolute error."""

    def linear_cross_entropy(
        self,
        input: TensorLike,
        linear_weight: TensorLike,
        target: TensorLike,
        linear_bias: TensorLike = None,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        ignore_index: Integer = -100,
        label_smoothing: Number = 0.0,
    ) -> Any:
        """Cross-entropy of a linear layer's output."""

    def log_softmax(self, input: TensorLike, dim: Integer | None = None, *, dtype: DTypeLike | None = None) -> Any:
        """The logarithm of a softmax."""

    def margin_ranking_loss(
        self,
        input1: TensorLike,
        input2: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """A hinge on which of two scores should be the higher."""

    def mse_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Squared error."""

    def multi_margin_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        p: Literal[1, 2] = 1,
        margin: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Multiclass hinge loss: the true class should lead every other by the margin."""

    def multilabel_margin_loss(
        self, input: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Multilabel hinge loss: every true class should lead every false one by 1."""

    def multilabel_soft_margin_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Binary cross-entropy of logits, averaged over the labels of each row."""

    def nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of class ids under log-probabilities."""

    def poisson_nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        log_input: bool = True,
        full: bool = False,
        eps: Number = 1e-08,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of counts under a Poisson distribution."""

    def smooth_l1_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        beta: Number = 1.0,
    ) -> Any:
        """The Huber loss over `beta`."""

    def soft_margin_loss(
        self, input: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Logistic loss of scores against labels of 1 and -1."""

    def softmax(self, input: TensorLike, dim: Integer | None = None, *, dtype: DTypeLike | None = None) -> Any:
        """Logits as probabilities."""

    def triplet_margin_loss(
        self,
        anchor: TensorLike,
        positive: TensorLike,
        negative: TensorLike,
        *,
        margin: Number = 1.0,
        p: Number = 2,
        eps: Number = 1e-06,
        swap: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """The anchor should be nearer to the positive than to the negative, by the margin."""

    def triplet_margin_with_distance_loss(
        self,
        anchor: TensorLike,
        positive: TensorLike,
        negative: TensorLike,
        *,
        margin: Number = 1.0,
        swap: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """The triplet loss with torch's default distance; a request cannot carry a `distance_function`."""


class Losses:
    keras = _Keras()
    megengine = _Megengine()
    optax = _Optax()
    paddle = _Paddle()
    pml = _Pml()
    singa = _Singa()
    torch = _Torch()

    def binary_cross_entropy(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of predicted probabilities."""

    def binary_cross_entropy_with_logits(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        pos_weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of the sigmoid of logits."""

    def box_iou_loss(
        self,
        boxes1: TensorLike,
        boxes2: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "none",
        eps: Number = 1e-07,
    ) -> Any:
        """1 less the intersection over union of each pair of boxes."""

    def brier_score_loss(
        self,
        y_true: TensorLike,
        y_proba: TensorLike,
        sample_weight: TensorLike = None,
        *,
        pos_label: Integer | None = None,
        labels: Sequence[Integer] | None = None,
        scale_by_half: bool | Literal["auto"] = "auto",
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Squared error of predicted probabilities."""

    def causal_lm_loss(
        self,
        logits: TensorLike,
        labels: TensorLike,
        shift_labels: TensorLike = None,
        *,
        num_items_in_batch: Number | None = None,
        ignore_index: Integer = -100,
        softcap: Number | None = None,
        lse_square_scale: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of each position's logits against the next token."""

    def complete_box_iou_loss(
        self,
        boxes1: TensorLike,
        boxes2: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "none",
        eps: Number = 1e-07,
        constant_alpha: bool = False,
    ) -> Any:
        """CIoU loss: the DIoU loss, plus a term for the difference in aspect ratio."""

    def contrastive_loss(
        self,
        input1: TensorLike,
        input2: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Similar pairs are pulled together, and others pushed apart to the margin, by the square of the distance."""

    def cosine_embedding_loss(
        self,
        input1: TensorLike,
        input2: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Pairs should point the same way where the target is 1, and apart where it is -1."""

    def cross_entropy(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        label_smoothing: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Softmax cross-entropy of logits against class ids or probabilities."""

    def ctc_loss(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike,
        target_lengths: TensorLike,
        *,
        blank: Integer = 0,
        reduction: Literal["mean", "sum", "none"] = "mean",
        zero_infinity: bool = False,
    ) -> Any:
        """Negative log-likelihood of transcripts, over all their alignments to the frames."""

    def dice_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        squared_pred: bool = False,
        jaccard: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
        smooth_nr: Number = 1e-05,
        smooth_dr: Number = 1e-05,
        batch: bool = False,
        soft_label: bool = False,
    ) -> Any:
        """Dice loss of each row and class, over the axes that follow them."""

    def distance_box_iou_loss(
        self,
        boxes1: TensorLike,
        boxes2: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "none",
        eps: Number = 1e-07,
    ) -> Any:
        """DIoU loss: the IoU loss, plus the squared distance between the centres, relative to the box around both."""

    def distillation_loss(
        self,
        student_logits: TensorLike,
        teacher_logits: TensorLike,
        *,
        temperature: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """KL divergence of a student from its teacher, both softened by a temperature."""

    def dpo_loss(
        self,
        chosen_logps: TensorLike,
        rejected_logps: TensorLike,
        ref_chosen_logps: TensorLike,
        ref_rejected_logps: TensorLike,
        *,
        beta: Number = 0.1,
        label_smoothing: Number = 0.0,
        loss_type: Literal[
            "sigmoid",
            "hinge",
            "ipo",
            "exo_pair",
            "nca_pair",
            "robust",
            "bco_pair",
            "sppo_hard",
            "aot",
            "aot_unpaired",
            "apo_zero",
            "apo_down",
            "discopop",
            "udpo",
        ] = "sigmoid",
        discopop_tau: Number = 0.05,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Direct preference optimisation: the policy should favour the chosen answer more than the reference does."""

    def focal_loss(
        self,
        pred: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        alpha: Number | None = None,
        gamma: Number = 2.0,
        reduction: Literal["mean", "sum", "none"] = "none",
        ignore_index: Integer | None = -100,
    ) -> Any:
        """Multiclass focal loss of logits against class ids."""

    def gaussian_nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        var: TensorLike,
        *,
        full: bool = False,
        eps: Number = 1e-06,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of targets under Gaussians with predicted means and variances."""

    def generalized_box_iou_loss(
        self,
        boxes1: TensorLike,
        boxes2: TensorLike,
        *,
        reduction: Literal["mean", "sum", "none"] = "none",
        eps: Number = 1e-07,
    ) -> Any:
        """GIoU loss: the IoU loss, plus the empty share of the smallest box around both."""

    def generalized_dice_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        w_type: Literal["square", "simple", "uniform"] = "square",
        reduction: Literal["mean", "sum", "none"] = "mean",
        smooth_nr: Number = 1e-05,
        smooth_dr: Number = 1e-05,
        batch: bool = False,
        soft_label: bool = False,
    ) -> Any:
        """Generalised Dice loss (Sudre et al., 2017): one score for each row, in which small classes weigh more."""

    def generalized_jsd_loss(
        self,
        student_logits: TensorLike,
        teacher_logits: TensorLike,
        labels: TensorLike = None,
        *,
        beta: Number = 0.5,
        temperature: Number = 1.0,
        reduction: Literal["batchmean", "mean", "sum", "none"] = "batchmean",
        num_items_in_batch: Number | None = None,
        ignore_index: Integer = -100,
    ) -> Any:
        """Jensen-Shannon divergence of a student and its teacher from an unequal mixture of the two."""

    def grpo_loss(
        self,
        per_token_logps: TensorLike,
        advantages: TensorLike,
        completion_mask: TensorLike,
        old_per_token_logps: TensorLike = None,
        ref_per_token_logps: TensorLike = None,
        *,
        loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"] = "dapo",
        beta: Number = 0.0,
        epsilon: Number = 0.2,
        epsilon_high: Number | None = None,
        delta: Number | None = None,
        importance_sampling_level: Literal["token", "sequence"] = "token",
        use_bias_correction_kl: bool = True,
        max_completion_length: Integer = 512,
        num_items_in_batch: Number | None = None,
        sapo_temperature_pos: Number = 1.0,
        sapo_temperature_neg: Number = 1.05,
        vespo_k_pos: Number = 2.0,
        vespo_lambda_pos: Number = 3.0,
        vespo_k_neg: Number = 3.0,
        vespo_lambda_neg: Number = 2.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Group relative policy optimisation and its variants: a clipped policy gradient, with a KL penalty."""

    def hinge_embedding_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Distances should be small where the target is 1, and beyond the margin where it is -1."""

    def huber_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        delta: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Squared error near the target, absolute error beyond `delta`."""

    def info_nce_loss(
        self,
        query: TensorLike,
        positive_key: TensorLike,
        negative_keys: TensorLike = None,
        *,
        temperature: Number = 0.1,
        reduction: Literal["mean", "sum", "none"] = "mean",
        negative_mode: Literal["unpaired", "paired"] = "unpaired",
    ) -> Any:
        """InfoNCE: each query must pick its positive key from among the negative ones, by cosine."""

    def js_div(
        self, pred: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Jensen-Shannon divergence between two sets of probabilities, in nats."""

    def kl_div(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        reduction: Literal["mean", "batchmean", "sum", "none"] = "mean",
        log_target: bool = False,
    ) -> Any:
        """Kullback-Leibler divergence of log-probabilities from a target distribution."""

    def l1_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Absolute error."""

    def linear_cross_entropy(
        self,
        input: TensorLike,
        linear_weight: TensorLike,
        target: TensorLike,
        linear_bias: TensorLike = None,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
        ignore_index: Integer = -100,
        label_smoothing: Number = 0.0,
        softcap: Number | None = None,
        lse_square_scale: Number = 0.0,
    ) -> Any:
        """Cross-entropy of a linear layer's output, as at the head of a language model, without holding all the
        logits."""

    def log_cosh_loss(
        self, input: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Half the squared error near the target and absolute error far from it, smooth throughout."""

    def log_loss(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        normalize: bool = True,
        labels: Sequence[Integer] | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Cross-entropy of predicted probabilities, for two classes or more."""

    def log_softmax(self, input: TensorLike, dim: Integer | None = -1, *, dtype: DTypeLike | None = None) -> Any:
        """Log-probabilities from logits."""

    def margin_ranking_loss(
        self,
        input1: TensorLike,
        input2: TensorLike,
        target: TensorLike,
        *,
        margin: Number = 0.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Hinge loss on pairs of scores: the first should be higher where the target is 1, lower where it is -1."""

    def mse_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Squared error."""

    def multi_margin_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        p: Number = 1,
        margin: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Multiclass hinge loss: the true class should lead every other by the margin."""

    def multilabel_margin_loss(
        self, input: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Multilabel hinge loss: every true class should lead every false one by 1."""

    def multilabel_soft_margin_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Binary cross-entropy of logits, averaged over the labels of each row."""

    def nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        weight: TensorLike = None,
        *,
        ignore_index: Integer = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of class ids under log-probabilities."""

    def npair_loss(
        self, anchor: TensorLike, positive: TensorLike, labels: TensorLike, *, l2_reg: Number = 0.002
    ) -> Any:
        """N-pair loss: each anchor must pick the positives of its label out of the batch, by dot product."""

    def poisson_nll_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        log_input: bool = True,
        full: bool = False,
        eps: Number = 1e-08,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Negative log-likelihood of counts under a Poisson distribution."""

    def quantile_loss(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        alpha: Number = 0.5,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Pinball loss, which is least at the `alpha` quantile of the targets."""

    def reverse_huber_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        delta: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Absolute error near the target, squared error beyond `delta`."""

    def sigmoid_focal_loss(
        self,
        inputs: TensorLike,
        targets: TensorLike,
        *,
        alpha: Number = 0.25,
        gamma: Number = 2.0,
        reduction: Literal["mean", "sum", "none"] = "none",
    ) -> Any:
        """Binary focal loss of logits."""

    def smooth_l1_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        beta: Number = 1.0,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Absolute error with its corner rounded off: the Huber loss over `beta`."""

    def soft_margin_loss(
        self, input: TensorLike, target: TensorLike, *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Any:
        """Logistic loss of scores against labels of 1 and -1."""

    def softmax(self, input: TensorLike, dim: Integer | None = -1, *, dtype: DTypeLike | None = None) -> Any:
        """Probabilities from logits."""

    def supervised_contrastive_loss(
        self,
        embeddings: TensorLike,
        labels: TensorLike,
        *,
        temperature: Number = 0.1,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Supervised contrastive loss (Khosla et al., 2020): each embedding must pick out those of its label, by
        cosine."""

    def triplet_margin_loss(
        self,
        anchor: TensorLike,
        positive: TensorLike,
        negative: TensorLike,
        *,
        margin: Number = 1.0,
        p: Number = 2,
        eps: Number = 1e-06,
        swap: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """The anchor should be nearer to the positive than to the negative, by the margin."""

    def triplet_margin_with_distance_loss(
        self,
        anchor: TensorLike,
        positive: TensorLike,
        negative: TensorLike,
        *,
        margin: Number = 1.0,
        swap: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """The triplet loss with torch's default distance; a request cannot carry a `distance_function`."""

    def tversky_loss(
        self,
        input: TensorLike,
        target: TensorLike,
        *,
        include_background: bool = True,
        to_onehot_y: bool = False,
        sigmoid: bool = False,
        softmax: bool = False,
        alpha: Number = 0.5,
        beta: Number = 0.5,
        reduction: Literal["mean", "sum", "none"] = "mean",
        smooth_nr: Number = 1e-05,
        smooth_dr: Number = 1e-05,
        batch: bool = False,
        soft_label: bool = False,
    ) -> Any:
        """Dice loss with separate weights for false positives and false negatives."""

    def tweedie_deviance(
        self,
        y_true: TensorLike,
        y_pred: TensorLike,
        sample_weight: TensorLike = None,
        *,
        power: Number = 0.0,
        log_input: bool = False,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> Any:
        """Deviance of amounts from their predicted means, under a Tweedie distribution."""
