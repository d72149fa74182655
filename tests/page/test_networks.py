import json

import numpy as np
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import save_file

from tests.page.reading import MARKUP, NETWORK, box, paste, rows, verdict

pytestmark = pytest.mark.extended


def put_onnx(http, name, nodes, inputs, outputs):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(helper.make_graph(nodes, name, inputs, outputs), opset_imports=opsets, ir_version=9)
    headers = {"Content-Type": "application/x-onnx"}
    http.put(f"/v1/networks/{name}", content=model.SerializeToString(), headers=headers).raise_for_status()


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 2])


def test_networks(visit, expect, http):
    for units in (4, 7):
        layers = [*NETWORK["layers"][:2], NETWORK["layers"][2] | {"units": units}]
        http.put("/v1/networks/page-shapes", json=NETWORK | {"layers": layers}).raise_for_status()
    page = visit("networks")
    page.get_by_role("link", name="page-shapes").click()
    expect(page.locator(".lead")).to_contain_text(f"Version 2, from JSON layers, with {112 + 577 * 7:,} parameters")
    assert [row[3] for row in rows(page, "Layers")] == ["[batch, 4, 12, 12]", "[batch, 576]", "[batch, 7]"]
    page.get_by_role("link", name="Version 1").click()
    expect(page.locator(".lead")).to_contain_text("Version 1")
    assert ["dense.weight", "parameter", "float32", "[4, 576]"] in rows(page, "Weights")


def test_the_list_keeps_up_with_the_store(visit, expect, http):
    page = visit("networks")
    expect(page.locator("h1")).to_have_text("Networks")
    http.put("/v1/networks/page-late", json=NETWORK).raise_for_status()
    expect(page.get_by_role("link", name="page-late")).to_be_visible()
    http.delete("/v1/networks/page-late").raise_for_status()
    expect(page.get_by_role("link", name="page-late")).to_have_count(0)


def test_each_of_several_losses_is_shown_with_its_parameters(visit, http):
    losses = [
        {"name": "cross_entropy", "output": "dense", "params": {"label_smoothing": 0.1}},
        {"name": "huber_loss", "output": "dense", "params": {"delta": 2}, "weight": 0.5},
    ]
    http.put("/v1/networks/page-losses", json=NETWORK | {"loss": losses}).raise_for_status()
    assert rows(visit("networks/page-losses"), "Losses") == [
        ["cross_entropy", "dense", "1", "label_smoothing=0.1"],
        ["huber_loss", "dense", "0.5", "delta=2"],
    ]


def test_an_onnx_network_shows_its_shapes_and_its_names_as_text(visit, http):
    nodes = [helper.make_node("Concat", [MARKUP, MARKUP], ["wide"], axis=1), helper.make_node("Relu", [MARKUP], ["y"])]
    nodes.append(helper.make_node("ReduceSum", ["wide"], ["total"]))
    total = helper.make_tensor_value_info("total", TensorProto.FLOAT, [1, 1])
    put_onnx(http, "page-onnx", nodes, [matrix(MARKUP)], [matrix("y"), total])
    page = visit("networks/page-onnx")
    assert rows(page, "Inputs and outputs")[0] == [MARKUP, "input", "float32", "[rows, 2]"]
    assert ["wide", "Concat", f"{MARKUP}, {MARKUP}", "[rows, 4]"] in rows(page, "Layers")


def test_a_network_that_onnxruntime_runs_says_why_and_lists_its_classes(visit, expect, http):
    node = helper.make_node("ZipMap", ["x"], ["odds"], domain="ai.onnx.ml", classlabels_strings=["cat", MARKUP])
    one_row = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    odds = helper.make_value_info("odds", helper.make_sequence_type_proto(one_row))
    put_onnx(http, "page-runtime", [node], [matrix("x")], [odds])
    page = visit("networks/page-runtime")
    assert rows(page, "Inputs and outputs")[1][-1] == f"cat, {MARKUP}"
    reason = http.get("/v1/networks/page-runtime").json()["runtime_reason"]
    expect(page.locator(".notice")).to_have_text(f"onnxruntime runs it, forward only: {reason}")


def test_the_first_wrong_layer_of_a_port_is_named(visit, expect, http, tmp_path):
    layers = [
        {"name": "fc1", "type": "dense", "units": 3},
        {"name": "act", "type": "activation", "function": "tanh"},
        {"name": "fc2", "type": "dense", "units": 3},
    ]
    http.put("/v1/networks/page-port", json={"inputs": {"x": {"shape": [3]}}, "layers": layers}).raise_for_status()
    random = np.random.default_rng(0)
    x, w1, w2 = random.normal(size=(3, 3, 3)).astype(np.float32)
    weights = {"fc1.weight": w1.tolist(), "fc2.weight": w2.tolist(), "fc1.bias": [0, 0, 0], "fc2.bias": [0, 0, 0]}
    http.put("/v1/networks/page-port/weights", json={"weights": weights}).raise_for_status()

    page = visit("networks/page-port/verify")
    paste(page, {"x": repr(x), "Your fc2": repr(np.tanh(x @ w1.T) @ w2.T)})
    assert "Yours agrees" in verdict(page)

    port = {"fc1": x @ w1, "fc2": np.tanh(x @ w1) @ w2.T}
    page.get_by_label("Add a layer").fill("fc1")
    page.keyboard.press("Enter")
    paste(page, {f"Your {name}": json.dumps(value.tolist()) for name, value in port.items()})
    page.reload()
    assert "The first wrong layer is fc1" in verdict(page) and "layout" in verdict(page)
    assert [row[:2] for row in rows(page, "Checks")] == [["fc1", "first wrong"], ["fc2", "right"]]

    saved = {"inputs.x": x, "candidate.outputs.fc1": x @ w1.T, "candidate.outputs.fc2": np.tanh(x @ w1.T) @ w2}
    save_file(saved | {"candidate.outputs.head": x}, tmp_path / "case.safetensors")
    page.get_by_label("A saved case").set_input_files(tmp_path / "case.safetensors")
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("The first wrong layer is fc2")
    expect(page.get_by_text("they were not checked: head")).to_be_visible()
    expect(box(page, "x")).to_be_disabled()
    page.get_by_role("button", name="Paste instead").click()
    assert "The first wrong layer is fc1" in verdict(page)
