import numpy as np

from tests.losses.oracles import oracle, reduce, softplus


def _draw_dpo(d):
    logs = d.pair("chosen_logps", "ref_chosen_logps", 2) | d.pair("rejected_logps", "ref_rejected_logps", 2)
    options = d.maybe(beta=0.5, label_smoothing=0.1, loss_type=["hinge", "ipo"])
    return {name: -abs(values) for name, values in logs.items()} | options


@oracle(_draw_dpo)
def dpo_loss(
    chosen_logps,
    rejected_logps,
    ref_chosen_logps,
    ref_rejected_logps,
    beta=0.1,
    label_smoothing=0,
    loss_type="sigmoid",
    reduction="mean",
):
    z = (chosen_logps - rejected_logps) - (ref_chosen_logps - ref_rejected_logps)
    match loss_type:
        case "sigmoid":
            losses = softplus(-z * beta) * (1 - label_smoothing) + softplus(z * beta) * label_smoothing
        case "hinge":
            losses = np.maximum(0, 1 - z * beta)
        case "ipo":
            losses = (z - 1 / (2 * beta)) ** 2
    return reduce(losses, reduction)
