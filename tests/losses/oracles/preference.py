import numpy as np

from tests.losses.oracles import exp, log, oracle, reduce, sigmoid, softplus

_TYPES = [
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
]


def _draw_dpo(d):
    logs = d.pair("chosen_logps", "ref_chosen_logps", 2) | d.pair("rejected_logps", "ref_rejected_logps", 2)
    loss_type = d.choice(*_TYPES)
    smoothing = {"label_smoothing": 0.125} if loss_type == "exo_pair" else d.maybe(label_smoothing=0.125)
    options = {"loss_type": loss_type} | smoothing | d.maybe(beta=0.5, discopop_tau=0.25)
    return {name: -abs(values) for name, values in logs.items()} | options


@oracle(_draw_dpo, interacts=True)
def dpo_loss(
    chosen_logps,
    rejected_logps,
    ref_chosen_logps,
    ref_rejected_logps,
    beta=0.1,
    label_smoothing=0,
    loss_type="sigmoid",
    discopop_tau=0.05,
    reduction="mean",
):
    z = (chosen_logps - rejected_logps) - (ref_chosen_logps - ref_rejected_logps)
    won, lost, noise = (
        (chosen_logps - ref_chosen_logps) * beta,
        (rejected_logps - ref_rejected_logps) * beta,
        label_smoothing,
    )
    if loss_type == "aot":
        z = np.sort(chosen_logps - rejected_logps) - np.sort(ref_chosen_logps - ref_rejected_logps)
    elif loss_type == "aot_unpaired":
        z = (np.sort(won) - np.sort(lost)) / beta
    p, not_p = sigmoid(z * beta), sigmoid(-z * beta)
    match loss_type:
        case "exo_pair":
            losses = p * log(p / (1 - noise)) + not_p * log(not_p / noise)
        case "nca_pair":
            losses = -log(sigmoid(won)) - log(sigmoid(-won) * sigmoid(-lost)) / 2
        case "robust":
            losses = (log(not_p) * noise - log(p) * (1 - noise)) / (1 - 2 * noise)
        case "bco_pair":
            losses = -log(sigmoid(won) * sigmoid(-lost))
        case "sppo_hard":
            losses = ((won - 0.5) ** 2 + (lost + 0.5) ** 2) / beta**2
        case "apo_zero":
            losses = 1 - sigmoid(won) + sigmoid(lost)
        case "apo_down":
            losses = sigmoid(won) + not_p
        case "discopop":
            blend = sigmoid(z * beta / discopop_tau)
            losses = -log(p) * (1 - blend) + exp(-z * beta) * blend
        case "udpo":
            odds = noise / (1 - noise)
            losses = -log(p + not_p * odds) * (1 + odds**0.5) / (1 - odds**0.5)
        case "sigmoid" | "aot" | "aot_unpaired":
            losses = softplus(-z * beta) * (1 - label_smoothing) + softplus(z * beta) * label_smoothing
        case "hinge":
            losses = np.maximum(0, 1 - z * beta)
        case "ipo":
            losses = (z - 1 / (2 * beta)) ** 2
    return reduce(losses, reduction)
