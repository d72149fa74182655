"""A weighted list of losses on a network with several heads, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lossd_client.errors import LossdError

RANDOM = np.random.default_rng(0)
X, LABELS, BOXES = RANDOM.normal(size=(6, 4)), np.array([0, 1, 2, 2, 1, 0]), RANDOM.normal(size=(6, 2))
LOSSES = [
    {"name": "cross_entropy", "output": "kind"},
    {"name": "optax.l2_loss", "output": "box", "weight": 0.25},
    {"output": "trunk", "weight": -2},
]
NET = {
    "inputs": {"x": {"shape": [4]}},
    "layers": [
        {"name": "trunk", "type": "dense", "units": 5},
        {"name": "kind", "type": "dense", "units": 3},
        {"name": "box", "type": "dense", "units": 2, "from": ["trunk"]},
    ],
    "loss": LOSSES,
    "dtype": "float64",
}
TARGETS = [{"target": LABELS}, {"targets": BOXES}, {}]
BATCH = {"inputs": {"x": X}, "targets": TARGETS}


def in_torch(weights, rows=slice(None)):
    def dense(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    trunk = dense("trunk", torch.tensor(X[rows]))
    box_errors = dense("box", trunk) - torch.tensor(BOXES[rows])
    terms = [
        F.cross_entropy(dense("kind", trunk), torch.tensor(LABELS[rows])),
        box_errors.square().mean() / 2,
        trunk.mean(),
    ]
    return terms[0] + 0.25 * terms[1] - 2 * terms[2], terms


def leaves(arrays):
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def test_the_sum_its_terms_and_its_gradients(restart):
    restart().put("net", NET).run()
    weights = leaves(restart().weights("net")["weights"])
    reply = restart().evaluate("net", BATCH | {"grad": True, "grad_outputs": {"loss": 3}}).run()
    total, terms = in_torch(weights)
    assert reply["outputs"]["loss"] == pytest.approx(total.item(), rel=1e-12)
    assert [each["loss"] for each in reply["terms"]] == pytest.approx([each.item() for each in terms], rel=1e-12)
    assert [list(each["metrics"]) for each in reply["terms"]] == [["accuracy"], [], []]
    assert reply["terms"][0]["totals"]["counted"] == 6
    for name, grad in zip(weights, torch.autograd.grad(3 * total, list(weights.values())), strict=True):
        np.testing.assert_allclose(reply["grads"][name], grad, atol=1e-12)


def test_training_in_batches_over_http(client, http, name):
    assert [each["weight"] for each in client.put_network(name, NET)["loss"]] == [1, 0.25, -2]
    weights = leaves(client.weights(name))
    as_json = {"inputs": {"x": X.tolist()}, "targets": [{"target": LABELS.tolist()}, {"targets": BOXES.tolist()}, None]}
    reply = http.post(f"/v1/networks/{name}/evaluate", json=as_json).json()
    assert reply["outputs"]["loss"]["data"] == [pytest.approx(in_torch(weights)[0].item())]

    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    for rows in (slice(4), slice(4, 6)):
        optimizer.zero_grad()
        in_torch(weights, rows)[0].backward()
        optimizer.step()
    client.train(name, **BATCH, optimizer={"name": "sgd", "lr": 0.1}, batch_size=4)
    for key, weight in client.weights(name).items():
        np.testing.assert_allclose(weight, weights[key].detach(), atol=1e-12)


def test_a_request_amends_the_list_by_position_or_replaces_it(networks):
    networks.put("net", NET).run()
    own = networks.evaluate("net", BATCH).run()["terms"]
    amended = networks.evaluate("net", BATCH | {"loss": [{"params": {"reduction": "sum"}}, {}, {"weight": 0}]}).run()
    assert amended["outputs"]["loss"] == pytest.approx(6 * own[0]["loss"] + 0.25 * own[1]["loss"])
    alone = networks.evaluate("net", BATCH | {"loss": LOSSES[0], "targets": TARGETS[0]}).run()
    assert (alone["outputs"]["loss"], "terms" in alone) == (own[0]["loss"], False)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"targets": TARGETS[0]}, "targets"),
        ({"targets": [*TARGETS, {}]}, "targets"),
        ({"targets": [1, 2, 3]}, "targets"),
        ({"targets": TARGETS[:1]}, "targets"),
        ({"targets": [{"target": LABELS + 1}, TARGETS[1]]}, "targets.0.target"),
        ({"targets": [{"target": [[0], []]}, {}]}, "targets.0.target"),
        ({"targets": [*TARGETS[:2], TARGETS[0]]}, "targets.2"),
        ({"loss": [{"params": {"reduction": "none"}}, {}, {}]}, "loss.0.params"),
        ({"loss": [{}, {"name": "nonesuch"}, {}]}, "loss.1.name"),
        ({"loss": [{}, {"weight": float("inf")}, {}]}, "loss.1.weight"),
        ({"loss": [{}, 1, {}]}, "loss.1"),
        ({"loss": {"params": {"reduction": "sum"}}}, "loss"),
        ({"loss": LOSSES * 100}, "loss"),
        ({"row_totals": True}, "row_totals"),
    ],
)
def test_a_fault_is_refused_at_its_place_in_the_list(networks, change, field):
    networks.put("net", NET).run()
    with pytest.raises(LossdError) as refusal:
        networks.evaluate("net", BATCH | change)
    assert refusal.value.field == field
