"""What holds for every name. A new loss is covered here by its declaration alone."""

import ml_dtypes
import numpy as np
import pytest

from lossd.engine import catalogue, plan
from lossd.engine.call import bind
from lossd_client import LossdError
from tests.losses.calls import (
    LIMITS,
    NAMES,
    PLAIN,
    assert_close,
    assert_same_reply,
    codes,
    compute,
    example,
    main_output,
    tensors,
)

LOSSES = catalogue.losses()
every_name = pytest.mark.parametrize("name", NAMES)


def layout(name, inputs, params):
    return bind(LOSSES[name], {"inputs": inputs, "params": params}, LIMITS).layout


def with_rows(name, rows):
    """The example with these of its rows, which may repeat."""
    inputs, params = example(name)
    fitted = layout(name, inputs, params)
    if not fitted.row_axes:
        pytest.skip("it has no rows")
    picked = np.array(rows, int) % fitted.rows
    return inputs | {key: inputs[key].take(picked, axis) for key, axis in fitted.row_axes.items()}, params


@every_name
def test_is_documented(name):
    entry = catalogue.describe(LOSSES[name])
    assert entry["summary"].endswith(".")
    assert entry["formula"].count("{") == entry["formula"].count("}") and entry["formula"]
    assert entry["like"] is None or entry["like"] in PLAIN
    assert all(declared["description"] for declared in entry["inputs"].values())
    assert all("description" in param for param in entry["params"].values())
    assert name not in PLAIN or entry["source"]


@every_name
def test_example_is_finite_unsuspicious_and_has_a_gradient(name):
    reply = compute(name, **catalogue.example(LOSSES[name]))
    assert reply["warnings"] == []
    assert tuple(reply["outputs"]) == LOSSES[name].outputs
    assert main_output(reply).dtype == (np.float64 if name in PLAIN else np.float32)
    assert main_output(reply).any()
    assert reply["grads"] and all(np.isfinite(tensor).all() for tensor in tensors(reply).values())


@pytest.mark.parametrize("name", [name for name in NAMES if LOSSES[name].true_gradient])
def test_gradients_match_finite_differences(name):
    inputs, params = example(name)
    random, step = np.random.default_rng(0), 1e-6
    upstream = random.uniform(0.5, 2, main_output(compute(name, inputs, params)).shape)
    reply = compute(name, inputs, params, grad=True, grad_outputs={LOSSES[name].outputs[0]: np.asarray(upstream)})
    for key, grad in reply["grads"].items():
        # Values of 0 and 1 may be the edge of the domain, so they stay where they are.
        for direction in random.normal(size=(2, *grad.shape)) * ~np.isin(inputs[key], (-1, 0, 1)):
            above, below = (
                main_output(compute(name, inputs | {key: np.asarray(inputs[key] + way * direction)}, params))
                for way in (step, -step)
            )
            assert_close((grad * direction).sum(), ((above - below) * upstream).sum() / (2 * step), 1e-5, 1e-7, key)


@every_name
def test_answers_in_each_float_type(name):
    for dtype in np.float32, np.float16, ml_dtypes.bfloat16:
        inputs, params = example(name, dtype)
        reply = compute(name, inputs, params, grad=True)
        assert {tensor.dtype for tensor in tensors(reply).values()} == {np.dtype(dtype)}
        wide, finfo = compute(name, inputs, params, grad=True, dtype="float64"), ml_dtypes.finfo(dtype)
        if name in PLAIN:
            assert_same_reply(reply, wide, float(finfo.eps), float(finfo.smallest_subnormal))
        elif dtype is np.float32:  # frameworks round at every step, which in 16 bits can leave little
            assert_same_reply(reply, wide, 1e-3, 1e-5)


@every_name
def test_leaves_its_inputs_alone(name):
    inputs, params = example(name)
    first = compute(name, inputs, params, grad=True)
    for key, array in example(name)[0].items():
        np.testing.assert_array_equal(inputs[key], array)
        assert not any(np.shares_memory(inputs[key], tensor) for tensor in tensors(first).values())
    assert_same_reply(compute(name, inputs, params, grad=True), first, 0)


@every_name
@pytest.mark.parametrize("rows", [[], [0]], ids=["empty", "single"])
def test_takes_a_batch_of_no_rows_or_one(name, rows):
    inputs, params = with_rows(name, rows)
    try:
        reply = compute(name, inputs, params, grad=True)
    except LossdError as error:
        assert name not in PLAIN and error.code != "internal"  # some frameworks refuse these too
        return
    assert all(grad.shape == inputs[key].shape for key, grad in reply["grads"].items())
    assert np.isfinite(main_output(reply)).all() or {"empty_mean", "not_finite"} & set(codes(reply))
    if not rows and name in PLAIN and "reduction" in LOSSES[name].params:
        mean, total = (compute(name, inputs, params | {"reduction": way}, grad=True) for way in ("mean", "sum"))
        assert np.isnan(main_output(mean)) and codes(mean) == ["empty_mean"]
        assert main_output(total) == 0
        assert not any(grad.any() for grad in mean["grads"].values())


@every_name
def test_totals_add_up_across_a_split(name):
    whole = compute(name, *with_rows(name, range(5)))
    if "totals" not in whole:
        with pytest.raises(LossdError, match="no totals"):
            compute(name, *with_rows(name, range(5)), row_totals=True)
        return
    parts = [compute(name, *with_rows(name, rows))["totals"] for rows in ([0, 1], [2], [3, 4])]
    for key, total in whole["totals"].items():
        assert_close(sum(part[key] for part in parts), total, note=key)
    if name in PLAIN:
        inputs, params = with_rows(name, range(5))
        mean = main_output(compute(name, inputs, params | {"reduction": "mean"}))
        if params.get("reduction") != "batchmean":
            assert_close(whole["totals"]["sum"] / whole["totals"]["weight"], mean)


@pytest.mark.parametrize("name", PLAIN)
def test_blocks_of_rows_change_nothing(name, monkeypatch):
    inputs, params = with_rows(name, range(7))
    options = [{"reduction": way} for way in ("mean", "none")] if "reduction" in LOSSES[name].params else [{}]
    whole = [compute(name, inputs, params | option, grad=True) for option in options]
    monkeypatch.setattr(plan, "remembered_plan", plan.remembered_plan.__wrapped__)
    monkeypatch.setitem(plan.BLOCK_ELEMENTS, "cpu", layout(name, inputs, params).elements // 3)
    for option, want in zip(options, whole, strict=True):
        assert_same_reply(compute(name, inputs, params | option, grad=True, device="cpu"), want, 1e-13, 1e-16)


@every_name
def test_each_device_agrees_with_float64_on_the_cpu(name, device):
    inputs, params = example(name, np.float32)
    reply = compute(name, inputs, params, grad=True, device=device)
    assert reply["device"] == device
    assert_same_reply(reply, compute(name, inputs, params, grad=True, device="cpu", dtype="float64"), 1e-3, 1e-5)


@every_name
def test_a_misspelt_name_or_argument_gets_the_right_one(name):
    inputs, params = example(name)
    with pytest.raises(LossdError, match=name):
        compute(name + name[-1], inputs, params)
    for key in list(LOSSES[name].params)[:1]:
        with pytest.raises(LossdError, match=rf"{key}\b"):
            compute(name, inputs, params | {key + key[-1]: 1})
