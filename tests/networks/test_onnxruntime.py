"""Models that the graph cannot hold: their answers, and the child processes that run them."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from lossd.limits import Cost, Deadline, under
from lossd.networks.execution import planner
from lossd.networks.onnx_runtime.pool import pool
from lossd_client.errors import InvalidError, LimitError, LossdError

X = np.array([[[2, 1], [1, 3]], [[0, 1], [4, 0]]], np.float32)


def model(text, *initializers):
    parsed = parser.parse_model(f'<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3]> net {text}')
    parsed.graph.initializer.extend(initializers)
    return parsed.SerializeToString()


DET = model("(float[N, 2, 2] x) => (float[N] y) { d = Det(x)  y = Neg(d) }")
COUNTING = model("""(int64 turns) => (float y) <float zero = {0}, float one = {1}> {
    y = Loop(turns, "", zero) <body = step (int64 turn, bool go, float sum) => (bool on, float next) {
        on = Identity(go)
        next = Add(sum, one)
    }> }""")
FOREVER = {"inputs": {"turns": 2**50}}


def forward(networks, name, **inputs):
    return networks.forward(name, {"inputs": inputs}).run()["outputs"]


@pytest.fixture
def networks(restart):
    networks = restart()
    networks.put_onnx("det", DET).run()
    return networks


def test_it_runs_forward_evaluates_and_says_so(client, name):
    described = client.put_network(name, DET)
    assert (described["runtime"], "Det" in described["runtime_reason"]) == ("onnxruntime", True)
    np.testing.assert_allclose(client.forward(name, {"x": X}).outputs["y"], [-5, 4], rtol=1e-6)
    np.testing.assert_allclose(client.forward(name, {"x": X}, outputs=["d"]).outputs["d"], [5, -4], rtol=1e-6)
    assert client.evaluate(name, {"x": X}, {"target": [-5, 2]}, loss="mse_loss").loss == pytest.approx(2)


@pytest.mark.parametrize(
    "fields",
    [{"grad": True}, {"grad": ["x"]}, {"training": True}, {"seed": 1}, {"dtype": "float64"}, {"device": "cuda"}],
)
def test_what_it_cannot_do_is_refused_with_the_operator_in_the_way(networks, fields):
    with pytest.raises(InvalidError, match=r"onnxruntime runs this network.*\(Det\)") as refusal:
        networks.forward("det", {"inputs": {"x": X}} | fields)
    assert [refusal.value.field] == list(fields)


def test_it_has_no_weights_to_read_set_or_train(networks):
    for operation in (
        lambda: networks.weights("det"),
        lambda: networks.put_weights("det", {"weights": {}}),
        lambda: networks.train("det", {"inputs": {"x": X}, "optimizer": "sgd"}),
    ):
        with pytest.raises(InvalidError, match=r"\(Det\)"):
            operation()


def test_a_use_that_shows_only_in_a_call_runs_there_with_the_current_weights(networks):
    """The graph has no shapes that depend on weights."""
    text = "(float[N, 2] x) => (int64[2, K] y) { z = MatMul(x, w)  y = NonZero(z) }"
    body = model(text, numpy_helper.from_array(np.zeros((2, 20), np.float32), "w"))
    assert networks.put_onnx("late", body).run()["runtime"] == "graph"
    networks.put_weights("late", {"weights": {"w": np.eye(2, 20, 5, np.float32)}}).run()
    reply = networks.forward("late", {"inputs": {"x": [[0, 1]]}}).run()
    assert (reply["runtime"], reply["outputs"]["y"].tolist()) == ("onnxruntime", [[0], [6]])


@pytest.mark.parametrize(
    ("attributes", "kind", "classes", "labels"),
    [
        ('classlabels_strings = ["spam", "ham"]', "string", ["spam", "ham"], [1, 0]),
        ("classlabels_{} = [7, 3]", "int64", [7, 3], [3, 7]),
    ],
)
def test_zip_map_is_a_matrix_and_text_labels_are_indices(networks, attributes, kind, classes, labels):
    text = f"""(float[N, 1] x) => ({kind}[N] label, seq(map({kind}, float)) maps) {{
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [0.0, 1.0], intercepts = [0.0, 0.0],
            post_transform = "SOFTMAX", {attributes.format("ints")}> (x)
        zipped = ai.onnx.ml.ZipMap <{attributes.format("int64s")}> (scores)
        maps = Identity(zipped) }}"""
    described = networks.put_onnx("classifier", model(text)).run()
    assert described["outputs"]["maps"] == {"dtype": "float32", "shape": [None, 2], "classes": classes}
    outputs = forward(networks, "classifier", x=[[np.log(3)], [-np.log(4)]])
    np.testing.assert_allclose(outputs["maps"], [[0.25, 0.75], [0.8, 0.2]], rtol=1e-6)
    assert outputs["label"].tolist() == labels
    request = {
        "inputs": {"x": [[1], [1]]},
        "targets": {"y_true": [1, 0]},
        "loss": "keras.SparseCategoricalCrossentropy",
    }
    assert networks.evaluate("classifier", request).run()["metrics"] == {"accuracy": 0.5}


def test_labels_sent_where_positions_are_due_are_pointed_out(networks):
    text = """(float[N, 1] x) => (int64[N] label, float[N, 3] scores) {
        label, scores = ai.onnx.ml.LinearClassifier <coefficients = [0.0, 1.0, 2.0], intercepts = [0.0, 0.0, 0.0],
            classlabels_ints = [1, 2, 3]> (x) }"""
    outputs = networks.put_onnx("from-one", model(text)).run()["outputs"]
    assert (outputs["scores"]["classes"], "classes" in outputs["label"]) == ([1, 2, 3], False)

    def warnings(*target):
        request = {"inputs": {"x": [[1], [2]]}, "targets": {"target": target}, "loss": "cross_entropy"}
        return [each["code"] for each in networks.evaluate("from-one", request).run()["warnings"]]

    assert (warnings(0, 2), warnings(1, 2)) == ([], ["class_labels"])
    with pytest.raises(InvalidError, match=r"its position, from 0, among the model's classes \[1, 2, 3\]"):
        warnings(1, 3)


def test_probabilities_that_rounding_puts_outside_0_to_1_are_clipped_but_scores_are_not(networks):
    text = """(float[N, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }"""
    networks.put_onnx("votes", model(text)).run()
    request = {
        "inputs": {"x": [[1 + 2**-23, -(2**-23)], [0.5, 0.5]]},
        "targets": {"y_true": [0, 1]},
        "loss": "log_loss",
    }
    assert networks.evaluate("votes", request).run()["outputs"]["loss"] == pytest.approx(np.log(2) / 2)
    assert forward(networks, "votes", x=[[1 + 2**-23, -2]])["y"].tolist() == [[1 + 2**-23, -2]]


def test_a_shape_that_is_costly_to_find_is_left_to_onnxruntime(networks, monkeypatch):
    monkeypatch.setattr(planner, "_LOOKAHEAD", Cost(memory=1, work=1))
    networks.put_onnx("boxes", model("(float[N] x) => (int64[1, K] y) { z = Relu(x)  y = NonZero(z) }")).run()
    reply = networks.forward("boxes", {"inputs": {"x": [-1, 2]}}).run()
    assert (reply["runtime"], reply["outputs"]["y"].tolist()) == ("onnxruntime", [[1]])


def test_unsigned_integers_and_sequences_come_back_as_tensors(networks):
    text = "(uint32[N] x) => (uint32[N] y, seq(uint32[N]) both) { y = Identity(x)  both = SequenceConstruct(x, y) }"
    networks.put_onnx("unsigned", model(text)).run()
    outputs = forward(networks, "unsigned", x=[2**32 - 1])
    np.testing.assert_equal(outputs, {"y": [2**32 - 1], "both": [[2**32 - 1]] * 2})
    with pytest.raises(InvalidError, match="does not fit uint32"):
        forward(networks, "unsigned", x=[-1])


def test_a_list_of_many_numbers_in_an_attribute_is_no_burden(restart):
    """A random forest has such lists."""
    parsed = parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3]>
        net (float[1, F] x) => (float[1, 1] y) { y = ai.onnx.ml.LinearRegressor(x) }""")
    parsed.graph.node[0].attribute.append(helper.make_attribute("coefficients", [0.5] * 100_000))
    networks = restart(max_nodes=1000)
    networks.put_onnx("wide", parsed.SerializeToString()).run()
    assert forward(networks, "wide", x=np.ones((1, 100_000), np.float32))["y"] == 50_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[1] x) => (float[1] y) { y = Nonesuch(x) }", r"lacks \(Nonesuch\), and onnxruntime refuses it too"),
        ("(string[1] x) => (string[1] y) { y = Identity(x) }", "x has the element type string"),
        ("(float[1] x) => (string[1] y) { y = Cast<to = 8>(x) }", "y is text"),
        ("(float[1] x) => (bfloat16[1] y) { z = RandomNormalLike(x)  y = Cast<to = 16>(z) }", "pass y as bfloat16"),
    ],
)
def test_a_model_that_neither_runs_is_not_stored(networks, text, cause):
    with pytest.raises(InvalidError, match=cause):
        networks.put_onnx("bad", model(text)).run()
    assert [each["name"] for each in networks.listing()["networks"]] == ["det"]


def test_external_data_is_refused_inside_a_branch_too(networks):
    parsed = parser.parse_model('<ir_version: 9, opset_import: ["": 17]> net (bool c) => (float y) { y = If(c) }')
    elsewhere = TensorProto(name="w", data_type=1, data_location=1, external_data=[{"key": "location", "value": "w"}])
    branch = helper.make_graph([], "branch", [], [helper.make_tensor_value_info("w", 1, [])], [elsewhere])
    parsed.graph.node[0].attribute.extend(helper.make_attribute(key, branch) for key in ("then_branch", "else_branch"))
    with pytest.raises(InvalidError, match="external data"):
        networks.put_onnx("bad", parsed.SerializeToString())


def test_a_fault_of_the_input_is_one_short_sentence(networks):
    networks.put_onnx("open", model("(float[N, A, B] x) => (float[N] y) { y = Det(x) }")).run()
    with pytest.raises(
        InvalidError, match=r"cannot run the model on these inputs: .*Square matrix is expected"
    ) as refusal:
        forward(networks, "open", x=np.ones((1, 2, 3)))
    assert ".cc" not in str(refusal.value)
    with pytest.raises(InvalidError, match=r"x has shape \[2\], but the network takes"):
        forward(networks, "det", x=[1, 2])


def test_a_hang_and_a_crash_are_each_one_error_and_the_next_call_works(networks):
    networks.put_onnx("count", COUNTING).run()
    hung = pool().idle[-1].process
    with under(Deadline(0.3, time.monotonic())), pytest.raises(LimitError, match="LOSSD_COMPUTE_TIMEOUT"):
        networks.forward("count", FOREVER).run()
    assert hung.poll() is not None
    assert forward(networks, "count", turns=3)["y"] == 3

    threading.Timer(0.2, pool().idle[-1].process.send_signal, [signal.SIGSEGV]).start()
    with pytest.raises(LossdError, match=r"onnxruntime crashed \(Segmentation fault") as crash:
        networks.forward("count", FOREVER).run()
    assert crash.value.code == "crashed"
    assert forward(networks, "count", turns=2)["y"] == 2


def test_memory_and_outputs_are_capped(restart):
    networks = restart(max_memory="100MB", max_reply="1MB")
    text = "(int64[1] size) => (float[N] y) { y = ConstantOfShape(size)  unused = RandomNormal<shape = [1]>() }"
    networks.put_onnx("vast", model(text)).run()
    for size, limit in ((10**9, "LOSSD_MAX_MEMORY"), (10**6, "LOSSD_MAX_REPLY")):
        with pytest.raises(LimitError, match=limit):
            forward(networks, "vast", size=[size])
    assert forward(networks, "vast", size=[2])["y"].tolist() == [0, 0]


def test_calls_share_a_bounded_number_of_children_that_get_no_secret(restart, monkeypatch):
    pool().close()
    monkeypatch.setenv("LOSSD_TOKEN", "hunter2")
    networks = restart(max_children=2)
    networks.put_onnx("det", DET).run()
    networks.put_onnx("count", COUNTING).run()

    def call(number):
        if number % 2:
            return forward(networks, "count", turns=number)["y"]
        return forward(networks, "det", x=[[[0, 1], [number, 0]]])["y"][0]

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(call, range(30))) == pytest.approx(range(30))
    assert len(pool().idle) == 2
    if Path("/proc/self").exists():
        child = Path(f"/proc/{pool().idle[0].process.pid}")
        assert b"hunter2" not in (child / "environ").read_bytes()
        assert b"ORT_DISABLE_TELEMETRY=1" in (child / "environ").read_bytes()
        assert "Max open files 3 3" in " ".join((child / "limits").read_text().split())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_leaves_its_parents_children_alone(networks):
    assert pool().idle
    forked = multiprocessing.get_context("fork").Process(target=lambda: os._exit(len(pool().idle)))
    forked.start()
    forked.join()
    assert forked.exitcode == 0
