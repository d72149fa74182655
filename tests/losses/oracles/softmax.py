from tests.losses.oracles import exp, log, oracle


def _draw(d):
    return {"input": d.real()} | d.maybe(dim=[0, 1], dtype=["float32", "float64"])


@oracle(_draw, cancels=True)
def log_softmax(input, dim=-1, dtype=None):
    shifted = input - input.max(dim, keepdims=True)
    return shifted - log(exp(shifted).sum(dim, keepdims=True))


@oracle(_draw, cancels=True)
def softmax(input, dim=-1, dtype=None):
    return exp(log_softmax(input, dim))
