from tests.losses.oracles import exp, oracle, reduce, xlogy
from tests.losses.oracles.softmax import log_softmax


def _draw_kl(d):
    return d.choice(
        {"input": -d.positive(), "target": d.probabilities()},
        {name: -abs(logs) for name, logs in d.pair("input", "target").items()} | {"log_target": True},
    )


@oracle(_draw_kl)
def kl_div(input, target, log_target=False, reduction="mean"):
    values = exp(target) * (target - input) if log_target else xlogy(target, target) - target * input
    return values.sum() / len(input) if reduction == "batchmean" else reduce(values, reduction)


def _draw_js(d):
    pred = d.uniform() * [1, 0.1, min(d.scale, 1 / d.scale)]
    return {"pred": pred, "target": abs(d.near(pred)).clip(max=1)}


@oracle(_draw_js)
def js_div(pred, target, reduction="mean"):
    middle = (pred + target) / 2
    return reduce((xlogy(pred, pred / middle) + xlogy(target, target / middle)).sum(1) / 2, reduction)


@oracle(lambda d: d.pair("student_logits", "teacher_logits") | d.maybe(temperature=3.0))
def distillation_loss(student_logits, teacher_logits, temperature=1.0, reduction="mean"):
    log_q, log_p = log_softmax(student_logits / temperature), log_softmax(teacher_logits / temperature)
    return reduce((exp(log_p) * (log_p - log_q)).sum(1) * temperature**2, reduction)
