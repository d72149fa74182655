from tests.losses.oracles import oracle, reduce, softplus, xlogy


@oracle(
    lambda d: {"input": d.probabilities(3), "target": d.choice(d.bits(3), d.uniform(3))} | d.maybe(weight=d.uniform(3))
)
def binary_cross_entropy(input, target, weight=1, reduction="mean"):
    return reduce((-xlogy(target, input) - xlogy(1 - target, 1 - input)) * weight, reduction)


def _draw_logits(d):
    inputs = {"input": d.real(4), "target": d.choice(0.0, 1.0, 0.5, 0.3, shape=4)}
    return inputs | d.maybe(pos_weight=d.uniform(4) * 4, weight=d.uniform(4))


@oracle(_draw_logits)
def binary_cross_entropy_with_logits(input, target, weight=1, pos_weight=1, reduction="mean"):
    return reduce(weight * (pos_weight * target * softplus(-input) + (1 - target) * softplus(input)), reduction)


@oracle(lambda d: {"input": d.real(), "target": d.bits()} | d.maybe(weight=[d.uniform(3), d.uniform()]))
def multilabel_soft_margin_loss(input, target, weight=1, reduction="mean"):
    return reduce(binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(1), reduction)


@oracle(lambda d: {"input": d.real(3), "target": d.signs(3)})
def soft_margin_loss(input, target, reduction="mean"):
    return reduce(softplus(-input * target), reduction)
